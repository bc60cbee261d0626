"""$QSBX_SOAK_SECONDS sets the length, and $QSBX_SOAK_SEED the seed.

The seed fixes the choices, but not how the workers and the faults interleave.
"""

import collections
import contextlib
import functools
import os
import re
import shutil
import signal
import socket

import pytest
import trio

import qsbx
from qsbx import _tasks
from qsbx._bucket import collection
from tests.support import disks, guests, homes, processes, serving
from tests.support.stores import Way

from . import faults, operations, workers
from .gauges import Gauges
from .scene import OWNER_OPTIONS, POPULATION, Scene

FULL_LENGTH = 20 * 60
SECONDS = float(os.environ.get("QSBX_SOAK_SECONDS", FULL_LENGTH))
SEED = int(os.environ.get("QSBX_SOAK_SEED", 1))
WORKERS = 3
KINDS = [*(operation.__name__ for operation in operations.OPERATIONS), *faults.KINDS]


@pytest.fixture
def small_home(cached_home, scratch):
    with disks.mounted(scratch, "7g") as home:
        yield home
        for pid in processes.vms_in(home):  # Left by a failure, and in the way of unmounting.
            os.kill(pid, signal.SIGKILL)
        trio.run(processes.eventually, lambda: not processes.all_in(home))


@pytest.fixture
def local():
    yield (folder := homes.scratch())
    shutil.rmtree(folder)


def descriptors():
    """Describe all but the connections to the store, which its client keeps in a pool."""

    def describe(fd):
        if not (target := os.readlink(f"/proc/self/fd/{fd}")).startswith("socket:"):
            return re.sub(r"\[\d+\]", "", target)
        with socket.socket(fileno=os.dup(fd)) as sock:
            is_listening = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            is_pooled = sock.family == socket.AF_INET and not is_listening and is_to_store(sock)
            return None if is_pooled else f"{sock.family.name} {sock.getsockname()}"

    def is_to_store(sock):
        with contextlib.suppress(OSError):  # One that the store has reset has no peer.
            return sock.getpeername()[1] in Way.ports
        return True

    found = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.append(describe(int(name)))
    return collections.Counter(filter(None, found))


def tasks(task=None):
    task = task or trio.lowlevel.current_root_task()
    children = (child for nursery in task.child_nurseries for child in nursery.child_tasks)
    return sorted([task.name, *(name for child in children for name in tasks(child))])


async def census(home):
    """Return all that must not grow. The audit log may, and so may a cache with a limit."""
    growing = (home / "audit", home / "page-digests")
    await processes.end_standbys()
    return {
        "processes": processes.all_in(home),
        "descriptors": descriptors(),
        "tasks": tasks(),
        "files": {path for path in home.rglob("*") if not any(map(path.is_relative_to, growing))},
    }


async def assert_back_to(before, home):
    async def is_back():
        return await census(home) == before

    with contextlib.suppress(trio.TooSlowError):
        await processes.eventually(is_back, 60)
        return
    after = await census(home)
    assert sorted(after["files"] ^ before["files"]) == []
    assert after["descriptors"] == before["descriptors"]
    assert after == before


async def soak(scene, gauges):
    async with contextlib.AsyncExitStack() as stack:
        striker = faults.Faults(scene, stack)
        await striker.start_server()
        for number in range(POPULATION):
            await workers.perform(scene, operations.create, scene.add(elsewhere=bool(number % 2)))
        deadline = trio.current_time() + SECONDS
        async with _tasks.open_nursery() as nursery:
            nursery.start_soon(striker.strike_until, deadline)
            nursery.start_soon(gauges.watch_until, deadline)
            nursery.start_soon(gauges.collect_until, deadline)
            for _ in range(WORKERS):
                nursery.start_soon(workers.work_until, scene, deadline)
        # Before the last checks, which are operations too.
        missing = [kind for kind in KINDS if not scene.counts[kind]]
        for subject in list(scene.subjects):
            await workers.finish(scene, subject)
    return missing


@contextlib.asynccontextmanager
async def echo_server():
    async def echo(stream):
        with contextlib.suppress(trio.BrokenResourceError):
            async for data in stream:
                await stream.send_all(data)

    async with _tasks.open_nursery() as nursery:
        serve = functools.partial(trio.serve_tcp, echo, 0, host="127.0.0.1")
        (listener,) = await nursery.start(serve)
        yield listener.socket.getsockname()[1]
        nursery.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def open_scene(home, store, local):
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        other = await enter(qsbx.open_host(homes.stock(local / "other")))
        way = store.new_way()
        host = await enter(qsbx.open_host(home, **OWNER_OPTIONS))
        async with serving.process(home):  # Its lock file stays, as does the template.
            for each in (host, other):
                await (await each.create(**guests.SMALL)).destroy()
        token, port = await host.tokens.create(scopes="admin"), await enter(echo_server())
        yield Scene(
            home, host, SEED, way=way, other=other, local=local, echo_port=port, token=token.secret
        )


def report(scene, gauges):
    counts = (f"{kind}: {scene.counts[kind]}" for kind in dict.fromkeys([*KINDS, *scene.counts]))
    levels = (f"{name}, in each third: {thirds}" for name, thirds in gauges.thirds().items())
    return "\n  ".join([f"\nSoak of {SECONDS:g} s, seed {SEED}", *counts, *levels])


@pytest.mark.slow
@pytest.mark.timeout(SECONDS + 1500)
async def test_random_operations_and_faults_lose_nothing_and_leave_nothing(
    small_home, store, local, capsys, monkeypatch
):
    home = small_home
    # A killed owner's upload holds collections up for this long, and here owners die every minute.
    monkeypatch.setattr(collection, "ABANDONED_SECONDS", 90)
    store.size()  # The store's client has descriptors of its own from its first use.
    outside = descriptors(), tasks()

    async def is_unused():
        """The other home tells the store of a destroy a moment later, and may be in an upload."""
        info = await scene.other.store_info()
        return (info.problem, info.items, store.bucket.list(f"uploads/{info.host}")) == ("", (), {})

    async def is_collected():
        return (await scene.host.gc()).kept == ()

    async with open_scene(home, store, local) as scene:
        before, gauges = await census(home), Gauges(scene, store)
        try:
            missing = await soak(scene, gauges)
        finally:
            with capsys.disabled():
                print(report(scene, gauges))  # noqa: T201
        assert await scene.host.list() == await scene.host.checkpoints.list() == []
        await assert_back_to(before, home)
        await processes.eventually(is_unused)
        await processes.eventually(is_collected, 400)
        assert (await scene.host.store_info()).items == ()
        assert store.size("chunks") == 0
    scene.way.close()
    assert (descriptors(), tasks()) == outside
    assert homes.leftovers(home) == []
    assert not (missing or gauges.grown()) or SECONDS < FULL_LENGTH
