"""Looking at a guest's processes, and reading their output."""

import hashlib
import random

MiB = 1 << 20

# Prints the pids of three children: a plain one, one that ignores SIGTERM, and one that has left.
THREE_CHILDREN = """
sleep 300 & a=$!
(trap '' TERM; exec sleep 300) & b=$!
setsid sleep 300 & c=$!
echo $a $b $c
wait
"""


async def living(sb, pids):
    """Return those of `pids` that exist in the guest, as zombies or otherwise."""
    script = f"for p in {' '.join(map(str, pids))}; do [ ! -e /proc/$p ] || echo $p; done"
    return [int(pid) for pid in (await sb.run(script, check=True)).stdout.split()]


async def output(sb, command, **options):
    return (await sb.run(command, check=True, **options)).stdout.strip()


async def agent_peak_memory(sb):
    """Return the most memory that the agent has ever had, in bytes."""
    script = "grep VmHWM /proc/$(head -1 /sys/fs/cgroup/qsbx-agent/cgroup.procs)/status"
    return int((await output(sb, script)).split()[1]) << 10


async def read_all(stream):
    return b"".join([data async for data in stream])


async def read_until(stream, marker):
    seen = b""
    while marker not in seen:
        data = await stream.receive_some()
        assert data, f"the stream ended with {seen!r}"
        seen += data
    return seen


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def sha256(data):
    return hashlib.sha256(data).hexdigest()
