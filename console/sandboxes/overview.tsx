import { at, call, type Sandbox, type Schemas } from "../api";
import { ago, count, latency, percent, printable, size, span, until } from "../format";
import { useLoad, useOne } from "../load";
import { Chart } from "../ui/chart";
import { ask, Field } from "../ui/forms";
import { Card, Chips, Empty, Facts, Loaded, Problem, Table } from "../ui/parts";
import { useUser } from "../user";
import { labelsOf } from "./list";
import type { About } from "./page";
import { measure } from "./samples";

function askForSettings(sandbox: Sandbox) {
  // Those that a line could not hold are left as they are.
  const fits = ([key, value]: [string, string]) =>
    !/[=\r\n]/.test(key) && !/[\r\n]/.test(value) && key === key.trim() && value === value.trim();
  const pairs = Object.entries(sandbox.labels);
  const others = Object.fromEntries(pairs.filter((pair) => !fits(pair)));
  const labels = pairs
    .filter(fits)
    .map((pair) => pair.join("="))
    .join("\n");
  ask({
    title: `Settings of ${sandbox.name}`,
    verb: "Save",
    body: (
      <>
        <p class="dim">What you leave empty stays as it is.</p>
        <Field label="Time to live" name="ttl" hint="From now, such as 2h. Or: never." />
        <Field label="Sleep when idle for" name="idle" hint="Such as 5m. Or: never." />
        <Field label="Disk" name="disk" placeholder={size(sandbox.disk)} hint="It can only grow." />
        <Field
          label="Labels"
          name="labels"
          type="lines"
          value={labels}
          hint="NAME=VALUE, one on each line."
        />
      </>
    ),
    act: (values) => {
      const isSame = values.raw("labels").replaceAll("\r", "") === labels;
      const json: Schemas["UpdateOptions"] = {
        ttl: values.time("ttl"),
        idle: values.time("idle"),
        disk: values.text("disk"),
        labels: isSame ? undefined : { ...others, ...values.pairs("labels") },
      };
      return call("PATCH", at`/sandboxes/${sandbox.id}`, { json });
    },
  });
}

function Processes({ sandbox }: About) {
  const load = useOne<Schemas["GuestProcesses"]>(at`/sandboxes/${sandbox.id}/top`, 4000);
  return (
    <Loaded load={load}>
      {({ items }) => (
        <Table
          rows={items.toSorted((a, b) => b.memory - a.memory).slice(0, 10)}
          id={(each) => String(each.pid)}
          empty={<Empty title="Processes show while it runs" />}
          columns={[
            { title: "PID", kind: "number", cell: (each) => each.pid },
            { title: "User", kind: "wide", cell: (each) => each.user },
            { title: "Memory", kind: "number", cell: (each) => size(each.memory) },
            { title: "Command", kind: "fill line mono", cell: (each) => each.command },
          ]}
        />
      )}
    </Loaded>
  );
}

function KernelLog({ sandbox }: About) {
  const load = useOne<Schemas["KernelLog"]>(at`/sandboxes/${sandbox.id}/kernel-log`, 10_000);
  return (
    load.data?.text && (
      <Card title="Kernel log">
        <pre class="log" tabIndex={0}>
          {printable(load.data.text.replaceAll("\r", ""))}
        </pre>
      </Card>
    )
  );
}

export function Overview({ sandbox }: About) {
  const { exec, manage } = useUser();
  const history = useLoad(sandbox.id, (signal) => measure(sandbox.id, signal), 2000);
  const { samples = [], wakes = [] } = history.data ?? {};
  const stats = samples.at(-1)?.stats;
  const replica = sandbox.is_stored
    ? "up to date"
    : sandbox.stored_at && `from ${ago(sandbox.stored_at)}`;
  const facts = {
    Id: <code>{sandbox.id}</code>,
    Tenant: sandbox.tenant,
    Image: sandbox.image,
    Machine: `${count(sandbox.cpus, "CPU")}, ${size(sandbox.memory)}, ${sandbox.accel === "kvm" ? "KVM" : "emulated"}`,
    Disk: stats?.disk_used
      ? `${size(stats.disk_used)} of ${size(sandbox.disk)}`
      : size(sandbox.disk),
    Traffic: stats && `${size(stats.sent)} sent, ${size(stats.received)} received`,
    Created: ago(sandbox.created_at),
    Expires: until(sandbox.expires_at) + (sandbox.persistent ? "" : ", or with its program"),
    Sleeps: sandbox.idle === null ? "only when told to" : `after ${span(sandbox.idle)} idle`,
    "Awake for": stats?.kept_awake_by.join("; "),
    Volumes: sandbox.volumes.map((each) => `${each.volume ?? "a copy"} at ${each.path}`).join(", "),
    Replica: [replica, sandbox.evicted && "evicted from this host", sandbox.store_problem]
      .filter(Boolean)
      .join("; "),
    Labels: labelsOf(sandbox).length > 0 && <Chips texts={labelsOf(sandbox)} />,
  };
  return (
    <>
      {history.error?.status ? <Problem error={history.error} /> : null}
      <div class="tiles">
        <Chart
          title="CPU"
          top={sandbox.cpus}
          show={percent}
          points={samples.map((x) => [x.stats.at, x.cpu])}
        />
        <Chart
          title="Memory"
          top={sandbox.memory}
          show={size}
          points={samples.map((x) => [x.stats.at, x.stats.memory_used])}
        />
        <Chart
          title="Wake latency"
          isBars
          top={Math.max(0, ...wakes.map((wake) => wake.seconds))}
          show={latency}
          points={wakes.map((wake) => [wake.at, wake.seconds])}
        />
      </div>
      <div class="halves">
        <Card
          title="Details"
          actions={manage && <button onClick={() => askForSettings(sandbox)}>Settings</button>}
        >
          <Facts facts={facts} />
        </Card>
        {exec && (
          <Card title="Largest processes">
            <Processes sandbox={sandbox} />
          </Card>
        )}
      </div>
      {exec && <KernelLog sandbox={sandbox} />}
    </>
  );
}
