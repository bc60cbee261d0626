"""What each thing counts against a tenant's quota."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import attrs

from . import options as defaults
from .image_config import MAX_CONFIG
from .info import Checkpoint, ImageInfo, SandboxInfo
from .options import Options


@attrs.frozen
class Usage:
    sandboxes: int = 0
    cpus: int = 0
    memory: int = 0
    disk: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(sum, zip(attrs.astuple(self), attrs.astuple(other), strict=True)))

    def __mul__(self, count: int) -> "Usage":
        return Usage(*(value * count for value in attrs.astuple(self)))


@runtime_checkable
class Metered(Protocol):
    def cost(self, sandbox: SandboxInfo | None, checkpoint: Checkpoint | None) -> Usage:
        """Return what a request would add, given the sandbox and the checkpoint that it names."""


def of_sandbox(info: SandboxInfo) -> Usage:
    """Its named volumes count for themselves."""
    copies = sum(mount.size for mount in info.volumes if mount.volume is None)
    return Usage(1, info.cpus, info.memory, info.disk + copies)


def of_copy(info: SandboxInfo) -> Usage:
    return Usage(1, info.cpus, info.memory, info.disk + sum(mount.size for mount in info.volumes))


def of_checkpoint(checkpoint: Checkpoint) -> Usage:
    return Usage(disk=checkpoint.disk + checkpoint.memory)


def of_images(images: Sequence[ImageInfo]) -> Usage:
    """An image's files count once, and each of its names as the most that its record can hold."""
    files = sum({image.digest: image.size for image in images}.values())
    return Usage(disk=files + len(images) * MAX_CONFIG)


def of_new(options: Options, checkpoint: Checkpoint | None) -> Usage:
    if checkpoint is not None:
        return Usage(1, checkpoint.cpus, checkpoint.memory, checkpoint.disk + (options.disk or 0))
    return Usage(
        1,
        options.cpus or defaults.DEFAULT_CPUS,
        options.memory or defaults.DEFAULT_MEMORY,
        options.disk or defaults.DEFAULT_DISK,
    )


def of_growth(info: SandboxInfo, options: Options) -> Usage:
    return Usage(disk=max(0, (options.disk or 0) - info.disk))
