"""Storing sandboxes and taking them back, with hosts in this process."""

import contextlib
import errno
import functools
import gc
import json

import pytest
import trio
import zstandard

import qsbx
from qsbx._bucket import entries, recipes
from qsbx._machine import hardware, layers
from qsbx._replication import eviction, service
from qsbx._store.home import Home
from tests.replication import guests
from tests.support import cli, homes, processes, serving
from tests.support.commands import MiB, noise, output
from tests.support.processes import eventually

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("store", "short_leases")]


async def until(sb, name):
    """Wait until a field of its description is true, and return that."""

    async def field():
        return getattr(await sb.info(), name)

    return await eventually(field, 120)


async def stored(host):
    return {(each.kind, each.full_name) for each in (await host.store_info()).items}


async def until_stored(host, *wanted):
    async def has_those():
        return await stored(host) == set(wanted)

    await eventually(has_those, 120)


async def until_gone(host, id):
    async def is_gone():
        return id not in [info.id for info in await host.list()]

    await eventually(is_gone)


async def test_a_host_with_an_empty_home_recovers_all_of_a_sandbox(store, home, scratch):
    secret = qsbx.Secret("the-value-of-a-secret", hosts=["api.example.com"])
    async with qsbx.open_host(home) as host:
        await host.volumes.create("work", size="32M")
        options = {"volumes": {"/work": "work"}, "secrets": {"KEY": secret}, "allow": secret.hosts}
        sb = await guests.create(host, **options)
        await output(sb, "echo volume >/work/file", user="root")
        early = await sb.checkpoint()
        await guests.set_number(sb, 1)
        assert (await sb.info()).stored_at is None
        done = await sb.persist()
        assert (await sb.info()).stored_at == done.stored_at
        assert await guests.number(sb) == 1
        await guests.set_number(sb, 2)
    for key in store.bucket.list("").keys() - store.bucket.list("hosts").keys():
        assert secret.value.encode() not in zstandard.decompress(store.bucket.get(key)[0])

    async with qsbx.open_host(scratch / "empty") as host:
        async with host.events() as events:
            sb = await host.recover("kept")
            while not isinstance(shown := await anext(events), qsbx.Progress | qsbx.Recovered):
                pass
        assert shown.task == "Recovering kept"
        assert await guests.number(sb) == 2  # A host that closes stores its sleepers.
        assert await output(sb, "cat /work/file") == "volume"
        assert [each.name for each in await sb.processes()] == ["keeper"]
        await sb.restore(early)
        assert await guests.number(sb) == 0
        said = [entry.type for entry in await host.audit.read(sb.id)]
        assert "Recovered" in said
        await sb.destroy()
        await until_stored(host, ("volume", "work"))
        await host.volumes.remove("work")
        await until_stored(host)
        await host.gc()
    assert store.size("chunks") == store.size("files") == 0


async def test_a_change_sends_little_more_than_itself(home):
    async with qsbx.open_host(home) as host, await guests.create(host) as sb:
        await sb.persist()
        for seed in range(3):
            await sb.files.write(f"change-{seed}", noise(10 * MiB, seed))
            assert 10 * MiB < (await sb.persist()).sent < 30 * MiB
        await sb.sleep()
        await until(sb, "is_stored")
        assert (await sb.persist()).sent == 0
        assert (await sb.info()).state == "asleep"


async def test_it_is_stored_at_intervals_and_after_a_sleep_or_a_change(home, other):
    async with qsbx.open_host(home, store_interval=2) as host, await guests.create(host) as sb:
        first = await until(sb, "stored_at")

        async def is_stored_again():
            return (await sb.info()).stored_at > first

        await eventually(is_stored_again)
        await guests.set_number(sb, 1)
        await sb.sleep()
        await sb.update(labels={"new": "label"})
        await until(sb, "is_stored")
        async with qsbx.open_host(other) as second, await second.recover(sb.id, force=True) as copy:
            assert (await copy.info()).labels == {"new": "label"}
            assert await guests.number(copy) == 1
            await until_gone(host, sb.id)
            assert await host.list() == []  # The store had all of it, so no copy is kept.


async def test_only_a_persistent_sandbox_is_stored(home):
    async with qsbx.open_host(home) as host, await guests.create(host, persistent=False) as sb:
        with pytest.raises(qsbx.InvalidOption, match="ends with its program"):
            await sb.persist()
        await sb.sleep()
        with pytest.raises(qsbx.NotFound, match="the store has no sandbox"):
            await host.recover("kept")


