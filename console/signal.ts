import { useLayoutEffect, useState } from "preact/hooks";

/** A value that views follow. */
export class Signal<T> {
  readonly #listeners = new Set<(value: T) => void>();

  constructor(public value: T) {}

  set(value: T) {
    if (value === this.value) return;
    this.value = value;
    for (const listener of [...this.#listeners]) listener(value);
  }

  /** Returns the function that ends this. */
  listen(listener: (value: T) => void) {
    this.#listeners.add(listener);
    return () => void this.#listeners.delete(listener);
  }
}

export function useSignal<T>(signal: Signal<T>): T {
  const [, redraw] = useState({});
  const shown = signal.value;
  useLayoutEffect(() => {
    if (signal.value !== shown) redraw({});
    return signal.listen(() => redraw({}));
  }, [signal, shown]);
  return shown;
}

/** A page in the background holds no connection, since a browser has only six for a server. */
export const visible = new Signal(!document.hidden);
document.addEventListener("visibilitychange", () => visible.set(!document.hidden));

/** Waits for so long, or until `until` aborts or `signal` changes. */
export function rest<T>(milliseconds: number | null, until: AbortSignal, signal?: Signal<T>) {
  return new Promise<void>((resolve) => {
    const end = () => {
      clearTimeout(timer);
      stop?.();
      until.removeEventListener("abort", end);
      resolve();
    };
    const timer = milliseconds === null ? undefined : setTimeout(end, milliseconds);
    const stop = signal?.listen(end);
    until.addEventListener("abort", end);
    if (until.aborted) end();
  });
}
