"""Real addresses, honest connects, UDP and local names. `test_differential` has far more."""

import socket

import pytest
import trio

import qsbx
from qsbx._net import uplink
from tests.support import servers
from tests.support.guests import is_in, output
from tests.support.network import PUBLIC, curl, pinned, python, read_line, why_not
from tests.support.processes import eventually

EXCHANGE = """
import socket, sys
sock = socket.socket(type=socket.SOCK_DGRAM)
sock.connect((sys.argv[1], int(sys.argv[2])))
for data in sys.argv[3:]:
    try:
        sock.send(data := eval(data))
        print(sock.recv(1 << 16) == data)
    except ConnectionRefusedError:
        print("refused")
"""
ECHO = """
import socket
sock = socket.socket(type=socket.SOCK_DGRAM)
sock.bind(("", 9000))
print(flush=True)
while True:
    sock.sendto(*sock.recvfrom(1 << 16))
"""


async def exchange(sb, host, port, *datagrams):
    return (await python(sb, EXCHANGE, host, port, *datagrams)).split()


@pytest.mark.slow
async def test_names_that_share_an_address_each_keep_their_own_rule_and_secret(
    host, seen, outside, authority, web, secure
):
    outside.answers = {name: [PUBLIC] for name in ("a.test", "b.test", "c.test")}
    secrets = {"KEY": qsbx.Secret("the real key", hosts=["a.test"])}
    sb = await host.create(allow=["a.test", "b.test"], ca_certs=authority.pem, secrets=secrets)
    assert "no rule allows" in await why_not(sb, seen, f"http://{PUBLIC}:{web.port}/")
    for name in ("a.test", "b.test"):
        assert (await output(sb, f"getent ahostsv4 {name}")).split()[0] == PUBLIC

    def cached(name, port):
        return f'curl -sS -H "X-Key: $KEY" --resolve {name}:{port}:{PUBLIC} 2>&1'

    await sb.sleep()
    (fork,) = await sb.fork()
    for each, name in ((sb, "a.test"), (sb, "b.test"), (fork, "a.test")):
        await output(each, f"{cached(name, secure.port)} https://{name}:{secure.port}/")
    keys = [request.headers["X-Key"] for request in secure.requests]
    assert [key == "the real key" for key in keys] == [True, False, True]
    assert [e.host for e in seen.of(qsbx.ConnectionOpened)] == ["a.test", "b.test", "a.test"]

    other = await sb.run(f"{cached('c.test', secure.port)} https://c.test:{secure.port}/")
    assert "access denied" in other.stdout and "c.test" not in secure.tls.asked + outside.asked
    assert "403" in await curl(sb, "-i", f"http://{PUBLIC}:{web.port}/")
    assert web.requests == []


async def test_a_remembered_address_leads_to_its_name_after_that_has_moved(host, outside, web):
    outside.answers = {"a.test": ["93.184.216.35"]}
    sb = await host.create(allow=["a.test"])
    await output(sb, "getent ahostsv4 a.test")
    outside.answers["a.test"] = [PUBLIC]
    (fork,) = await sb.fork()
    remembered = ("--resolve", f"a.test:{web.port}:93.184.216.35", f"http://a.test:{web.port}/")
    assert await curl(fork, *remembered) == "hello" and outside.dialled == [PUBLIC]


@pytest.mark.slow
async def test_a_connect_waits_for_the_server_and_its_outcome_wakes_the_guest(
    host, seen, monkeypatch, web
):
    dial, dialling, go_on = uplink.dial, [], trio.Event()

    async def slow_dial(address, port):
        dialling.append(port)
        try:
            await go_on.wait()
            return await dial(address, port)
        finally:
            dialling.remove(port)

    monkeypatch.setattr(uplink, "dial", slow_dial)
    sb = await host.create(**pinned("a.test"))
    waiting = await sb.spawn(["curl", "a.test:1"])
    await eventually(lambda: dialling)
    await waiting.kill()
    (failed,) = await eventually(lambda: seen.of(qsbx.ConnectionFailed))
    assert (failed.reason, dialling) == ("the program gave up waiting", [])

    process = await sb.spawn(["curl", "-s", f"a.test:{web.port}"])
    await eventually(lambda: dialling)
    await trio.sleep(1)  # So that it counts as slow.
    await sb.sleep()
    go_on.set()
    await eventually(lambda: web.requests)
    assert await read_line(process.stdout) == "hello"


