"""Homes for tests: each is new, and shares images and templates with one cache by hard links."""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path

CACHE = Path(os.environ.get("QSBX_TEST_CACHE", Path(__file__).parents[2] / ".cache")).absolute()
CACHED_HOME = CACHE / "home"


def scratch(prefix="test-"):
    """Return a new folder on the cache's filesystem."""
    (CACHE / "tmp").mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=prefix, dir=CACHE / "tmp"))


def stock(home, *, copy=os.link, wanted=lambda template: True):
    """Give a home the cached images and templates."""
    home.mkdir(0o700, parents=True, exist_ok=True)
    for part in ("images", "runtimes", "templates"):
        (home / part).mkdir(0o700, exist_ok=True)
        for folder in (CACHED_HOME / part).iterdir():
            if part != "templates" or wanted(folder):
                shutil.copytree(folder, home / part / folder.name, copy_function=copy)
    return home


def keep_templates(home):
    """Move templates that a test booted into the cache, so that no other test boots them again.

    Those of a test's own images stay, since they would turn up in homes that lack the image.
    """
    for folder in (home / "templates").glob("*"):
        with contextlib.suppress(OSError, ValueError):  # A test may have damaged it.
            if json.loads((folder / "record.json").read_text())["image"] in ("base", ""):
                folder.rename(CACHED_HOME / "templates" / folder.name)


def staged(home):
    """Return what is in the folders of a home's owners, but for their sockets and standbys."""

    def is_standby(path):  # Its folder has only what QEMU boots from.
        kinds = {file.name.partition("-")[0] for file in path.glob("*-*")}
        return kinds == {"kernel", "initrd", "raw"}

    return [path for path in home.glob("owners/*/*") if not (path.is_socket() or is_standby(path))]


def leftovers(home):
    """Return what a closed host must not leave, when it had no persistent sandbox."""
    parts = ("sandboxes", "trash", "owners", "names", "labels/*")
    return [path for part in parts for path in home.glob(f"{part}/*")]
