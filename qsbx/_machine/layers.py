"""Chains of disk layers: adding to them, and deciding how to keep them short."""

import itertools
from collections.abc import Iterable, Sequence

import attrs

from .._model.records import Disk
from .._store.folders import Folder, is_sealed

# Each layer costs a descriptor, time at every wake, and a lookup on reads that miss it.
LONG_CHAIN = 12
_SHORT_CHAIN = 6


def with_new_tops(folder: Folder, disks: Iterable[Disk]) -> tuple[Disk, ...]:
    """Put an empty layer on each disk, so that the one beneath never changes again."""
    return tuple(
        attrs.evolve(disk, layers=(*disk.layers, folder.new_layer(disk.size))) for disk in disks
    )


def count_shared(disk: Disk) -> int:
    """Return how many of a chain's first layers are its image's, which no merge copies."""
    return max(1, len(list(itertools.takewhile(is_sealed, disk.layers[:-1]))))


def is_long(disk: Disk) -> bool:
    return len(disk.layers) - count_shared(disk) + 1 >= LONG_CHAIN


def layers_to_keep(sizes: Sequence[int]) -> int:
    """Return how many of a long chain's first layers to leave out of a merge into its last.

    The first always stays, being shared. Others stay if they are much larger than all above
    them, so that old data is not copied again at every merge.
    """
    keep = len(sizes) - 1
    while keep > 1 and (keep >= _SHORT_CHAIN or sizes[keep - 1] <= 2 * sum(sizes[keep:])):
        keep -= 1
    return keep
