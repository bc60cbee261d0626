"""The guest as a whole: its clock, randomness, identity, defaults and disks."""

import contextlib
import fcntl
import os
import re
import signal
import socket
import struct
import time
from collections.abc import Iterator
from typing import Any

from . import cgroups, container, disks, init, launch, linux, trust, users
from .calls import Call, Refusal
from .cgroups import Cgroups
from .launch import Defaults
from .loop import Loop
from .workers import Workers

_RNDADDENTROPY, _RNDRESEEDCRNG = 0x40085203, 0x5207
_TERM_SECONDS = 2.0


class System:
    """`image` has what the host has said of the image's configuration."""

    def __init__(self, loop: Loop, groups: Cgroups, gate: init.Gate | None) -> None:
        self.has_init = gate is not None
        self.image: dict[str, Any] = {"healthcheck": None}
        self.watching_seconds = 0.0
        self._gate = gate
        self._loop = loop
        # A thread each, so that these keep their order, and no stuck file request holds them up.
        self._configuring, self._flushing = Workers(loop, 1), Workers(loop, 1)
        self._cgroups = groups
        self._random = os.open("/dev/random", os.O_WRONLY)
        self._root = os.open("/proc/1/root", os.O_PATH)
        self._sizes: dict[int, int] = {}
        self._writable_volumes: dict[int, str] = {}
        self._frozen: list[int] = []
        self._may_be_frozen = False
        self._inherited_seconds = 0.0
        self.defaults = Defaults("root", b"/", {})
        self._configured = ""

    def describe(self) -> dict[str, object]:
        sizes = {str(slot): size for slot, size in dict(self._sizes).items()}
        return {"configured": self._configured, "disk_sizes": sizes, "init": self.has_init}

    def reseed(self, entropy: bytes) -> None:
        """Make the kernel's generator depend on `entropy` from its very next output."""
        header = struct.pack("ii", 8 * len(entropy), len(entropy))
        fcntl.ioctl(self._random, _RNDADDENTROPY, header + entropy)
        fcntl.ioctl(self._random, _RNDRESEEDCRNG)

    def set_clock(self, call: Call | None, now: float) -> None:
        time.clock_settime(time.CLOCK_REALTIME, now)
        if call is not None:
            call.reply()

    def restart_usage(self) -> None:
        """Count from now, since what came before was the template's or the original's."""
        self._inherited_seconds, self.watching_seconds = _cpu_seconds(), 0.0

    def usage(self) -> dict[str, float]:
        """Return what the guest has used. CPU time includes I/O waits, and excludes `peek`."""
        total, available = cgroups.memory()
        disk = os.statvfs(self._root)
        return {
            "cpu_seconds": max(0, _cpu_seconds() - self._inherited_seconds - self.watching_seconds),
            "memory_used": total - available,
            "disk_used": (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
        }

    def configure(
        self,
        call: Call,
        token: str,
        hostname: str,
        machine_id: str,
        defaults: dict[str, Any],
        disks: list[dict[str, Any]],
        authorities: str,
    ) -> None:
        """Apply the host's settings. `token` identifies this version of them.

        A setting that cannot be applied is answered in `refused`, and the others are applied.
        """

        def apply() -> object:
            refused: dict[str, str] = {}
            user, workdir = users.ROOT, os.fsencode(defaults["workdir"])
            image = defaults["image"]
            if image["as_docker"] and not (self.defaults.as_docker or self.has_init):
                container.set_up(image["volumes"])
                self.defaults = self.defaults._replace(as_docker=True)
            with _noting(refused, "user"):
                user = users.find(defaults["user"])
            with _noting(refused, "disk", "cannot grow the disk"):
                self._grow(disks[0]["size"])
            for disk in sorted(disks[1:], key=lambda disk: disk["path"]):
                self._attach(user, **disk)
            with _noting(refused, "workdir"):
                _make_workdir(workdir, user)
            had_keys = _set_identity(hostname, machine_id, keep_keys=image["as_docker"])
            with _noting(refused, "ca_certs", "cannot install the certificates"):
                trust.install(authorities, defaults["env"], [defaults["workdir"], user.home])
            self.defaults = Defaults(defaults["user"], workdir, defaults["env"], image["as_docker"])
            self.image = image
            self._configured = "" if refused else token
            starting = bool(self._gate and self._gate.open())
            return {"needs_ssh_key": had_keys, "starting": starting, "refused": refused}

        self._configuring.submit(apply, call.settle)

    def sync(self, call: Call) -> None:
        self._flushing.submit(os.sync, call.settle)

    def freeze_volumes(self, call: Call) -> None:
        """Write out the volumes, and keep them as they are until `thaw_volumes`."""

        def freeze() -> None:
            for slot, path in list(self._writable_volumes.items()):
                if (fd := disks.freeze(slot, path)) is not None:
                    self._frozen.append(fd)

        self._may_be_frozen = True
        self._flushing.submit(freeze, call.settle)

    def thaw_volumes(self) -> None:
        def thaw() -> None:
            while self._frozen:
                with contextlib.suppress(OSError):  # Someone else has thawed it.
                    disks.thaw(self._frozen.pop())

        if self._may_be_frozen:
            self._may_be_frozen = False
            self._flushing.submit(thaw, lambda *_: None)

    def shut_down(self, call: Call) -> None:
        """Ask every command's processes to end, give them a moment, and flush the disks."""
        for pid in self._cgroups.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        deadline = time.monotonic() + _TERM_SECONDS

        def check() -> None:
            if self._cgroups.pids() and time.monotonic() < deadline:
                self._loop.later(0.02, check)
            else:
                self.sync(call)

        check()

    def _grow(self, size: int) -> None:
        if self._sizes.get(0) != size:
            disks.wait_for_size(0, size)
            disks.grow("/", size)
            self._sizes[0] = size

    def _attach(self, user: users.User, slot: int, size: int, path: str, read_only: bool) -> None:
        if slot in self._sizes:
            return
        disks.wait_for_size(slot, size)
        try:
            disks.mount(slot, path, read_only=read_only)
        except OSError as error:
            raise Refusal(
                "invalid", f"cannot attach a volume at {path}: {error.strerror}"
            ) from None
        self._sizes[slot] = size
        if not read_only:
            self._writable_volumes[slot] = path
            if os.listdir(path) == ["lost+found"]:
                os.rmdir(f"{path}/lost+found")
                os.chown(path, user.uid, user.gid)


def _cpu_seconds() -> float:
    user, nice, system, _, waiting = map(int, cgroups.read("/proc/stat").split(None, 6)[1:6])
    return (user + nice + system + waiting) / 100


@contextlib.contextmanager
def _noting(refused: dict[str, str], setting: str, failure: str = "") -> Iterator[None]:
    """If the block fails, record why and go on."""
    try:
        yield
    except Refusal as error:
        refused[setting] = str(error)
    except OSError as error:
        refused[setting] = f"{failure}: {error.strerror or error}"


def _make_workdir(workdir: bytes, user: users.User) -> None:
    try:
        if not os.path.lexists(workdir):
            os.makedirs(workdir)
            os.chown(workdir, user.uid, user.gid)
    except OSError as error:
        message = f"cannot make the workdir {os.fsdecode(workdir)!r}: {error.strerror}"
        raise Refusal("invalid", message) from None
    launch.check_cwd(launch.Setting(users.ROOT, workdir, {}))


def _set_identity(hostname: str, machine_id: str, *, keep_keys: bool) -> bool:
    """Rename the guest, and return whether inherited SSH host keys were removed.

    A full or damaged disk must not keep a clone from starting.
    """
    had_keys = False
    socket.sethostname(hostname)
    with contextlib.suppress(OSError):
        if _replace_text("/etc/machine-id", f"{machine_id}\n") and not keep_keys:
            for name in os.listdir("/etc/ssh"):
                if name.startswith("ssh_host_"):
                    os.unlink(f"/etc/ssh/{name}")
                    had_keys = True
    before = ""
    with contextlib.suppress(OSError):
        before = os.fsdecode(cgroups.read("/etc/hostname")).strip()
    with contextlib.suppress(OSError):
        _replace_text("/etc/hostname", f"{hostname}\n")
    with contextlib.suppress(OSError):
        text = cgroups.read("/etc/hosts", 8 << 20) if os.path.exists("/etc/hosts") else b""
        _replace_text("/etc/hosts", hosts_file(os.fsdecode(text), before, hostname))
    return had_keys


def hosts_file(text: str, before: str, hostname: str) -> str:
    """Return the text of /etc/hosts with the guest renamed, and any local name that it lacks."""
    lines = text.removesuffix("\n").split("\n") if text else []
    own = re.compile(rf"(?<=\s){re.escape(before)}(?!\S)")
    if before:
        lines = [own.sub(hostname, x) if x.split()[:1] == ["127.0.1.1"] else x for x in lines]
    known = {name for line in lines for name in line.partition("#")[0].split()[1:]}
    if "localhost" not in known:
        lines += ["127.0.0.1 localhost", "::1 localhost"]
    if hostname not in known:
        lines.append(f"127.0.1.1 {hostname}")
    return "".join(f"{line}\n" for line in lines)


def _replace_text(path: str, text: str) -> bool:
    """Overwrite a small file in place, which needs no free block. Return whether it differed."""
    data = os.fsencode(text)
    with linux.closing(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NONBLOCK, 0o644)) as fd:
        if os.pread(fd, len(data) + 1, 0) == data:
            return False
        os.ftruncate(fd, os.pwrite(fd, data, 0))
        return True
