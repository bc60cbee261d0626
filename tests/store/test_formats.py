"""Records as each format wrote them. These files never change; a new format adds a folder."""

import json
from pathlib import Path

import pytest

from qsbx._model.records import Departure, Image, Manifest, Snapshot, Volume
from qsbx._model.tokens import Token
from qsbx._store import folders

KINDS = {"sandbox": Manifest, "checkpoint": Snapshot, "volume": Volume, "image": Image}
KINDS |= {"sandbox-moving": Manifest, "token": Token, "departure": Departure}
KINDS["layered-image"] = Image


def holds(read, stored):
    """Whether all that was stored is in what was read, which may have more fields."""
    if isinstance(stored, dict):
        return all(key in read and holds(read[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return read == stored


@pytest.mark.parametrize("kind", KINDS)
def test_a_record_of_format_1_opens_whole(kind):
    text = (Path(__file__).parent / "format-1" / f"{kind}.json").read_bytes()
    record = folders.decode(KINDS[kind], text, kind)
    assert holds(json.loads(folders.encode(record)) | {"format": 1}, json.loads(text))
