"""How a host is asked to confine its QEMUs, and the names of the protections."""

import enum
import os
from pathlib import Path

import attrs

from .._model.checks import check_range, check_size, check_text
from .._model.errors import InvalidOption, quoted
from .._model.units import GiB, MiB, TiB, parse_size

MODES = ("auto", "strict", "off")
DEFAULT_DISK_BANDWIDTH = GiB
DEFAULT_DISK_IOPS = 50_000


class Protection(enum.StrEnum):
    SECCOMP = "seccomp"
    NO_NEW_PRIVILEGES = "no-new-privileges"
    UNPRIVILEGED = "unprivileged"
    NAMESPACES = "namespaces"
    LANDLOCK = "landlock"
    CGROUP = "cgroup"
    DISK_THROTTLE = "disk-throttle"


@attrs.frozen(kw_only=True)
class Settings:
    """The disk's limits are for each second, and for all of one sandbox's disks together."""

    mode: str = "auto"
    cgroup: Path | None = None
    disk_bandwidth: int = DEFAULT_DISK_BANDWIDTH
    disk_iops: int = DEFAULT_DISK_IOPS


def read_settings(
    confinement: str | None = None,
    cgroup: str | os.PathLike[str] | None = None,
    disk_bandwidth: str | None = None,
    disk_iops: int | None = None,
) -> Settings:
    """Check the options of `open_host`, and take the first two from the environment if absent."""
    given = os.environ.get("QSBX_CONFINEMENT") or "auto" if confinement is None else confinement
    if (mode := check_text("confinement", given).strip().lower()) not in MODES:
        raise InvalidOption(
            f"confinement cannot be {quoted(given)}",
            hint="give auto, strict or off, here or in QSBX_CONFINEMENT",
        )
    place = os.environ.get("QSBX_CGROUP", "") if cgroup is None else cgroup
    place = check_text("cgroup", str(place) if isinstance(place, Path) else place, empty=True)
    bandwidth = None if disk_bandwidth is None else parse_size(disk_bandwidth, "disk_bandwidth")
    check_size("disk_bandwidth", bandwidth, MiB, TiB)
    check_range("disk_iops", disk_iops, 10, 10**9)
    if mode == "off" and (cgroup or bandwidth or disk_iops):
        raise InvalidOption("with confinement off, there is no cgroup and no limit on the disk")
    return Settings(
        mode=mode,
        cgroup=Path(os.path.abspath(place)) if place else None,
        disk_bandwidth=bandwidth or DEFAULT_DISK_BANDWIDTH,
        disk_iops=disk_iops or DEFAULT_DISK_IOPS,
    )
