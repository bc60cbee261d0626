"""Broken links, dead clients and restarted servers."""

import contextlib
import io
import random
import subprocess
import sys

import pytest
import trio

import qsbx
from qsbx import _tasks
from qsbx._remote import wire
from tests.support import guests, owners, serving
from tests.support.commands import MiB, noise, output, read_all
from tests.support.processes import eventually


@contextlib.asynccontextmanager
async def linked(home, *, grace="60s", **options):
    async with qsbx.open_server(home, listen="ws://127.0.0.1:0", grace=grace) as server:
        token = await server.host.tokens.create(scopes="admin")
        async with (
            serving.link_to(server.urls[0]) as link,
            qsbx.connect(link.url, token.secret, **options) as host,
        ):
            yield server, link, host


@pytest.mark.parametrize("seed", range(3))
async def test_a_link_cut_at_any_byte_repeats_no_call_and_loses_no_event(tmp_path, seed):
    async with linked(tmp_path) as (server, link, host), host.events() as events:
        chance = random.Random(seed)
        link.cut_after = lambda: chance.randrange(3000)
        link.cut()

        async def make(group):
            return [(await host.tokens.create(f"{group}-{n}")).name for n in range(8)]

        groups = await _tasks.gather(lambda g=g: make(g) for g in "abc")
        made = [name for group in groups for name in group]
        link.cut_after = lambda: chance.randrange(8000)
        told = [(await anext(events)).details["name"] for _ in made]
        assert sorted(told) == sorted(made)
        assert len(await server.host.tokens.list()) == 1 + len(made)
        assert link.connections > 5


async def test_commands_files_and_exports_come_whole_over_a_link_that_keeps_breaking(home):
    async with linked(home) as (server, link, host):
        chance = random.Random(0)
        link.cut_after = lambda: chance.choice([chance.randrange(3000), chance.randrange(2 * MiB)])
        link.cut()
        sb = await host.create(**guests.SMALL)
        for n in range(10):
            link.cut()
            assert await output(sb, f"echo {n} | tee -a log") == str(n)
        assert await output(sb, "cat log") == "\n".join(map(str, range(10)))
        data = noise(2 * MiB)
        assert (await sb.run("cat", stdin=data)).stdout_bytes == data
        await sb.files.write("data", data)
        assert await read_all((await sb.spawn("cat data")).stdout) == data
        await host.volumes.create("data", size="16M")
        await host.volumes.export("data", archive := io.BytesIO())
        await host.volumes.import_(io.BytesIO(archive.getvalue()), name="copy")
        assert len(await server.host.audit.read(sb.id, types="run")) == 12
        assert [info.id for info in await host.list()] == [sb.id]
        assert link.connections > 15
        link.cut_after = lambda: float("inf")


async def test_a_server_out_of_reach_fails_calls_by_whether_they_were_sent(tmp_path):
    async with linked(tmp_path, reconnect=0.5) as (_, link, host):

        async def cut_once_made():
            await eventually(lambda: len(list(tmp_path.glob("tokens/*"))) == 2)
            link.down, link.deaf = True, False
            link.cut()

        link.deaf = True
        async with trio.open_nursery() as nursery:
            nursery.start_soon(cut_once_made)
            with pytest.raises(qsbx.OutcomeUnknown):
                await host.tokens.create("unheard")
        with pytest.raises(qsbx.HostUnreachable) as caught:
            await host.tokens.create("unsent")
        assert caught.value.retryable
        link.down = False
        await eventually(lambda: host._transport._home.connected)
        assert [token.name for token in await host.tokens.list()] == [None, "unheard"]
    with pytest.raises(qsbx.SandboxGone, match="closed"):
        await host.list()


async def test_a_link_that_falls_silent_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(wire, "PING_SECONDS", 0.1)
    async with linked(tmp_path) as (_, link, host):
        before = link.connections
        link.deaf = True
        link.cut_after = lambda: setattr(link, "deaf", False) or float("inf")
        assert (await host.tokens.create("once")).name == "once"
        assert link.connections > before


