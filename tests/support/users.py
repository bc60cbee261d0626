"""Running commands as an ordinary user, whoever runs the tests."""

import json
import os
import subprocess
import sys
from pathlib import Path

from qsbx._images import initrd

from . import homes

NOBODY = 65534
ROOT = Path(__file__).parents[2]
_USUAL_SHAPES = [(1, memory, False, 10 << 30) for memory in (256, 1024)]


def stock(home):
    """Like `homes.stock`, but with copies, which can be given away without changing the cache."""

    def copy(source, target):
        if Path(source).is_file():
            subprocess.run(["cp", "-p", "--sparse=always", source, target], check=True)

    def is_usual(template):  # The cache keeps gigabytes of other shapes, and of earlier agents.
        record = json.loads((template / "record.json").read_text())
        hardware, disk = record["hardware"], record["disks"][0]
        shape = hardware["cpus"], hardware["memory"] >> 20, hardware.get("nested"), disk["size"]
        return shape in _USUAL_SHAPES and any(
            x.read_bytes().endswith(initrd.agent_part()) for x in template.glob("initrd-*")
        )

    return homes.stock(home, copy=copy, wanted=is_usual)


def ordinary(folder):
    """Return a prefix that runs a command without root. Its user is given `folder`."""
    if os.geteuid() != 0:
        return []
    subprocess.run(["chown", "-hR", f"{NOBODY}:{NOBODY}", folder], check=True)
    groups = os.stat("/dev/kvm").st_gid if os.path.exists("/dev/kvm") else NOBODY
    become = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", f"--groups={groups}"]
    return [*_opening(sys.base_prefix, sys.prefix, ROOT, folder), *become]


def _opening(*needed):
    """Return a prefix for a command whose user must reach paths that may be under /root."""
    paths = [Path(path).resolve() for path in needed]
    closed = {up for path in paths for up in path.parents if not up.stat().st_mode & 0o001}
    words = ["bwrap", "--dev-bind", "/", "/"]
    for folder in sorted(closed):
        words += ["--tmpfs", folder]
    for path in paths:
        words += ["--dir", path, "--bind", path, path]
    return words