@pytest.mark.parametrize("fault", ["cut", "silence"])
async def test_a_store_that_is_down_is_seen_and_stops_no_local_work(
    store, home, monkeypatch, fault
):
    monkeypatch.setattr(service, "RETRY_SECONDS", 1)
    async with qsbx.open_host(home) as host, await guests.create(host) as sb:
        await sb.persist()
        getattr(store.way, fault)()
        assert "cannot be used" in await until(sb, "store_problem")
        assert "cannot be used" in (await host.store_info()).problem
        with pytest.raises(qsbx.StoreUnavailable):
            await sb.persist()
        (fork,) = await sb.fork(persistent=True)
        await fork.destroy()
        await sb.sleep()
        await guests.set_number(sb, 1)
        await sb.sleep()
        assert not (await sb.info()).is_stored
        store.way.mend()
        await until(sb, "is_stored")
        assert (await sb.info()).store_problem == ""


async def test_a_host_opens_while_its_store_is_down_and_catches_up(store, home):
    store.way.cut()
    async with qsbx.open_host(home) as host:
        await guests.create(host)
    async with qsbx.open_host(home) as host:
        store.way.mend()
        await until(sb := await host.get("kept"), "is_stored")
        store.way.cut()
        await sb.destroy()
    store.way.mend()
    async with qsbx.open_host(home) as host:
        await until_stored(host)


async def test_a_host_with_a_silent_store_knows_its_id_and_plans_nothing_for_the_gone(store, home):
    store.way.silence()
    async with qsbx.open_host(home) as host:
        assert (await host.store_info()).host == (home / "id").read_text().strip()
        services = (each for each in gc.get_objects() if type(each) is service.Replication)
        (ours,) = (each for each in services if each._home.path == home)
        for persistent in (False, True):
            await (await host.create(persistent=persistent)).destroy()
        assert ours._due == {}
        store.way.mend()


async def test_a_host_that_lives_keeps_its_sandbox_unless_forced(home, other):
    async with qsbx.open_host(home) as host, qsbx.open_host(other) as second:
        await (sb := await guests.create(host)).persist()
        await sb.checkpoint()
        await guests.set_number(sb, 1)
        with pytest.raises(qsbx.InUse, match="lives"):
            await second.recover("kept")
        assert (await host.recover("kept")).id == sb.id
        async with await second.recover("kept", force=True) as taken:
            assert await guests.number(taken) == 0
            await until_gone(host, sb.id)
            assert processes.vms_in(home) == []
            with pytest.raises(qsbx.SandboxGone, match="another host has recovered it"):
                await sb.run("true")
            (kept,) = await host.list(labels={"qsbx.superseded": sb.id})
            async with await host.get(kept.id) as copy:
                assert await guests.number(copy) == 1
                await copy.restore(*await host.checkpoints.list(sandbox=kept.id))
                assert await guests.number(copy) == 0


async def test_of_two_hosts_that_recover_at_once_one_wins(home, other, scratch):
    async with qsbx.open_host(home) as host:
        await guests.create(host)
    won = []

    async def recover(host):
        with contextlib.suppress(qsbx.InUse):
            won.append(await host.recover("kept"))

    async with qsbx.open_host(other) as b, qsbx.open_host(homes.stock(scratch / "third")) as c:
        async with trio.open_nursery() as nursery:
            for each in (b, c):
                nursery.start_soon(recover, each)
        (sb,) = won
        assert await guests.number(sb) == 0
        async with qsbx.open_host(home) as host:  # It must never wake its old copy.
            assert await host.list() == []
        await sb.destroy()


async def test_a_migration_hands_the_lease_over(store, home, other):
    async with qsbx.open_host(home) as host, serving.remote_host(other) as second:
        await (sb := await guests.create(host)).persist()
        await sb.migrate(second)
        await guests.set_number(sb, 1)
        assert (await sb.persist()).sent < 100 * MiB
        entry = entries.read(store.bucket, entries.sandbox_key(sb.id)).entry
        assert (entry.host, entry.moved_to) == ((await second.store_info()).host, None)
        with pytest.raises(qsbx.InUse):
            await host.recover(sb.id)
        async with await host.recover(sb.id, force=True) as back:
            assert await guests.number(back) == 1
            await until_gone(second, sb.id)
        for info in await second.list():
            await (await second.get(info.id)).destroy()


@pytest.mark.parametrize("damage", ["is damaged", "has lost its"])
async def test_a_bad_chunk_gives_an_error_and_no_guest(store, home, other, damage):
    async with qsbx.open_host(home) as host:
        sb = await guests.create(host)
    before = entries.read(store.bucket, key := entries.sandbox_key(sb.id))
    recipe = recipes.read(
        store.bucket, before.entry.files[before.entry.sandbox.disks[0].layers[-1]]
    )
    good, _ = store.bucket.get(chunk := recipe.chunks[0])
    if damage == "is damaged":
        store.bucket.put(chunk, zstandard.compress(zstandard.decompress(good)[::-1]))
    else:
        store.bucket.delete([chunk])
    async with qsbx.open_host(other) as host:
        with pytest.raises(qsbx.StorageError, match=damage) as caught:
            await host.recover("kept")
        assert chunk in caught.value.message
        assert await host.list() == homes.staged(other) == []
        assert entries.read(store.bucket, key) == before
        store.bucket.put(chunk, good)
        async with await host.recover("kept") as sb:
            assert await guests.number(sb) == 0


