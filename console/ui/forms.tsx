// Buttons and forms that change something, and the questions and notices that go with them.
import type { ComponentChildren } from "preact";
import { useId, useLayoutEffect, useRef, useState } from "preact/hooks";

import { Failure, noteChange } from "../api";
import { printable } from "../format";
import { Signal, useSignal } from "../signal";
import { type Children, Problem } from "./parts";

const NOTICE_MS = 4000;
const MAX_NOTICES = 4;

interface Notice {
  text: string;
  error?: Failure;
}

interface Question {
  title: string;
  /** The words on the button that says yes. */
  verb: string;
  body?: ComponentChildren;
  isDestructive?: boolean;
  act: (values: Values) => Promise<unknown>;
}

const notices = new Signal<Notice[]>([]);
const question = new Signal<Question | null>(null);

const dismiss = (notice: Notice) => notices.set(notices.value.filter((each) => each !== notice));

export function tell(text: string, error?: Failure) {
  const notice = { text, error };
  notices.set([...notices.value.slice(1 - MAX_NOTICES), notice]);
  if (!error) setTimeout(() => dismiss(notice), NOTICE_MS);
}

export function ask(asked: Question) {
  question.set(asked);
}

export function clearOverlays() {
  notices.set([]);
  question.set(null);
}

/** Asks before `act`, which cannot be undone. */
export function confirm(verb: string, what: string, warning: string, act: () => Promise<unknown>) {
  const body = <p>{printable(warning)}</p>;
  ask({ title: `${verb} ${printable(what)}?`, verb, body, isDestructive: true, act });
}

/** A form's fields, with the space around them taken off. One that is empty is undefined. */
export class Values {
  constructor(private readonly data: FormData) {}

  raw(name: string) {
    const value = this.data.get(name);
    return typeof value === "string" ? value : "";
  }

  text(name: string) {
    return this.raw(name).trim() || undefined;
  }

  number(name: string) {
    return this.text(name) === undefined ? undefined : Number(this.text(name));
  }

  /** "never" is null. */
  time(name: string) {
    return this.text(name)?.toLowerCase() === "never" ? null : this.text(name);
  }

  lines(name: string) {
    return this.raw(name)
      .split(/[\r\n]+/)
      .map((line) => line.trim())
      .filter(Boolean);
  }

  pairs(name: string): Record<string, string> {
    const pair = (line: string) => {
      const [, key, value] = /^([^=]*?)\s*=\s*(.*)$/.exec(line) ?? [];
      if (!key) throw new Error(`"${line}" in ${name} is not NAME=VALUE`);
      return [key, value!] as const;
    };
    return Object.fromEntries(this.lines(name).map(pair));
  }
}

interface FormProps extends Children, Pick<Question, "verb" | "act" | "isDestructive"> {
  cancel?: () => void;
}

export function Form({ verb, act, isDestructive, cancel, children }: FormProps) {
  const [state, setState] = useState<Failure | "busy" | null>(null);
  const form = useRef<HTMLFormElement>(null);
  const fail = (error: Failure) => (form.current?.isConnected ? setState(error) : tell("", error));
  const submit = (event: SubmitEvent) => {
    event.preventDefault();
    if (state === "busy") return;
    setState("busy");
    const values = new Values(new FormData(event.target as HTMLFormElement));
    void Promise.resolve(values)
      .then(act)
      .then(
        () => setState(null),
        (error) => fail(Failure.from(error)),
      )
      .finally(noteChange);
  };
  return (
    <form ref={form} onSubmit={submit}>
      {children}
      {state instanceof Failure && <Problem error={state} />}
      <div class="row actions">
        {cancel && (
          <button type="button" onClick={cancel}>
            {state === "busy" ? "Go on in the background" : "Cancel"}
          </button>
        )}
        <button class={isDestructive ? "danger solid" : "solid"} aria-busy={state === "busy"}>
          {verb}
        </button>
      </div>
    </form>
  );
}

