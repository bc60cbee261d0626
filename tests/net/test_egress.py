import hashlib
import os
import queue
import socket
import struct
import threading

import pytest
import trio

import qsbx
from tests.support import owners, processes, servers
from tests.support.guests import is_in, output, state
from tests.support.network import PUBLIC, curl, pinned, python, read_line, why_not
from tests.support.processes import eventually


async def talk(sb, port):
    """Start a process that prints each line from a.test, and then how the connection ended."""
    script = f"exec 3<>/dev/tcp/a.test/{port}; cat <&3 2>/dev/null && echo closed || echo reset"
    process = await sb.spawn(script, name="talk")
    assert await read_line(process.stdout) == "hello"
    return process


@pytest.fixture
def greeter():
    """A server that speaks first. The test takes its connections from `accepted`."""
    accepted, over = queue.Queue(), threading.Event()

    def handle(sock):
        accepted.put(sock)
        sock.sendall(b"hello\n")
        over.wait()

    with servers.tcp(handle) as server:
        server.accepted = accepted
        yield server
        over.set()


async def test_with_no_rule_nothing_leaves_and_each_denial_explains_itself(
    host, seen, outside, web
):
    sb = await host.create(extra_hosts={"a.test": "127.0.0.1"})
    assert await why_not(sb, seen, f"http://a.test:{web.port}/") == "no rule allows a.test"
    assert "Could not resolve" in await curl(sb, "https://denied.test/")
    assert await why_not(sb, seen, f"http://{PUBLIC}/") == f"no rule allows {PUBLIC}"
    assert await why_not(sb, seen, "http://[2001:db8::1]/") == "2001:db8::1 is a reserved address"
    assert "Connection refused" in (await sb.run(f"cat </dev/tcp/{PUBLIC}/22")).stderr
    assert "refused" in (await sb.run(f"exec 3<>/dev/udp/{PUBLIC}/123; echo >&3; cat <&3")).stderr
    assert (outside.asked, outside.dialled, web.connections) == ([], [], 0)
    assert [(e.sandbox, e.rule) for e in seen.of(qsbx.ConnectionDenied)] == [
        (sb.id, rule)
        for rule in (f"{PUBLIC}:80", "[2001:db8::1]:80", f"{PUBLIC}:22", f"udp://{PUBLIC}:123")
    ]
    lookups = {(e.name, e.allowed, e.rule) for e in seen.of(qsbx.Lookup)}
    assert lookups == {("a.test", False, "a.test"), ("denied.test", False, "denied.test")}
    logged = [entry.type for entry in await host.audit.read(sb.id, denied=True)]
    assert logged.count("ConnectionDenied") == 4 and "Lookup" in logged


@pytest.mark.slow
async def test_every_tool_reaches_an_allowed_name_with_no_proxy_variables(host, seen, outside, web):
    outside.answers["www.good.test"] = [PUBLIC]
    sb = await host.create(allow=["*.good.test"])
    url = f"http://WWW.Good.test.:{web.port}/"
    assert "proxy" not in (await output(sb, "env")).lower()
    assert await curl(sb, url) == await output(sb, f"sudo curl -sS {url}") == "hello"
    script = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())"
    assert await python(sb, script, url) == "hello"
    raw = f"exec 3<>/dev/tcp/www.good.test/{web.port}; printf 'GET / HTTP/1.0\r\n\r\n' >&3; cat <&3"
    assert (await output(sb, raw)).endswith("hello")
    assert "Could not resolve" in await curl(sb, "http://missing.good.test/")
    assert await why_not(sb, seen, "http://notgood.test/") == "no rule allows notgood.test"
    assert "Connection refused" in await why_not(sb, seen, "http://www.good.test:1/")
    assert set(outside.asked) == {"www.good.test", "missing.good.test"}
    opened = [(e.host, e.address, e.route) for e in seen.of(qsbx.ConnectionOpened)]
    assert opened == [("www.good.test", PUBLIC, "direct")] * 4
    assert [e.port for e in seen.of(qsbx.ConnectionFailed)] == [1]