async def test_a_host_that_cannot_load_the_memory_offers_a_boot(home, other, monkeypatch):
    async def refuse(_):
        return "its CPU lacks avx9"

    async with qsbx.open_host(home) as host, qsbx.open_host(other) as second:
        sb = await guests.create(host)
        await output(sb, "echo unsynced >file")
        await sb.persist()
        with monkeypatch.context() as patch:
            patch.setattr(hardware, "why_not_resumable", refuse)
            with pytest.raises(qsbx.BootError, match="lacks avx9") as caught:
                await second.recover("kept", force=True)
        assert "--boot" in caught.value.hint
        async with await second.recover("kept", force=True, boot=True) as booted:
            assert (await booted.info()).state == "running"
            assert await output(booted, "cat file") == "unsynced"
            assert await booted.processes() == []


async def test_a_short_disk_evicts_stored_sleepers_and_a_call_fetches_one(store, home, monkeypatch):
    async def own_disk():
        return next(each.own for each in await host.disk_usage() if each.kind == "sandbox")

    async with qsbx.open_host(home) as host:
        sb = await guests.create(host)
        await sb.files.write("big", data := noise(20 * MiB))
        for number in (1, 2):
            await guests.set_number(sb, number)
            await sb.sleep()
            assert await own_disk() > 20 * MiB
            with monkeypatch.context() as patch:
                patch.setattr(eviction, "KEEP_FREE", 1 << 60)
                await until(sb, "evicted")
            assert await own_disk() < 2 * MiB
            await sb.update(labels={"round": str(number)})
            await host.gc()
            store.way.cut()
            with pytest.raises(qsbx.StoreUnavailable):
                await sb.run("true")
            store.way.mend()
            assert await guests.number(sb) == number
        await sb.sleep()
        monkeypatch.setattr(eviction, "KEEP_FREE", 1 << 60)
        await until(sb, "evicted")
    async with qsbx.open_host(home, store="") as host:
        with pytest.raises(qsbx.StorageError, match="opened with none"):
            await (await host.get("kept")).run("true")
    async with qsbx.open_host(home) as host, await host.get("kept") as sb:
        (fork,) = await sb.fork(persistent=False)
        assert await fork.files.read_bytes("big") == data


async def test_images_checkpoints_and_volumes_serve_every_host(home, other):
    async with qsbx.open_host(home) as host, qsbx.open_host(other) as second:
        await host.volumes.create("work", size="32M")
        async with await guests.create(host, persistent=False) as sb:
            await guests.set_number(sb, 7)
            await sb.checkpoint("ready")
            await sb.commit("team/app:1")
        things = ("checkpoint", "ready"), ("image", "team/app:1"), ("volume", "work")
        await until_stored(second, *things)
        async with await second.create(checkpoint="ready") as sb:
            assert await guests.number(sb) == 7
        options = {**guests.KEPT, "persistent": False, "volumes": {"/work": "work"}}
        async with await second.create(image="team/app:1", **options) as sb:
            await output(sb, "cp n7 /work/", user="root")
            await second.gc()
            with pytest.raises(qsbx.InUse, match="another host"):
                await host.create(**options)
        await second.gc()
        async with await host.create(**options) as sb:
            assert await output(sb, "head -1 /work/n7") == "7"
        await second.checkpoints.remove("ready")
        await second.gc()
        await host.gc()
        assert await host.checkpoints.list() == []


async def test_a_tenant_sees_and_recovers_only_its_own_within_its_quota(home, other):
    @contextlib.asynccontextmanager
    async def tenant(name, **options):
        token = await server.host.tokens.create(tenant=name, **options)
        async with qsbx.connect(server.urls[0], token.secret) as host:
            yield host

    opening = functools.partial(qsbx.open_server, listen="ws://127.0.0.1:0")
    async with opening(home) as server, tenant("ann") as ann:
        sb = await guests.create(ann)
        await sb.checkpoint("ready")
        await sb.commit("data")
        await sb.persist()
    async with opening(other) as server, tenant("ann") as ann, tenant("bob") as bob:
        assert await stored(ann) == {
            ("sandbox", "ann/kept"),
            ("checkpoint", "ann/ready"),
            ("image", "ann/data"),
        }
        assert (await ann.images.inspect("data")).tenant == "ann"
        async with tenant("ann", max_ttl="1h") as brief:
            with pytest.raises(qsbx.PermissionDenied, match="ttl"):
                await brief.recover("kept")
        assert (await stored(bob), (await bob.store_info()).url) == (set(), "")
        for key in ("kept", "ann/kept", sb.id):
            with pytest.raises(qsbx.NotFound):
                await bob.recover(key, force=True)
        for key in ("ready", "ann/ready"):
            with pytest.raises(qsbx.NotFound):
                await bob.create(checkpoint=key)
        assert await server.host.checkpoints.list() == []
        async with tenant("ann", max_memory="128M") as poor:
            with pytest.raises(qsbx.CapacityError):
                await poor.recover("kept")
        async with await ann.recover("kept") as sb, await ann.create(checkpoint="ready") as clone:
            assert await guests.number(sb) == await guests.number(clone) == 0


