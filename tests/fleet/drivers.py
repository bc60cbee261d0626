"""Drivers, which test_fleet.py runs inside the cluster. Each node has room for two sandboxes."""

import asyncio
import contextlib
import os
import sys
import tempfile
from pathlib import Path

import pytest
import trio

import qsbx
import qsbx.fleet.aio
import qsbx.fleet.sync
import qsbx.sync
from qsbx.fleet import open_fleet
from tests.fleet.cluster import ADDRESS, A, B
from tests.replication import guests
from tests.support.processes import eventually

SMALL = {"memory": "256M"}


async def reserved(count, of=4):
    """Wait until Ray's own accounts have `count` CPUs in use."""
    import ray

    await eventually(lambda: of - ray.available_resources().get("CPU", 0) == count)


async def tell_test(word):
    sys.stdout.write(f"{word}\n")
    await trio.to_thread.run_sync(sys.stdin.readline)


async def placement():
    async with open_fleet(ADDRESS, wait=0) as fleet:
        assert [(n.url, n.state, n.cpus) for n in await fleet.nodes()] == [
            (A, "open", 2),
            (B, "open", 2),
        ]
        for options, error, words in [
            ({"memory": "1G"}, qsbx.CapacityError, "has 1 CPU and 1 GiB in all"),
            ({"memory": 256}, qsbx.InvalidOption, "not a size"),
            ({"checkpoint": "nope"}, qsbx.NotFound, "no checkpoint 'nope'"),
            ({"image": "nope"}, qsbx.NotFound, "no image 'nope'"),
            ({**SMALL, "user_data": "#!/bin/sh"}, qsbx.InvalidOption, "cloud-init"),
        ]:
            with pytest.raises(error, match=words):
                await fleet.create(**options)
        await reserved(0)

        await (await fleet.host(A)).drain(await fleet.host(B))  # Unknown to the fleet.
        async with await fleet.create(**SMALL) as one, await fleet.create(**SMALL) as two:
            assert [await fleet.locate(sb.id) for sb in (one, two)] == [B, B]
            with pytest.raises(qsbx.CapacityError, match="being drained"):
                await fleet.create(**SMALL)
        await fleet.undrain(A)
        await reserved(0)

        await (await fleet.host(B)).volumes.create("data", size="16M")
        async with await fleet.create(volumes={"/data": "data"}, **SMALL) as sb:
            assert await fleet.locate(sb.id) == B
        await reserved(0)

        # Only A holds the image now. It is chosen although B is emptier.
        await (await fleet.host(B)).images.remove("base")
        first = await fleet.create(name="first", labels={"run": "1"}, **SMALL)
        second = await fleet.create(**SMALL)
        assert [await fleet.locate(sb.id) for sb in (first, second)] == [A, A]
        with pytest.raises(qsbx.AlreadyExists):
            await fleet.create(name="first", **SMALL)
        assert [info.name for info in await fleet.list(labels={"run": "1"})] == ["first"]

        await first.files.write("note", "saved")
        await first.checkpoint("ready")
        with pytest.raises(qsbx.CapacityError, match="no room for 1 CPU and 256 MiB"):
            await fleet.create(checkpoint="ready")
        with tempfile.TemporaryFile() as file:
            await (await fleet.host(A)).checkpoints.export("ready", file)
            file.seek(0)
            await (await fleet.host(B)).checkpoints.import_(file)
        third = await fleet.create(checkpoint="ready")
        assert await fleet.locate(third.id) == B
        assert await third.files.read_text("note") == "saved"
        (child,) = await third.fork()
        await reserved(4)
        await child.destroy()
        await reserved(3)


async def waiting():
    async with open_fleet(ADDRESS, wait="3s") as fleet:
        await reserved(0)
        big = await fleet.create(cpus=2, **SMALL, private_network="team")
        with pytest.raises(qsbx.CapacityError, match=r"no room .* after 3 s"):
            await fleet.create(**SMALL, private_network="team")
        with trio.move_on_after(1) as scope:
            await fleet.create(**SMALL, private_network="team")
        assert scope.cancelled_caught
        await big.destroy()
        await reserved(0)

    async with open_fleet(ADDRESS, wait=None) as fleet, trio.open_nursery() as nursery:
        import ray

        def queued():
            return any(g["state"] == "PENDING" for g in ray.util.placement_group_table().values())

        async def wait_for_room():
            async with await fleet.create(**SMALL, private_network="team"):
                assert [info.cpus for info in await fleet.list()] == [1]

        async with await fleet.create(cpus=2, **SMALL, private_network="team"):
            await reserved(2)
            nursery.start_soon(wait_for_room)
            await eventually(queued)


async def leave_one_behind():
    async with open_fleet(ADDRESS) as fleet:
        sb = await fleet.create(name="kept", persistent=True, **SMALL)
        await sb.spawn("cat", name="echo")
        os._exit(0)


