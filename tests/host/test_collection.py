"""What `gc` removes of audit logs, receipts and revocation marks. No VM runs here."""

import os
import time

import attrs
import pytest
import trio
import trio.testing

import qsbx
from qsbx._audit import retention
from qsbx._host import tokens
from qsbx._store.home import open_home
from tests.audit import logs
from tests.support import records

DAY = 86400


@pytest.fixture
async def store(tmp_path):
    async with open_home(tmp_path / "home") as opened:
        yield opened


@pytest.fixture
async def operator(store):
    async with qsbx.open_host(store.path) as opened:
        yield opened


def chain(store, id, days):
    logs.write(store.audit, logs.ran(id=id))
    for path in (store.audit / id).iterdir():
        os.utime(path, (time.time() - days * DAY,) * 2)


async def test_only_old_logs_of_what_has_gone_are_removed(store):
    alive = records.plant(store.path).id
    old = ["a" * 16, f"{'a' * 16}.01234567", f"host-{'b' * 16}"]
    kept = [alive, f"{alive}.01234567", f"host-{store.owner}"]
    for id in (*old, *kept):
        chain(store, id, days=31)
    chain(store, recent := "c" * 16, days=29)
    removal = await retention.remove_older_than(store, 30 * DAY)
    assert removal.removed == ("3 audit logs",) and removal.freed > 0
    assert set(os.listdir(store.audit)) == {*kept, recent}


async def test_no_log_is_removed_unasked(store, operator):
    chain(store, logs.ID, days=10_000)
    await operator.gc(template_limit="0B")
    assert len(await operator.audit.read(logs.ID)) == 1


async def test_a_receipt_is_kept_for_its_invitation_and_for_its_sandbox(store, operator):
    invited = (await tokens.invite(store, "a" * 16)).id
    here = records.plant(store.path, arrived_by="b" * 16).arrived_by
    for move in (invited, here, "c" * 16):
        store.receipts.add(move)
    await operator.gc()
    assert set(os.listdir(store.path / "arrivals")) == {invited, here}


async def test_a_revocation_is_remembered_until_the_token_would_have_expired(
    store, operator, monkeypatch
):
    invited = await tokens.invite(store, "a" * 16)
    brief, long, endless = [await operator.tokens.create(ttl=ttl) for ttl in ("1d", "9d", None)]
    holder = tokens.verify(store, long.secret)
    for token in (brief, long, endless):
        await operator.tokens.revoke(token.id)
    await tokens.withdraw_stand_ins(store, stranger := "d" * 16, pass_on=None)
    later = time.time() + 2 * DAY
    monkeypatch.setattr(time, "time", lambda: later)
    await operator.gc()
    assert set(os.listdir(store.path / "arrivals")) == {
        f"revoked-{id}" for id in (long.id, endless.id, stranger)
    }
    with pytest.raises(qsbx.PermissionDenied, match="revoked"):
        await tokens.delegate(store, invited, holder)


async def test_revoking_takes_what_derives_from_a_token_and_nothing_else(store, operator):
    invited = tokens.invitation(store, (await tokens.invite(store, "a" * 16)).id)
    for name in ("one", "two"):
        await operator.tokens.create(name)
    one, two = (await operator.tokens.list())[1:]
    await tokens.delegate(store, invited, one)
    second = await tokens.delegate(store, invited, two)
    await operator.tokens.revoke("one")
    assert [each.id for each in tokens.list_all(store)] == [invited.id, two.id, second.id]
    await operator.tokens.revoke(invited.id)
    assert tokens.list_all(store) == [two]


async def test_a_stand_in_that_is_being_made_does_not_outlive_a_revocation(store):
    await tokens.invite(store, "a" * 16)
    (invited,) = tokens.list_all(store)
    holder = attrs.evolve(invited, id="b" * 16, migration=None)

    async def delegate():
        with pytest.raises(qsbx.PermissionDenied, match="revoked"):
            await tokens.delegate(store, invited, holder)

    async with trio.open_nursery() as nursery, store.lock("tokens"):
        nursery.start_soon(delegate)
        await trio.testing.wait_all_tasks_blocked()
        tokens._mark_revoked(store, holder.id, [])
    assert tokens.list_all(store) == [invited]


async def test_gc_removes_old_logs_when_asked_and_says_so(store, operator):
    chain(store, logs.ID, days=2)
    for wrong in (0, "90", "", "never"):
        with pytest.raises(qsbx.InvalidOption, match="audit_older_than"):
            await operator.gc(audit_older_than=wrong)
    assert "1 audit log" in (await operator.gc(audit_older_than="1d")).removed
    (entry,) = await operator.audit.read()
    assert entry.data["details"] == {"audit_older_than": "86400.0"}
