"""Measuring what takes a home's disk. This blocks."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from .._model.info import DiskUse
from .home import Home


def measure(home: Home) -> tuple[DiskUse, ...]:
    """List every thing, those that others are made from first."""
    seen: set[int] = set()
    listed: set[Path] = set()
    found = []
    for kind, name, tenant, path in _things(home):
        stats = list(_files(path, skip=listed))
        listed.add(path)
        links = Counter(stat.st_ino for stat in stats)
        size = own = counted = 0
        for inode, stat in {stat.st_ino: stat for stat in stats}.items():
            size += (taken := stat.st_blocks * 512)
            own += taken * (links[inode] >= stat.st_nlink)
            counted += taken * (inode not in seen)
        seen.update(links)
        found.append(
            DiskUse(kind=kind, name=name, tenant=tenant, size=size, own=own, counted=counted)
        )
    return tuple(found)


def _things(home: Home) -> Iterator[tuple[str, str, str | None, Path]]:
    for folder, _ in home.runtimes.items():
        yield "runtime", folder.name[:12], None, folder.path
    for folder, image in sorted(home.images.items(), key=lambda each: each[1].created_at):
        yield "image", image.name, image.tenant, folder.path
    for folder, template in home.templates.items():
        yield "template", template.image or "blank", None, folder.path
    for folder, volume in home.volumes.items():
        yield "volume", volume.name, volume.tenant, folder.path
    for folder, checkpoint in home.checkpoints.items():
        yield "checkpoint", checkpoint.name or checkpoint.id, checkpoint.tenant, folder.path
    for folder, manifest in home.sandboxes.items():
        yield "sandbox", manifest.name, manifest.tenant, folder.path
    yield "audit", "logs", None, home.audit
    yield "other", "all else", None, home.path


def _files(top: Path, skip: set[Path]) -> Iterator[os.stat_result]:
    for parent, folders, names in os.walk(top):
        folders[:] = [name for name in folders if Path(parent, name) not in skip]
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                yield os.lstat(os.path.join(parent, name))
