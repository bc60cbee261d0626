"""Measure how smooth the console is, with 1,000 sandboxes and with 100 MB in a terminal.

`make test-slow` installs its needs. Run it with nothing else running.
"""

import shutil
import statistics
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.console.conftest import enter, open_site, press, screen
from tests.support import homes, records

SANDBOXES, OUTPUT_MB = 1000, 100

WATCH = """() => {
  window.gaps = [];
  let last = performance.now();
  const note = (now) => { gaps.push(now - last); last = now; requestAnimationFrame(note); };
  requestAnimationFrame(note);
}"""


def report(page: Any, what: str) -> None:
    gaps = sorted(page.evaluate("gaps.splice(0)"))
    p99, heap = gaps[len(gaps) * 99 // 100], page.evaluate("performance.memory.usedJSHeapSize")
    frames = f"median {statistics.median(gaps):.0f}, p99 {p99:.0f}, longest {gaps[-1]:.0f} ms"
    print(f"{what}: frames {frames}; heap {heap >> 20} MiB")


def measure_list(site: Any) -> None:
    page, began = site.page("/images"), time.monotonic()
    page.get_by_role("link", name="Sandboxes").click()
    page.get_by_text(f"{SANDBOXES:,} items").wait_for()
    print(f"the list showed after {time.monotonic() - began:.2f} s")
    page.evaluate(WATCH)
    for _ in range(5):
        page.get_by_label("Search").press_sequentially("box-12", delay=150)
        page.get_by_label("Search").clear()
        page.get_by_label("Select all that match").click()
        for _ in range(5):
            page.mouse.wheel(0, 500)
            press(page, "Next")
    report(page, "searching, selecting and paging")
    page.close()


def measure_terminal(site: Any) -> None:
    site.create()
    page = site.page("/sandboxes/web/terminal")
    screen(page).get_by_text("$").first.wait_for()
    page.evaluate(WATCH)
    began = time.monotonic()
    enter(page, f"yes $(seq -s, 32) | head -c {OUTPUT_MB}MB; echo; echo done$((6 * 7))")
    screen(page).get_by_text("done42").wait_for(timeout=1_800_000)
    report(page, f"{OUTPUT_MB} MB of output in {time.monotonic() - began:.0f} s")


def main() -> None:
    home = homes.stock((scratch := homes.scratch()) / "home")
    for part in ("sandboxes", "names"):
        (home / part).mkdir()
    for number in range(SANDBOXES):
        labels = {"task": str(number), "team": "red"}
        records.plant(
            home, id=f"{number:016x}", name=f"box-{number}", labels=labels, expires_at=None
        )
    with open_site(home) as site:
        measure_list(site)
        measure_terminal(site)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
