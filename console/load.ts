// Keeping what a view shows up to date.
import { useEffect, useRef, useState } from "preact/hooks";

import { all, call, changes, Failure, lines, noteChange, type Query, type Schemas } from "./api";
import { rest, useSignal, visible } from "./signal";

const RETRY_MS = 1500;
const FINAL = [400, 401, 403, 404, 410];
const LEAST_GAP_MS = 300;

/** After a failure that may pass, `data` is still the last that came. */
export interface Load<T> {
  data?: T;
  error?: Failure;
  retry: () => void;
}

/**
 * Loads now, when `key` changes, and once the server is back.
 * With `every` it also loads at that interval and at each change. So that must not wake a guest.
 */
export function useLoad<T>(
  key: string,
  load: (signal: AbortSignal) => Promise<T>,
  every: number | null,
): Load<T> {
  const [state, setState] = useState<{ key: string; data?: T; error?: Failure }>({ key });
  const [tries, setTries] = useState(0);
  const latest = useRef(load);
  latest.current = load;
  useEffect(() => {
    const control = new AbortController();
    const { signal } = control;
    const keepLoading = async () => {
      while (!signal.aborted) {
        const [seen, began] = [changes.value, performance.now()];
        let wait = every;
        try {
          const data = await latest.current(signal);
          if (!signal.aborted) setState({ key, data });
        } catch (caught) {
          if (signal.aborted) return;
          const error = Failure.from(caught);
          if (error.status === 0) wait = RETRY_MS;
          else if (FINAL.includes(error.status)) wait = null;
          setState((old) => {
            const data = old.key === key && wait !== null ? old.data : undefined;
            return { key, data, error: data && error.status === 0 ? undefined : error };
          });
        }
        if (wait === null) return;
        // A slow answer is asked for less often.
        await rest(Math.max(LEAST_GAP_MS, 2 * (performance.now() - began)), signal);
        if (seen === changes.value) await rest(wait - LEAST_GAP_MS, signal, changes);
        if (!visible.value) await rest(null, signal, visible);
      }
    };
    void keepLoading();
    return () => control.abort();
  }, [key, every, tries]);
  return { ...(state.key === key ? state : {}), retry: () => setTries((count) => count + 1) };
}

export function useOne<T>(path: string, every: number | null, query: Query = {}) {
  const key = JSON.stringify([path, query]);
  return useLoad(key, (signal) => call<T>("GET", path, { query, signal }), every);
}

export function useAll<T>(path: string, every: number | null, query: Query = {}) {
  const key = JSON.stringify([path, query]);
  return useLoad(key, (signal) => all<T>(path, { query, signal }), every);
}

/** Follows the server's events, and has views load again when a sandbox's state changes. */
export function useEvents(take?: (event: Schemas["Event"]) => void) {
  const isVisible = useSignal(visible);
  const latest = useRef(take);
  latest.current = take;
  useEffect(() => {
    const control = new AbortController();
    const { signal } = control;
    const follow = async () => {
      for await (const event of lines<Schemas["Event"]>("/events", { signal })) {
        if (event.type === "StateChanged") noteChange();
        latest.current?.(event);
      }
    };
    const keepFollowing = async () => {
      while (!signal.aborted) {
        await follow().catch(() => {}); // The view's own loads report what is wrong.
        await rest(RETRY_MS, signal);
      }
    };
    if (isVisible) void keepFollowing();
    return () => control.abort();
  }, [isVisible]);
}
