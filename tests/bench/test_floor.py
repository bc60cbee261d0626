import os
import re
import signal
from pathlib import Path

import pytest
import trio

import qsbx
from qsbx_bench import system
from qsbx_bench.floor import open_floor
from tests.support import processes

pytestmark = pytest.mark.slow


def machine_in(argv):
    """Leave out what says where its files are: the floor opens those by name."""
    text = re.sub(r"\0-(object|blockdev|add-fd)\0[^\0]*", "", "\0".join(argv[1:]))
    return re.sub(r"(fd=|fdset/|drive=)[\w-]+", "", text).split("\0")


async def test_the_floor_is_a_sandboxs_qemu_and_wakes_from_no_process(home):
    async with qsbx.open_sandbox(home=home) as model:
        wanted = await system.qemu_command(model)
        async with open_floor(model) as floor:
            for size in (1, 4097, (1 << 20) + 32769):
                assert processes.vms_in(home) == []
                seconds = await floor.wake()
                assert 0 < seconds.resumed < seconds.answered
                (pid,) = processes.vms_in(home)
                found = Path(f"/proc/{pid}/cmdline").read_text().split("\0")[:-1]
                assert machine_in(found) == machine_in(wanted)
                assert await floor.send(size) > 0 and await floor.receive(size) > 0
                await floor.sleep()

            await floor.wake()
            os.kill(processes.vms_in(home)[0], signal.SIGKILL)
            with pytest.raises(qsbx.BootError, match="the floor's QEMU ended"):
                await floor.receive(1)
        assert (await model.run(["echo", "whole"])).stdout == "whole\n"
    assert list(home.rglob("floor")) == []


async def test_cancelling_the_floors_boot_leaves_no_process_or_descriptor(home, no_standbys):
    async def boot():
        async with open_floor(model):
            await trio.sleep_forever()

    async with qsbx.open_sandbox(home=home) as model:
        await model.sleep()
        before = (processes.descriptors(), processes.children())
        await model.wake()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(boot)
            await processes.eventually(
                lambda: any(processes.vms_in(folder) for folder in home.glob("sandboxes/*/floor"))
            )
            nursery.cancel_scope.cancel()
        assert processes.vms_in(home) == []
        assert (processes.descriptors(), processes.children()) == before
