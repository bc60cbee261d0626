import { useState } from "preact/hooks";

import { at, call, type Sandbox, type Schemas } from "../api";
import { size, span, until } from "../format";
import { useAll } from "../load";
import { ask, confirm, Field, type Values } from "../ui/forms";
import { paged } from "../ui/paging";
import { Badge, Card, Chips, Heading, Loaded, Table } from "../ui/parts";
import { useUser } from "../user";
import { sum } from "./capacity";

type Token = Schemas["TokenInfo"];

const SCOPES: [string, string][] = [
  ["manage", "manage: make and change sandboxes"],
  ["exec", "exec: run commands, and use files"],
  ["read", "read: only look"],
  ["admin", "admin: all of the host"],
];

function create(values: Values) {
  const json: Schemas["TokenOptions"] = {
    name: values.text("name"),
    scopes: [values.text("scope") as "read"],
    tenant: values.text("tenant"),
    ttl: values.time("ttl"),
    max_sandboxes: values.number("sandboxes"),
    max_cpus: values.number("cpus"),
    max_memory: values.text("memory"),
    max_disk: values.text("disk"),
    max_ttl: values.time("longest"),
    allow: values.lines("allow"),
  };
  return call<Schemas["NewToken"]>("POST", "/tokens", { json });
}

function limits({ quota, tenant }: Token, sandboxes: Sandbox[]): string[] {
  if (!quota) return [];
  const own = sandboxes.filter((each) => each.tenant === tenant);
  return [
    quota.sandboxes !== null && `${own.length} of ${quota.sandboxes} sandboxes`,
    quota.cpus !== null && `${sum(own, (each) => each.cpus)} of ${quota.cpus} CPUs`,
    quota.memory !== null && `${size(sum(own, (each) => each.memory))} of ${size(quota.memory)}`,
    quota.disk !== null && `${size(quota.disk)} of disk`,
    quota.ttl !== null && `lives ${span(quota.ttl)}`,
    ...quota.allow,
  ].filter((text) => text !== false);
}

export function Tokens() {
  const load = useAll<Token>("/tokens", 10_000);
  const sandboxes = useAll<Sandbox>("/sandboxes", 10_000).data;
  const own = useUser().token.id;
  const [secret, setSecret] = useState("");
  const askToCreate = () =>
    ask({
      title: "New token",
      verb: "Create",
      body: (
        <div class="fields">
          <Field label="Name" name="name" placeholder="Optional" />
          <Field label="Scope" name="scope" choices={SCOPES} />
          <Field label="Works for" name="ttl" placeholder="30d" hint="Or: never, to have no end." />
          <Field
            label="Tenant"
            name="tenant"
            placeholder="Optional"
            hint="It sees only its own. The rest is for it."
          />
          <Field label="Most sandboxes" name="sandboxes" type="number" />
          <Field label="Most CPUs" name="cpus" type="number" />
          <Field label="Most memory" name="memory" />
          <Field label="Most disk" name="disk" />
          <Field label="Longest time to live" name="longest" />
          <Field label="Hosts that it may allow" name="allow" type="lines" />
        </div>
      ),
      act: async (values) => setSecret((await create(values)).secret),
    });
  const revoke = ({ id, name }: Token) => {
    const warning =
      id === own ? "You are signed in with it." : "Its clients and terminals are cut off.";
    confirm("Revoke", name ?? id, warning, () => call("DELETE", at`/tokens/${id}`));
  };
  const table = (tokens: Token[]) => {
    const { shown, pager } = paged(tokens);
    return (
      <>
        <Table
          rows={shown}
          id={(token) => token.id}
          columns={[
            { title: "Name", kind: "name", cell: (token) => token.name ?? token.id },
            { title: "Scope", cell: (token) => <Badge kind="plain">{token.scopes.at(-1)}</Badge> },
            {
              title: "Sees",
              kind: "wide whole",
              cell: (token) => token.tenant ?? (token.sandbox ? "one sandbox" : "all"),
            },
            {
              title: "Quota",
              kind: "wide fill",
              cell: (token) => <Chips texts={sandboxes ? limits(token, sandboxes) : []} />,
            },
            { title: "Expires", kind: "wide whole", cell: (token) => until(token.expires_at) },
            {
              title: "",
              kind: "end",
              cell: (token) => (
                <button class="danger" onClick={() => revoke(token)}>
                  Revoke
                </button>
              ),
            },
          ]}
        />
        {pager}
      </>
    );
  };
  return (
    <>
      <Heading title="Tokens">
        <button class="solid" onClick={askToCreate}>
          New token
        </button>
      </Heading>
      {secret && (
        <Card
          title="Its secret, which is shown only now"
          actions={<button onClick={() => setSecret("")}>Hide</button>}
        >
          <code class="secret">{secret}</code>
        </Card>
      )}
      <Loaded load={load}>{table}</Loaded>
    </>
  );
}
