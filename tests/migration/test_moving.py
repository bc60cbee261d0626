"""Moves that succeed, and those that are refused or given up."""

import contextlib

import pytest
import trio

import qsbx
from qsbx._migration import arrival
from tests.support import guests, homes, owners, processes, servers, serving, workload
from tests.support.commands import output, read_all, read_until
from tests.support.processes import eventually

MIRROR = {"allow": ["mirror.test"], "extra_hosts": {"mirror.test": "127.0.0.1"}}
ECHO = "import socket; s = socket.create_server(('', 7)); print(flush=True); c = s.accept()[0]\n"
ECHO += "while d := c.recv(99): c.send(d)"


async def names(site):
    return [info.name for info in await site.host.list()]


async def test_a_guest_moves_with_its_processes_and_unsynced_writes(a, b):
    sb = await a.host.create(**guests.SMALL)
    relay = await sb.spawn(["cat"])
    await sb.run("echo unsynced >file", check=True)
    assert (await sb.migrate(b.host)).live
    await relay.stdin.send_all(b"after")
    assert await relay.stdout.receive_some() == b"after"
    await sb.sleep()
    assert await output(sb, "cat file") == "unsynced"
    assert processes.vms_in(a.home) == []


@pytest.mark.slow
async def test_a_busy_guest_goes_there_and_back_with_nothing_lost(a, b):
    await a.host.volumes.create("data", size="64M")
    options = {"volumes": {"/data": "data"}, "ttl": "1h", "labels": {"a": "b"}, **MIRROR}
    sb = await a.host.create(name="job", **options, **guests.SMALL)
    before, checkpoint = await sb.info(), await sb.checkpoint()
    terminal = await sb.spawn(["cat"], pty=True)
    await (await sb.spawn(["python3", "-c", ECHO], user="root")).stdout.receive_some()
    with workload.endless_download() as download:
        async with (
            sb.shell() as shell,
            sb.forward(7) as address,
            await trio.open_tcp_stream(*address) as forwarded,
            workload.running(sb, "/data", download=download) as work,
        ):
            await shell.run("kept=yes")
            for source, target in ((a, b), (b, a), (a, b)):
                moved = await sb.migrate(target.host)
                assert (moved.live, moved.url) == (True, target.url)
                assert (await names(source), await names(target)) == ([], ["job"])
                assert await source.host.volumes.list() == []
                assert [each.sandbox for each in await target.host.volumes.list()] == [sb.id]
                assert processes.vms_in(source.home) == []
                await work.goes_on()
                assert (await shell.run("echo $kept")).stdout == "yes\n"
                await terminal.stdin.send_all(b"typed\n")
                await read_until(terminal.stdout, b"typed\r\ntyped\r\n")
                await forwarded.send_all(b"?")
                assert await forwarded.receive_some() == b"?"
        assert download.connections == 1
    after = await sb.info()
    assert (after.expires_at, after.allow, after.labels) == (
        before.expires_at,
        before.allow,
        {"a": "b"},
    )
    with servers.web() as web:
        assert await output(sb, f"curl -s mirror.test:{web.port}") == "hello"
    log = await b.host.audit.read(sb.id)
    assert [entry.type for entry in log].count("Arrived") == 3
    assert "create" in [entry.data.get("operation") for entry in log]
    ends = [e.data["exit"] for e in log if e.type == "CommandEnded" and "n++" in e.data["command"]]
    assert [end["exit_code"] for end in ends] == [7]
    for each in (a, b):
        assert all(report.ok for report in await each.host.audit.verify())
    await sb.sleep()
    await sb.restore(checkpoint)
    assert await output(sb, "ls /workspace") == ""
    await sb.files.write("/data/last", "word", user="root")
    await sb.destroy()
    reader = await b.host.create(volumes={"/data": "data"}, **guests.SMALL)
    assert await reader.files.read_text("/data/last") == "word"


@pytest.mark.slow
async def test_a_sandbox_at_rest_moves_without_waking_to_a_home_that_has_no_image(a, site, scratch):
    sb = await a.host.create(persistent=True, **guests.SMALL)
    await guests.start_counter(sb)
    waiting = await sb.spawn("read line; echo $line")
    async with site(scratch / "bare") as bare, trio.open_nursery() as nursery:
        heard = []

        async def listen():
            heard.append(await read_all(waiting.stdout))

        nursery.start_soon(listen)
        await sb.run("sleep 0.2")
        await sb.sleep()
        async with bare.own.events() as events:
            there = await sb.migrate(bare.host)
            await bare.own.tokens.create("marker")
            async for event in events:
                assert not isinstance(event, qsbx.StateChanged)
                if getattr(event, "operation", "") == "create_token":
                    break
        assert not there.live and await guests.state(sb) == "asleep"
        await waiting.stdin.send_all(b"hello\n")
        await eventually(lambda: heard == [b"hello\n"])
        assert await guests.count(sb) > 0
        await sb.files.write("file", "kept")
        await sb.stop()
        back = await sb.migrate(a.host)
        assert back.sent < there.sent / 4  # The image did not have to cross again.
    await sb.start()
    assert await sb.files.read_text("file") == "kept"


