"""`Sandbox.spawn`, and the streams and terminals of its processes."""

import signal

import pytest
import trio
import trio.testing

import qsbx
from tests.support.commands import (
    THREE_CHILDREN,
    MiB,
    living,
    noise,
    output,
    read_all,
    read_until,
    sha256,
)
from tests.support.processes import eventually


def numbers(count):
    return "".join(f"{n}\n" for n in range(1, count + 1)).encode()


class FarEnd(trio.abc.ReceiveStream):
    """A process's stdout as the far end of its stdin: closing it ends the process.

    The checks expect that of a pipe. A process outlives its reader, on purpose.
    """

    def __init__(self, process):
        self._process = process

    async def receive_some(self, max_bytes=None):
        return await self._process.stdout.receive_some(max_bytes)

    async def aclose(self):
        try:
            await self._process.stdout.aclose()
        finally:
            with trio.CancelScope(shield=True):
                await self._process.kill()


async def test_the_streams_pass_trios_conformance_checks(sb):
    async def through_cat():
        process = await sb.spawn(["cat"])
        return process.stdin, FarEnd(process)

    async def clogged():
        process = await sb.spawn("read -r; echo full; read -r <gate; exec cat")
        # Fill the pipe, and leave one more write waiting behind it.
        await process.stdin.send_all(b"\n")
        await read_until(process.stdout, b"full\n")
        await process.stdin.send_all(bytes(64 << 10))
        with trio.move_on_after(0.2) as blocked:
            await process.stdin.send_all(b"x")
        assert blocked.cancelled_caught
        return process.stdin, Unclogging(process)

    class Unclogging(FarEnd):
        opened = False

        async def receive_some(self, max_bytes=None):
            if not self.opened:
                self.opened = True
                await sb.run("echo >gate", check=True)
            return await super().receive_some(max_bytes)

    await sb.run("mkfifo gate", check=True)
    await trio.testing.check_one_way_stream(through_cat, clogged)


async def test_a_process_talks_both_ways_and_reports_its_exit(sb):
    process = await sb.spawn("cat; echo $A $PWD $USER >&2; exit 4", env={"A": "a"}, cwd="/tmp")
    await process.stdin.send_all(b"ping\n")
    assert await read_until(process.stdout, b"\n") == b"ping\n"
    await process.stdin.aclose()
    assert await read_all(process.stdout) == b""
    assert await read_all(process.stderr) == b"a /tmp agent\n"
    assert (await process.wait()).exit_code == 4
    assert await process.wait() == await process.wait()


async def test_writing_to_a_process_that_has_ended_is_a_broken_pipe(sb):
    process = await sb.spawn(["true"])
    await process.wait()
    with pytest.raises(trio.BrokenResourceError):
        await process.stdin.send_all(b"x")
    await process.send_signal("TERM")
    await process.kill()
    assert (await process.wait()).ok


async def test_a_missing_program_ends_with_127(sb):
    process = await sb.spawn(["no-such-program"])
    assert (process.pid, (await process.wait()).exit_code) == (None, 127)
    assert b"not found" in await read_all(process.stderr)


async def test_an_attached_reader_holds_the_process_back_until_it_closes(sb):
    process = await sb.spawn("echo ready; read -r; exec head -c 30M /dev/zero")
    await read_until(process.stdout, b"ready\n")
    await process.stdin.send_all(b"\n")

    async def buffer_is_full():
        return (await process.read(1 << 40)).offset >= 4 * MiB

    await eventually(buffer_is_full)
    with trio.move_on_after(3) as waiting:  # Longer than an unread stream waits.
        await process.wait()
    assert waiting.cancelled_caught
    assert (await process.read(1 << 40)).offset < 5 * MiB
    await process.stdout.aclose()
    assert (await process.wait()).ok


async def test_a_process_that_nobody_reads_never_blocks_and_its_gap_is_reported(sb):
    expected = numbers(1_000_000)
    process = await sb.spawn(["seq", "1000000"])
    assert (await process.wait()).ok
    piece = await process.read()
    assert piece.lost == piece.offset == len(expected) - 4 * MiB
    assert piece.data == expected[piece.offset : piece.next_offset]
    with pytest.raises(qsbx.OutputLost, match=str(piece.lost)):
        await process.stdout.receive_some()
    assert sha256(await read_all(process.stdout)) == sha256(expected[piece.offset :])
    again = await sb.attach(process.id)
    assert sha256(await read_all(again.stdout)) == sha256(expected[piece.offset :])


