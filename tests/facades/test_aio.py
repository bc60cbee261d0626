"""`qsbx.aio`."""

import asyncio
import contextlib
import contextvars
import time

import pytest

import qsbx.aio
from tests.support import homes
from tests.support.commands import THREE_CHILDREN, living, read_all


def in_asyncio(test):
    """Run a test under asyncio, with a host. It must leave no task behind."""

    async def main():
        async with qsbx.aio.open_host() as host:
            await test(host)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    def run(home):
        asyncio.run(main())
        assert homes.leftovers(home) == []

    return run


@in_asyncio
async def test_commands_shells_streams_files_and_events(host):
    async with await host.create() as sb, host.events(sandbox=sb.id) as events:
        results = await asyncio.gather(*(sb.run(["echo", str(n)]) for n in range(10)))
        assert [result.stdout for result in results] == [f"{n}\n" for n in range(10)]
        async with sb.shell() as shell:
            await shell.run("cd /tmp")
            assert (await shell.run("pwd")).stdout == "/tmp\n"
        process = await sb.spawn(["cat"])
        async with process.stdin:
            await process.stdin.send_all(b"echo")
        await sb.files.write("file", process.stdout)
        async with sb.files.read_stream("file") as stream:
            assert await read_all(stream) == b"echo"
        with pytest.raises(FileNotFoundError):
            await sb.files.read_text("missing")
        await sb.sleep()
        while getattr(await anext(events), "state", None) != "asleep":
            pass
    assert await host.list() == []


@in_asyncio
async def test_sources_and_callbacks_run_in_the_callers_loop_and_context(host):
    sb, echoes, seen = await host.create(), asyncio.Queue(), []
    (variable := contextvars.ContextVar("variable")).set("the caller's")

    async def source():
        yield b"a"
        yield (await echoes.get()).upper()
        try:
            await asyncio.Event().wait()
        finally:
            seen.append("source ended")

    result = await sb.run(
        "head -c 1; head -c 1 >&2",
        stdin=source(),
        on_stdout=echoes.put,
        on_stderr=lambda data: seen.append((variable.get(), asyncio.get_running_loop())),
    )
    assert (result.stdout, result.stderr) == ("a", "A")
    assert seen == [("the caller's", asyncio.get_running_loop()), "source ended"]


@in_asyncio
async def test_a_failing_source_or_callback_raises_as_itself(host):
    async def source():
        yield b"a"
        raise ZeroDivisionError

    sb = await host.create()
    for options in ({"stdin": source()}, {"on_stdout": lambda data: 1 / 0}):
        with pytest.raises(ZeroDivisionError):
            await sb.run("echo; sleep 300", **options)
    assert (await sb.run(["pgrep", "sleep"])).stdout == ""


@in_asyncio
async def test_cancellation_ends_the_command_before_it_is_raised(host):
    sb, lines = await host.create(), asyncio.Queue()
    task = asyncio.create_task(sb.run(THREE_CHILDREN, on_stdout=lines.put))
    pids = (await lines.get()).decode().split()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await living(sb, pids) == []
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.5), sb.shell() as shell:
            await shell.run("sleep 300")
    assert (await sb.run(["pgrep", "sleep"])).stdout == ""


async def cancel_too_late(function):
    """Cancel a call once the trio thread has its result, but before this loop has seen it."""
    loop, reported = asyncio.get_running_loop(), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "call_soon_threadsafe", lambda *args: reported.append(args))
        task = asyncio.ensure_future(function())
        await asyncio.sleep(0)
        while not reported:
            time.sleep(0.01)
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task
    assert task.cancelled()


@in_asyncio
async def test_a_result_that_crosses_with_a_cancellation_is_taken_back(host):
    await cancel_too_late(host.create)
    assert await host.list() == []
    sb = await host.create()
    await cancel_too_late(sb.fork)
    await cancel_too_late(qsbx.aio.open_sandbox().__aenter__)
    assert [info.id for info in await host.list()] == [sb.id]
    await cancel_too_late(lambda: sb.spawn(["sleep", "300"]))
    assert (await sb.run(["pgrep", "sleep"])).stdout == ""
    process = await sb.spawn(["echo", "kept"])
    await cancel_too_late(process.stdout.receive_some)
    assert process.stdout.offset == 0
    assert await process.stdout.receive_some(1) + await read_all(process.stdout) == b"kept\n"


def test_handles_outlive_the_loop_that_made_them(home):
    opening = qsbx.aio.open_sandbox()
    sb = asyncio.run(opening.__aenter__())
    assert asyncio.run(sb.run(["true"])).ok
    asyncio.run(opening.__aexit__(None, None, None))
    assert homes.leftovers(home) == []
