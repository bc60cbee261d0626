// One file. A page or a drawing in SVG is shown as its text, and only plain pictures as pictures.
import { useEffect, useState } from "preact/hooks";

import { absent, call, request, session } from "../api";
import { size } from "../format";
import { useLoad } from "../load";
import { Action, confirm, tell } from "../ui/forms";
import { type Children, Empty, Loaded } from "../ui/parts";
import type { Entry } from "./files";

const MAX_TEXT = 2 << 20;
const MAX_PICTURE = 32 << 20;

interface Props extends Children {
  files: string;
  path: string;
  entry: Entry;
}

/** Edits that are not saved yet outlast a visit to another view. */
export const drafts = new Map<string, { text: string; from: Entry }>();
session.listen(() => drafts.clear());
addEventListener("beforeunload", (event) => drafts.size && event.preventDefault());

function asText(bytes: ArrayBuffer): string | null {
  try {
    const text = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes);
    return text.includes("\0") ? null : text;
  } catch {
    return null;
  }
}

function Picture({ bytes, kind }: { bytes: ArrayBuffer; kind: string }) {
  const [url] = useState(() => URL.createObjectURL(new Blob([bytes], { type: `image/${kind}` })));
  useEffect(() => () => URL.revokeObjectURL(url), [url]);
  return <img class="picture" src={url} alt="The file's picture" />;
}

function Editor({ files, path, entry, original, children }: Props & { original: string }) {
  const key = files + path;
  const isCrlf = original.includes("\r\n");
  const restore = (text: string) => (isCrlf ? text.replaceAll("\n", "\r\n") : text);
  const plain = original.replace(/\r\n?/g, "\n"); // As the text area has it.
  const isMixed = restore(plain) !== original;
  const [saved, setSaved] = useState({ text: plain, from: entry });
  const [draft, setDraft] = useState(drafts.get(key));
  const edit = (text: string) => {
    if (text === saved.text) drafts.delete(key);
    else drafts.set(key, { text, from: (draft ?? saved).from });
    setDraft(drafts.get(key));
  };
  const discard = () =>
    confirm("Discard", "your changes", "They have not been saved.", () =>
      Promise.resolve(edit(saved.text)),
    );
  const stat = () => call<Entry>("GET", `${files}/stat`, { query: { path } });
  const save = async ({ text, from }: typeof saved) => {
    const write = async () => {
      await call("PUT", files, { query: { path }, body: restore(text) });
      const now = await stat();
      const later = drafts.get(key);
      if (later && later.text !== text) drafts.set(key, { ...later, from: now });
      else drafts.delete(key);
      setSaved({ text, from: now });
      setDraft(drafts.get(key));
      tell("Saved");
    };
    const now = await stat().catch(absent);
    if (now?.mtime === from.mtime && now.size === from.size) await write();
    else
      confirm("Overwrite", "the file", "It has changed in the sandbox since you opened it.", write);
  };
  return (
    <>
      <div class="row tools actions">
        <span class="dim">
          {isMixed ? "Its line ends are mixed, so it is only shown" : draft && "Not saved"}
        </span>
        {children}
        {draft && <button onClick={discard}>Discard</button>}
        {draft && (
          <Action kind="solid" act={() => save(draft)}>
            Save
          </Action>
        )}
      </div>
      <textarea
        class="editor"
        aria-label="Contents"
        spellcheck={false}
        wrap="off"
        readOnly={isMixed && !draft}
        value={(draft ?? saved).text}
        onInput={(event) => edit(event.currentTarget.value)}
      />
    </>
  );
}

export function Viewer(props: Props) {
  const { files, path, entry, children } = props;
  const kind = /\.(png|jpeg|gif|webp)$/.exec(path.toLowerCase().replace(/\.jpg$/, ".jpeg"))?.[1];
  const most = kind ? MAX_PICTURE : MAX_TEXT;
  const read = async (signal: AbortSignal) => {
    if (entry.size > most) return null;
    const bytes = await (
      await request("GET", files, { query: { path, length: most + 1 }, signal })
    ).arrayBuffer();
    return bytes.byteLength > most ? null : { bytes, text: kind ? null : asText(bytes) };
  };
  // A draft is shown whatever has become of its file.
  const readOrDraft = async (signal: AbortSignal) => {
    if (!drafts.has(files + path)) return read(signal);
    return { bytes: new ArrayBuffer(0), text: (await read(signal).catch(absent))?.text ?? "" };
  };
  return (
    <Loaded load={useLoad(path, readOrDraft, null)}>
      {(found) =>
        found?.text != null ? (
          <Editor {...props} original={found.text} />
        ) : (
          <>
            <div class="row tools actions">{children}</div>
            {found && kind ? (
              <Picture bytes={found.bytes} kind={kind} />
            ) : (
              <Empty title={found ? "This is not text" : "This is too large to show"}>
                It has {size(entry.size)}.
              </Empty>
            )}
          </>
        )
      }
    </Loaded>
  );
}
