"""A sweep of a home that has many sandboxes. No VM runs here."""

import contextlib
import types

import pytest
import trio

from qsbx._host import recovery
from qsbx._store import folders, locks
from qsbx._store.home import open_home
from tests.support import records

MANY = 40


@pytest.fixture
async def context(tmp_path):
    async with open_home(tmp_path / "home") as home:
        yield types.SimpleNamespace(home=home, emit=lambda event: None)


@pytest.fixture
def reads(context, monkeypatch):
    """For each record that is read, whether the home was locked at the time."""

    def noted(kind, text, origin):
        found.append(locks.is_locked(context.home.path / "locks/home"))
        return decode(kind, text, origin)

    found, decode = [], folders.decode
    monkeypatch.setattr(folders, "decode", noted)
    return found


def plant(home, number, **changes):
    id = f"{number:016x}"
    return records.plant(home.path, id=id, name=id, expires_at=None, **changes).id


@pytest.mark.parametrize("persistent", [True, False])
async def test_other_tasks_and_processes_go_on_while_records_are_read(context, reads, persistent):
    async def look():
        while True:
            seen.add(len(reads))
            await trio.lowlevel.checkpoint()

    seen = set()
    async with open_home(context.home.path) as other, trio.open_nursery() as nursery:
        owner = "gone" if persistent else other.owner
        ids = [plant(other, n, persistent=persistent, owner=owner) for n in range(MANY)]
        nursery.start_soon(look)
        assert (await recovery.sweep(context)).removed == ()
        nursery.cancel_scope.cancel()
    assert reads == [False] * MANY and context.home.sandboxes.list_keys() == ids
    assert len(seen) >= MANY // 2  # Trio may run either task twice in a row.


async def test_what_an_owner_leaves_by_dying_during_a_sweep_is_removed_by_it(context, monkeypatch):
    home, survey = context.home, recovery._survey
    (owner := home.path / "owners/dying").mkdir()
    kept = plant(home, 0, owner=owner.name)
    unfinished = plant(home, 1, owner=owner.name)
    ordinary = plant(home, 2, owner=owner.name, persistent=False)
    (owner / "creating-1").write_text(unfinished)
    late = []

    async def survey_then_die(*args):
        with contextlib.ExitStack() as alive:
            alive.callback(locks.close, locks.try_lock(owner))
            found = await survey(*args)
            late.append(plant(home, 3, owner=owner.name, persistent=False))
        return found

    monkeypatch.setattr(recovery, "_survey", survey_then_die)
    removal = await recovery.sweep(context)
    assert sorted(removal.removed) == [f"sandbox {id}" for id in (unfinished, ordinary, *late)]
    assert home.sandboxes.list_keys() == [kept] and not owner.exists()


async def test_a_damaged_record_is_removed_only_if_it_was_never_synced(context):
    home = context.home
    synced, disposable, own = (plant(home, number) for number in range(3))
    for id in (synced, disposable, own):
        home.sandboxes.folder(id).file(folders.RECORD).write_text("")
    for id in (disposable, own):
        home.sandboxes.folder(id).file("disposable").touch()
    await recovery.sweep(context, {own})
    assert home.sandboxes.list_keys() == [synced, own]
