import { absent, all, at, call, request, type Schemas } from "../api";
import { count, printable, size } from "../format";
import { useLoad } from "../load";
import { link, route } from "../route";
import { Action, ask, confirm, Field, tell, Upload } from "../ui/forms";
import { paged } from "../ui/paging";
import { Empty, Loaded, Table, When } from "../ui/parts";
import type { About } from "./page";
import { drafts, Viewer } from "./viewer";

export type Entry = Schemas["FileInfo"];

const join = (folder: string, name: string) => `${folder.replace(/\/+$/, "")}/${name}`;

async function download(files: string, path: string) {
  const reply = await request("GET", files, { query: { path } });
  const anchor = document.createElement("a");
  // With this type a browser only saves it, whatever is in it.
  anchor.href = URL.createObjectURL(
    new Blob([await reply.blob()], { type: "application/octet-stream" }),
  );
  anchor.download = path.split("/").at(-1)!;
  anchor.click();
  setTimeout(() => URL.revokeObjectURL(anchor.href), 60_000);
}

interface FolderProps {
  files: string;
  path: string;
  entries: Entry[];
  page: (path: string) => string;
  reload: () => void;
}

function Folder({ files, path, entries, page, reload }: FolderProps) {
  const change = (method: string, route: string, options: Parameters<typeof call>[2]) =>
    call(method, files + route, options).finally(reload);
  const askForName = (
    title: string,
    verb: string,
    value: string,
    act: (path: string) => Promise<unknown>,
  ) =>
    ask({
      title,
      verb,
      body: <Field label="Name" name="name" value={value} required />,
      act: async (values) => {
        const query = { path: join(path, values.text("name") ?? ""), follow_symlinks: false };
        if (await call("GET", `${files}/stat`, { query }).catch(absent))
          throw new Error("That name is taken");
        await act(query.path);
      },
    });
  const upload = async (chosen: File[]) => {
    const send = async () => {
      for (const body of chosen)
        await change("PUT", "", { query: { path: join(path, body.name) }, body });
      tell(`Uploaded ${count(chosen.length, "file")}`);
    };
    const there = new Set(
      (await all<Entry>(`${files}/list`, { query: { path } })).map((each) => each.name),
    );
    const taken = chosen.map((file) => file.name).filter((name) => there.has(name));
    if (taken.length) confirm("Replace", count(taken.length, "file"), taken.join(", "), send);
    else await send();
  };
  const rename = ({ name }: Entry) =>
    askForName(`Rename ${printable(name)}`, "Rename", name, (destination) =>
      change("POST", "/move", { json: { source: join(path, name), destination } }),
    );
  const remove = ({ name, kind }: Entry) =>
    confirm(
      "Delete",
      name,
      kind === "dir" ? "All that is in it goes too." : "This cannot be undone.",
      () => change("DELETE", "", { query: { path: join(path, name), recursive: true } }),
    );
  const { shown, pager } = paged(
    entries.toSorted((a, b) => +(b.kind === "dir") - +(a.kind === "dir")),
  );
  return (
    <>
      <div class="row tools actions">
        <button onClick={reload}>Refresh</button>
        <button
          onClick={() =>
            askForName("New folder", "Create", "", (path) =>
              change("POST", "/mkdir", { query: { path } }),
            )
          }
        >
          New folder
        </button>
        <button
          onClick={() =>
            askForName("New file", "Create", "", (path) =>
              change("PUT", "", { query: { path }, body: "" }),
            )
          }
        >
          New file
        </button>
        <Upload many take={upload}>
          Upload
        </Upload>
      </div>
      <Table
        rows={shown}
        id={(entry) => entry.name}
        empty={<Empty title="This folder is empty" />}
        columns={[
          {
            title: "Name",
            kind: "name fill",
            cell: ({ name, kind, target }) => (
              <>
                <a href={page(join(path, name))}>{printable(kind === "dir" ? `${name}/` : name)}</a>
                {target && <span class="dim"> → {printable(target)}</span>}
              </>
            ),
          },
          {
            title: "Size",
            kind: "number",
            cell: (entry) => (entry.kind === "file" ? size(entry.size) : null),
          },
          { title: "Mode", kind: "wide mono", cell: (entry) => entry.mode.toString(8) },
          { title: "Changed", kind: "wide", cell: (entry) => <When time={entry.mtime} /> },
          {
            title: "",
            kind: "end",
            cell: (entry) => (
              <>
                <button class="quiet" onClick={() => rename(entry)}>
                  Rename
                </button>
                <button class="quiet danger" onClick={() => remove(entry)}>
                  Delete
                </button>
              </>
            ),
          },
        ]}
      />
      {pager}
    </>
  );
}

export function Files({ sandbox }: About) {
  const files = at`/sandboxes/${sandbox.id}/files`;
  const path = route.value.query.get("path") ?? sandbox.workdir;
  const page = (path: string) => link(`/sandboxes/${sandbox.id}/files`, { path });
  const look = async (signal: AbortSignal) => {
    const stat = call<Entry>("GET", `${files}/stat`, { query: { path }, signal });
    const draft = drafts.get(files + path);
    const entry = draft ? ((await stat.catch(absent)) ?? draft.from) : await stat;
    return {
      entry,
      entries:
        entry.kind === "dir" && (await all<Entry>(`${files}/list`, { query: { path }, signal })),
    };
  };
  const load = useLoad(path, look, null);
  const steps = path.split("/").filter(Boolean);
  return (
    <>
      <nav class="crumbs mono" aria-label="Path">
        <a href={page("/")} aria-label="The root folder">
          /
        </a>
        {steps.map((step, index) => (
          <a href={page(`/${steps.slice(0, index + 1).join("/")}`)}>{printable(step)}</a>
        ))}
      </nav>
      <Loaded load={load}>
        {({ entry, entries }) =>
          entries ? (
            <Folder {...{ files, path, entries, page }} reload={load.retry} />
          ) : entry.kind === "file" ? (
            <Viewer key={path} {...{ files, path, entry }}>
              <Action act={() => download(files, path)}>Download</Action>
            </Viewer>
          ) : (
            <Empty title={`This is a ${entry.kind}, which has nothing to show`} />
          )
        }
      </Loaded>
    </>
  );
}
