"""Checking that this host can build and run sandboxes."""

from pathlib import Path

from .._images import tools
from .._machine.capacity import DISK_FLOOR
from .._model.errors import Error
from .._model.info import Check
from .._model.options import DEFAULT_IMAGE, DEFAULT_MEMORY
from .._model.units import GiB, format_size
from .._qemu import confinement, probe
from .._qemu.settings import read_settings
from .._store.home import Home, open_home

_BUILD_SPACE = 2 * GiB


async def diagnose(path: Path) -> list[Check]:
    home = Home(path)
    built = DEFAULT_IMAGE in home.images
    confined = await _confinement(path) if (qemu := await _qemu()).status == "ok" else []
    return [qemu, _kvm(), *confined, await _builder(built), *await _storage(path, built)]


def _failed(name: str, error: Error, status: str = "error") -> Check:
    return Check(name=name, status=status, detail=error.message, fix=error.hint)


async def _qemu() -> Check:
    try:
        binary = await probe.find()
    except Error as error:
        return _failed("QEMU", error)
    return Check(name="QEMU", status="ok", detail=f"{binary.version} at {binary.path}")


def _kvm() -> Check:
    if (problem := probe.kvm_problem()) is None:
        return Check(name="KVM", status="ok", detail="/dev/kvm opens")
    detail = f"{problem[0]}, so guests are emulated: slow, and not a security boundary"
    return Check(name="KVM", status="warning", detail=detail, fix=problem[1])


async def _confinement(home: Path) -> list[Check]:
    try:
        plan = await confinement.survey(read_settings(), home)
    except Error as error:
        return [_failed("Confinement", error)]
    held = ", ".join(plan.layers)
    status = "error" if plan.settings.mode == "strict" else "warning"
    return [
        Check(name="Confinement", status="ok", detail=held),
        *(
            Check(name="Confinement", status=status, detail=f"no {name}: {gap.why}", fix=gap.fix)
            for name, gap in plan.gaps.items()
        ),
    ]


async def _builder(built: bool) -> Check:
    try:
        await tools.require_builder(DEFAULT_IMAGE)
    except Error as error:
        return _failed("Image builder", error, "warning" if built else "error")
    return Check(name="Image builder", status="ok", detail="mmdebstrap, mke2fs and fakeroot")


async def _storage(path: Path, built: bool) -> list[Check]:
    try:
        async with open_home(path) as home, home.staging() as staging:
            async with home.staging() as other:
                other.link([staging.add(b"", "raw")], staging)
            free = home.free_space()
    except Error as error:
        return [_failed("Home", error)]
    except OSError as error:
        detail = f"cannot make files and hard links in {path}: {error.strerror}"
        fix = "set QSBX_HOME to a folder on a filesystem such as ext4, XFS or Btrfs"
        return [Check(name="Home", status="error", detail=detail, fix=fix)]
    needed = DEFAULT_MEMORY + DISK_FLOOR + (0 if built else _BUILD_SPACE)
    enough = free >= needed
    return [
        Check(name="Home", status="ok", detail=str(path)),
        Check(
            name="Disk space",
            status="ok" if enough else "error",
            detail=f"{format_size(free)} free; a first sandbox needs {format_size(needed)}",
            fix="" if enough else "free some space, run `qsbx gc`, or set QSBX_HOME",
        ),
    ]