interface FieldProps {
  label: string;
  name: string;
  hint?: string;
  placeholder?: string;
  value?: string | number;
  type?: "text" | "number" | "password" | "lines";
  required?: boolean;
  choices?: (string | [value: string, shown: string])[];
}

export function Field({ label, hint, value, type = "text", choices, ...rest }: FieldProps) {
  const id = useId();
  const given = {
    ...rest,
    id,
    "aria-describedby": `${id}-hint`,
    autocomplete: "off",
    spellcheck: false,
  };
  const [first] = useState(String(value ?? "")); // Later loads must not undo what is being typed.
  return (
    <div class={type === "lines" ? "field lines" : "field"}>
      <label for={id}>{label}</label>
      {choices ? (
        <select {...given}>
          {choices.map((choice) => {
            const [value, shown] = typeof choice === "string" ? [choice, choice] : choice;
            return (
              <option key={value} value={value}>
                {printable(shown)}
              </option>
            );
          })}
        </select>
      ) : type === "lines" ? (
        <textarea {...given} rows={2} defaultValue={first} />
      ) : (
        <input {...given} {...{ type: type as "text" }} defaultValue={first} />
      )}
      {hint && <small id={`${id}-hint`}>{hint}</small>}
    </div>
  );
}

interface ActionProps extends Children {
  act: () => Promise<unknown>;
  done?: string;
  kind?: string;
  label?: string;
}

/** A button that shows that it is working, and reports a failure. */
export function Action({ act, done, kind, label, children }: ActionProps) {
  const [isBusy, setBusy] = useState(false);
  const click = () => {
    if (isBusy) return;
    setBusy(true);
    void act()
      .then(
        () => done && tell(done),
        (error) => tell("", Failure.from(error)),
      )
      .finally(() => {
        setBusy(false);
        noteChange();
      });
  };
  return (
    <button class={kind} aria-label={label} aria-busy={isBusy} onClick={click}>
      {children}
    </button>
  );
}

/** A button that takes files of the user's. */
export function Upload({
  take,
  many,
  children,
}: { take: (files: File[]) => Promise<unknown>; many?: boolean } & Children) {
  const input = useRef<HTMLInputElement>(null);
  const [isBusy, setBusy] = useState(false);
  const change = () => {
    const files = [...input.current!.files!];
    input.current!.value = "";
    setBusy(true);
    void take(files)
      .catch((error) => tell("", Failure.from(error)))
      .finally(() => {
        setBusy(false);
        noteChange();
      });
  };
  return (
    <>
      <input ref={input} type="file" hidden multiple={many} onChange={change} />
      <button aria-busy={isBusy} onClick={() => input.current!.click()}>
        {children}
      </button>
    </>
  );
}

function Dialog({ asked }: { asked: Question }) {
  const dialog = useRef<HTMLDialogElement>(null);
  // At once, or a quick key would go to the page behind.
  useLayoutEffect(() => dialog.current!.showModal(), [asked]);
  const close = () => question.value === asked && dialog.current?.close();
  const forget = () => question.value === asked && question.set(null);
  return (
    <dialog ref={dialog} aria-label={asked.title} onClose={forget}>
      <h2>{asked.title}</h2>
      <Form {...asked} act={(values) => asked.act(values).then(close)} cancel={close}>
        {asked.body}
      </Form>
    </dialog>
  );
}

export function Overlays() {
  const asked = useSignal(question);
  return (
    <>
      {asked && <Dialog key={asked} asked={asked} />}
      <div class="notices" aria-live="polite">
        {useSignal(notices).map((notice) =>
          notice.error ? (
            <Problem error={notice.error}>
              <button onClick={() => dismiss(notice)}>Dismiss</button>
            </Problem>
          ) : (
            <div class="notice">{printable(notice.text)}</div>
          ),
        )}
      </div>
    </>
  );
}
