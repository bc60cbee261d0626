import type { Sandbox, Schemas } from "../api";
import { count, size, span } from "../format";
import { useAll, useOne } from "../load";
import { Card, Chips, Empty, Facts, Heading, Loaded, Meter, Problem, Table } from "../ui/parts";
import { useUser } from "../user";

export function sum<T>(items: T[], of: (item: T) => number) {
  return items.reduce((total, item) => total + of(item), 0);
}

function Machine({ sandboxes }: { sandboxes: Sandbox[] }) {
  const awake = sandboxes.filter((each) => each.pid !== null);
  const emulated = {
    message: "Guests are emulated, which is slow and no security boundary",
    hint: "qsbx doctor says why",
  };
  return (
    <Loaded load={useOne<Schemas["HostInfo"]>("/host", 5000)}>
      {(host) => (
        <>
          {host.accel !== "kvm" && <Problem error={emulated} />}
          {host.draining && (
            <Problem
              error={{ message: "The host is being drained, and takes no new sandbox", hint: "" }}
            />
          )}
          <div class="tiles">
            <Meter title="Running sandboxes" used={awake.length} of={host.max_running} />
            <Meter
              title="Their memory"
              used={sum(awake, (each) => each.memory)}
              of={host.max_memory}
              show={size}
            />
            <Meter
              title="The host's memory"
              used={host.memory - host.memory_available}
              of={host.memory}
              show={size}
            />
            <Meter
              title="The host's disk"
              used={host.disk - host.disk_free}
              of={host.disk}
              show={size}
            />
          </div>
          <p class="dim">
            The host has {count(host.cpus, "CPU")}, and{" "}
            {count(sandboxes.length, "sandbox", "sandboxes")} in all.
          </p>
        </>
      )}
    </Loaded>
  );
}

function Quota({ sandboxes, quota }: { sandboxes: Sandbox[]; quota: Schemas["Quota"] }) {
  const facts = {
    "Disk, at full size": quota.disk === null ? "no limit" : size(quota.disk),
    "Time to live": quota.ttl === null ? "no limit" : span(quota.ttl),
    "May reach": quota.allow.length ? <Chips texts={quota.allow} /> : "nothing",
  };
  return (
    <>
      <div class="tiles">
        <Meter title="Sandboxes" used={sandboxes.length} of={quota.sandboxes} />
        <Meter title="CPUs" used={sum(sandboxes, (each) => each.cpus)} of={quota.cpus} />
        <Meter
          title="Memory"
          used={sum(sandboxes, (each) => each.memory)}
          of={quota.memory}
          show={size}
        />
      </div>
      <Card title="Other limits">
        <Facts facts={facts} />
      </Card>
    </>
  );
}

export function Capacity() {
  const { quota } = useUser().token;
  const disk = useAll<Schemas["DiskUse"]>("/disk", null);
  return (
    <>
      <Heading title={quota ? "Usage" : "Host"} />
      <Loaded load={useAll<Sandbox>("/sandboxes", 5000)}>
        {(sandboxes) =>
          quota ? <Quota {...{ sandboxes, quota }} /> : <Machine sandboxes={sandboxes} />
        }
      </Loaded>
      <Card title="What takes the disk" actions={<button onClick={disk.retry}>Refresh</button>}>
        <Loaded load={disk}>
          {(things) => (
            <Table
              rows={[...Map.groupBy(things, (each) => each.kind)]}
              id={([kind]) => kind}
              empty={<Empty title="Nothing yet" />}
              columns={[
                { title: "Kind", kind: "fill", cell: ([kind]) => kind },
                { title: "Count", kind: "number", cell: ([, some]) => some.length },
                {
                  title: "Size",
                  kind: "number",
                  cell: ([, some]) => size(sum(some, (each) => each.counted)),
                },
              ]}
            />
          )}
        </Loaded>
      </Card>
    </>
  );
}
