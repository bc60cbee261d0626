"""A sync between two local folders, of which one stands for the guest's."""

import os

import pytest

from qsbx._api.patterns import Patterns
from qsbx._api.syncing.conflicts import Conflicts
from qsbx._api.syncing.folders import LocalFolder
from qsbx._api.syncing.guard import Guard
from qsbx._api.syncing.ignoring import Ignored
from qsbx._api.syncing.merging import Merger
from qsbx._api.syncing.versions import Ledger
from tests.support import folders


class Pair:
    def __init__(self, home, guest, *, exclude=(), write_back=True, max_size=1 << 30):
        self.home, self.guest = home, guest
        self.ledger, self.conflicts = Ledger(), Conflicts()
        self.ignored = Ignored(bytes(home), Patterns(exclude))
        guard = Guard(bytes(home), self.ignored, max_size) if write_back else None
        self.ours, self.theirs = (
            LocalFolder(bytes(t), t.stat().st_ino, None) for t in (home, guest)
        )
        self.merger = Merger(self.ours, self.ledger, self.ignored, guard, self.conflicts)

    async def merge(self, *paths):
        hints = dict.fromkeys(map(os.fsencode, paths or [""]), True)
        while hints:
            hints = await self.merger.merge(self.theirs, hints)

    def reasons(self):
        return {each.path: each.reason for each in self.conflicts.all()}


@pytest.fixture
def ours(tmp_path, monkeypatch):
    for name, value in (folders.GIT_ENV | {"XDG_CONFIG_HOME": str(tmp_path / "xdg")}).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "ours").mkdir()
    return tmp_path / "ours"


@pytest.fixture
def theirs(tmp_path):
    (tmp_path / "theirs").mkdir()
    return tmp_path / "theirs"


@pytest.fixture
def paired(ours, theirs):
    async def pair(top=ours, **options):
        await (made := Pair(top, theirs, **options)).merge()
        return made

    return pair
