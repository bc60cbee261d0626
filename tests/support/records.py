"""Sandboxes that are only a record, for tests that run no VM."""

import json
from pathlib import Path

import attrs

from qsbx._model import codec
from qsbx._model.records import Manifest
from qsbx._model.states import State
from qsbx._store import folders

STORED = Path(__file__).parents[1] / "store/format-1"


def manifest(**changes):
    """Return that of a persistent sandbox which has stopped."""
    stored = codec.load(Manifest, json.loads((STORED / "sandbox.json").read_text()))
    stopped = {"state": State.STOPPED, "memory": None, "memory_digest": None, "saved": None}
    return attrs.evolve(stored, **{**stopped, "disks": stored.disks[:1], **changes})


def plant(home, **changes):
    """Put such a sandbox in a home, with empty files, and return its manifest."""
    planted = manifest(**changes)
    (folder := home / "sandboxes" / planted.id).mkdir()
    for name in planted.files():
        (folder / name).touch()
    folders.Folder(folder).commit(planted, durable=False)
    if planted.name != planted.id:
        (home / "names" / planted.name).symlink_to(planted.id)
    return planted
