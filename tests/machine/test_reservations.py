"""Disk space for the memory of running guests, and templates that no longer load."""

import json
import shutil
import types

import pytest

import qsbx
from qsbx._machine import capacity
from tests.support import guests, owners

GiB = 1 << 30


@pytest.fixture
def room_for_one(monkeypatch):
    usage = types.SimpleNamespace(free=capacity.DISK_FLOOR + 3 * GiB // 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


async def test_a_running_guest_reserves_its_memory_until_it_ends_or_sleeps(
    home, host, room_for_one
):
    first = await host.create(memory="1G")
    for another in (lambda: host.create(memory="1G"), first.fork):
        with pytest.raises(qsbx.CapacityError, match="for the memory of guests"):
            await another()
    await first.sleep()
    second = await host.create(memory="1G")
    with pytest.raises(qsbx.CapacityError):
        await first.wake()
    await second.destroy()
    await first.run("true", check=True)
    await first.destroy()
    assert list(home.glob("reserved/*")) == []


async def test_a_reservation_holds_against_other_processes_and_outlives_its_owner(
    host, room_for_one
):
    async with owners.running('await host.create(name="big", persistent=True)') as owner:
        await owners.kill(owner)
    with pytest.raises(qsbx.CapacityError, match="for the memory of guests"):
        await host.create(memory="1G")
    await (await host.get("big")).destroy()
    await host.create(memory="1G")


@pytest.mark.slow
@pytest.mark.parametrize("pooled", [False, True])
async def test_a_template_that_no_longer_loads_is_made_again(home, host, pooled):
    await (await host.create(**guests.SMALL)).destroy()
    for record in home.glob("templates/*/record.json"):
        template = json.loads(record.read_text())
        if template["hardware"]["memory"] == GiB // 4:
            (record.parent / template["saved"]).unlink()  # It is a link to the cache's.
            (record.parent / template["saved"]).write_text("what another QEMU might have saved")
    if pooled:
        async with host.pool(1, **guests.SMALL) as pool:
            await pool.wait_full()
    await (await host.create(**guests.SMALL)).run("true", check=True)
