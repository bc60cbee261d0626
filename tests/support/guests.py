"""Marks to leave in a guest, that show whether its memory and disk came through."""

import json

import trio

import qsbx

SMALL = {"memory": "256M"}
UNBIND_BALLOON = "cd /sys/bus/virtio/drivers/virtio_balloon && echo virtio[0-9]* >unbind"

_COUNTER = "for ((n = 1; ; n++)); do echo $n >>/dev/shm/count; sleep 0.1; done"


async def start_counter(sb):
    """Start a process that counts in memory."""
    await sb.spawn(_COUNTER, name="counter")
    await sb.run("until [ -s /dev/shm/count ]; do sleep 0.05; done", check=True)


async def count(sb):
    """Return the counter's value, having checked that it runs and has missed no number."""
    (counter,) = [process for process in await sb.processes() if process.name == "counter"]
    assert counter.exit is None
    numbers = list(map(int, (await sb.files.read_text("/dev/shm/count")).split()))
    assert numbers == list(range(1, len(numbers) + 1))
    return len(numbers)


async def output(sb, command):
    return (await sb.run(command, check=True)).stdout.strip()


async def state(sb):
    return (await sb.info()).state


def is_in(sb, wanted):
    async def check():
        return await state(sb) == wanted

    return check


def is_gone(sb):
    async def check():
        try:
            await sb.info()
        except qsbx.SandboxGone:
            return True
        return False

    return check


def folder(home, sb):
    return home / "sandboxes" / sb.id


def manifest(home, sb):
    return json.loads((folder(home, sb) / "record.json").read_text())


async def stop_agent(sb, *, seconds=None):
    """Stop the guest's agent: for ever, or for some seconds of the guest's own running."""
    script = "sleep 0.3; pkill -STOP qsbx-agent"
    if seconds is not None:
        script += f"; sleep {seconds}; pkill -CONT qsbx-agent"
    await sb.spawn(script, user="root")
    with trio.fail_after(60):
        while True:
            with trio.move_on_after(1.5) as silence:
                await sb.files.stat("/")
            if silence.cancelled_caught:
                return
