"""The floor's files and command line, taken from a sandbox so that they are qsbx's own.

This is the one module of the benchmark that reaches below the public API.
"""

import json
import os
import shutil
import stat
from importlib import resources
from pathlib import Path

import trio

import qsbx
from qsbx._model.records import Manifest
from qsbx._qemu import command, probe
from qsbx._store.folders import Folder


class Files:
    """A copy of a sleeping sandbox, with empty memory and the echo in place of the agent.

    It is inside that sandbox's folder, so whatever removes the sandbox removes this too.
    """

    def __init__(self, sandbox: Path) -> None:
        manifest = Folder(sandbox).read(Manifest)
        if manifest is None or manifest.memory is None:
            raise qsbx.StorageError(f"{sandbox} does not hold a sleeping sandbox")
        self._manifest, self._memory = manifest, manifest.memory
        self._qemu = trio.from_thread.run(probe.find)
        (folder := sandbox / "floor").mkdir(0o700)
        (workdir := folder / "cwd").mkdir(0o700)
        self.folder = workdir
        for name in set(manifest.files()):
            if name == manifest.memory:
                (folder / name).touch(0o600)
                os.truncate(folder / name, manifest.hardware.memory)
            elif name == manifest.hardware.initrd:
                (folder / name).write_bytes(_padded((sandbox / name).read_bytes()) + _echo_part())
            elif name in manifest.own_files():
                shutil.copyfile(sandbox / name, folder / name)
            else:
                os.link(sandbox / name, folder / name)

    def argv(
        self, qmp_fd: int, channel_fd: int, bulk_fd: int, console_fd: int, *, incoming: bool
    ) -> list[str]:
        """Return a sandbox's command line, but with its disk on it, and RAM that is a file's."""
        fds = command.Descriptors(qmp=qmp_fd, channel=channel_fd, bulk=bulk_fd, console=console_fd)
        hardware, layers = self._manifest.hardware, self._manifest.disks[0].layers
        words = command.arguments(hardware, fds, qemu=self._qemu.release, incoming=incoming)
        ram = f"memory-backend-file,id=ram,size={hardware.memory},mem-path=../{self._memory}"
        words[words.index("-object") + 1] = f"{ram},share=on"
        for backing, layer in zip((None, *layers), layers, strict=False):
            node = command.layer_node(0, layer, backing, f"../{layer}", top=layer == layers[-1])
            words += ["-blockdev", json.dumps(node)]
        drive = f"drive={command.node_name(0, layers[-1])}"
        return [self._qemu.path, *(word.replace("drive=empty0", drive) for word in words)]


def _echo_part() -> bytes:
    """Return a cpio archive that replaces the program which the initramfs hands over to."""
    echo = (resources.files(__package__) / "echo.py").read_bytes()
    return _entry("qsbx_agent/boot.py", echo) + _entry("TRAILER!!!", b"")


def _entry(name: str, data: bytes) -> bytes:
    fields = (0, stat.S_IFREG | 0o644, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
    header = "070701" + "".join(f"{field:08x}" for field in fields) + name + "\0"
    return _padded(header.encode()) + _padded(data)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)
