"""Hosts that are killed or cut off, and a store that loses a node."""

import contextlib
import os
import shutil
import signal
import sys

import pytest
import trio

import qsbx
from tests.replication import guests
from tests.support import homes, namespaces, processes, sites, stores
from tests.support.processes import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


async def power_off(home):
    for pid in processes.all_in(home):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    await eventually(lambda: not processes.all_in(home))
    shutil.rmtree(home)


async def test_a_host_killed_at_any_step_loses_nothing_that_was_persisted(store, home, scratch):
    async with qsbx.open_host(home) as host:
        await guests.create(host)
    promised, stored = 0, 0
    for seed in range(20):
        folder = scratch / f"victim-{seed}"
        argv = [sys.executable, "-Wignore", "-m", "tests.replication.victim"]
        argv += [folder if seed % 5 == 0 else homes.stock(folder), str(seed)]
        done = await trio.run_process(argv, capture_stdout=True, check=False)
        await power_off(folder)
        assert done.returncode == -signal.SIGKILL
        for word, rest in (line.split(" ", 1) for line in done.stdout.decode().splitlines()):
            if word == "found":
                assert int(rest) >= promised
            elif word == "stored":
                promised, stored = int(rest), stored + 1
    assert stored >= 10
    async with qsbx.open_host(scratch / "last") as host:
        await host.gc()
        async with await host.recover("kept") as sb:
            assert await guests.number(sb) >= promised


@contextlib.asynccontextmanager
async def three_nodes(home, other, monkeypatch):
    """Yield the hub, two servers, and the store's processes. Each server uses its own node."""
    async with sites.pair(home, other, home.parent) as (hub, a, b):
        with contextlib.ExitStack() as stack:
            names = [namespaces.address(number) for number in (1, 2, 3)]
            nodes = [
                stack.enter_context(stores.started(own, home.parent / "store", *names))
                for own in (
                    _with_own_disk(x, home.parent, n) for n, x in enumerate((hub, a.place, b.place))
                )
            ]
            for each in nodes:
                for name, value in stores.variables(each).items():
                    monkeypatch.setenv(name, value)
            await a.start()
            await b.start()
            yield hub, a, b, nodes
            for site in (a, b):
                site.server.process.terminate()
                await site.server.process.wait()


def _with_own_disk(place, folder, number):
    """Return a place where the folder `store` is another one."""
    (folder / "store").mkdir(exist_ok=True)
    (own := folder / f"store-{number}").mkdir()
    mount = 'mount --bind "$0" "$1" && shift && exec "$@"'
    private = namespaces.Namespace(place.pid)
    private.prefix += ["unshare", "--mount", "sh", "-c", mount, own, folder / "store"]
    return private


async def test_a_store_of_three_loses_a_node_and_nothing_else(home, other, monkeypatch):
    async with three_nodes(home, other, monkeypatch) as (hub, a, b, nodes):
        async with a.connect(reconnect=0.1) as host:
            sb = await guests.create(host)
            await guests.set_number(sb, 1)
            await sb.persist()
            nodes[1].kill()
            await a.server.kill()
        await power_off(home)
        hub.run("ip link set port2 down")
        shutil.rmtree(home.parent / "store-1")
        async with b.connect() as host, await host.recover("kept") as sb:
            assert await guests.number(sb) == 1
            await guests.set_number(sb, 2)
            assert (await sb.persist()).sent > 0


async def test_across_a_partition_the_old_owner_never_commits(home, other, monkeypatch):
    async def keep_persisting(sb, task_status):
        nonlocal number
        with contextlib.suppress(qsbx.SandboxGone):
            while True:
                await guests.set_number(sb, number := number + 1)
                with contextlib.suppress(qsbx.StoreUnavailable):
                    await sb.persist()
                    committed.append(number)
                if number == 2:
                    task_status.started()

    number, committed = 0, []
    async with sites.pair(home, other, home.parent) as (hub, a, b):
        # A store of one node, on the second server's machine, that the first reaches as well.
        with stores.started(b.place, home.parent / "store") as process:
            for name, value in stores.variables(process).items():
                monkeypatch.setenv(name, value)
            await b.start()
            with b.place.entered():
                way = stores.Way(b.place, namespaces.address(3))
            with contextlib.closing(way):
                monkeypatch.setenv("AWS_ENDPOINT_URL", way.url)
                await a.start()
                async with a.connect() as old, b.connect() as new:
                    async with trio.open_nursery() as nursery:
                        await nursery.start(keep_persisting, await guests.create(old))
                        await trio.sleep(1)
                        hub.run(*namespaces.parting("on"))
                        sb = await new.recover("kept")
                        before = committed.copy()
                        assert await guests.number(sb) >= before[-1]
                        await guests.set_number(sb, 1000)
                        await sb.persist()
                        hub.run(*namespaces.parting("off"))
                    assert committed == before

                    async def superseded():
                        return await old.list(labels={"qsbx.superseded": sb.id})

                    (kept,) = await eventually(superseded)
                    await eventually(lambda: not processes.vms_in(home))
                    async with await old.get(kept.id) as copy:
                        assert await guests.number(copy) > before[-1]
                await b.server.stop()
                shutil.rmtree(other)
                async with a.connect() as old, await old.recover("kept") as sb:
                    assert await guests.number(sb) == 1000
                await a.server.stop()
