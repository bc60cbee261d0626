"""Finding which protections this host allows, and which are in force on a QEMU."""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

import attrs
import trio

from .._model.errors import BootError
from . import cgroups, landlock, probe, ram
from .jail import Jail, View, spare_ids, system_files
from .settings import Protection, Settings

_TRIAL_SECONDS = 60
_DELEGATE = "name a delegated cgroup in QSBX_CGROUP; docs/security.md has the steps"

_ALLOW_NAMESPACES = (
    "let bwrap make namespaces: on Ubuntu, sudo apt-get install apparmor-profiles && sudo "
    "apparmor_parser -r /usr/share/apparmor/extra-profiles/bwrap-userns-restrict; elsewhere, sudo "
    "sysctl user.max_user_namespaces=15000; in a container, see docs/security.md"
)
_working: set[tuple[Jail, str]] = set()  # A failure is tried again: the host may have been mended.


@attrs.frozen
class Gap:
    """Why a protection is missing, and how to get it."""

    why: str
    fix: str


@attrs.frozen(kw_only=True)
class Plan:
    """How a host's QEMUs are to be started. `gaps` has each protection that they will lack."""

    settings: Settings
    qemu: str
    release: tuple[int, int]
    jail: Jail
    cgroup: Path | None
    gaps: dict[Protection, Gap]

    @property
    def layers(self) -> list[Protection]:
        """The protections that they will have."""
        unused = [] if self.jail.uses_landlock else [Protection.LANDLOCK]
        return [layer for layer in Protection if layer not in (*self.gaps, *unused)]


class Confiner:
    """Makes a host's plan when it is first needed, since most uses of a home start no VM."""

    def __init__(self, settings: Settings, home: Path) -> None:
        self.settings = settings
        self._home = home
        self._plan: Plan | None = None

    async def plan(self) -> Plan:
        """Raise BootError if the settings cannot be met."""
        qemu = os.path.realpath(probe.locate())
        if self._plan is None or self._plan.qemu != qemu:
            plan = await survey(self.settings, self._home)
            if self.settings.mode == "strict" and plan.gaps:
                name, gap = next(iter(plan.gaps.items()))
                raise BootError(f"strict confinement lacks {name}: {gap.why}", hint=gap.fix)
            self._plan = plan
        return self._plan


async def survey(settings: Settings, home: Path) -> Plan:
    """Try each protection. Raise BootError if QEMU cannot be jailed, or a named cgroup fails."""
    binary = await probe.find()
    qemu = os.path.realpath(binary.path)
    plan = functools.partial(Plan, settings=settings, qemu=qemu, release=binary.release)
    if settings.mode == "off":
        _require_readable_ram(Jail())
        lacking = [Protection.UNPRIVILEGED] * _is_root() + [
            Protection.NAMESPACES,
            Protection.CGROUP,
            Protection.DISK_THROTTLE,
        ]
        gaps = dict.fromkeys(lacking, Gap("confinement is off", "set it to auto or strict"))
        return plan(jail=Jail(), cgroup=None, gaps=gaps)
    jail, gaps = await _choose_jail(qemu, home)
    _require_readable_ram(jail)
    cgroup = settings.cgroup or cgroups.delegated()
    if why := "no cgroup is delegated" if cgroup is None else await _try_cgroup(cgroup):
        if settings.cgroup is not None:
            raise BootError(f"cannot use the cgroup: {why}", hint=_DELEGATE)
        gaps[Protection.CGROUP], cgroup = Gap(why, _DELEGATE), None
    return plan(jail=jail, cgroup=cgroup, gaps=gaps)


