"""Take the README's picture of the console, on real guests. `make test-slow` installs its needs.

With a folder, write a picture of every view there instead: wide and light, and narrow and dark.
"""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(ROOT := Path(__file__).parents[1]))

from tests.console.conftest import enter, open_site, press, screen
from tests.console.test_guards import TABS, VIEWS
from tests.support import homes

WORK = """
import random, time
held = []
while True:
    held = [*held[-random.randrange(1, 40):], bytearray(3 << 20)]
    print("compiled module", sum(range(random.randrange(10**6))) % 997, flush=True)
    time.sleep(random.random())
"""


def populate(site: Any) -> None:
    site.host.volumes.create("cache", size="1G")
    site.host.tokens.create("ci", tenant="research", max_sandboxes=20, max_memory="64G")
    labels = {"task": "fix-login", "model": "large"}
    sb = site.create("agent-7", labels=labels, allow=["example.com"], ttl="8h", memory="512M")
    sb.files.write("build.py", WORK)
    sb.files.write("src/app.py", "print('hello')\n")
    sb.run("curl -s http://downloads.test/")
    sb.expose(8000)
    ready = sb.checkpoint("tests-pass")
    site.host.create(name="retry", checkpoint=ready.id, persistent=True).sleep()
    sb.fork(name="agent-7-b")[0].sleep()
    site.create("docs", labels={"task": "docs"}, volumes={"/cache": "cache"}).pause()
    sb.spawn("python3 build.py", name="build")


def watch(site: Any, page: Any, seconds: int) -> None:
    for _ in range(3):
        site.host.get("agent-7").sleep()
        site.host.get("agent-7").wake()
        page.wait_for_timeout(2500)
    page.wait_for_timeout(seconds * 1000)


def every_view(site: Any, folder: Path) -> None:
    job = site.host.get("agent-7").processes()[0].id
    tabs = [*TABS, f"jobs?job={job}", "files?path=/workspace/build.py"]
    for name, width, scheme in (("wide", 1280, "light"), ("narrow", 390, "dark")):
        page = site.page(viewport={"width": width, "height": 720}, color_scheme=scheme)
        for number, path in enumerate([*VIEWS, *(f"/sandboxes/agent-7/{tab}" for tab in tabs)]):
            page.goto(f"{site.url}/#{path}")
            if path.endswith("terminal"):
                screen(page).get_by_text("$").first.wait_for()
                enter(page, "ls --color -l")
            page.wait_for_timeout(5000 if path.endswith(("overview", "sandboxes")) else 1500)
            page.screenshot(path=folder / f"{name}-{number:02}.png")
        press(page, "Destroy")
        page.screenshot(path=folder / f"{name}-question.png")
        page.keyboard.press("Escape")
        press(page, "Sign out")
        page.get_by_label("Token").wait_for()
        page.screenshot(path=folder / f"{name}-sign-in.png")


def main() -> None:
    os.environ.pop("QSBX_STORE", None)
    with open_site(homes.stock((scratch := homes.scratch()) / "home")) as site:
        populate(site)
        if sys.argv[1:]:
            every_view(site, Path(sys.argv[1]))
        else:
            page = site.page("/sandboxes/agent-7", viewport={"width": 1280, "height": 760})
            watch(site, page, 55)
            page.screenshot(path=ROOT / "docs/console.png")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
