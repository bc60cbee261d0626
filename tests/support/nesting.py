"""An emulated sandbox that has a /dev/kvm, QEMU, this source tree and what its tests need.

Installing or uploading is slow in an emulated guest. So all but the source is put on a volume
here, once, and that volume also keeps the bytecode and the templates from one run to the next.
"""

import contextlib
import hashlib
import io
import os
import re
import shutil
import sys
import tarfile
import time
import tomllib
from pathlib import Path

import trio

import qsbx
import qsbx_images
from qsbx._images import debian, tools
from qsbx._model.records import Volume
from qsbx._store import files, folders
from tests.support import homes

_ROOT = Path(__file__).parents[2]
_PROJECT = tomllib.loads((_ROOT / "pyproject.toml").read_text())
_PACKAGES = ["qemu-system-x86", "qemu-utils", "e2fsprogs", "bubblewrap"]
_CHECKERS = ("import-linter", "msgpack-types", "mypy", "ruff")
_SOURCES = (
    "pyproject.toml",
    "qsbx",
    "guest-agent",
    "images",
    "bench",
    "scripts",
    "tests",
    "deploy",
)
_VOLUME_SIZE = 32 << 30  # Sparse. Guests are admitted against their whole memory.
_PREFIX = "kvm-tests-"

_SET_UP = """
set -e
modprobe kvm halt_poll_ns=0  # Polling would starve the other guests of the one CPU.
modprobe -a kvm_amd overlay
chgrp 993 /dev/kvm && chmod 660 /dev/kvm
site=$(python3 -c 'import site; print(site.getsitepackages()[0])')
mkdir -p "$site" /kit/source
printf '%s\\n' /kit/python /kit/source /kit/source/guest-agent /kit/source/images \\
    /kit/source/bench >"$site/kit.pth"
mount -t overlay -o lowerdir=/usr:/kit/tools/usr overlay /usr
rm -rf /kit/cache/tmp
find /kit/source -type f ! -name '*.pyc' -delete
tar -C /kit/source -x
"""


# The mirror is part of what tells whether an image is up to date.
MIRROR = {name: os.environ[name] for name in {"QSBX_DEBIAN_MIRROR"} & os.environ.keys()}


@contextlib.asynccontextmanager
async def open_sandbox(home=homes.CACHED_HOME, image="base"):
    async with qsbx.open_host(home) as host:
        options = {"user": "root", "volumes": {"/kit": await _volume(host, home)}, "idle": None}
        _show(b"Starting the sandbox\n")
        shape = {"image": image, "accel": "tcg", "nested": True, "memory": "4G"}
        async with await host.create(**options, **shape) as sb:
            await sb.run(_SET_UP, stdin=_source(), check=True)
            yield sb


async def run(command):
    """Run `command` at the top of the source tree in there, and return its exit status."""
    env = {**MIRROR, "QSBX_TEST_CACHE": "/kit/cache", "PYTHONUNBUFFERED": "1"}
    async with open_sandbox() as sb:
        done = await sb.run(command, cwd="/kit/source", env=env, merge_stderr=True, on_stdout=_show)
        return done.exit_code


def _show(piece):
    sys.stdout.buffer.write(piece)
    sys.stdout.buffer.flush()


def _source():
    def wanted(member):
        return None if "__pycache__" in member.name else member

    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w", format=tarfile.GNU_FORMAT) as tar:
        for name in _SOURCES:
            tar.add(_ROOT / name, name, filter=wanted)
    return packed.getvalue()


def _requirements():
    project = _PROJECT["project"]
    listed = [*project["dependencies"], *project["optional-dependencies"]["dev"]]
    return [each for each in listed if re.split("[<>=~]", each)[0] not in _CHECKERS]


async def _volume(host, home):
    """Return the name of an up-to-date volume, having removed any other."""
    stock = [homes.CACHED_HOME / "images/base", *sorted(homes.CACHED_HOME.glob("runtimes/*"))]
    inputs = (_PACKAGES, _requirements(), [(f / folders.RECORD).read_bytes() for f in stock])
    name = _PREFIX + hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    present = {each.name for each in await host.volumes.list() if each.name.startswith(_PREFIX)}
    for stale in present - {name}:
        await host.volumes.remove(stale)
    if name not in present:
        _show(b"Making a volume with QEMU, the test tools and the image\n")
        work = homes.scratch(_PREFIX)
        try:
            await _gather(work / "tree", stock)
            await _publish(work / "tree", work / "volume", home / "volumes" / name)
        finally:
            shutil.rmtree(work)
    return name


async def _gather(tree, stock):
    home = tree / "cache/home"
    home.mkdir(0o700, parents=True)
    for folder in stock:
        shutil.copytree(folder, home / folder.relative_to(homes.CACHED_HOME), copy_function=os.link)
    await debian.extract(_PACKAGES, tree / "tools", lambda line: None)
    version = qsbx_images.RUNTIME_PYTHON.removeprefix("python")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
    await tools.run([*pip, f"--python-version={version}", "-t", tree / "python", *_requirements()])


async def _publish(tree, draft, place):
    draft.mkdir(0o700)
    files.write_new(disk := draft / "disk", size=_VOLUME_SIZE)
    mke2fs = ["mke2fs", "-q", "-t", "ext4", "-N", "100000", "-J", "size=64", "-d", tree, disk]
    await tools.run(["fakeroot", *mke2fs])
    layers = (await trio.to_thread.run_sync(files.seal, disk, "raw"),)
    volume = Volume(name=place.name, size=_VOLUME_SIZE, layers=layers, created_at=time.time())
    folders.Folder(draft).publish(volume, folders.Folder(place))