async def _choose_jail(qemu: str, home: Path) -> tuple[Jail, dict[Protection, Gap]]:
    common = attrs.evolve(_without_root(), system=system_files(Path(qemu)), home=home.resolve())
    jail = attrs.evolve(common, bwrap=shutil.which("bwrap"))
    if jail.bwrap is None:
        gap = Gap("bwrap is not installed", "sudo apt-get install bubblewrap")
    elif output := await _try(jail, qemu):
        gap = Gap(f"QEMU does not start under bwrap: {output}", _ALLOW_NAMESPACES)
    else:
        return jail, {}
    jail = attrs.evolve(common, uses_landlock=True)
    if not landlock.version():
        why = "this kernel has no Landlock"
    elif output := await _try(jail, qemu):
        why = f"it does not start under Landlock: {output}"
    else:
        return jail, {Protection.NAMESPACES: gap}
    raise BootError(
        f"QEMU cannot be jailed, so it is not started: {gap.why}, and {why}", hint=gap.fix
    )


def _require_readable_ram(jail: Jail) -> None:
    if problem := ram.yama_problem(has_own_namespace=jail.bwrap is not None):
        raise BootError(problem[0], hint=problem[1])


async def _try_cgroup(parent: Path) -> str | None:
    return await trio.to_thread.run_sync(cgroups.prepare, parent)


def in_force(pid: int) -> set[Protection]:
    """Return the protections that the kernel reports on a process: all but the disk's throttle."""
    status, own = _status(pid), _status("self")
    filters = int(status.get("Seccomp_filters", status["Seccomp"]))
    filters -= int(own.get("Seccomp_filters", 0))
    found = {
        Protection.SECCOMP: filters > 0,
        # The kernel does not report Landlock, but a third filter is only ever added after it.
        Protection.LANDLOCK: filters > 2,
        Protection.NO_NEW_PRIVILEGES: status["NoNewPrivs"] == "1",
        Protection.UNPRIVILEGED: "0" not in status["Uid"].split() or not _is_root(),
        Protection.NAMESPACES: len(status["NSpid"].split()) > len(own["NSpid"].split()),
        Protection.CGROUP: cgroups.holds(pid),
    }
    return {name for name, holds in found.items() if holds}


def _status(process: int | str) -> dict[str, str]:
    text = Path(f"/proc/{process}/status").read_text(errors="replace")
    return dict(re.findall(r"^(\w+):\t(.*)", text, re.MULTILINE))


def _is_root() -> bool:
    """Whether this is root, and not an ordinary user who is alone in a user namespace."""
    rows = _uid_map().split()
    return os.geteuid() == 0 and not (len(rows) == 3 and rows[1] != "0" and rows[2] == "1")


def _uid_map() -> str:
    try:
        return Path("/proc/self/uid_map").read_text()
    except FileNotFoundError:  # A kernel without user namespaces.
        return f"0 0 {2**32 - 1}"


def _without_root() -> Jail:
    if not _is_root():
        return Jail()
    if (setpriv := shutil.which("setpriv", path=os.defpath)) is None:
        raise _stuck_as_root("setpriv, of util-linux, is not installed")
    if (ids := spare_ids(_uid_map())) is None:
        raise _stuck_as_root("this user namespace has no other user")
    return Jail(setpriv=setpriv, ids=ids)


def _stuck_as_root(why: str) -> BootError:
    return BootError(
        f"QEMU never runs as root, and cannot run as another user: {why}",
        hint="run qsbx as an ordinary user, or accept the risk with QSBX_CONFINEMENT=off",
    )


async def _try(jail: Jail, qemu: str) -> str | None:
    """Return what went wrong in running QEMU that way, if anything did."""
    if (jail, qemu) not in _working:
        if output := await trio.to_thread.run_sync(_run_once, jail, qemu):
            return output
        _working.add((jail, qemu))
    return None


def _run_once(jail: Jail, qemu: str) -> str | None:
    view = View(folder=Path("/"))
    try:
        process = jail.start(
            view, [qemu, "-version"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
    except OSError as error:
        return error.strerror
    with process:
        try:
            stderr = process.communicate(timeout=_TRIAL_SECONDS)[1]
        except subprocess.TimeoutExpired:
            process.kill()
            raise BootError(f"QEMU did not start in its jail in {_TRIAL_SECONDS} s") from None
    output = stderr.decode(errors="replace").strip()[-300:] or f"status {process.returncode}"
    return output if process.returncode else None