async def test_udp_goes_only_where_a_rule_of_its_own_allows(host, seen, outside):
    outside.answers = {"a.test": [PUBLIC]}
    with servers.udp_echo() as server:
        sb = await host.create(allow=["a.test", "*"])
        assert await exchange(sb, "a.test", server.port, "b'x'") == ["refused"]
        (denied,) = seen.of(qsbx.ConnectionDenied)
        assert (denied.protocol, denied.rule) == ("udp", f"udp://a.test:{server.port}")
        await sb.update(allow=[denied.rule])
        sizes = ("b''", "b'x'", "bytes(65507)")
        assert await exchange(sb, "a.test", server.port, *sizes) == ["True"] * 3
        quic = "bytes([0xC0, 0, 0, 0, 1]) + bytes(1200)"
        assert await exchange(sb, "a.test", server.port, "b'x'", quic) == ["True", "refused"]
        assert len(server.received) == 4
        await sb.update(allow=[f"udp://{PUBLIC}:{server.port}"])
        assert await exchange(sb, PUBLIC, server.port, quic) == ["True"]
        await sb.update(allow=[])
        assert len((await sb.stats()).connections) == 0


async def test_a_datagram_wakes_its_sandbox_and_flows_are_bounded(host, seen):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        port = server.getsockname()[1]
        options = {**pinned("a.test"), "allow": [f"udp://a.test:{port}"], "max_connections": 2}
        sb = await host.create(**options)
        process = await sb.spawn(f"exec 3<>/dev/udp/a.test/{port}; echo >&3; head -1 <&3")
        _, client = await trio.to_thread.run_sync(server.recvfrom, 9)
        await sb.sleep()
        server.sendto(b"late\n", client)
        await eventually(is_in(sb, "running"))
        assert await read_line(process.stdout) == "late"
        await output(sb, f"for n in 1 2 3 4 5; do echo >/dev/udp/a.test/{port}; done")
        await eventually(lambda: len(seen.of(qsbx.ConnectionClosed)) == 4)
        assert len((await sb.stats()).connections) == 2


async def test_a_private_network_refuses_closed_ports_and_carries_udp(host):
    server = await host.create(name="db", private_network="team")
    client = await host.create(private_network="team")
    assert "Connection refused" in (await client.run(": </dev/tcp/db.internal/5432")).stderr
    assert await exchange(client, "db.internal", 9000, "b'x'") == ["refused"]
    await (await server.spawn(["python3", "-Sc", ECHO])).stdout.receive_some()
    await server.sleep()
    assert await exchange(client, "db.internal", 9000, "b'x'", "bytes(30000)") == ["True"] * 2
    await server.stop()
    assert "No route to host" in (await client.run(": </dev/tcp/db.internal/5432")).stderr


@pytest.mark.parametrize("hosts", ["echo '# none' >hosts", "ln -sf /no/where hosts"])
async def test_local_names_work_whatever_the_hosts_file_is(host, seen, hosts):
    sb = await host.create(name="box")
    await sb.run(hosts, cwd="/etc", user="root", check=True)
    script = "for n in localhost a.b.localhost box; do getent ahostsv4 $n | head -1; done"
    assert (await output(sb, script)).split()[::3] == ["127.0.0.1", "127.0.0.1", "127.0.1.1"]
    assert seen.of(qsbx.Lookup) == []


@pytest.mark.slow
async def test_what_a_user_writes_in_the_network_files_is_kept(host, web):
    sb = await host.create(name="box", **pinned("a.test"))
    resolver = f"search test\nnameserver {PUBLIC}\n"
    await sb.files.write("/etc/resolv.conf", resolver, user="root")
    script = "sed -i 's/ box$/ box alias/' /etc/hosts; echo 127.0.1.1 mine >>/etc/hosts"
    await sb.run(script, user="root", check=True)
    (fork,) = await sb.fork(name="copy")
    await fork.reboot()
    assert await fork.files.read_text("/etc/resolv.conf") == resolver
    assert (await fork.files.read_text("/etc/hosts")).endswith(" copy alias\n127.0.1.1 mine\n")
    assert await curl(fork, "-H", "Host: a.test", f"http://a:{web.port}/") == "hello"
