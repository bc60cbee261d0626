// Calls to /v1. The session is a bearer's secret and no cookie, so no other origin can act with it.
import type { components } from "./schema";
import { Signal } from "./signal";

export type Schemas = components["schemas"];
export type Sandbox = Schemas["SandboxInfo"];

const KEY = "qsbx.session";

export const session = new Signal(localStorage.getItem(KEY));
export const online = new Signal(true);
/** Counts the changes that views should load again for. */
export const changes = new Signal(0);

addEventListener("storage", () => session.set(localStorage.getItem(KEY)));

export function keepSession(secret: string | null) {
  if (secret === null) localStorage.removeItem(KEY);
  else localStorage.setItem(KEY, secret);
  session.set(secret);
}

export function noteChange() {
  changes.set(changes.value + 1);
}

export class Failure extends Error {
  /** A `status` of 0 means that no answer came. */
  constructor(
    readonly status: number,
    readonly type: string,
    message: string,
    readonly hint = "",
  ) {
    super(message);
  }

  static from(error: unknown): Failure {
    if (error instanceof Failure) return error;
    return new Failure(-1, "Error", error instanceof Error ? error.message : String(error));
  }
}

/** For `catch`: turns "there is no such thing" into null. */
export const absent = (error: Failure) => (error.status === 404 ? null : Promise.reject(error));

type Value = string | number | boolean | null | undefined;
export type Query = Record<string, Value | string[]>;

export function search(query: Query): string {
  const pairs = Object.entries(query).flatMap(([name, value]) =>
    [value].flat().flatMap((each) => (each == null || each === "" ? [] : [[name, String(each)]])),
  );
  return pairs.length ? `?${new URLSearchParams(pairs).toString()}` : "";
}

/** Builds a path in which each value is one step. */
export function at(parts: TemplateStringsArray, ...values: (string | number)[]): string {
  return String.raw(parts, ...values.map((each) => encodeURIComponent(each)));
}

interface Options {
  query?: Query;
  json?: unknown;
  body?: BodyInit;
  signal?: AbortSignal;
  secret?: string;
}

const cutOff = () => new Failure(0, "Offline", "The server does not answer");

export async function request(method: string, path: string, options: Options = {}) {
  const secret = options.secret ?? session.value;
  const headers = new Headers({ Authorization: `Bearer ${secret}` });
  if (options.json !== undefined) headers.set("Content-Type", "application/json");
  const body = options.json === undefined ? options.body : JSON.stringify(options.json);
  const url = `/v1${path}${search(options.query ?? {})}`;
  const init = { method, headers, body, signal: options.signal, cache: "no-store" } as const;
  const reply = await fetch(url, init).catch(() => null);
  options.signal?.throwIfAborted();
  // A proxy in front of a server that is down answers in words of its own.
  const isOurs = reply && (reply.ok || reply.headers.get("Content-Type") === "application/json");
  online.set(Boolean(isOurs || (reply && reply.status < 500)));
  if (!reply || !online.value) throw cutOff();
  if (reply.ok) return reply;
  if (!isOurs) throw new Failure(reply.status, "Error", `A proxy answered ${reply.status}`);
  if (reply.status === 401 && secret === session.value) keepSession(null);
  const { error } = (await reply.json()) as Schemas["Failure"];
  throw new Failure(reply.status, error.type, error.message, error.hint);
}

export async function call<T>(method: string, path: string, options: Options = {}): Promise<T> {
  const reply = await request(method, path, options);
  const text = await reply.text().catch(() => Promise.reject(cutOff()));
  return (text ? JSON.parse(text) : undefined) as T;
}

export async function all<T>(path: string, options: Options = {}): Promise<T[]> {
  const items: T[] = [];
  let cursor: string | null = null;
  do {
    const query: Query = { ...options.query, limit: 1000, cursor };
    const page = await call<{ items: T[]; next: string | null }>("GET", path, {
      ...options,
      query,
    });
    items.push(...page.items);
    cursor = page.next;
  } while (cursor);
  return items;
}

/** Yields a stream's lines. It reads no faster than they are taken. */
export async function* lines<T>(path: string, options: Options): AsyncGenerator<T> {
  const reply = await request("GET", path, options);
  const reader = reply.body!.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let rest = ""; ;) {
      const { done, value } = await reader.read().catch(() => Promise.reject(cutOff()));
      if (done) return;
      const whole = (rest + value).split("\n");
      rest = whole.pop()!;
      for (const line of whole.filter(Boolean)) {
        const item = JSON.parse(line) as Partial<Schemas["Failure"]>;
        if (item.error)
          throw new Failure(409, item.error.type, item.error.message, item.error.hint);
        yield item as T;
      }
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}

/** Runs `job` for each item, a few at a time. */
export async function fewAtOnce<T>(items: T[], job: (item: T) => Promise<unknown>) {
  const waiting = items.values();
  const work = async () => {
    for (const item of waiting) await job(item);
  };
  await Promise.all([work(), work(), work()]);
}
