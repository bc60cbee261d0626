import { at, call, type Sandbox } from "../api";
import { Clock, type Entry, entryId } from "../audit";
import { printable, size } from "../format";
import { useOne } from "../load";
import { ask, Field } from "../ui/forms";
import { Badge, Card, Chips, Empty, Facts, Loaded, Table } from "../ui/parts";
import { useUser } from "../user";
import { ALLOW_HINT } from "./create";
import type { About } from "./page";

const TYPES = ["Lookup", "ConnectionOpened", "ConnectionDenied", "ConnectionFailed", "SecretUsed"];

type Traffic = Partial<Record<"name" | "host" | "port" | "reason" | "rule" | "protocol", string>>;

const allow = (sandbox: Sandbox, rules: string[]) =>
  call("PATCH", at`/sandboxes/${sandbox.id}`, { json: { allow: rules } });

export function Network({ sandbox }: About) {
  const { manage } = useUser();
  const load = useOne<{ items: Entry[] }>("/audit", 3000, { sandbox: sandbox.id, type: TYPES });
  const edit = (...more: string[]) =>
    ask({
      title: `What ${sandbox.name} may reach`,
      verb: "Save",
      body: (
        <Field
          label="Allowed hosts"
          name="allow"
          type="lines"
          value={[...sandbox.allow, ...more].join("\n")}
          hint={ALLOW_HINT}
        />
      ),
      act: (values) => allow(sandbox, values.lines("allow")),
    });
  const facts = {
    "May reach": sandbox.allow.length ? <Chips texts={sandbox.allow} /> : "nothing",
    Secrets: sandbox.secrets.length > 0 && <Chips texts={sandbox.secrets} />,
    "Private network": sandbox.private_network,
    Bridge: sandbox.bridge?.name,
    "Pinned names": Object.entries(sandbox.extra_hosts)
      .map((pair) => pair.join(" is "))
      .join(", "),
    Bandwidth: sandbox.bandwidth ? `${size(sandbox.bandwidth)} a second` : "no limit",
  };
  const of = (entry: Entry) => entry.data as Traffic;
  const verdict = (entry: Entry) =>
    entry.denied ? "denied" : entry.type === "ConnectionFailed" ? "failed" : "allowed";
  const offer = (entry: Entry) => {
    const { rule } = of(entry);
    return entry.denied && rule && !sandbox.allow.includes(rule) ? (
      <button aria-label={`Allow ${printable(rule)}`} onClick={() => edit(rule)}>
        Allow…
      </button>
    ) : (
      ""
    );
  };
  return (
    <>
      <Card title="Policy" actions={manage && <button onClick={() => edit()}>Edit</button>}>
        <Facts facts={facts} />
      </Card>
      <Loaded load={load}>
        {({ items }) => (
          <Table
            rows={items.toReversed()}
            id={entryId}
            empty={<Empty title="It has not tried to reach anything" />}
            columns={[
              { title: "Time", kind: "wide", cell: (entry) => <Clock time={entry.at} /> },
              { title: "Outcome", cell: (entry) => <Badge kind={verdict(entry)} /> },
              {
                title: "Destination",
                kind: "mono name fill",
                cell: (entry) =>
                  of(entry).host ? `${of(entry).host}:${of(entry).port}` : of(entry).name,
              },
              {
                title: "Kind",
                kind: "wide",
                cell: (entry) =>
                  entry.type === "SecretUsed"
                    ? `secret ${of(entry).name}`
                    : (of(entry).protocol ?? "lookup"),
              },
              { title: "Reason", kind: "why wide dim", cell: (entry) => of(entry).reason ?? "" },
              manage && { title: "", kind: "end", cell: offer },
            ]}
          />
        )}
      </Loaded>
    </>
  );
}
