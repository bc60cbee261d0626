"""Running the first release, from the repository's history."""

import fcntl
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import trio

from qsbx_bench import store
from tests.support import homes

COMMIT = "191acbe"


def source():
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Tests run side by side.
        if not (folder := homes.CACHE / f"release-{COMMIT}").exists():
            draft, root = tempfile.mkdtemp(dir=homes.CACHE), Path(__file__).parents[2]
            archive = subprocess.run(
                ["git", "archive", COMMIT], cwd=root, capture_output=True, check=True
            )
            subprocess.run(["tar", "-x"], cwd=draft, input=archive.stdout, check=True)
            os.rename(draft, folder)
    return folder


async def run(program, home, *args):
    """Run a program on a home with the release as its qsbx, and return what it printed."""
    store.forget_recipes(Path(home))  # Or it would build its own `base`.
    folder = source()
    path = os.pathsep.join(str(folder / part) for part in (".", "guest-agent", "images"))
    argv = [sys.executable, "-Wignore", "-c", program, str(home), *map(str, args)]
    env = {**os.environ, "PYTHONPATH": path}
    return (await trio.run_process(argv, cwd=folder, env=env, capture_stdout=True)).stdout.decode()
