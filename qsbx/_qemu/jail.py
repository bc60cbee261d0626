"""Starting QEMU such that a guest which escapes into it gains little.

bubblewrap gives it namespaces in which there is no network, no other process, and no file but the
system's programs and its own. Where that cannot run, Landlock and seccomp deny it the same things.
setpriv takes root away. QEMU adds its own seccomp filter.
"""

import concurrent.futures
import gc
import os
import secrets
import stat
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from .._linux import closing
from .._model.errors import BootError
from . import landlock, seccomp

INSIDE = "/vm"

# No account has these: systemd's table of users and groups leaves them unassigned.
_IDS = range(0x7000_0000, 0x7800_0000)
_NOBODY = range(65534, 65535)
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/nix/store", "/gnu/store", "/etc/ld.so.cache")
_BESIDE_BIN = ("bin", "lib", "lib64", "libexec", "share/qemu", "share/seabios")
_DEVICES = ("/dev/null", "/dev/urandom")


@attrs.frozen(kw_only=True)
class View:
    """What one QEMU may open: devices, and names in its folder to read. It starts in `workdir`.

    All else, and so every file that it writes, comes as a descriptor.
    """

    folder: Path
    readable: Sequence[str] = ()
    devices: Sequence[str] = ()
    workdir: str = "."


