"""The machine that a run measures: its setup, processes and page cache. Sizes are bytes."""

import contextlib
import ctypes
import mmap
import os
import platform
import re
import stat
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import attrs

import qsbx

_BLOCK = 1 << 20
# The folders of a home that keep files. A link from any other ends with some process.
_KEEPERS = ("sandboxes", "checkpoints", "templates", "images", "runtimes", "volumes")


@attrs.frozen(kw_only=True)
class Setup:
    """The guest's shape, and the machine that ran it. That is unknown for a remote host."""

    qsbx: str
    remote: bool
    accel: str
    image: str
    cpus: int
    memory: int
    disk: int
    cpu_model: str | None
    nested: bool
    confinement: str
    arch: str | None = None
    host_cpu: str | None = None
    host_cpus: int | None = None
    host_memory: int | None = None
    host_kernel: str | None = None
    filesystem: str | None = None
    python: str | None = None
    qemu: str | None = None
    peer: str | None = None
    baseline: str | None = None


async def describe(sb: qsbx.Sandbox, *, local: bool) -> Setup:
    info = await sb.info()
    guest = Setup(
        qsbx=qsbx.__version__,
        remote=not local,
        accel=info.accel,
        image=info.image,
        cpus=info.cpus,
        memory=info.memory,
        disk=info.disk,
        cpu_model=info.cpu_model,
        nested=info.nested,
        confinement=", ".join(info.confinement),
    )
    if not local:
        return guest
    folder = await folder_of(sb)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text(errors="replace"))
    checks = {check.name: check.detail for check in await qsbx.diagnose(folder.parents[1])}
    return attrs.evolve(
        guest,
        arch=platform.machine(),
        host_cpu=model[1] if model else None,
        host_cpus=len(os.sched_getaffinity(0)),
        host_memory=memory("MemTotal"),
        host_kernel=platform.release(),
        filesystem=filesystem(folder),
        python=platform.python_version(),
        qemu=checks["QEMU"].split()[0],
    )


async def qemu_command(sb: qsbx.Sandbox) -> list[str]:
    words = Path(f"/proc/{await pid_of(sb)}/cmdline").read_bytes().split(b"\0")
    return [os.fsdecode(word) for word in words[:-1]]


async def pid_of(sb: qsbx.Sandbox) -> int:
    if (pid := (await sb.info()).pid) is None:
        raise qsbx.NotRunning(f"the sandbox {sb.name} has no process")
    return pid


async def home_of(sb: qsbx.Sandbox) -> Path:
    """Return the home of a sandbox that runs on this machine."""
    watchdog = os.getpgid(await pid_of(sb))  # QEMU itself has another view of the files.
    for home in Path(f"/proc/{watchdog}/cwd").readlink().parents:
        if (home / "sandboxes" / sb.id).is_dir():
            return home
    raise qsbx.Error(f"the watchdog of the sandbox {sb.name} does not run in its home")


async def folder_of(sb: qsbx.Sandbox) -> Path:
    """Return the folder of a sandbox that runs on this machine."""
    return await home_of(sb) / "sandboxes" / sb.id


async def processes_of(sandboxes: Iterable[qsbx.Sandbox]) -> set[int]:
    """Return their QEMUs, and whatever shares a process group with one, as a watchdog does."""
    qemus = {await pid_of(sb) for sb in sandboxes}
    return qemus | members_of(groups_of(qemus))


def groups_of(pids: Iterable[int]) -> set[int]:
    """Return the process groups of those that are alive, but never this process's group."""
    groups = set()
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            groups.add(os.getpgid(pid))
    return groups - {os.getpgrp()}


def members_of(groups: set[int]) -> set[int]:
    return {pid for pid in _pids() if groups_of([pid]) & groups}


def processes_using(folders: set[Path]) -> set[int]:
    """Return the other processes that run in one of `folders`, or hold a file of one open."""
    return _processes_with(lambda path: bool(folders & {path, path.parent}))


