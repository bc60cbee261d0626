"""Work ends as it would have without sleep, and what only waits for input still sleeps."""

import pytest
import trio

from tests.support import network
from tests.support.guests import is_in, output, state
from tests.support.processes import eventually

IDLE = 2
# Answers each line with as many events as it asks for, each later than the sandbox would sleep.
SLOW_SERVER = f"""
import socket, time
server = socket.create_server(("127.0.0.1", 8000))
print(flush=True)
while True:
    with server.accept()[0] as client:
        request = client.recv(1000)
        if b"HTTP" in request:
            client.sendall(b"HTTP/1.1 200 OK\\r\\nConnection: close\\r\\n\\r\\n")
        for _ in range(2 if b"HTTP" in request else 1):
            time.sleep({3 * IDLE})
            client.sendall(b"event\\n")
"""
TICKING_SERVER = """
import select, socket
server = socket.create_server(("127.0.0.1", 8000))
while True:
    select.select([server], [], [], 0.5)
"""


@pytest.mark.parametrize(
    "job",
    [
        f"sleep {4 * IDLE}",
        f"for n in 1 2; do echo $n; sleep {2 * IDLE}; done",
        f"python3 -Sc 'import time; time.sleep({4 * IDLE})'",
    ],
    ids=["sleeps", "prints", "python"],
)
@pytest.mark.parametrize("option", ["idle", pytest.param("pause_after", marks=pytest.mark.slow)])
async def test_a_background_job_ends_before_its_sandbox_rests(host, job, option):
    sb = await host.create(**{option: IDLE})
    await sb.run(f"({job}; echo done >result) >/dev/null 2>&1 &")
    await eventually(is_in(sb, {"idle": "asleep", "pause_after": "paused"}[option]))
    assert await output(sb, "cat result") == "done"


@pytest.mark.parametrize("way", ["forward", "expose"])
@pytest.mark.slow
async def test_a_client_gets_the_reply_that_it_is_owed_and_then_the_server_sleeps(host, way):
    sb = await host.create(idle=IDLE)
    await (await sb.spawn(["python3", "-Sc", SLOW_SERVER])).stdout.receive_some()
    with trio.fail_after(90):
        if way == "forward":
            async with sb.forward(8000) as address, await trio.open_tcp_stream(*address) as stream:
                await stream.send_all(b"ask\n")
                assert await network.read_all(stream) == b"event\n"
        else:
            argv = ["curl", "-sS", "--noproxy", "*", "-m", "80", await sb.expose(8000)]
            assert (await trio.run_process(argv, capture_stdout=True)).stdout == b"event\n" * 2
    await eventually(is_in(sb, "asleep"))


@pytest.mark.slow
async def test_an_idle_server_shell_and_interpreter_let_it_sleep(host):
    sb = await host.create(idle=IDLE)
    await sb.spawn(["python3", "-Sc", TICKING_SERVER])
    await sb.spawn(["python3", "-Si"], pty=True)
    await sb.spawn(["bash", "-i"], pty=True)
    await sb.spawn("sleep infinity")
    await eventually(is_in(sb, "asleep"))


async def test_the_stats_say_what_keeps_it_awake(sb):
    job = await sb.spawn(["sleep", "1000"])
    await sb.spawn("cat", keep_awake=True)

    async def says():
        awake = (await sb.stats()).kept_awake_by
        return {f"sleep (pid {job.pid}) waits on a timer"} < set(awake) and awake

    async def says_both():
        return "a process was spawned with keep_awake" in (await says() or ())

    await eventually(says_both)
    await sb.sleep()
    assert ((await sb.stats()).kept_awake_by, await state(sb)) == ((), "asleep")


async def test_a_new_sandbox_and_a_fork_count_only_their_own_cpu(sb):
    async def since_boot(sb):
        user, nice, system = map(int, (await output(sb, "head -1 /proc/stat")).split()[1:4])
        return (user + nice + system) / 100

    for each in (sb, *await sb.fork()):
        assert (await each.stats()).cpu_seconds < await since_boot(each) / 2
