"""Turning a build's raw log into a few steps, and keeping that log if the build fails."""

import collections
import contextlib
import re
from collections.abc import Iterator, Mapping

from .._model.errors import BuildError
from .._model.events import Emit, Progress
from .._store.home import Home
from .tools import Report

_MAX_LINES = 100_000  # Of the log. The first go.
_INSTALLING = "installing packages"

# Each step, and how the line that begins it starts.
OF_IMAGE = {
    "fetching the base system": "",
    "installing the base system": "I: extracting archives",
    "fetching packages": "I: installing remaining packages",
    _INSTALLING: "Fetched ",
    "packing the filesystem": "I: creating tarball",
}
OF_RUNTIME = {
    "fetching packages": "",
    "unpacking packages": "I: extracting archives",
    **{step: step for step in ("unpacking the kernel", "compiling Python's library")},
    "packing the runtime": "packing the runtime",
}
_PACKAGE = re.compile(r"(?:Unpacking|Setting up|Get:\d+ \S+ \S+ \S+) ([\w.+-]+)")


@contextlib.contextmanager
def following(home: Home, emit: Emit, task: str, steps: Mapping[str, str]) -> Iterator[Report]:
    """Yield the function that takes the build's lines."""
    log, titles, index, shown = collections.deque[str](maxlen=_MAX_LINES), list(steps), 0, ""
    named = [0] * len(titles)  # How many lines of each step were about a package.

    def report(line: str) -> None:
        nonlocal index, shown
        log.append(line)
        if titles[index + 1 :] and line.startswith(steps[titles[index + 1]]):
            index += 1
        package = f": {found[1]}" if (found := _PACKAGE.match(line)) else ""
        named[index] += bool(package)
        # Each package that one step fetches, the next unpacks and then sets up.
        due = 2 * named[index - 1] if titles[index] == _INSTALLING else 0
        fraction = (index + (min(named[index] / due, 1) if due else 0)) / len(titles)
        step = f"step {index + 1} of {len(titles)}, {titles[index]}"
        if package or not shown.startswith(step):
            emit(Progress(task=task, step=(shown := step + package), fraction=fraction))

    try:
        yield report
    except BuildError as error:
        with contextlib.suppress(OSError):
            if log:
                home.build_log.write_text("\n".join(log) + "\n")
                error.hint = "; ".join(filter(None, [error.hint, f"the log is {home.build_log}"]))
        raise
    finally:
        if shown:
            emit(Progress(task=task, step="", done=True))