async def test_a_network_namespace_behind_the_guest_is_served_as_a_container_is(host, web):
    sb = await host.create(**pinned("a.test"))
    script = f"""
        mkdir /runtime; mount -o ro /dev/vda /runtime; ln -s /runtime/usr/bin/busybox /bin/ip
        unshare -n sleep 600 >/dev/null 2>&1 & pid=$!
        until [ $(readlink /proc/$pid/ns/net) != $(readlink /proc/$$/ns/net) ]; do :; done
        modprobe veth; echo 1 >/proc/sys/net/ipv4/ip_forward
        ip link add type veth; ip link set veth1 netns $pid
        ip address add 172.17.0.1/16 dev veth0; ip link set veth0 up
        nsenter -t $pid -n sh -ec 'ip address add 172.17.0.2/16 dev veth1; ip link set veth1 up
            ip route add default via 172.17.0.1; curl -sS -m 60 http://a.test:{web.port}/'
    """
    assert (await sb.run(["bash", "-ec", script], user="root", check=True)).stdout == "hello"


async def test_a_server_shared_with_an_allowed_name_sees_nothing_for_another(
    host, seen, authority, web, secure
):
    sb = await host.create(**pinned("a.test"), ca_certs=authority.pem)
    answer = await curl(sb, "-H", "Host: b.test", f"http://a.test:{web.port}/")
    assert "the Host header is 'b.test', on a connection to a.test" in answer
    as_b = ("--connect-to", f"b.test:443:a.test:{secure.port}", "https://b.test/")
    assert "access denied" in await curl(sb, *as_b)
    assert (web.requests, secure.tls.asked) == ([], [])
    assert "TLS server name is 'b.test'" in seen.of(qsbx.ConnectionDenied)[1].reason
    assert await curl(sb, f"https://a.test:{secure.port}/") == "hello"
    await sb.update(ca_certs=[])
    assert "certificate problem" in await curl(sb, f"https://a.test:{secure.port}/")


async def test_addresses_are_checked_after_resolution_and_only_those_are_dialled(
    host, seen, outside, web, monkeypatch
):
    for constant in ("_FRESH_SECONDS", "_KNOWN_SECONDS"):
        monkeypatch.setattr(f"qsbx._net.lookups.{constant}", 0)
    outside.own.add("93.184.216.99")
    outside.answers = {
        "private.test": ["10.0.0.5"],
        "loopback.test": ["::ffff:127.0.0.1"],
        "own.test": ["93.184.216.99"],
    }
    sb = await host.create(allow="*.test")
    for name in outside.answers:
        reason = await why_not(sb, seen, f"http://{name}:{web.port}/")
        assert name.removesuffix(".test") in reason.partition("resolves to")[2]
    # Once a program has been told a public address, the name moves.
    outside.answers["metadata.test"] = [PUBLIC]
    assert PUBLIC in await output(sb, "getent ahosts metadata.test")
    outside.answers["metadata.test"] = ["169.254.169.254"]
    as_told = ("--resolve", f"metadata.test:{web.port}:{PUBLIC}")
    reason = await why_not(sb, seen, *as_told, f"http://metadata.test:{web.port}/")
    assert "metadata" in reason.partition("resolves to")[2]
    assert [event.host for event in seen.of(qsbx.ConnectionDenied)] == ["metadata.test"]
    await sb.update(allow="*")
    for name in outside.answers:
        assert "resolves to" in await why_not(sb, seen, f"http://{name}:{web.port}/")
    assert "metadata address" in await why_not(sb, seen, "http://169.254.169.254/")
    assert outside.dialled == []
    outside.answers["mixed.test"] = ["10.0.0.5", PUBLIC]
    assert "10.0.0.5" not in await output(sb, "getent ahosts mixed.test")
    assert await curl(sb, f"http://mixed.test:{web.port}/") == "hello"
    assert await curl(sb, f"http://{PUBLIC}:{web.port}/") == "hello"
    await sb.update(allow=["private.test", "10.0.0.0/24"])
    assert "Connection refused" in await why_not(sb, seen, "http://private.test/")
    assert outside.dialled == [PUBLIC, PUBLIC, "10.0.0.5"]


