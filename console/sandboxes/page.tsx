import { at, type Sandbox } from "../api";
import { Audit } from "../audit";
import { printable } from "../format";
import { useOne } from "../load";
import { link } from "../route";
import { Action } from "../ui/forms";
import { Badge, Empty, Heading, Loaded } from "../ui/parts";
import { useUser } from "../user";
import { Actions, askToFork, changeState } from "./actions";
import { Files } from "./files";
import { Jobs } from "./jobs";
import { Lineage } from "./lineage";
import { Network } from "./network";
import { Overview } from "./overview";
import { Ports } from "./ports";
import { Terminal } from "./terminal";

export interface About {
  sandbox: Sandbox;
}

const TABS = {
  overview: Overview,
  terminal: Terminal,
  files: Files,
  jobs: Jobs,
  ports: Ports,
  network: Network,
  checkpoints: Lineage,
  audit: ({ sandbox }: About) => <Audit sandbox={sandbox.id} />,
};
/** These wake a sandbox that sleeps. */
const IN_THE_GUEST = ["terminal", "files", "jobs"];

function Tab({ sandbox, tab }: About & { tab: string }) {
  const { manage } = useUser();
  if (!Object.hasOwn(TABS, tab)) return <Empty title="A sandbox has no such page" />;
  if (IN_THE_GUEST.includes(tab) && ["stopped", "failed"].includes(sandbox.state)) {
    return (
      <Empty title={`The sandbox has ${sandbox.state}`}>
        {manage && <Action act={() => changeState(sandbox, "start")}>Boot it from its disk</Action>}
      </Empty>
    );
  }
  const Shown = TABS[tab as keyof typeof TABS];
  return <Shown sandbox={sandbox} />;
}

/** `id` may also be a name. */
export function SandboxPage({ id, tab }: { id: string; tab: string }) {
  const load = useOne<Sandbox>(at`/sandboxes/${decodeURIComponent(id)}`, 2000);
  const { exec, manage } = useUser();
  if (load.error?.status === 404 || load.error?.status === 410) {
    return (
      <>
        <Heading title="No such sandbox" />
        <Empty title="It may have been destroyed, or have expired">
          {tab !== "audit" && <a href={link(`/sandboxes/${id}/audit`)}>Look for its audit log</a>}
        </Empty>
        {tab === "audit" && <Audit sandbox={decodeURIComponent(id)} />}
      </>
    );
  }
  const tabs = Object.keys(TABS).filter((name) => exec || !IN_THE_GUEST.includes(name));
  return (
    <Loaded load={load}>
      {(sandbox) => (
        <>
          <Heading title={sandbox.name} beside={<Badge kind={sandbox.state} />}>
            {manage && <button onClick={() => askToFork(sandbox)}>Fork</button>}
            <Actions sandboxes={[sandbox]} />
          </Heading>
          {sandbox.reason && <p class="dim reason">{printable(sandbox.reason)}</p>}
          <nav class="tabs" aria-label="Views of the sandbox">
            {tabs.map((name) => (
              <a href={link(`/sandboxes/${id}/${name}`)} aria-current={name === tab && "page"}>
                {name[0]!.toUpperCase() + name.slice(1)}
              </a>
            ))}
          </nav>
          <Tab key={sandbox.id} sandbox={sandbox} tab={tab} />
        </>
      )}
    </Loaded>
  );
}
