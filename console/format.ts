export const NOTHING = "–";

/** Spells out the characters that could hide or reorder the text around them. */
export function printable(text: string): string {
  return text.replace(/[^\P{Cc}\n\t]|\p{Bidi_Control}|\p{Cs}/gu, (sign) => {
    return `\\u${sign.charCodeAt(0).toString(16).padStart(4, "0")}`;
  });
}

export function size(bytes: number | null | undefined): string {
  if (bytes == null) return NOTHING;
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  const value = bytes / 1024 ** power;
  return `${+value.toFixed(value < 10 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function span(seconds: number): string {
  const units = [
    [86400, "d"],
    [3600, "h"],
    [60, "min"],
  ] as const;
  const [length, unit] = units.find(([each]) => seconds >= 2 * each) ?? [1, "s"];
  return `${Math.round(seconds / length)} ${unit}`;
}

export function ago(time: number | null | undefined): string {
  return time == null ? "never" : `${span(Math.max(Date.now() / 1000 - time, 0))} ago`;
}

export function until(time: number | null | undefined): string {
  return time == null ? "never" : `in ${span(Math.max(time - Date.now() / 1000, 0))}`;
}

export function latency(seconds: number): string {
  return seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`;
}

export function percent(share: number | null | undefined): string {
  return share == null ? NOTHING : `${Math.round(share * 100)}%`;
}

export function count(number: number, one: string, many = `${one}s`): string {
  return `${number.toLocaleString()} ${number === 1 ? one : many}`;
}

export function fullName(thing: { name: string | null; tenant: string | null }): string {
  return thing.tenant ? `${thing.tenant}/${thing.name}` : (thing.name ?? "");
}
