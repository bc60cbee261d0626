import type { ComponentChildren } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";

import { all, at, call, Failure, type Schemas } from "../api";
import { useLoad } from "../load";
import { route, setQuery } from "../route";
import { Loaded, Problem } from "../ui/parts";
import { Attachment } from "./output";
import type { About } from "./page";

export type Process = Schemas["ProcessInfo"];

const PREFIX = "console-";

export const isConsoleShell = (process: Process) => process.pty && process.name?.startsWith(PREFIX);
const SHELL = ["sh", "-c", "command -v bash >/dev/null && exec bash -l; exec sh -l"];

interface Props extends About {
  process: Process;
  /** Shown once the process has ended, or cannot be followed. */
  after?: ComponentChildren;
  ended?: () => void;
}

export function Screen({ sandbox, process, after, ended }: Props) {
  const parent = useRef<HTMLDivElement>(null);
  const [problem, setProblem] = useState<Failure | null>(null);
  const [end, setEnd] = useState<Schemas["Exit"] | Failure | null>(null);
  const onEnd = useRef(ended);
  const [path, isLog] = [at`/sandboxes/${sandbox.id}/processes/${process.id}`, !process.pty];
  useEffect(() => {
    const control = new AbortController();
    const show = async () => {
      const { open } = await import("./xterm");
      control.signal.throwIfAborted();
      const { terminal, close } = open(parent.current!, isLog);
      control.signal.addEventListener("abort", close);
      const attachment = new Attachment(terminal, path, control.signal, setProblem);
      if (!isLog) attachment.takeInput();
      setEnd(await attachment.follow());
      if (!control.signal.aborted) onEnd.current?.();
    };
    show().catch((error) => setEnd(Failure.from(error)));
    return () => control.abort();
  }, [path, isLog]);
  const status =
    problem?.status === 0
      ? "Reconnecting…"
      : sandbox.state === "running" || isLog
        ? ""
        : "Type to wake it.";
  return (
    <>
      {end instanceof Failure && <Problem error={end}>{after}</Problem>}
      {!end && problem && problem.status !== 0 && <Problem error={problem} />}
      <div class={isLog ? "screen short" : "screen"}>
        <div ref={parent} />
      </div>
      <div class="row dim status" role="status">
        {end && !(end instanceof Failure) ? (
          <>
            It ended with status {end.exit_code}. {after}
          </>
        ) : (
          status ||
          (!isLog && "It goes on when you leave. Ctrl+Shift+C copies, and F6 moves the focus out.")
        )}
      </div>
    </>
  );
}

async function findOrStart(sandbox: string, wanted: string | null, signal: AbortSignal) {
  const path = at`/sandboxes/${sandbox}/processes`;
  if (wanted) return call<Process>("GET", path + at`/${wanted}`, { signal });
  const running = (await all<Process>(path, { signal })).filter((each) => each.pty && !each.exit);
  const json: Schemas["NewProcess"] = {
    command: SHELL,
    name: `${PREFIX}${Date.now().toString(36)}`,
    pty: { rows: 24, columns: 80 },
    env: { TERM: "xterm-256color" },
  };
  return running.findLast(isConsoleShell) ?? call<Process>("POST", path, { json });
}

export function Terminal({ sandbox }: About) {
  const wanted = route.value.query.get("process");
  const [round, setRound] = useState(0);
  const load = useLoad(
    `${wanted} ${round}`,
    (signal) => findOrStart(sandbox.id, wanted, signal),
    null,
  );
  const again = () => {
    setQuery({ process: null });
    setRound(round + 1);
  };
  return (
    <Loaded load={load}>
      {(process) => (
        <Screen
          key={process.id}
          {...{ sandbox, process }}
          after={<button onClick={again}>New shell</button>}
        />
      )}
    </Loaded>
  );
}
