import { useState } from "preact/hooks";

import type { Schemas } from "./api";
import { printable } from "./format";
import { useOne } from "./load";
import { link, route, setQuery } from "./route";
import { Badge, Empty, Loaded, Table } from "./ui/parts";

export type Entry = Schemas["AuditEntry"];

const PAGE = 100;
const MOST = 1000;

export const entryId = (entry: Entry) => `${entry.chain} ${entry.seq}`;

export function Clock({ time }: { time: number }) {
  const date = new Date(time * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  return (
    <time class="whole dim" title={date.toLocaleString()}>
      {isToday ? date.toLocaleTimeString() : date.toLocaleString()}
    </time>
  );
}

const rounded = (value: unknown) => (typeof value === "number" ? +value.toFixed(3) : value);

function summary(data: object): string {
  const told = (Object.entries(data) as [string, unknown][]).flatMap(([name, value]) => {
    const plain = typeof value === "string" ? value : JSON.stringify(rounded(value));
    const text = typeof value === "object" ? summary(value ?? {}) : plain;
    if (!text || value === false || ["operation", "principal", "id"].includes(name)) return [];
    return ["details", "exit"].includes(name) ? text : Number(name) >= 0 ? text : `${name}=${text}`;
  });
  return told.join("  ");
}

function Details({ entry }: { entry: Entry }) {
  return (
    <details class="entry">
      <summary>{printable(summary(entry.data) || summary({ by: entry.data.principal }))}</summary>
      <pre>{printable(JSON.stringify(entry.data, null, 2))}</pre>
    </details>
  );
}

export function Audit({ sandbox }: { sandbox?: string }) {
  const { query } = route.value;
  const [last, setLast] = useState(PAGE);
  const [type, denied] = [query.get("type") ?? "", query.has("denied")];
  const load = useOne<{ items: Entry[] }>("/audit", 3000, { sandbox, type, denied, last });
  const what = ({ type, data }: Entry) => (type === "Requested" ? String(data.operation) : type);
  return (
    <>
      <div class="row tools">
        <input
          type="search"
          aria-label="Type or operation"
          placeholder="Type, such as run"
          defaultValue={type}
          onChange={(event) => setQuery({ type: event.currentTarget.value.trim() })}
        />
        <label class="check">
          <input
            type="checkbox"
            checked={denied}
            onChange={() => setQuery({ denied: denied ? null : 1 })}
          />
          Only refusals
        </label>
      </div>
      <Loaded load={load}>
        {({ items }) => (
          <>
            <Table
              rows={items.toReversed()}
              id={entryId}
              empty={<Empty title="No entry matches" />}
              columns={[
                { title: "Time", cell: (entry) => <Clock time={entry.at} /> },
                !sandbox && {
                  title: "Sandbox",
                  kind: "wide name",
                  cell: ({ name, chain }) =>
                    name ? <a href={link(`/sandboxes/${chain}/audit`)}>{name}</a> : null,
                },
                {
                  title: "What",
                  cell: (entry) => (
                    <Badge kind={entry.denied ? "failed" : "plain"}>{what(entry)}</Badge>
                  ),
                },
                { title: "Details", kind: "fill", cell: (entry) => <Details entry={entry} /> },
              ]}
            />
            {items.length === last && last < MOST && (
              <div class="row pager">
                <button onClick={() => setLast(MOST)}>Show older</button>
              </div>
            )}
            {items.length === MOST && (
              <p class="dim">
                <code>qsbx audit</code> shows the older ones.
              </p>
            )}
          </>
        )}
      </Loaded>
    </>
  );
}
