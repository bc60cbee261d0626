// A view's address is in the fragment, which no server or proxy sees.
import { type Query, search } from "./api";
import { Signal } from "./signal";

function read() {
  const url = new URL(`http://console.test/${location.hash.replace(/^#?\/*/, "")}`);
  return { steps: url.pathname.split("/").filter(Boolean), query: url.searchParams };
}

export const route = new Signal(read());
addEventListener("hashchange", () => route.set(read()));

export function link(path: string, query: Query = {}): string {
  return `#${path}${search(query)}`;
}

export function go(path: string, query: Query = {}) {
  location.hash = link(path, query);
}

/** Goes there, and leaves no step in the browser's history. */
export function replace(path: string, query: Query = {}) {
  history.replaceState(null, "", link(path, query));
  route.set(read());
}

export function setQuery(changed: Query) {
  const { steps, query } = route.value;
  replace(`/${steps.join("/")}`, { ...Object.fromEntries(query), ...changed });
}
