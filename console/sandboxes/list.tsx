import { useState } from "preact/hooks";

import { fewAtOnce, type Sandbox } from "../api";
import { count, fullName, percent, size, until } from "../format";
import { useAll, useEvents, useLoad } from "../load";
import { link, route, setQuery } from "../route";
import { paged } from "../ui/paging";
import { Badge, Chips, Empty, Heading, Loaded, Table, When } from "../ui/parts";
import { useUser } from "../user";
import { Actions } from "./actions";
import { isDue, latestOf, measure } from "./samples";

const STATES = ["running", "paused", "asleep", "stopped", "failed"];
const ORDERS: Record<string, [string, (a: Sandbox, b: Sandbox) => number]> = {
  "": ["Newest first", (a, b) => b.created_at - a.created_at],
  oldest: ["Oldest first", (a, b) => a.created_at - b.created_at],
  name: ["By name", (a, b) => (a.name < b.name ? -1 : 1)],
  state: ["By state", (a, b) => STATES.indexOf(a.state) - STATES.indexOf(b.state)],
};

export const labelsOf = (sandbox: Sandbox) =>
  Object.entries(sandbox.labels).map(([key, value]) => `${key}=${value}`);

function matches(sandbox: Sandbox, words: string[]) {
  const text = [fullName(sandbox), sandbox.image, ...labelsOf(sandbox)].join("\n").toLowerCase();
  return words.every((word) => text.includes(word) || sandbox.id.startsWith(word));
}

function Rows({ everything }: { everything: Sandbox[] }) {
  const { query } = route.value;
  const { isOperator, exec } = useUser();
  const [ids, setIds] = useState(new Set<string>());
  const [text, state, order] = [
    query.get("q") ?? "",
    query.get("state") ?? "",
    query.get("order") ?? "",
  ];
  const words = text.toLowerCase().split(/\s+/).filter(Boolean);
  const found = words.length ? everything.filter((each) => matches(each, words)) : everything;
  const rows = found.filter((each) => !state || each.state === state);
  const { shown, pager } = paged(rows.sort((ORDERS[order] ?? ORDERS[""]!)[1]));
  const chosen = rows.filter((each) => ids.has(each.id)); // What a filter hides is never acted on.
  const running = shown.filter((each) => each.state === "running");
  const sample = (signal: AbortSignal) =>
    fewAtOnce(running.filter(isDue), (each) => measure(each.id, signal).catch(() => {}));
  useLoad("samples", (signal) => sample(signal).then(() => ({})), 1000);

  const toggle = (id: string) =>
    setIds(new Set(ids.has(id) ? [...ids].filter((x) => x !== id) : [...ids, id]));
  const isAll = chosen.length === rows.length;
  const usage = (sandbox: Sandbox) =>
    sandbox.state === "running" ? latestOf(sandbox.id) : undefined;
  const filter = (name: string) => (
    <button aria-pressed={state === name} onClick={() => setQuery({ state: name, page: null })}>
      {name || "all"}{" "}
      <span class="dim">{found.filter((each) => !name || each.state === name).length}</span>
    </button>
  );
  return (
    <>
      <div class="row tools">
        <input
          type="search"
          aria-label="Search"
          placeholder="Search names, images and labels"
          value={text}
          onInput={(event) => setQuery({ q: event.currentTarget.value, page: null })}
        />
        <div class="segments" role="group" aria-label="State">
          {[
            "",
            ...STATES.filter((name) => name === state || everything.some((x) => x.state === name)),
          ].map(filter)}
        </div>
        <select
          aria-label="Order"
          value={order}
          onChange={(event) => setQuery({ order: event.currentTarget.value })}
        >
          {Object.entries(ORDERS).map(([value, [title]]) => (
            <option value={value}>{title}</option>
          ))}
        </select>
      </div>
      {chosen.length > 0 && (
        <div class="row chosen" role="toolbar" aria-label="Selected">
          <strong>{count(chosen.length, "selected", "selected")}</strong>
          <Actions sandboxes={chosen} destroyed={() => setIds(new Set())} />
        </div>
      )}
      <Table
        rows={shown}
        id={(each) => each.id}
        empty={<Empty title="No sandbox matches" />}
        columns={[
          exec && {
            kind: "tick",
            title: (
              <input
                type="checkbox"
                aria-label="Select all that match"
                checked={isAll}
                onChange={() => setIds(new Set(isAll ? [] : rows.map((each) => each.id)))}
              />
            ),
            cell: ({ id, name }) => (
              <input
                type="checkbox"
                aria-label={`Select ${name}`}
                checked={ids.has(id)}
                onChange={() => toggle(id)}
              />
            ),
          },
          {
            title: "Name",
            kind: "name",
            cell: (each) => (
              <a href={link(`/sandboxes/${each.id}`)}>{isOperator ? fullName(each) : each.name}</a>
            ),
          },
          { title: "State", cell: (each) => <Badge kind={each.state} /> },
          { title: "Image", kind: "wide", cell: (each) => each.image },
          { title: "CPU", kind: "number wide", cell: (each) => percent(usage(each)?.cpu) },
          {
            title: "Memory",
            kind: "number wide",
            cell: (each) => (
              <>
                {size(usage(each)?.stats.memory_used)}{" "}
                <span class="dim">/ {size(each.memory)}</span>
              </>
            ),
          },
          {
            title: "Labels",
            kind: "wide fill",
            cell: (each) => <Chips texts={labelsOf(each).slice(0, 4)} />,
          },
          { title: "Created", cell: (each) => <When time={each.created_at} /> },
          { title: "Expires", kind: "wide whole", cell: (each) => until(each.expires_at) },
        ]}
      />
      {pager}
    </>
  );
}

export function List() {
  const load = useAll<Sandbox>("/sandboxes", 5000);
  const { manage } = useUser();
  useEvents();
  return (
    <>
      <Heading title="Sandboxes">
        {manage && (
          <a class="button solid" href={link("/new")}>
            New sandbox
          </a>
        )}
      </Heading>
      <Loaded load={load}>
        {(everything) =>
          everything.length ? (
            <Rows everything={everything} />
          ) : (
            <Empty title="No sandboxes yet">
              Those that you or your programs make appear here.
            </Empty>
          )
        }
      </Loaded>
    </>
  );
}