@attrs.frozen(kw_only=True)
class Jail:
    """How this host starts its QEMUs. Either program is None where it is not used.

    Attributes:
        uses_landlock: Whether Landlock takes the place of bubblewrap.
        system: The files that every QEMU sees.
        home: qsbx's home, which is hidden even if it is inside one of those.
        ids: The users to choose from. The first is also the group that they share.
    """

    bwrap: str | None = None
    setpriv: str | None = None
    uses_landlock: bool = False
    system: tuple[str, ...] = ()
    home: Path = Path("/")
    ids: range = _IDS

    def start(
        self,
        view: View,
        argv: Sequence[str],
        *,
        info_fd: int | None = None,
        pass_fds: Sequence[int] = (),
        **options: Any,
    ) -> subprocess.Popen[bytes]:
        """Start a program in the jail, with Popen's `options`.

        bubblewrap writes the program's pid to `info_fd`.
        """
        user = self._choose_user(view)
        program = [*self._setpriv_arguments(view, user), *argv]
        options = {"stdin": subprocess.DEVNULL, **options, "env": {}}
        if self.bwrap is None:
            return self._start_restricted(view, program, pass_fds=pass_fds, **options)
        reader, writer = os.pipe()
        with closing(reader):
            with open(writer, "wb") as pipe:
                pipe.write(seccomp.for_every_qemu())
            return subprocess.Popen(
                [self.bwrap, *self._bwrap_arguments(view, reader, info_fd), *program],
                pass_fds=[*pass_fds, reader, *([] if info_fd is None else [info_fd])],
                cwd="/",  # So that a search for the QEMU of a folder passes over bubblewrap.
                **options,
            )

    def _start_restricted(
        self, view: View, argv: list[str], **options: Any
    ) -> subprocess.Popen[bytes]:
        """Landlock and seccomp bind one thread and its children, so this uses a new thread."""

        def start() -> subprocess.Popen[bytes]:
            seccomp.forbid_new_privileges()
            if self.uses_landlock:
                landlock.restrict_thread(list(self._landlock_rules(view)))
                seccomp.restrict_thread(seccomp.beside_landlock())
            seccomp.restrict_thread(seccomp.for_every_qemu())  # Which denies Landlock's own calls.
            return subprocess.Popen(argv, cwd=view.folder / view.workdir, **options)

        was_collecting = gc.isenabled()
        gc.disable()  # Or some other code's finalizer could run on that thread, and be denied.
        try:
            with concurrent.futures.ThreadPoolExecutor(1) as executor:
                return executor.submit(start).result()
        finally:
            if was_collecting:
                gc.enable()

    def _landlock_rules(self, view: View) -> Iterator[tuple[str | Path, int]]:
        for path in self.system:
            yield from ((part, landlock.RUN) for part in _all_but(self.home, Path(path).resolve()))
        # A Python without close_range lists its descriptors there before it runs a program. If it
        # cannot, it closes every possible one, and a container may allow a billion.
        yield "/proc", landlock.LIST
        yield from ((device, landlock.WRITE) for device in (*_DEVICES, *view.devices))
        yield from ((view.folder / name, landlock.READ) for name in view.readable)

    def _choose_user(self, view: View) -> int:
        """Return the user that a new QEMU is to be, having let it open its files.

        The folders above them stay closed to it, and to everyone else.
        """
        if self.setpriv is None:
            return os.geteuid()
        for name in view.readable:
            self._share(view.folder / name)
        if self.bwrap is None and view.readable:
            self._share(view.folder)
        return secrets.choice(self.ids)

    def _share(self, path: Path) -> None:
        """Let QEMU read a file, or pass through a folder."""
        found = path.stat()
        mode = stat.S_IMODE(found.st_mode)
        wanted = mode & stat.S_IRWXU | (stat.S_IXGRP if path.is_dir() else stat.S_IRGRP)
        if (found.st_uid, found.st_gid, mode) != (0, self.ids[0], wanted):
            os.chown(path, 0, self.ids[0])
            path.chmod(wanted)

    def _bwrap_arguments(self, view: View, filter_fd: int, info_fd: int | None) -> list[str]:
        links = [path for path in self.system if path in _SYSTEM and os.path.islink(path)]
        shown = [path for path in self.system if path not in links]
        home = str(self.home)
        options: list[tuple[str, ...]] = [
            *([] if info_fd is None else [("--info-fd", str(info_fd))]),
            *([("--unshare-user", "--cap-drop", "ALL")] if self.setpriv is None else []),
            ("--unshare-net", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--as-pid-1"),
            ("--seccomp", str(filter_fd)),
            *_binds("--ro-bind", shown),
            *(("--symlink", os.readlink(link), link) for link in links),
            *[("--tmpfs", home, "--remount-ro", home)] * any(map(self.home.is_relative_to, shown)),
            *_binds("--dev-bind", [*_DEVICES, *view.devices]),
            ("--dir", INSIDE),
            *(("--ro-bind", str(view.folder / n), f"{INSIDE}/{n}") for n in view.readable),
            ("--remount-ro", "/"),
            ("--chdir", f"{INSIDE}/{view.workdir}"),
            ("--",),
        ]
        return [word for option in options for word in option]

    def _setpriv_arguments(self, view: View, user: int) -> list[str]:
        if self.setpriv is None:
            return []
        groups = ",".join(str(_group_for(device)) for device in view.devices)
        return [
            *(self.setpriv, f"--reuid={user}", f"--regid={self.ids[0]}"),
            f"--groups={groups}" if groups else "--clear-groups",
            *("--inh-caps=-all", "--no-new-privs", "--"),
        ]


def system_files(qemu: Path) -> tuple[str, ...]:
    """Return the files and folders that `qemu` needs to run."""
    shown = [path for path in _SYSTEM if os.path.exists(path)]
    if not any(map(qemu.is_relative_to, shown)):
        installed = qemu.parent.name == "bin"
        parts = [qemu.parents[1] / part for part in _BESIDE_BIN] if installed else [qemu.parent]
        shown += [str(part) for part in parts if part.exists()]
    return tuple(shown)


def _all_but(hidden: Path, path: Path) -> Iterator[Path]:
    """Yield the fewest paths that cover all of `path` but `hidden`. Landlock can only allow."""
    if not hidden.is_relative_to(path):
        yield path
    elif path != hidden:
        for entry in path.iterdir():
            if not entry.is_symlink():
                yield from _all_but(hidden, entry)


def _binds(flag: str, paths: Sequence[str]) -> list[tuple[str, ...]]:
    """Show each path under its own name. bubblewrap would make its parents for root alone."""
    parents = sorted({str(up) for path in paths for up in Path(path).parents[:-1]})
    return [*(("--dir", parent) for parent in parents), *((flag, path, path) for path in paths)]


def _group_for(device: str) -> int:
    found = os.stat(device)
    if found.st_mode & 0o060 != 0o060 and found.st_mode & 0o006 != 0o006:
        raise BootError(
            f"only root can open {device}, and QEMU never runs as root",
            hint=f"sudo chgrp kvm {device} && sudo chmod 660 {device}",
        )
    return found.st_gid


def spare_ids(uid_map: str) -> range | None:
    """Return the ids that root can give to QEMUs, in a user namespace that has this map."""
    rows = [[int(word) for word in line.split()] for line in uid_map.splitlines()]
    for ids in (_IDS, _NOBODY):
        if any(first <= ids.start and ids.stop <= first + count for first, _, count in rows):
            return ids
    return None
