"""Listing by label, through the index."""

import errno
import shutil

import qsbx
from qsbx._store import folders
from qsbx._store.labels import LabelIndex
from tests.support import records


async def names(host, **labels):
    return sorted(info.name for info in await host.list(labels=labels))


def plant(home, **labels_by_name):
    for number, (name, labels) in enumerate(labels_by_name.items()):
        records.plant(home, id=f"{number:016x}", name=name, labels=labels, expires_at=None)


async def test_it_reads_only_what_matches_and_follows_every_change(scratch, monkeypatch):
    async with qsbx.open_host(scratch):
        plant(scratch, one={"team": "a", "job": "1"}, two={"team": "a"}, three={"team": "b"})
    shutil.rmtree(scratch / "labels")  # As in a home of the first release, or after a power loss.
    async with qsbx.open_host(scratch) as host, qsbx.open_host(scratch) as other:
        with monkeypatch.context() as patch:
            read, decode = [], folders.decode
            patch.setattr(folders, "decode", lambda *args: read.append(args) or decode(*args))
            assert (await names(host, team="a", job="1"), len(read)) == (["one"], 1)
        await (await other.get("two")).update(labels={"team": "b"})
        for each in (host, other):
            assert await names(each, team="a") == ["one"]
            assert await names(each, team="b") == ["three", "two"]
        for name in ("one", "two", "three"):
            await (await host.get(name)).destroy()
    assert list(scratch.glob("labels/*/*")) == []


async def test_it_is_right_when_the_index_cannot_be_mended(scratch, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    async with qsbx.open_host(scratch):
        plant(scratch, one={"team": "a"}, two={"team": "b"})
    monkeypatch.setattr(LabelIndex, "add", full)
    async with qsbx.open_host(scratch) as host:
        assert await names(host, team="a") == ["one"]