def standbys(home: Path) -> set[int]:
    """Return the process groups that work in a folder of one of a home's owners.

    Each is a QEMU that was started ahead of need, unless it has become a sandbox's since.
    """
    owners = home / "owners"
    return groups_of(_processes_with(lambda path: owners in path.parents[1:]))


def _processes_with(is_wanted: Callable[[Path], bool]) -> set[int]:
    found = set()
    for pid in set(_pids()) - {os.getpid()}:
        with contextlib.suppress(OSError):
            for link in [Path(f"/proc/{pid}/cwd"), *Path(f"/proc/{pid}/fd").iterdir()]:
                with contextlib.suppress(OSError):
                    if is_wanted(link.readlink()):
                        found.add(pid)
    return found


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def cpu_seconds(pids: Iterable[int]) -> float:
    # The id that clock_getcpuclockid(3) gives. /proc counts only in hundredths of a second.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def pss(pids: Iterable[int]) -> int:
    return sum(_size_in(f"/proc/{pid}/smaps_rollup", "Pss") for pid in pids)


def own_resident() -> int:
    with open("/proc/self/statm", "rb") as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE


def memory(field: str) -> int:
    """Return a field of /proc/meminfo."""
    return _size_in("/proc/meminfo", field)


def _size_in(path: str, field: str) -> int:
    found = re.search(rf"^{field}: +(\d+) kB", Path(path).read_text(), re.MULTILINE)
    if found is None:
        raise qsbx.Error(f"{path} does not give {field}")
    return int(found[1]) << 10


def allocated(path: Path) -> int:
    return path.lstat().st_blocks * 512


def disk_added(sandbox: Path) -> int:
    """Return the disk that a sandbox's folder takes, less the files that others keep as well."""
    added = {path.lstat().st_ino: allocated(path) for path in [sandbox, *sandbox.rglob("*")]}
    for part in _KEEPERS:
        for other in set((sandbox.parents[1] / part).glob("*")) - {sandbox}:
            for path in other.rglob("*"):
                with contextlib.suppress(FileNotFoundError):
                    added.pop(path.lstat().st_ino, None)
    return sum(added.values())


def sync_filesystem(folder: Path) -> None:
    handle = os.open(folder, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(handle):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(folder))
    finally:
        os.close(handle)


def time_plain_write(folder: Path, mib: int) -> float:
    """Return the seconds to write a new file through the page cache. It is never synced."""
    block, began = os.urandom(_BLOCK), time.perf_counter()
    with tempfile.TemporaryFile(dir=folder) as file:
        for _ in range(mib):
            file.write(block)
        file.flush()
        return time.perf_counter() - began


def evict(folder: Path) -> list[Path]:
    """Drop a folder's files from the page cache, unless they have other links. Return which."""
    evicted = []
    for path in folder.iterdir():
        found = path.lstat()
        if stat.S_ISREG(found.st_mode) and found.st_nlink == 1 and found.st_size:
            with open(path, "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            evicted.append(path)
    return evicted


def cached(path: Path) -> int:
    """Return how much of a file is in the page cache."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
        pages = ctypes.create_string_buffer(-(-len(mapped) // mmap.PAGESIZE))
        if ctypes.CDLL(None, use_errno=True).mincore(address, ctypes.c_size_t(len(mapped)), pages):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    return (len(pages) - pages.raw.count(0)) * mmap.PAGESIZE


def filesystem(folder: Path) -> str | None:
    """Return the type of the filesystem that `folder` is on."""
    handle = os.open(folder, os.O_PATH)
    try:
        mount = re.findall(r"mnt_id:\s*(\d+)", Path(f"/proc/self/fdinfo/{handle}").read_text())
    finally:
        os.close(handle)
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").split("\n"):
        if line.split()[:1] == mount:
            return line.partition(" - ")[2].split()[0]
    return None
