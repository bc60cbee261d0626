"""Downloads from a stand-in for an agent, which describes whatever it likes. No VM."""

import contextlib
import random
import stat

import msgpack
import pytest
import trio

import qsbx
from qsbx._api import listing
from qsbx._api.files import Files
from qsbx._api.link import Link
from qsbx._model import guest, trees
from qsbx_agent.scanning import STAT
from tests.support.trees import describe

FILE, FOLDER, LINK = stat.S_IFREG | 0o6777, stat.S_IFDIR | 0o7777, stat.S_IFLNK | 0o777


def packed(mode, inode=1, links=1):
    return STAT.pack(mode, 1, 0, 0, 0, 0, inode, links)


def record(name, mode, target=b"", **more):
    return [name + b"\0", packed(mode, **more), target + b"\0"]


class Agent:
    """`entries` gives the records of a folder, by its path. With `is_old`, it has no tree calls."""

    client = "client"

    def __init__(self, entries, *, is_old=False, last=True):
        self._entries, self._is_old, self._last = entries, is_old, last

    async def call(self, request):
        await trio.lowlevel.checkpoint()
        if self._is_old and request.op.endswith("_tree"):
            raise qsbx.InvalidOption("too old")
        match request:
            case trees.InspectTree(paths=paths):
                return trees.Inspection(files=(trees.Inspected(stat=packed(FOLDER)),) * len(paths))
            case trees.ListTree(folders=folders):
                found = [x for f in folders for x in ([packed(FOLDER), {}], *self._entries(f))]
                return trees.Page(data=msgpack.packb(found), last=self._last, began=0)
            case trees.ReadTree(sizes=sizes):
                return trees.Contents(data=b"x" * sum(sizes), missed=())
            case guest.Stat():
                return old_entry(b"top", "dir")
            case guest.ListFolder():
                names = [each[0][:-1] for each in self._entries(b"")]
                return guest.Entries(entries=tuple(old_entry(n, "file") for n in names), next=None)
        return guest.FileChunk(data=b"x", size=1)


def old_entry(name, kind):
    return guest.Entry(name=name, kind=kind, size=1, mode=0o644, uid=0, gid=0, mtime=0, target=None)


async def download(agent, destination, **options):
    return await Files(Link(agent, "sandbox")).download("top", destination, **options)


@pytest.fixture
def outside(tmp_path):
    """A folder beside the destination, which must not change."""
    (folder := tmp_path / "outside").mkdir()
    for name in "ab":
        (folder / name).write_text("secret")
    before = describe(folder)
    yield folder
    assert describe(folder) == before and (folder / "a").stat().st_nlink == 1
    assert {path.name for path in tmp_path.iterdir()} <= {"outside", "out"}


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("name", [b"..", b".", b"", b"../outside/a", b"a\0b", b"x" * 256])
async def test_an_impossible_name_in_a_listing_is_refused(tmp_path, outside, name, is_old):
    with pytest.raises(qsbx.ProtocolError):
        await download(Agent(lambda _: [record(name, FILE)], is_old=is_old), tmp_path / "out")


@pytest.mark.parametrize("seed", range(10))
async def test_no_series_of_listings_reaches_outside_or_what_is_excluded(tmp_path, outside, seed):
    chance, out = random.Random(seed), tmp_path / "out"
    (out / ".git").mkdir(parents=True)
    (out / ".git/a").write_text("mine")
    kept = describe(out / ".git")
    targets = [bytes(outside), bytes(outside / "a"), b"../outside", b".git", b".git/a", b"..", b""]

    def entries(path):
        kinds = [FILE, LINK, LINK, stat.S_IFIFO, *[FOLDER] * 2 * (path.count(b"/") < 2)]
        return [
            record(
                *(chance.choice([b"a", b"b", b".git"]), chance.choice(kinds)),
                *(chance.choice(targets),),
                inode=chance.randint(1, 3),
                links=chance.randint(1, 2),
            )
            for _ in range(5)
        ]

    finished = 0
    for _ in range(30):
        with contextlib.suppress(qsbx.InvalidOption):
            await download(Agent(entries), out, exclude=[".git"], delete=chance.random() < 0.6)
            finished += 1
        modes = [mode for mode, *_ in describe(out).values() if mode[0] != "l"]
        assert not any(set(mode) & set("sStTp") or "w" in mode[4:] for mode in modes)
    assert describe(out / ".git") == kept and finished > 10


@pytest.mark.parametrize(
    "agent",
    [
        Agent(lambda _: [], last=False),
        Agent(lambda _: [record(b"%d" % n, FOLDER) for n in range(50)]),
        Agent(lambda _: [record(b"a", FOLDER)]),
    ],
    ids=["pages", "wide", "deep"],
)
async def test_a_tree_without_end_is_refused(tmp_path, monkeypatch, agent):
    monkeypatch.setattr(listing, "MAX_ENTRIES", 2000)
    with pytest.raises(qsbx.LimitExceeded):
        await download(agent, tmp_path / "out")
