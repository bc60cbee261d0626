// A sandbox's family: the checkpoints that were taken of each, and what was forked from either.
import { all, at, call, type Sandbox, type Schemas } from "../api";
import { useLoad } from "../load";
import { link } from "../route";
import { ask, confirm, Field, tell } from "../ui/forms";
import { Badge, Loaded, When } from "../ui/parts";
import { useUser } from "../user";
import { askToFork } from "./actions";
import type { About } from "./page";

export type Checkpoint = Schemas["Checkpoint"];
type Member = Sandbox | Checkpoint;

const isSandbox = (member: Member) => "state" in member;
const parentOf = (member: Member) => (isSandbox(member) ? member.parent : member.sandbox);
export const nameOf = (member: Member) => member.name ?? member.id;

export function askToClone(checkpoint: Checkpoint) {
  ask({
    title: `Fork from ${nameOf(checkpoint)}`,
    verb: "Fork",
    body: (
      <Field
        label="Name"
        name="name"
        placeholder="Optional"
        hint="It lives for 24 hours, and reaches nothing."
      />
    ),
    act: async (values) => {
      const json = { checkpoint: checkpoint.id, name: values.text("name") };
      tell(`Made ${(await call<Sandbox>("POST", "/sandboxes", { json })).name}`);
    },
  });
}

export function askToRemove(checkpoint: Checkpoint) {
  confirm("Delete", nameOf(checkpoint), "Sandboxes that were made from it go on working.", () =>
    call("DELETE", at`/checkpoints/${checkpoint.id}`),
  );
}

function Node({
  member,
  below,
  sandbox,
}: About & { member: Member; below: Map<string | null, Member[]> }) {
  const { manage } = useUser();
  const restore = () =>
    confirm(
      "Restore",
      nameOf(member),
      `${sandbox.name} goes back to it, and loses all that it has done since.`,
      () =>
        call("POST", at`/sandboxes/${sandbox.id}/restore`, {
          json: { checkpoint: member.id },
        }).then(() => tell("Restored")),
    );
  const children = below.get(member.id) ?? [];
  return (
    <li>
      <div
        class="row node"
        role="group"
        aria-label={nameOf(member)}
        aria-current={member.id === sandbox.id}
      >
        {isSandbox(member) ? (
          <a href={link(`/sandboxes/${member.id}/checkpoints`)}>{member.name}</a>
        ) : (
          <span>{nameOf(member)}</span>
        )}
        {isSandbox(member) ? <Badge kind={member.state} /> : <Badge kind="plain">checkpoint</Badge>}
        <span class="dim">
          <When time={member.created_at} />
        </span>
        {manage && (
          <span class="row actions">
            {!isSandbox(member) &&
              [member.sandbox === sandbox.id, member.id === sandbox.parent].includes(true) && (
                <button onClick={restore}>Restore</button>
              )}
            <button onClick={() => (isSandbox(member) ? askToFork(member) : askToClone(member))}>
              Fork
            </button>
            {!isSandbox(member) && (
              <button class="danger" onClick={() => askToRemove(member)}>
                Delete
              </button>
            )}
          </span>
        )}
      </div>
      {children.length > 0 && (
        <ul>
          {children.map((child) => (
            <Node key={child.id} member={child} {...{ below, sandbox }} />
          ))}
        </ul>
      )}
    </li>
  );
}

export function Lineage({ sandbox }: About) {
  const { manage } = useUser();
  const everything = async (signal: AbortSignal): Promise<Member[]> => [
    ...(await all<Sandbox>("/sandboxes", { signal })),
    ...(await all<Checkpoint>("/checkpoints", { signal })),
  ];
  const take = () =>
    ask({
      title: `Checkpoint ${sandbox.name}`,
      verb: "Take checkpoint",
      body: (
        <Field
          label="Name"
          name="name"
          placeholder="Optional"
          hint="One with a name outlives the sandbox."
        />
      ),
      act: (values) =>
        call("POST", at`/sandboxes/${sandbox.id}/checkpoints`, {
          json: { name: values.text("name") },
        }),
    });
  const tree = (members: Member[]) => {
    const unseen = new Map(members.map((member) => [member.id, member]));
    let root: Member = sandbox;
    for (let next: Member | undefined = root; next; next = unseen.get(parentOf(next) ?? "")) {
      unseen.delete((root = next).id);
    }
    const rest = members
      .filter((member) => member.id !== root.id)
      .sort((a, b) => a.created_at - b.created_at);
    return (
      <ul class="card tree">
        <Node member={root} below={Map.groupBy(rest, parentOf)} sandbox={sandbox} />
      </ul>
    );
  };
  return (
    <>
      {manage && (
        <div class="row tools actions">
          <button class="solid" onClick={take}>
            Take a checkpoint
          </button>
        </div>
      )}
      <Loaded load={useLoad("family", everything, 5000)}>{tree}</Loaded>
    </>
  );
}
