"""Empty qcow2 layers, written directly because starting qemu-img would slow every create.

A layer's header never names a backing file: the record gives the chain, and QEMU is told all of it.
"""

import struct
from pathlib import Path

from .._model.errors import StorageError
from .._model.names import new_id
from . import files

_CLUSTER_BITS = 16
_CLUSTER = 1 << _CLUSTER_BITS
_MAGIC = b"QFI\xfb"
_HEADER = struct.Struct(">4sIQIIQIIQQIIQQQQII")


def new_layer(folder: Path, size: int) -> str:
    """Make an empty layer of `size` bytes in `folder`, and return its name."""
    l1_entries = -(-size // (_CLUSTER * (_CLUSTER // 8)))
    refcount_table, refcount_block, l1_table = _CLUSTER, 2 * _CLUSTER, 3 * _CLUSTER
    clusters = 3 + -(-l1_entries * 8 // _CLUSTER)
    header = _HEADER.pack(
        *(_MAGIC, 3),
        *(0, 0),  # no backing file
        *(_CLUSTER_BITS, size),
        0,  # no encryption
        *(l1_entries, l1_table),
        *(refcount_table, 1),
        *(0, 0),  # no internal snapshots
        *(0, 0, 0),  # no optional features
        4,  # 16-bit reference counts
        _HEADER.size,
    )
    name = f"layer-{new_id()}"
    with open(files.create(folder / name), "wb") as file:
        file.write(header)
        file.seek(refcount_table)
        file.write(refcount_block.to_bytes(8))
        file.seek(refcount_block)
        file.write((1).to_bytes(2) * clusters)
        file.truncate(clusters * _CLUSTER)
    return name


def check_self_contained(path: Path) -> None:
    """Refuse a layer that would make QEMU open another file, as an external data file does."""
    with open(path, "rb") as file:
        fields = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
    magic, version, encryption, incompatible_features = (fields[i] for i in (0, 1, 6, 13))
    if (magic, version, encryption, incompatible_features) != (_MAGIC, 3, 0, 0):
        raise StorageError(f"{path.name} is not a plain, self-contained qcow2 layer")
