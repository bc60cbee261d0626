import { at, call, type Schemas } from "../api";
import { fullName, size } from "../format";
import { useAll } from "../load";
import { link } from "../route";
import { askToClone, askToRemove, type Checkpoint } from "../sandboxes/lineage";
import { ask, confirm, Field } from "../ui/forms";
import { Badge, Card, Empty, Heading, Loaded, Table, When } from "../ui/parts";
import { useUser } from "../user";

type Volume = Schemas["VolumeInfo"];

function askToCreate() {
  ask({
    title: "New volume",
    verb: "Create",
    body: (
      <>
        <Field label="Name" name="name" required />
        <Field
          label="Size"
          name="size"
          placeholder="10G"
          hint="It takes room only as it is filled."
        />
      </>
    ),
    act: (values) =>
      call("POST", "/volumes", { json: { name: values.text("name"), size: values.text("size") } }),
  });
}

export function Storage() {
  const { manage, isOperator } = useUser();
  const named = (thing: Volume | Checkpoint) => (isOperator ? fullName(thing) : thing.name!);
  const remove = (volume: Volume) =>
    confirm("Delete", named(volume), "All its files are removed for good.", () =>
      call("DELETE", at`/volumes/${named(volume)}`),
    );
  const writer = ({ sandbox, unflushed }: Volume) =>
    sandbox ? (
      <a href={link(`/sandboxes/${sandbox}`)}>in use</a>
    ) : unflushed ? (
      <Badge kind="paused">not flushed</Badge>
    ) : (
      "free"
    );
  return (
    <>
      <Heading title="Storage" />
      <Card title="Volumes" actions={manage && <button onClick={askToCreate}>New volume</button>}>
        <Loaded load={useAll<Volume>("/volumes", 5000)}>
          {(volumes) => (
            <Table
              rows={volumes}
              id={fullName}
              empty={
                <Empty title="No volumes">A volume is a disk that outlives its sandboxes.</Empty>
              }
              columns={[
                { title: "Name", kind: "name fill", cell: named },
                { title: "Used", kind: "number wide", cell: (each) => size(each.used) },
                { title: "Size", kind: "number", cell: (each) => size(each.size) },
                { title: "State", kind: "whole", cell: writer },
                manage && {
                  title: "",
                  kind: "end",
                  cell: (each) => (
                    <button class="danger" onClick={() => remove(each)}>
                      Delete
                    </button>
                  ),
                },
              ]}
            />
          )}
        </Loaded>
      </Card>
      <Card title="Named checkpoints">
        <Loaded load={useAll<Checkpoint>("/checkpoints", 5000)}>
          {(checkpoints) => (
            <Table
              rows={checkpoints.filter((each) => each.name)}
              id={(each) => each.id}
              empty={
                <Empty title="No named checkpoints">
                  One keeps a sandbox's memory and disks, to start others from.
                </Empty>
              }
              columns={[
                { title: "Name", kind: "name fill", cell: named },
                { title: "Image", kind: "wide", cell: (each) => each.image },
                { title: "Memory", kind: "number wide", cell: (each) => size(each.memory) },
                { title: "Taken", kind: "wide", cell: (each) => <When time={each.created_at} /> },
                manage && {
                  title: "",
                  kind: "end",
                  cell: (each) => (
                    <>
                      <button onClick={() => askToClone(each)}>Fork</button>
                      <button class="danger" onClick={() => askToRemove(each)}>
                        Delete
                      </button>
                    </>
                  ),
                },
              ]}
            />
          )}
        </Loaded>
      </Card>
    </>
  );
}