async def test_other_clients_follow_with_no_more_rights_and_even_if_idle(home, b):
    async with contextlib.AsyncExitStack() as stack:
        server = await stack.enter_async_context(serving.process(home))
        operator = await stack.enter_async_context(qsbx.connect(url := server.urls[0]))
        tenant = await operator.tokens.create("ann", tenant="ann", max_sandboxes=2)
        making = await stack.enter_async_context(contextlib.AsyncExitStack())
        ann = await making.enter_async_context(qsbx.connect(url, tenant.secret))
        sb = await ann.create(name="job", **guests.SMALL)
        narrow = await operator.tokens.create("narrow", sandbox="job")
        agent = await making.enter_async_context(qsbx.connect(url, narrow.secret))
        theirs, stranger = await agent.get("job"), await b.host.create(**guests.SMALL)
        await sb.sleep()
        drained = await operator.drain(b.host)
        assert drained.safe_to_stop and [each.name for each in drained.moved] == ["job"]
        with pytest.raises(qsbx.CapacityError, match="being drained"):
            await ann.create(**guests.SMALL)
        await operator.undrain()
        await ann.create(**guests.SMALL)
        await server.stop()
        assert await output(theirs, "hostname") == "job"
        for refused in (theirs.destroy, theirs.fork, lambda: sb.update(allow=["a.test"])):
            with pytest.raises(qsbx.PermissionDenied):
                await refused()
        remote = theirs._link.transport._way_to(sb.id)
        with pytest.raises(qsbx.SandboxGone):
            await qsbx.Sandbox(remote, await stranger.info()).run("true")
        (child,) = await sb.fork()
        assert await output(child, "echo hello") == "hello"
        with pytest.raises(qsbx.CapacityError, match="max_sandboxes"):
            await sb.fork()
        await child.destroy()
        assert await child.destroy() == qsbx.Removal()
        await making.aclose()
        assert await names(b) == [stranger.name]


async def test_revoking_a_token_reaches_the_host_that_its_sandbox_went_to(a, b):
    sb = await a.host.create(name="job", **guests.SMALL)
    token = await a.host.tokens.create("narrow", sandbox="job")
    await sb.pause()
    assert not (await sb.migrate(b.host)).live
    with pytest.raises(qsbx.NotFound, match=f"moved to {b.url}"):
        await a.host.get("job")
    late = qsbx.connect(a.url, token.secret)
    async with late as agent:
        theirs = qsbx.Sandbox(agent._transport, await sb.info())
        assert await output(theirs, "hostname") == "job"
        await a.host.tokens.revoke("narrow")

        async def is_withdrawn():
            return token.id not in [each.stands_for for each in await b.host.tokens.list()]

        await eventually(is_withdrawn)
        with pytest.raises(qsbx.PermissionDenied):
            await theirs.run("true")


@pytest.mark.slow
async def test_secrets_follow_between_embedded_hosts_and_a_new_policy_cuts_the_relay(
    home, other_home, tmp_path
):
    authority = servers.Authority(tmp_path)
    secrets = {"KEY": qsbx.Secret("sesame", hosts=["mirror.test"])}
    with servers.web(authority.context("mirror.test")) as web, workload.endless_download() as big:
        async with qsbx.open_host(other_home) as second:
            async with qsbx.open_host(home) as first:
                options = {"secrets": secrets, "ca_certs": authority.pem, **MIRROR}
                sb = await first.create(**options, **guests.SMALL)
                fetch = await sb.spawn(f"curl -sS -o /dev/null mirror.test:{big.port}")
                await eventually(lambda: big.pieces)
                drained = await first.drain(second, wait=0)
                assert (drained.relayed, drained.safe_to_stop) == (1, False)
                await output(
                    sb, f'curl -sS -H "Authorization: $KEY" https://mirror.test:{web.port}'
                )
                assert web.requests[0].headers["Authorization"] == "sesame"
                await sb.update(allow=[])
                assert (await fetch.wait()).exit_code == 56
                assert (await first.drain(second)).safe_to_stop
            assert await second.list() == []
    assert homes.leftovers(home) == homes.leftovers(other_home) == []


