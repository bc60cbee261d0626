// What sandboxes use, as this page has seen it. Measuring never wakes one.
import { at, call, type Schemas } from "../api";

const LIST_EVERY_MS = 2500;
const MAX_SAMPLES = 150;
const MAX_SANDBOXES = 200;

export interface Sample {
  stats: Schemas["Stats"];
  /** In CPUs, since the sample before. */
  cpu: number | null;
}

export interface History {
  measuredAt: number;
  samples: Sample[];
  wakes: { at: number; seconds: number }[];
}

const histories = new Map<string, History>();

export const latestOf = (id: string) => histories.get(id)?.samples.at(-1);

export const isDue = ({ id }: { id: string }) =>
  performance.now() - (histories.get(id)?.measuredAt ?? -Infinity) > LIST_EVERY_MS;

export async function measure(id: string, signal: AbortSignal): Promise<History> {
  const stats = await call<Schemas["Stats"]>("GET", at`/sandboxes/${id}/stats`, { signal });
  const { samples, wakes } = histories.get(id) ?? { samples: [], wakes: [] };
  const last = samples.at(-1)?.stats;
  const used = (stats.cpu_seconds ?? NaN) - (last?.cpu_seconds ?? NaN);
  const cpu = last && used >= 0 && stats.at > last.at ? used / (stats.at - last.at) : null;
  const woke = stats.woke_at && stats.woke_at !== wakes.at(-1)?.at;
  const history = {
    measuredAt: performance.now(),
    samples: [...samples, { stats, cpu }].slice(-MAX_SAMPLES),
    wakes: woke
      ? [...wakes, { at: stats.woke_at!, seconds: stats.wake_seconds ?? 0 }].slice(-20)
      : wakes,
  };
  histories.delete(id);
  histories.set(id, history);
  if (histories.size > MAX_SANDBOXES) histories.delete(histories.keys().next().value!);
  return history;
}