async def test_an_unread_stderr_does_not_block_a_read_stdout(sb):
    process = await sb.spawn("head -c 10M /dev/zero >&2; echo done")
    assert await read_all(process.stdout) == b"done\n"


async def test_processes_are_listed_and_attached_by_id_or_name(sb):
    process = await sb.spawn("echo one; read -r; echo two", name="talker")
    await read_until(process.stdout, b"one\n")
    await sb.run(["true"])
    (listed,) = await sb.processes()
    assert (listed.id, listed.name, listed.pid) == (process.id, "talker", process.pid)
    assert (listed.exit, listed.pty, listed.command[:8]) == (None, False, "echo one")
    with pytest.raises(qsbx.AlreadyExists):
        await sb.spawn("true", name="talker")
    by_name = await sb.attach("talker", offset=process.stdout.offset)
    await by_name.stdin.send_all(b"\n")
    assert await read_all(by_name.stdout) == b"two\n"
    await process.wait()
    assert await read_all((await sb.attach(process.id)).stdout) == b"one\ntwo\n"
    assert (await sb.processes())[0].exit.ok
    newer = await sb.spawn("true", name="talker")
    assert (await sb.attach("talker")).id == newer.id
    with pytest.raises(qsbx.NotFound):
        await sb.attach("nobody")


async def test_reading_by_offset_waits_only_when_asked(sb):
    process = await sb.spawn("read -r; printf abc >&2")
    assert await process.read(stream="stderr") == qsbx.Output(offset=0, data=b"", eof=False)
    await process.stdin.aclose()
    assert (await process.read(stream="stderr", wait=True)).data == b"abc"
    assert (await process.read(3, stream="stderr", wait=True)).eof
    assert (await process.read(1, stream="stderr")).data == b"bc"


async def test_a_reader_that_starts_beyond_the_end_gets_nothing_before_its_offset(sb):
    process = await sb.spawn("read -r; head -c 6M /dev/zero; printf end")
    ahead = await sb.attach(process.id, offset=6 * MiB)
    with trio.move_on_after(0.2):
        await ahead.stdout.receive_some()
    await process.stdin.aclose()
    assert await read_all(ahead.stdout) == b"end"


async def test_signals_reach_the_process(sb):
    process = await sb.spawn("trap 'echo caught' USR1; echo ready; while :; do read -rt 0.1; done")
    await read_until(process.stdout, b"ready\n")
    await process.send_signal("usr1")
    await read_until(process.stdout, b"caught\n")
    await process.send_signal(signal.SIGTERM)
    ended = await process.wait()
    assert (ended.signal, ended.exit_code) == (15, 143)


async def test_kill_ends_the_whole_tree_and_nothing_else(sb):
    bystander, process = await sb.spawn(["sleep", "300"]), await sb.spawn(THREE_CHILDREN)
    pids = (await read_until(process.stdout, b"\n")).decode().split()
    assert len(await living(sb, pids)) == 3
    await process.kill()
    assert await living(sb, [*pids, bystander.pid]) == [bystander.pid]
    assert (await process.wait()).signal == 9


async def test_kill_ends_what_a_finished_process_left_behind(sb):
    process = await sb.spawn("setsid sleep 300 & echo $!")
    pid = int(await read_until(process.stdout, b"\n"))
    await process.wait()
    await process.kill()
    assert await living(sb, [pid]) == []


async def test_a_spawned_process_times_out(sb):
    assert (await (await sb.spawn(["sleep", "300"], timeout=0.1)).wait()).timed_out