async def test_a_move_that_cannot_work_is_refused_first_and_leaves_nothing(a, site, other_home):
    token = await a.host.tokens.create(tenant="ann")
    async with qsbx.connect(a.url, token.secret) as ann, site(other_home, max_running=1) as b:
        await ann.volumes.create("data", size="16M")
        await ann.create(name="job", volumes={"/data": "data"}, **guests.SMALL)
        sb = await a.host.get("job")
        await guests.start_counter(sb)

        async def refused(kind, cause, target=b.host):
            with pytest.raises(kind, match=cause):
                await sb.migrate(target)
            assert await guests.count(sb) > 0

        await refused(qsbx.InvalidOption, "must be a Host", b.url)
        await refused(qsbx.AlreadyExists, "sandbox named", a.host)
        async with await b.host.create(**guests.SMALL):
            await refused(qsbx.CapacityError, "max_running")
        there = await b.host.tokens.create(tenant="ann")
        async with qsbx.connect(b.url, there.secret) as ann_there:
            await ann_there.volumes.create("data", size="16M")
        await refused(qsbx.AlreadyExists, "volume named")
        await b.host.volumes.remove("ann/data")
        await b.host.tokens.revoke(there.id)
        await b.host.tokens.create("ann", tenant="ann", max_disk="1G")
        await refused(qsbx.CapacityError, "max_disk")
        await b.host.tokens.revoke("ann")
        with pytest.raises(qsbx.PermissionDenied):
            await (await ann.get("job")).migrate(b.host)
        await b.host.drain(a.host)
        await refused(qsbx.CapacityError, "being drained")
        drained = await a.host.drain(b.host)
        assert not drained.safe_to_stop and "being drained" in drained.failed["job"]
        assert list(other_home.glob("trash/*")) == []


@pytest.mark.slow
async def test_a_guest_that_outruns_the_copy_is_given_up_on_or_slowed(a, b):
    sb = await a.host.create(**guests.SMALL)
    await guests.start_counter(sb)
    dirty = "b = bytearray(60 << 20); print(flush=True)\nwhile True: b[::4096] = bytes(15360)"
    await (await sb.spawn(["python3", "-c", dirty])).stdout.receive_some()

    async def nothing_is_left():
        await eventually(lambda: not list(b.home.glob("trash/*")))
        assert processes.vms_in(b.home) == [] and await guests.count(sb) > 0

    with pytest.raises(qsbx.MigrationFailed, match=r"not done in 0\.3 s"):
        await sb.migrate(b.host, timeout=0.3)
    await nothing_is_left()
    async with a.own.events() as events, trio.open_nursery() as nursery:
        nursery.start_soon(sb.migrate, b.host)
        while "memory" not in getattr(await anext(events), "step", ""):
            pass
        nursery.cancel_scope.cancel()
    await sb.checkpoint()  # QEMU is fit for an ordinary save again.
    await nothing_is_left()
    await sb.migrate(b.host)
    assert await guests.count(sb) > 0


async def test_the_end_of_one_moved_sandbox_takes_nothing_from_another(a, b):
    first, second = [await a.host.create(**guests.SMALL) for _ in range(2)]
    async with second.shell() as shell:
        await shell.run("kept=yes")
        for sb in (first, second):
            await sb.sleep()
            await sb.migrate(b.host)
            await sb.run("true")
        remote = first._link.transport._way_to(first.id)
        await first.destroy()
        await eventually(lambda: remote.closed)
        assert (await shell.run("echo $kept")).stdout == "yes\n"


@pytest.mark.slow
async def test_a_revocation_holds_after_a_move_there_and_back(a, b):
    sb = await a.host.create(name="job", **guests.SMALL)
    token = await a.host.tokens.create("narrow", sandbox="job")
    async with qsbx.connect(a.url, token.secret) as agent:
        theirs, routes = await agent.get("job"), []
        for target in (b, a):
            await sb.sleep()
            await sb.migrate(target.host)
            await theirs.info()
            routes.append(agent._transport._moved._current[sb.id].route)
        async with qsbx.connect(routes[0].url, routes[0].token) as stale:
            await a.host.tokens.revoke("narrow")
            with pytest.raises(qsbx.PermissionDenied):
                await theirs.run("true")
            with pytest.raises(qsbx.PermissionDenied):
                await qsbx.Sandbox(stale._transport, await sb.info()).run("true")


@pytest.mark.slow
async def test_a_sandbox_whose_client_never_follows_it_ends(home, b, monkeypatch):
    monkeypatch.setattr(arrival, "FOLLOW_SECONDS", 1)
    async with qsbx.open_server(home) as server, qsbx.connect(server.urls[0]) as absent:
        absent._transport._moved._watching.cancel()
        await (await absent.create(name="job", **guests.SMALL)).sleep()
        await (sb := await server.host.get("job")).migrate(b.host)
        await eventually(guests.is_gone(sb))
        with pytest.raises(qsbx.SandboxGone, match="did not follow"):
            await sb.info()


@pytest.mark.slow
async def test_a_server_moves_a_sandbox_that_another_program_embeds(a, b):
    async with owners.running("await host.create(name='theirs', memory='256M')"):
        sb = await a.host.get("theirs")
        async with workload.running(sb):
            await sb.migrate(b.host)
        assert await names(b) == ["theirs"]
    assert await names(b) == []
