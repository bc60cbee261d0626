// What all views are made of.
import type { ComponentChildren } from "preact";
import { useEffect } from "preact/hooks";

import type { Failure } from "../api";
import { ago, NOTHING, printable } from "../format";
import type { Load } from "../load";

export interface Children {
  children?: ComponentChildren;
}

export function Heading({
  title,
  beside,
  children,
}: { title: string; beside?: ComponentChildren } & Children) {
  useEffect(() => void (document.title = `${title} · qsbx`), [title]);
  return (
    <header class="heading">
      <h1>{title}</h1>
      {beside}
      <div class="row actions">{children}</div>
    </header>
  );
}

export function Card({
  title,
  actions,
  children,
}: { title: string; actions?: ComponentChildren } & Children) {
  return (
    <section class="card" aria-label={title}>
      <header>
        <h2>{title}</h2>
        <div class="row actions">{actions}</div>
      </header>
      {children}
    </section>
  );
}

export function Empty({ title, children }: { title: string } & Children) {
  return (
    <div class="empty">
      <strong>{title}</strong>
      {children && <div>{children}</div>}
    </div>
  );
}

export function Problem({
  error,
  children,
}: { error: Pick<Failure, "message" | "hint"> } & Children) {
  return (
    <div class="problem" role="alert">
      <div>
        <p>{printable(error.message)}</p>
        {error.hint && <p class="dim">{printable(error.hint)}</p>}
      </div>
      {children}
    </div>
  );
}

export function Loading() {
  return (
    <div class="empty loading" role="status">
      Loading…
    </div>
  );
}

export function Loaded<T>({
  load,
  children,
}: {
  load: Load<T>;
  children: (data: T) => ComponentChildren;
}) {
  return (
    <>
      {load.error && (
        <Problem error={load.error}>
          <button onClick={load.retry}>Try again</button>
        </Problem>
      )}
      {load.data === undefined ? !load.error && <Loading /> : <>{children(load.data)}</>}
    </>
  );
}

export function Badge({ kind, children }: { kind: string } & Children) {
  return <span class={`badge ${kind}`}>{children ?? kind}</span>;
}

export function Chips({ texts }: { texts: string[] }) {
  return (
    <span class="chips">
      {texts.map((text) => (
        <span class="chip" title={printable(text)}>
          {printable(text)}
        </span>
      ))}
    </span>
  );
}

export function When({ time }: { time: number }) {
  return (
    <time class="whole" title={new Date(time * 1000).toLocaleString()}>
      {ago(time)}
    </time>
  );
}

/** Those that have no value are left out. */
export function Facts({ facts }: { facts: Record<string, ComponentChildren> }) {
  return (
    <dl class="facts">
      {Object.entries(facts).map(([name, value]) =>
        value ? (
          <>
            <dt>{name}</dt>
            <dd>{typeof value === "string" ? printable(value) : value}</dd>
          </>
        ) : null,
      )}
    </dl>
  );
}

interface Gauge {
  title: string;
  used: number;
  of: number | null;
  show?: (value: number) => string;
}

export function Meter({ title, used, of, show = String }: Gauge) {
  return (
    <section class="card meter" aria-label={title}>
      <h2>{title}</h2>
      <p>
        <strong>{show(used)}</strong>{" "}
        <span class="dim">{of === null ? "no limit" : `of ${show(of)}`}</span>
      </p>
      {of !== null && <progress aria-label={title} value={used} max={of} />}
    </section>
  );
}

export interface Column<T> {
  title: ComponentChildren;
  cell: (row: T) => ComponentChildren;
  /** Of "number", "wide" for one that narrow screens leave out, "fill" and "end". */
  kind?: string;
}

interface Rows<T> {
  rows: T[];
  id: (row: T) => string;
  columns: (Column<T> | false)[];
  empty?: ComponentChildren;
}

export function Table<T>({ rows, id, columns, empty }: Rows<T>) {
  if (!rows.length) return <>{empty}</>;
  const shown = columns.filter((column) => column !== false);
  const text = (value: ComponentChildren) =>
    typeof value === "string" ? printable(value) : (value ?? NOTHING);
  return (
    <div class="table">
      <table>
        <thead>
          <tr>
            {shown.map((column) => (
              <th class={column.kind} scope="col">
                {column.title}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.map((row) => (
            <tr key={id(row)}>
              {shown.map((column) => (
                <td class={column.kind}>{text(column.cell(row))}</td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}