async def test_root_reaches_nothing_by_flushing_the_firewall(host, outside, web):
    sb = await host.create(allow=[PUBLIC], user="root")
    assert await curl(sb, f"http://{PUBLIC}:{web.port}/") == "hello"
    await output(sb, "mkdir /r; mount -o ro /dev/vda /r; chroot /r /usr/sbin/nft flush ruleset")
    for address in (PUBLIC, "10.0.2.2", "198.18.0.1", "127.0.0.1"):
        result = await sb.run(["curl", "-sS", "-m", "1", f"http://{address}:{web.port}/"])
        assert result.exit_code in (7, 28)
    assert (await output(sb, "ls /sys/class/net")).split() == ["lo", "qsbx0"]
    assert (outside.dialled, web.connections) == ([PUBLIC], 1)


_ECHO_CLIENT = """
import hashlib, socket, sys, threading
sock, data = socket.create_connection(("a.test", int(sys.argv[1]))), open("data", "rb").read()
threading.Thread(target=lambda: (sock.sendall(data), sock.shutdown(socket.SHUT_WR))).start()
print(hashlib.sha256(sock.makefile("rb").read()).hexdigest())
"""


@pytest.mark.slow
async def test_bytes_come_through_sleeps_and_checkpoints_intact_and_are_counted(host, seen):
    data = b"\0" + os.urandom(12 << 20)
    sb = await host.create(**pinned("a.test"))
    await sb.files.write("data", data)

    async def disturb():
        await eventually(lambda: server.connections)
        for step in (sb.sleep, sb.pause, sb.checkpoint, sb.sleep):
            await step()
            await sb.wake()
            await trio.sleep(0.1)

    with servers.tcp(servers.echo) as server:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(disturb)
            digest = await python(sb, _ECHO_CLIENT, server.port)
    assert digest == hashlib.sha256(data).hexdigest()
    (closed,) = await eventually(lambda: seen.of(qsbx.ConnectionClosed))
    assert (closed.sent, closed.received, closed.reason) == (len(data), len(data), "")


async def test_removing_a_rule_closes_its_download_before_update_returns(host, seen, greeter):
    def flood(sock):
        while True:
            sock.sendall(bytes(1 << 16))

    with servers.tcp(flood) as endless:
        sb = await host.create(**pinned("a.test", "b.test"))
        other = await talk(sb, greeter.port)
        download = await sb.spawn(f"cat </dev/tcp/b.test/{endless.port} >/dev/null")
        await eventually(lambda: len(seen.of(qsbx.ConnectionOpened)) == 2)
        async with host.events() as events:
            await sb.update(allow=["a.test"])
            await sb.wake()
            order = []
            while getattr(event := await anext(events), "operation", "") != "wake":
                order.append(event)
    assert [e.allow for e in order if isinstance(e, qsbx.PolicyChanged)] == [("a.test",)]
    assert [(e.host, e.reason) for e in order if isinstance(e, qsbx.ConnectionClosed)] == [
        ("b.test", "the policy changed: no rule allows b.test")
    ]
    assert (await download.wait()).exit_code == 1
    greeter.accepted.get().sendall(b"still here\n")
    assert await read_line(other.stdout) == "still here"


