import { at, call } from "../api";
import { printable } from "../format";
import { useAll } from "../load";
import { link, route, setQuery } from "../route";
import { ask, confirm, Field } from "../ui/forms";
import { Badge, Card, Empty, Loaded, Table, When } from "../ui/parts";
import type { About } from "./page";
import { isConsoleShell, type Process, Screen } from "./terminal";

function Outcome({ process: { exit } }: { process: Process }) {
  if (!exit) return <Badge kind="running" />;
  const why = exit.timed_out
    ? "timed out"
    : exit.oom_killed
      ? "out of memory"
      : `exit ${exit.exit_code}`;
  return <Badge kind={exit.exit_code ? "failed" : "stopped"}>{why}</Badge>;
}

/** The list is not loaded again by itself, since that would keep the sandbox awake. */
export function Jobs({ sandbox }: About) {
  const path = at`/sandboxes/${sandbox.id}/processes`;
  const load = useAll<Process>(path, null);
  const chosen = load.data?.find((each) => each.id === route.value.query.get("job") && !each.pty);
  const start = () =>
    ask({
      title: "Run a job",
      verb: "Run",
      body: (
        <>
          <Field label="Command" name="command" required hint="It goes on in the background." />
          <Field label="Name" name="name" placeholder="Optional" />
        </>
      ),
      act: async (values) => {
        const json = { command: values.text("command"), name: values.text("name") };
        setQuery({ job: (await call<Process>("POST", path, { json })).id });
        load.retry();
      },
    });
  const kill = (job: Process) =>
    confirm("Kill", job.name ?? "the job", "It ends at once, with all that it started.", () =>
      call("DELETE", path + at`/${job.id}`).then(load.retry),
    );
  const page = ({ id, pty }: Process) =>
    pty
      ? link(`/sandboxes/${sandbox.id}/terminal`, { process: id })
      : link(`/sandboxes/${sandbox.id}/jobs`, { job: id });
  return (
    <>
      <div class="row tools actions">
        <button onClick={load.retry}>Refresh</button>
        <button class="solid" onClick={start}>
          Run a job
        </button>
      </div>
      {chosen && (
        <Card title={`Output of ${printable(chosen.name ?? chosen.id)}`}>
          <Screen key={chosen.id} sandbox={sandbox} process={chosen} ended={load.retry} />
        </Card>
      )}
      <Loaded load={load}>
        {(jobs) => (
          <Table
            rows={jobs.toReversed()}
            id={(job) => job.id}
            empty={
              <Empty title="No jobs">
                Commands that are started in the background appear here.
              </Empty>
            }
            columns={[
              {
                title: "Job",
                kind: "name",
                cell: (job) => <a href={page(job)}>{printable(job.name ?? job.id)}</a>,
              },
              { title: "State", cell: (job) => <Outcome process={job} /> },
              {
                title: "Command",
                kind: "fill line mono wide",
                cell: (job) => (isConsoleShell(job) ? "a shell" : job.command),
              },
              { title: "Started", kind: "wide", cell: (job) => <When time={job.started_at} /> },
              {
                title: "",
                kind: "end",
                cell: (job) =>
                  !job.exit && (
                    <button class="danger" onClick={() => kill(job)}>
                      Kill
                    </button>
                  ),
              },
            ]}
          />
        )}
      </Loaded>
    </>
  );
}
