"""The initramfs: a small part built with the runtime, and the agent's source appended to it."""

import functools
import re
import stat
from collections.abc import Iterable
from importlib import resources
from pathlib import Path

import qsbx_images

from .._model.names import new_id
from .._store import files

Entry = tuple[str, int, bytes]

_FOLDER, _PROGRAM, _DATA = stat.S_IFDIR | 0o755, stat.S_IFREG | 0o755, stat.S_IFREG | 0o644
# The header of an archive that starts with /init.
_AGENT_START = re.compile(rb"07070100000001[0-9a-f]{96}init\0")


def boot_part(busybox: bytes, modules: list[tuple[str, bytes]]) -> bytes:
    """Return an archive of busybox, and of kernel modules named so that they load in order."""
    return _cpio(
        [
            *((name, _FOLDER, b"") for name in ("bin", "dev", "modules", "runtime")),
            ("bin/busybox", _PROGRAM, busybox),
            *((f"modules/{n:02}-{name}", _DATA, data) for n, (name, data) in enumerate(modules)),
        ]
    )


@functools.cache
def agent_part() -> bytes:
    """Return an archive of /init and the agent, which depends on their source alone."""
    sources = sorted(resources.files("qsbx_agent").iterdir(), key=lambda file: file.name)
    return _cpio(
        [
            ("init", _PROGRAM, qsbx_images.read("init.sh").encode()),
            ("qsbx_agent", _FOLDER, b""),
            *(
                (f"qsbx_agent/{file.name}", _DATA, file.read_bytes())
                for file in sources
                if file.name.endswith((".py", ".bash"))
            ),
        ]
    )


def with_agent(folder: Path, initrd: str) -> str:
    """Copy `initrd` within `folder`, with this release's agent in it, and return the new name."""
    data = (folder / initrd).read_bytes()
    if data.endswith(agent_part()):
        return initrd
    old_agent = _AGENT_START.search(data)
    boot = data[: old_agent.start()] if old_agent else data
    files.write_new(pending := folder / f"new-{new_id()}", boot + agent_part())
    return files.seal(pending, "initrd")


def _cpio(entries: Iterable[Entry]) -> bytes:
    archive = bytearray()
    for inode, (name, mode, data) in enumerate([*entries, ("TRAILER!!!", 0, b"")], start=1):
        fields = (inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
        header = "070701" + "".join(f"{field:08x}" for field in fields) + name + "\0"
        for part in (header.encode(), data):
            archive += part
            archive += bytes(-len(archive) % 4)
    return bytes(archive)