async def test_a_cancelled_create_leaves_nothing(home):
    async with linked(home) as (server, _, host), server.host.events() as events:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: host.create(persistent=True))
            while not isinstance(await anext(events), qsbx.StateChanged):
                pass
            nursery.cancel_scope.cancel()
        assert list(home.glob("sandboxes/*")) == []


CLIENT = """
import sys, trio, qsbx
async def main():
    async with qsbx.connect(qsbx.local_url()) as host:
        await host.create(name="passing", memory="256M")
        await host.create(name="lasting", memory="256M", persistent=True)
        print("ready", flush=True)
        await trio.sleep_forever()
trio.run(main)
"""


async def test_a_sandbox_dies_with_its_client_after_the_grace_unless_persistent(home):
    async with qsbx.open_server(home, grace="2s") as server:
        argv = [sys.executable, "-c", CLIENT]
        client = await trio.lowlevel.open_process(argv, stdout=subprocess.PIPE)
        async with client.stdout:
            assert await client.stdout.receive_some()
            passing = await server.host.get("passing")
            await owners.kill(client)
        killed_at = trio.current_time()
        await eventually(guests.is_gone(passing))
        assert trio.current_time() - killed_at > 1.5
        with pytest.raises(qsbx.SandboxGone, match="its client has gone"):
            await passing.run("true")
        async with await server.host.get("lasting") as lasting:
            assert await output(lasting, "echo here") == "here"
        await server.wait_unused(0.1)


@pytest.mark.parametrize("ending", ["kill", "stop"])
@pytest.mark.slow
async def test_a_command_runs_on_with_its_output_whole_when_the_server_ends(home, ending):
    script = "echo x >>starts; n=0; until [ -e done ]; do seq $((n+1)) $((n+=500)); sleep .05; done"
    pieces, results = [], []

    async def more_output():
        count = len(pieces)
        await eventually(lambda: len(pieces) > count + 2)

    async with contextlib.AsyncExitStack() as stack:
        first = await stack.enter_async_context(serving.process(home))
        async with qsbx.connect(first.urls[0]) as host, trio.open_nursery() as nursery:
            sb = await host.create(persistent=True, **guests.SMALL)
            passing = await host.create(**guests.SMALL)
            pid = (await sb.info()).pid

            async def run():
                results.append(await sb.run(f"{script}; exit 7", on_stdout=pieces.append))

            nursery.start_soon(run)
            await more_output()
            async with sb.shell() as shell:
                await shell.run("kept=yes")
                await getattr(first, ending)()
                await stack.enter_async_context(serving.process(home))
                assert (await shell.run("echo $kept")).stdout == "yes\n"
            await more_output()
            assert ((await sb.info()).pid == pid) == (ending == "kill")
            await sb.files.write("done", "")
            await eventually(lambda: results)
            lines = b"".join(pieces).split()
            assert lines == [b"%d" % n for n in range(1, len(lines) + 1)]
            assert (results[0].exit_code, results[0].stdout_bytes) == (7, b"".join(pieces))
            assert await output(sb, "cat starts") == "x"
            assert await guests.is_gone(passing)()
            await sb.destroy()


async def test_a_client_reaches_a_sandbox_embedded_in_another_program(home):
    async with (
        owners.running("await host.create(name='theirs', memory='256M')"),
        linked(home) as (server, _, host),
    ):
        sb = await host.get("theirs")
        async with host.events(sandbox=sb.id) as events:
            assert await output(sb, "echo hello") == "hello"
            assert (await anext(events)).principal.startswith("token ")
        token = await host.tokens.create(sandbox="theirs")
        async with qsbx.connect(server.urls[0], token.secret) as narrow:
            same = await narrow.get("theirs")
            assert await output(same, "echo again") == "again"
            with pytest.raises(qsbx.PermissionDenied):
                await same.destroy()