async def test_a_terminal_has_a_size_a_locale_and_job_control(sb):
    shell = await sb.spawn(["bash", "--norc"], pty=(24, 80), env={"PS1": "> "})

    async def enter(keys, expected):
        await shell.stdin.send_all(keys)
        await read_until(shell.stdout, expected)

    await enter(b"stty size\n", b"24 80")
    await shell.resize(50, 132)
    await enter(b"stty size\n", b"50 132")
    await enter(b"echo $(locale charmap) $TERM\n", b"UTF-8 xterm-256color")
    await shell.stdin.send_all(b"sleep 300\n")

    async def sleeping():
        return (await sb.run(["pgrep", "-x", "sleep"])).ok

    await eventually(sleeping)
    await enter(b"\x03", b"^C")
    await enter(b"echo status $?\n", b"status 130")
    assert not await sleeping()
    await shell.stdin.send_all(b"exit 7\n")
    assert (await shell.wait()).exit_code == 7
    await read_all(shell.stdout)
    assert await read_all(shell.stderr) == b""


async def test_closing_a_terminals_stdin_types_end_of_file(sb):
    process = await sb.spawn("cat >typed", pty=True)
    await process.stdin.send_all(b"a line\nhalf a line")
    await process.stdin.aclose()
    assert (await process.wait()).ok
    assert await sb.files.read_text("typed") == "a line\nhalf a line"


async def test_a_terminal_delivers_all_that_a_process_wrote_before_it_ended(sb):
    process = await sb.spawn(["seq", "20000"], pty=True)
    assert await read_all(process.stdout) == numbers(20000).replace(b"\n", b"\r\n")


async def test_streams_carry_on_across_sleep_and_wake(sb):
    data, received = noise(6 * MiB), bytearray()
    process = await sb.spawn(["cat"])

    async def send():
        await process.stdin.send_all(data)
        await process.stdin.aclose()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(send)
        sleeps = 0
        async for piece in process.stdout:
            received += piece
            if len(received) > (sleeps + 1) * MiB:
                sleeps += 1
                await sb.sleep()
    assert sleeps == 5
    assert sha256(received) == sha256(data)


@pytest.mark.slow
async def test_a_stalled_reader_misses_nothing_across_a_sleep(sb):
    process = await sb.spawn("read -r; seq 1000000; exit 5")
    with trio.move_on_after(0.5):
        await process.stdout.receive_some()
    await process.stdin.aclose()
    first = await process.stdout.receive_some(1000)
    await sb.sleep()
    assert sha256(first + await read_all(process.stdout)) == sha256(numbers(1_000_000))
    await process.wait()
    await sb.sleep()
    assert (await (await sb.attach(process.id)).wait()).exit_code == 5


async def test_cancelled_reads_lose_nothing(sb):
    process = await sb.spawn("for i in {1..40}; do echo $i; read -rt 0.01; done")
    received, patience = b"", 0
    while not received.endswith(b"40\n"):
        patience += 0.0005
        with trio.move_on_after(patience):
            received += await process.stdout.receive_some(7)
            patience = 0
    assert received == numbers(40)


async def test_a_handle_from_before_a_restore_is_stale(sb):
    process = await sb.spawn(["cat"], name="cat")
    await sb.restore(await sb.checkpoint())
    with pytest.raises(qsbx.StaleHandle):
        await process.stdin.send_all(b"x")
    again = await sb.attach("cat")
    await again.stdin.send_all(b"y")
    assert await again.stdout.receive_some() == b"y"


async def test_bad_arguments_are_refused(sb):
    for options in ({"pty": (0, 80)}, {"pty": (24,)}, {"pty": (None, None)}, {"name": "a b"}):
        with pytest.raises(qsbx.InvalidOption):
            await sb.spawn(["cat"], **options)
    with pytest.raises(qsbx.InvalidOption, match="/nowhere"):
        await sb.spawn(["cat"], cwd="/nowhere")
    assert await sb.processes() == []
    process = await sb.spawn(["cat"])
    for call, arguments in [
        (process.resize, (24, 80)),
        (process.send_signal, ("NOPE",)),
        (process.send_signal, (0,)),
        (process.send_signal, (None,)),
        (process.read, (-1,)),
        (process.read, (None,)),
        (process.stdin.send_all, (3,)),
    ]:
        with pytest.raises(qsbx.InvalidOption):
            await call(*arguments)
    assert await output(sb, ["pgrep", "cat"]) == str(process.pid)


async def test_a_process_can_be_spawned_with_an_empty_stdin(sb):
    assert (await (await sb.spawn("cat", stdin=False)).wait()).ok