async def drain_and_death():
    async with open_fleet(ADDRESS) as fleet:
        kept = await fleet.get("kept")
        await reserved(1)
        echo = await kept.attach("echo")
        old = await fleet.locate("kept")
        new = B if old == A else A

        await fleet.drain(new)
        stuck = await fleet.drain(old)
        assert not stuck.safe_to_stop
        assert "no open node" in stuck.failed["kept"]
        await fleet.undrain(new)
        drained = await fleet.drain(old)
        assert drained.safe_to_stop
        assert [(m.name, m.url, m.live) for m in drained.moved] == [("kept", new, True)]
        await reserved(1)
        async with await fleet.create(**SMALL) as sb:
            assert await fleet.locate(sb.id) == new

        await fleet.undrain(old)
        await (await fleet.host(old)).volumes.create("pin", size="16M")
        doomed = await fleet.create(name="doomed", volumes={"/pin": "pin"}, **SMALL)
        sleeper = await doomed.spawn("sleep 1000")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(tell_test, old)
            began = trio.current_time()
            with pytest.raises(qsbx.SandboxGone, match=f"the node {old} has died") as caught:
                await sleeper.wait()
        sys.stderr.write(f"after {trio.current_time() - began:.1f} s: {caught.value}\n")
        with pytest.raises(qsbx.SandboxGone, match="has died"):
            await doomed.run("true")
        with pytest.raises(qsbx.NotFound, match="has died"):
            await fleet.get("doomed")
        assert {n.url: n.state for n in await fleet.nodes()} == {old: "dead", new: "open"}

        # These handles came from the connection to the node that has died.
        await echo.stdin.send_all(b"still here")
        assert await echo.stdout.receive_some() == b"still here"
        async with await fleet.create(**SMALL) as sb:
            assert [info.id for info in await fleet.list()] == [kept.id, sb.id]
        await kept.destroy()


async def sharing():
    async def both_are_stored():
        return len((await fleet.store_info()).items) == 2

    async with open_fleet(ADDRESS) as fleet:
        async with await guests.create(fleet, persistent=False) as sb:
            await guests.set_number(sb, 7)
            await sb.checkpoint("ready")
            await sb.commit("team/app:1")
            first = await fleet.locate(sb.id)
        await eventually(both_are_stored, 120)
        await fleet.drain(first)
        for options in ({"checkpoint": "ready"}, {"image": "team/app:1", **SMALL}):
            async with await fleet.create(**options) as sb:
                assert await fleet.locate(sb.id) != first
                await sb.run("test -s n7", check=True)
        await fleet.undrain(first)


async def recovery():
    async with open_fleet(ADDRESS) as fleet:
        sb = await guests.create(fleet)
        await guests.set_number(sb, 1)
        await sb.persist()
        old = await fleet.locate(sb.id)
        async with trio.open_nursery() as nursery:
            began = trio.current_time()
            with pytest.raises(qsbx.OutcomeUnknown, match="host died"):
                await sb.run(
                    "echo; sleep 1000", on_stdout=lambda _: nursery.start_soon(tell_test, old)
                )
        assert await guests.number(sb) == 1
        sys.stderr.write(f"it answered again after {trio.current_time() - began:.1f} s\n")
        assert await fleet.locate("kept") != old
        await reserved(1, of=2)


async def two_deaths():
    async def told_and_seen(state):
        async def is_seen():
            return {node.url: node.state for node in await fleet.nodes()}[old] == state

        await tell_test(old)
        await eventually(is_seen, 120)

    async with open_fleet(ADDRESS) as fleet:
        sb = await guests.create(fleet)
        await guests.set_number(sb, 1)
        await sb.persist()
        old = await fleet.locate(sb.id)
        async with await fleet.create(cpus=2, **SMALL):  # It fills the other node.
            await told_and_seen("dead")
            with pytest.raises(qsbx.HostUnreachable, match="no other has it yet") as caught:
                await sb.run("true")
            assert "no room" in caught.value.hint
            await told_and_seen("open")
            assert (await guests.number(sb), await fleet.locate(sb.id)) == (1, old)
        await told_and_seen("dead")
        assert await guests.number(sb) == 1
        assert await fleet.locate(sb.id) != old


async def other_callers():
    def blocking():
        with qsbx.fleet.sync.open_fleet(ADDRESS) as fleet:
            assert isinstance(sb := fleet.get("kept"), qsbx.sync.Sandbox)
            assert sb.run("head -1 n1").stdout == "1\n"

    async def awaiting():
        async with qsbx.fleet.aio.open_fleet(ADDRESS) as fleet:
            async with await fleet.create(**SMALL) as sb:
                assert (await sb.run("echo hi")).stdout == "hi\n"
            await (await fleet.recover("kept")).destroy()

    await trio.to_thread.run_sync(blocking)
    await trio.to_thread.run_sync(asyncio.run, awaiting())


async def uploading_nothing():
    import ray  # As a program may have, before it opens a fleet.
    from ray.experimental import internal_kv

    with tempfile.TemporaryDirectory() as project, contextlib.chdir(project):
        Path(".env").write_text("API_KEY=private")
        async with open_fleet(ADDRESS):
            assert internal_kv._internal_kv_list("gcs://") == []
            assert not ray.get_runtime_context().runtime_env


if __name__ == "__main__":
    trio.run(globals()[sys.argv[1]])
