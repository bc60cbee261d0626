"""$QSBX_SOAK_SECONDS sets the length, and $QSBX_SOAK_SEED the seed.

The seed fixes the choices, but not how the workers and the faults interleave.
"""

import contextlib
import os
import signal

import pytest
import trio

import qsbx
from qsbx import _tasks
from tests.support import disks, guests, homes, processes, serving

from . import faults, operations, workers
from .scene import MAX_RUNNING, POPULATION, Scene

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


def tasks(task=None):
    task = task or trio.lowlevel.current_root_task()
    children = (child for nursery in task.child_nurseries for child in nursery.child_tasks)
    return sorted([task.name, *(name for child in children for name in tasks(child))])


async def census(home):
    """Return all that must not grow. The audit log is meant to."""
    await processes.end_standbys()
    return {
        "processes": processes.all_in(home),
        "descriptors": processes.descriptors(),
        "tasks": tasks(),
        "files": {path for path in home.rglob("*") if not path.is_relative_to(home / "audit")},
    }


async def assert_back_to(before, home):
    async def is_back():
        return await census(home) == before

    with contextlib.suppress(trio.TooSlowError):
        await processes.eventually(is_back, 20)
    after = await census(home)
    assert sorted(after["files"] ^ before["files"]) == []
    assert after == before


async def soak(scene):
    async with contextlib.AsyncExitStack() as stack:
        striker = faults.Faults(scene, stack)
        await striker.start_server()
        for number in range(POPULATION):
            await workers.perform(scene, operations.create, scene.add(elsewhere=bool(number % 2)))
        deadline = trio.current_time() + SECONDS
        async with _tasks.open_nursery() as nursery:
            nursery.start_soon(striker.strike_until, deadline)
            for _ in range(WORKERS):
                nursery.start_soon(workers.work_until, scene, deadline)
        # Before the last checks, which are operations too.
        missing = [kind for kind in KINDS if not scene.counts[kind]]
        for subject in list(scene.subjects):
            await workers.finish(scene, subject)
    return missing


@pytest.mark.slow
@pytest.mark.timeout(SECONDS + 900)
async def test_random_operations_and_faults_lose_nothing_and_leave_nothing(small_home, capsys):
    home, outside = small_home, (processes.descriptors(), tasks())
    async with qsbx.open_host(home, max_running=MAX_RUNNING) as host:
        async with serving.process(home):  # Its lock file stays, as does the template.
            await (await host.create(**guests.SMALL)).destroy()
        before, scene = await census(home), Scene(home, host, SEED)
        try:
            missing = await soak(scene)
        finally:
            with capsys.disabled():
                counts = (
                    f"{kind}: {scene.counts[kind]}"
                    for kind in dict.fromkeys([*KINDS, *scene.counts])
                )
                print(f"\nSoak of {SECONDS:g} s, seed {SEED}", *counts, sep="\n  ")  # noqa: T201
        assert await host.list() == await host.checkpoints.list() == []
        await assert_back_to(before, home)
    assert (processes.descriptors(), tasks()) == outside
    assert homes.leftovers(home) == []
    assert not missing or SECONDS < FULL_LENGTH