@pytest.mark.usefixtures("no_standbys")
async def test_a_silent_connection_lets_it_sleep_and_bytes_wake_it(host, seen, greeter):
    sb = await host.create(**pinned("a.test"), idle=None)
    await sb.sleep()
    descriptors = processes.descriptors()
    process = await talk(sb, greeter.port)
    await sb.update(idle=1.5)
    await eventually(is_in(sb, "asleep"))
    server = greeter.accepted.get()
    server.sendall(b"wake up\n")
    await eventually(is_in(sb, "running"))
    seen.clear()
    for _ in range(30):
        server.sendall(b".")
        await trio.sleep(0.1)
    assert [e for e in seen.of(qsbx.StateChanged) if e.state != "running"] == []
    server.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    server.close()
    assert await read_line(process.stdout) == "wake up"
    assert await read_line(process.stdout) == "." * 30 + "reset"
    await sb.sleep()
    await eventually(lambda: processes.descriptors() <= descriptors)
    assert await state(sb) == "asleep"


async def test_a_program_that_does_not_read_neither_keeps_it_awake_nor_loses_bytes(
    host, monkeypatch
):
    monkeypatch.setattr("qsbx._machine.egress._STALLED_SECONDS", 0.2)
    data = os.urandom(16 << 20)
    with servers.tcp(lambda sock: sock.sendall(data)) as server:
        sb = await host.create(**pinned("a.test"), idle=1)
        process = await sb.spawn(f"exec 3</dev/tcp/a.test/{server.port}; read; sha256sum <&3")
        await eventually(is_in(sb, "asleep"))
        await sb.update(idle=None)
        await process.stdin.send_all(b"\n")
        assert (await read_line(process.stdout)).split()[0] == hashlib.sha256(data).hexdigest()


async def test_forks_and_restores_keep_the_policy_and_no_connection(host, seen, greeter, web):
    url = f"http://b.test:{web.port}/"
    sb = await host.create(**pinned("a.test"))
    process = await talk(sb, greeter.port)
    checkpoint = await sb.checkpoint()
    await sb.update(**pinned("a.test", "b.test"))
    (child,) = await sb.fork()
    assert (await child.attach("talk")) and await curl(child, url) == "hello"
    assert await read_line((await child.attach("talk", offset=6)).stdout) == "reset"
    greeter.accepted.get().sendall(b"for the parent\n")
    assert await read_line(process.stdout) == "for the parent"
    await sb.restore(checkpoint)
    assert await read_line((await sb.attach("talk", offset=6)).stdout) == "reset"
    assert "restored" in seen.of(qsbx.ConnectionClosed)[-1].reason
    assert await curl(sb, url) == "hello"
    fresh = await host.create(checkpoint=checkpoint)
    assert await why_not(fresh, seen, f"http://a.test:{web.port}/") == "no rule allows a.test"


@pytest.mark.slow
async def test_the_network_works_after_a_reboot(host, web):
    sb = await host.create(**pinned("a.test"))
    assert await curl(sb, f"http://a.test:{web.port}/") == "hello"
    await sb.reboot()
    assert await curl(sb, f"http://a.test:{web.port}/") == "hello"


async def test_a_new_owner_keeps_the_policy_and_resets_connections(host, greeter, web):
    body = f"""
        sb = await host.create(name="kept", persistent=True, **{pinned("a.test")})
        script = "exec 3</dev/tcp/a.test/{greeter.port}; cat <&3 || echo reset"
        await (await sb.spawn(script, name="talk")).stdout.receive_some()
    """
    async with owners.running(body) as owner:
        await owners.kill(owner)
    sb = await host.get("kept")
    assert await read_line((await sb.attach("talk", offset=6)).stdout) == "reset"
    assert await curl(sb, f"http://a.test:{web.port}/") == "hello"


