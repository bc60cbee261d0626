import { count } from "../format";
import { route, setQuery } from "../route";

const PAGE = 50;

/** Returns the part of `items` that the address asks for, and the buttons for the others. */
export function paged<T>(items: T[]) {
  const last = Math.max(Math.ceil(items.length / PAGE), 1);
  const page = Math.min(Math.max(parseInt(route.value.query.get("page") ?? "") || 1, 1), last);
  const pager = last > 1 && (
    <nav class="row pager" aria-label="Pages">
      <span class="dim">
        Page {page} of {last}, {count(items.length, "item")}
      </span>
      <button disabled={page === 1} onClick={() => setQuery({ page: page - 1 })}>
        Previous
      </button>
      <button disabled={page === last} onClick={() => setQuery({ page: page + 1 })}>
        Next
      </button>
    </nav>
  );
  return { shown: items.slice((page - 1) * PAGE, page * PAGE), pager };
}