def test_the_commands_move_a_sandbox_through_the_store(cached_home):
    with cli.new_user() as second:
        with cli.new_user() as first:
            first.run("create", "web", "--memory", "256M")
            first.run("exec", "web", "--", "touch", "made")
            assert first.run("persist", "web") == "web\n"
            assert first.json("inspect", "web")[0]["stored_at"]
            assert "STORED" in first.run("top")
            assert second.run("store").splitlines()[1].split()[:2] == ["sandbox", "web"]
            assert b"--force" in second.attempt("recover", "web").stderr
        assert second.run("recover", "web") == "web\n"
        second.run("exec", "web", "--", "test", "-e", "made")
        assert json.loads(second.run("store", "--json"))["items"][0]["place"] == "here"


async def test_a_paused_sandbox_is_stored_once(home):
    async with qsbx.open_host(home) as host, await guests.create(host) as sb:
        await sb.pause()
        first = await until(sb, "stored_at")
        await trio.sleep(5)  # Several of the host's rounds.
        assert ((await sb.info()).state, (await sb.info()).stored_at) == ("paused", first)
        assert len(await host.audit.read(sb.id, types="Persisted")) == 1


async def test_an_adopted_sandbox_goes_on_being_stored(home):
    async with serving.process(home, store="") as server:
        async with qsbx.connect(server.urls[0]) as host:
            await guests.create(host)
        await server.kill()
    async with qsbx.open_host(home, store_interval=1) as host:
        await trio.sleep(2)  # Its look at the home comes first.
        async with await host.get("kept") as sb:
            await until(sb, "stored_at")
            assert (await sb.info()).state == "running"


async def test_an_emptied_store_is_filled_again(store, home):
    async with qsbx.open_host(home) as host, await guests.create(host) as sb:
        await host.volumes.create("work", size="16M")
        await sb.persist()
        await host.gc()
        store.bucket.delete(list(store.bucket.list("")))
        await sb.persist()
        assert await guests.number(sb) == 0
        await until_stored(host, ("sandbox", "kept"), ("volume", "work"))


async def test_evictions_do_not_lengthen_a_chain_for_ever(home, monkeypatch):
    monkeypatch.setattr(layers, "LONG_CHAIN", 5)
    monkeypatch.setattr(layers, "_SHORT_CHAIN", 3)
    monkeypatch.setattr(eviction, "KEEP_FREE", 1 << 60)
    async with qsbx.open_host(home) as host, await guests.create(host) as sb:
        for number in range(1, 7):
            await guests.set_number(sb, number)
            await sb.sleep()
            await until(sb, "evicted")
        assert len(Home(home).sandboxes.read(sb.id).disks[0].layers) <= 5
        assert await guests.number(sb) == 6


async def test_a_recovery_that_fails_late_gives_the_lease_back(store, home, other, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    def losing_its_reply(*args, write=entries.write):
        write(*args)
        raise qsbx.StoreUnavailable("the connection was reset")

    async with qsbx.open_server(home) as server:
        token = await server.host.tokens.create(tenant="ann")
        async with qsbx.connect(server.urls[0], token.secret) as ann:
            await ann.volumes.create("work", size="32M")
        sb = await guests.create(server.host, volumes={"/work": "ann/work"})
    before = entries.read(store.bucket, key := entries.sandbox_key(sb.id)).entry
    async with qsbx.open_host(other) as host:
        with monkeypatch.context() as patch, pytest.raises(qsbx.Error, match="space"):
            patch.setattr(layers, "with_new_tops", full)
            await host.recover("kept")
        assert entries.read(store.bucket, key).entry.lease == before.lease
        with monkeypatch.context() as patch, pytest.raises(qsbx.StoreUnavailable):
            patch.setattr(entries, "write", losing_its_reply)
            await host.recover("kept")
        assert entries.read(store.bucket, key).entry.lease == before.lease
        await (await host.recover("kept")).destroy()
        assert [each.full_name for each in await host.volumes.list()] == ["ann/work"]