@pytest.mark.slow
async def test_connections_and_lookups_over_their_limits_wait(host, seen, outside, greeter, web):
    sb = await host.create(**pinned("a.test"), max_connections=1)
    process = await talk(sb, greeter.port)
    url = f"http://a.test:{web.port}/"
    assert (await sb.run(["curl", "-m", "1", url])).exit_code == 28
    waiting = await sb.spawn(["curl", "-s", url])
    await eventually(lambda: len(seen.of(qsbx.Lookup)) == 3)
    assert web.connections == 0
    greeter.accepted.get().close()
    assert await read_line(process.stdout) == "closed"
    assert await read_line(waiting.stdout) == "hello"

    await sb.update(max_lookups=2, allow=["*.test"])
    info = await sb.info()
    assert (info.max_connections, info.max_lookups, info.bandwidth) == (1, 2, None)
    outside.answers = {f"n{number}.test": [PUBLIC] for number in range(8)}
    result = await sb.run("for n in {0..7}; do getent ahostsv4 n$n.test & done; wait")
    assert result.stdout.count("STREAM") == 8 and result.duration > 2.9  # A floor.


async def test_bandwidth_has_a_limit(host, seen):
    with servers.tcp(lambda sock: sock.sendall(bytes(300 << 10))) as server:
        sb = await host.create(**pinned("a.test"), bandwidth="100K")
        assert (await sb.info()).bandwidth == 100 << 10
        assert await output(sb, f"wc -c </dev/tcp/a.test/{server.port}") == str(300 << 10)
    (closed,) = await eventually(lambda: seen.of(qsbx.ConnectionClosed))
    assert closed.duration > 1.9  # A floor, so no busy machine can break it.


@pytest.mark.slow
async def test_a_burst_is_all_served_though_its_client_keeps_every_connection(host, web):
    sb = await host.create(**pinned("a.test"))
    at_once = ("-Z", "--parallel-immediate", "--parallel-max", "200")
    urls = f"http://a.test:{web.port}/[1-200]"
    assert await curl(sb, *at_once, "--no-progress-meter", urls) == "hello" * 200


_FLOOD = """
import errno, select, socket, sys
socks = [socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK) for _ in range(400)]
for sock, code in [(sock, sock.connect_ex((sys.argv[1], 80))) for sock in socks]:
    select.select([], [sock], [])
    print(errno.errorcode[sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) or code])
"""


@pytest.mark.usefixtures("no_standbys")
@pytest.mark.slow
async def test_a_flood_of_denied_connections_is_all_refused_and_leaves_nothing(host, seen, web):
    sb = await host.create(**pinned("a.test"), max_connections=8)
    descriptors = processes.descriptors()
    assert (await python(sb, _FLOOD, PUBLIC)).split() == ["ECONNREFUSED"] * 400
    assert len(seen.of(qsbx.ConnectionDenied)) == 400
    assert await curl(sb, f"http://a.test:{web.port}/") == "hello"
    await eventually(lambda: processes.descriptors() <= descriptors)


async def test_a_name_with_control_characters_is_not_resolved_and_stays_text(host, seen, outside):
    sb = await host.create(allow="*.good.test")
    query = r"id\1\0\0\1\0\0\0\0\0\0\4a\0\33b\4good\4test\0\0\1\0\1"
    ask = f"exec 3<>/dev/udp/{PUBLIC}/53; printf '{query}' >&3; head -c4 <&3"
    assert (await sb.run(ask)).stdout_bytes == b"id\x81\x83"  # No such name.
    (lookup,) = seen.of(qsbx.Lookup)
    assert (lookup.name, lookup.allowed, outside.asked) == (r"a\x00\x1bb.good.test", False, [])
    assert lookup.reason.isprintable()


async def test_the_server_is_reset_when_the_sandbox_is_destroyed(host, seen, greeter):
    sb = await host.create(**pinned("a.test"))
    await talk(sb, greeter.port)
    await sb.sleep()
    await sb.destroy()
    server = greeter.accepted.get()
    await eventually(lambda: seen.of(qsbx.ConnectionClosed))
    with pytest.raises(ConnectionResetError):
        server.recv(1)
