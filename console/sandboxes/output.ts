// Joining a process in the guest to a terminal in the page.
import type { Terminal } from "@xterm/xterm";

import { call, Failure, lines, type Schemas } from "../api";
import { rest, visible } from "../signal";

const RETRY_MS = 1000;
const MAX_UNDRAWN = 512 << 10;
const FULL_READ = 64 << 10;
const MAX_READS = 64; // Of old output, since a process may write faster than they come.

type Line = Schemas["Printed"] | Schemas["Lost"] | Schemas["Ended"];

function decode(text: string): Uint8Array {
  const plain = atob(text);
  const bytes = new Uint8Array(plain.length);
  for (let index = 0; index < plain.length; index++) bytes[index] = plain.charCodeAt(index);
  return bytes;
}

export class Attachment {
  readonly #offsets = { stdout: 0, stderr: 0 };
  #isReplaying = true;
  #unsent: number[] = [];
  #isSending = false;
  #undrawn = 0;

  /** `path` is the process's. `report` is told what is wrong, and with null that nothing is. */
  constructor(
    private readonly terminal: Terminal,
    private readonly path: string,
    private readonly signal: AbortSignal,
    private readonly report: (problem: Failure | null) => void,
  ) {}

  takeInput() {
    const { terminal } = this;
    // What the terminal answers to old queries is no input.
    const isAnswer = (text: string) => this.#isReplaying && text.startsWith("\x1b");
    terminal.onData((text) => isAnswer(text) || this.#send(new TextEncoder().encode(text)));
    terminal.onBinary((text) => this.#send(Uint8Array.from(text, (sign) => sign.charCodeAt(0))));
    terminal.onResize(() => this.#resize());
    this.#resize();
    terminal.focus();
  }

  /** Shows its output until it ends, across breaks in the connection. */
  async follow(): Promise<Schemas["Exit"] | null> {
    while (!this.signal.aborted) {
      if (!visible.value) await rest(null, this.signal, visible);
      const hidden = new AbortController();
      const stop = visible.listen(() => hidden.abort());
      const signal = AbortSignal.any([this.signal, hidden.signal]);
      try {
        await this.#catchUp(signal);
        this.report(null);
        const exit = await this.#stream(signal);
        if (exit) return exit;
      } catch (caught) {
        const error = Failure.from(caught);
        if (signal.aborted) continue;
        if (error.status !== 0 && !["HostUnreachable", "OutcomeUnknown"].includes(error.type))
          throw error;
        this.report(error);
        await rest(RETRY_MS, signal);
      } finally {
        stop();
      }
    }
    return null;
  }

  async #catchUp(signal: AbortSignal) {
    this.#isReplaying = true;
    for (const stream of ["stdout", "stderr"] as const) {
      for (let reads = 0; reads < MAX_READS; reads++) {
        const query = { stream, offset: this.#offsets[stream], encoding: "base64" };
        const read = await call<Schemas["ProcessOutput"]>("GET", `${this.path}/output`, {
          query,
          signal,
        });
        if (read.lost)
          this.terminal.write("\r\n\x1b[2m[earlier output is no longer kept]\x1b[0m\r\n");
        await new Promise<void>((resolve) => this.terminal.write(decode(read.data), resolve));
        this.#offsets[stream] = read.next_offset;
        if (read.data.length < FULL_READ) break;
      }
    }
    this.#isReplaying = false;
  }

  /** Returns null if output was lost, which only a read can measure. */
  async #stream(signal: AbortSignal) {
    const query = {
      offset: this.#offsets.stdout,
      stderr_offset: this.#offsets.stderr,
      encoding: "base64",
    };
    for await (const line of lines<Line>(`${this.path}/stream`, { query, signal })) {
      if ("exit" in line) return line.exit;
      if ("lost" in line) return null;
      const bytes = decode(line.data);
      this.#offsets[line.stream] += bytes.length;
      this.#undrawn += bytes.length;
      const drawn = new Promise<void>((resolve) => this.terminal.write(bytes, resolve));
      void drawn.then(() => (this.#undrawn -= bytes.length));
      if (this.#undrawn > MAX_UNDRAWN) await drawn;
    }
    return null;
  }

  #resize() {
    const json = { rows: this.terminal.rows, columns: this.terminal.cols };
    call("PUT", `${this.path}/size`, { json, signal: this.signal }).catch(() => {}); // `follow` reports.
  }

  /** One request at a time keeps the keys in order. Those that fail are not sent again later. */
  #send(bytes: Uint8Array) {
    for (const byte of bytes) this.#unsent.push(byte);
    if (this.#isSending) return;
    const flush = async () => {
      while (this.#unsent.length) {
        await call("POST", `${this.path}/stdin`, { body: Uint8Array.from(this.#unsent.splice(0)) });
        this.report(null);
      }
    };
    this.#isSending = true;
    flush()
      .catch((error) => {
        this.#unsent = [];
        this.report(Failure.from(error));
      })
      .finally(() => (this.#isSending = false));
  }
}
