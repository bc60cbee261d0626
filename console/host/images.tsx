import { useEffect, useState } from "preact/hooks";

import { call, Failure, noteChange, type Schemas } from "../api";
import { printable, size } from "../format";
import { useAll, useEvents } from "../load";
import { useSignal, visible } from "../signal";
import { ask, confirm, Field, tell, Upload } from "../ui/forms";
import { paged } from "../ui/paging";
import { Empty, Heading, Loaded, Table, When } from "../ui/parts";
import { useUser } from "../user";

type Image = Schemas["ImageInfo"];

type Progress = { task: string; step: string; done: boolean; fraction: number | null };

export const BUILT_IN = ["base", "data", "full"];

/** Returns a view of the host's long work, such as builds and boots. */
export function useProgress() {
  const [tasks, setTasks] = useState(new Map<string, Progress>());
  // A hidden page hears no events. Work that still goes on shows again at its next.
  const isVisible = useSignal(visible);
  useEffect(() => setTasks(new Map()), [isVisible]);
  useEvents(({ type, data }) => {
    if (type !== "Progress") return;
    const progress = data as Progress;
    const { task, done } = progress;
    setTasks(
      (old) =>
        new Map(done ? [...old].filter(([name]) => name !== task) : [...old, [task, progress]]),
    );
    if (done) noteChange();
  });
  return [...tasks].map(([task, { step, fraction }]) => (
    <div class="card work" role="status" key={task}>
      <strong>{printable(task)}</strong>
      <progress aria-label={task} value={fraction ?? undefined} />
      <p class="dim mono line">{printable(step)}</p>
    </div>
  ));
}

function askToBuild() {
  ask({
    title: "Build an image",
    verb: "Build",
    body: (
      <Field
        label="Image"
        name="name"
        choices={BUILT_IN}
        hint="With today's packages. It takes a few minutes."
      />
    ),
    act: (values) => {
      const json = { name: values.text("name"), force: true };
      call("POST", "/images/build", { json }).then(
        () => tell(`Built ${json.name}`),
        (error) => tell("", Failure.from(error)),
      );
      return Promise.resolve();
    },
  });
}

export function Images() {
  const load = useAll<Image>("/images", 10_000);
  const { admin, manage, token } = useUser();
  const progress = useProgress();
  const mayChange = admin || (manage && token.tenant !== null);
  const take = ([body]: File[]) => {
    ask({
      title: `Import ${printable(body!.name)}`,
      verb: "Import",
      body: (
        <Field
          label="Name"
          name="name"
          placeholder="The one that the archive gives"
          hint="It replaces an image of that name."
        />
      ),
      act: async (values) =>
        tell(
          `Imported ${(await call<Image>("POST", "/images", { query: { name: values.text("name") }, body })).name}`,
        ),
    });
    return Promise.resolve();
  };
  const remove = ({ name }: Image) =>
    confirm("Delete", name, "Sandboxes that were made from it go on working.", () =>
      call("DELETE", "/images", { query: { name } }),
    );
  const table = (images: Image[]) => {
    const { shown, pager } = paged(images);
    return (
      <>
        <Table
          rows={shown}
          id={(image) => `${image.tenant} ${image.name}`}
          empty={<Empty title="No images yet">The first sandbox builds one.</Empty>}
          columns={[
            { title: "Name", kind: "name fill", cell: (image) => image.name },
            images.some((image) => image.tenant) && {
              title: "Tenant",
              kind: "wide",
              cell: (image) => image.tenant,
            },
            { title: "Digest", kind: "wide mono", cell: (image) => image.digest.slice(0, 12) },
            { title: "Size", kind: "number", cell: (image) => size(image.size) },
            { title: "Created", kind: "wide", cell: (image) => <When time={image.created_at} /> },
            mayChange && {
              title: "",
              kind: "end",
              cell: (image) =>
                image.tenant === token.tenant && (
                  <button class="danger" onClick={() => remove(image)}>
                    Delete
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
      <Heading title="Images">
        {mayChange && <Upload take={take}>Import a Docker archive</Upload>}
        {admin && (
          <button class="solid" onClick={askToBuild}>
            Build
          </button>
        )}
      </Heading>
      {progress}
      <Loaded load={load}>{table}</Loaded>
    </>
  );
}
