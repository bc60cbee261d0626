"""Network cards on the operator's bridge, and named CPU models."""

import contextlib
import platform
import socket
import subprocess

import pytest
import trio

import qsbx
from qsbx._qemu import tap
from qsbx.cli import network
from tests.support import guests, namespaces, released, serving, sites
from tests.support.commands import output
from tests.support.namespaces import SWITCH, address

ECHO = """
import socket, threading
datagrams = socket.socket(type=socket.SOCK_DGRAM)
datagrams.bind(("", 7))
def reflect():
    while True:
        datagrams.sendto(*datagrams.recvfrom(99))
threading.Thread(target=reflect).start()
server = socket.create_server(("", 7))
print(flush=True)
client = server.accept()[0]
while data := client.recv(99):
    client.send(data)
"""
FLAP = """
import fcntl, socket, struct, sys, threading
def flap():
    for flags in (0, 1):
        fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lan0", flags))
def flap_for_ever():
    while True:
        flap()
threading.Thread(target=flap_for_ever).start()
for line in sys.stdin:
    flap()
    print(flush=True)
"""
ARP, RARP, IPV6 = b"\x08\x06", b"\x80\x35", b"\x86\xdd"
ADDRESSES = "cat /sys/class/net/lan0/address; hostname -I"


async def start_echo(sb):
    await (await sb.spawn(["python3", "-c", ECHO], user="root")).stdout.receive_some()


async def echoes(stream, word):
    await stream.send_all(word)
    with trio.fail_after(60):
        return await stream.receive_some() == word


@pytest.mark.slow
async def test_a_bridged_guest_keeps_a_connection_once_its_old_server_has_stopped(
    home, other_home, tmp_path
):
    async with sites.pair(home, other_home, tmp_path) as (_, a, b):
        await a.start(bridges=[SWITCH])
        await b.start()
        async with a.connect() as first, b.connect() as second:
            card = qsbx.Bridge(SWITCH, address=f"{address(50)}/24", gateway=address(1))
            sb = await first.create(bridge=card, persistent=True, **guests.SMALL)
            assert ((info := await sb.info()).bridge, info.idle) == (card, None)
            await start_echo(sb)
            before = await output(sb, ADDRESSES)
            with pytest.raises(qsbx.InvalidOption, match="cannot have the address"):
                await sb.fork()
            with pytest.raises(qsbx.InvalidOption, match="firewall"):
                await sb.update(allow=["a.test"])
            async with await trio.open_tcp_stream(address(50), 7) as stream:
                assert await echoes(stream, b"here")
                with pytest.raises(qsbx.PermissionDenied, match="does not permit the bridge"):
                    await sb.migrate(second)
                await b.server.stop()
                await b.start(bridges=[SWITCH])
                await sb.migrate(second)
                await a.server.stop()
                a.place.run("ip link set uplink down")
                assert await echoes(stream, b"there")
                await sb.sleep()
                await sb.wake()
                assert await echoes(stream, b"again")
            with trio.socket.socket(type=socket.SOCK_DGRAM) as sock, trio.fail_after(60):
                await sock.sendto(b"udp", (address(50), 7))
                assert await sock.recv(99) == b"udp"
            assert await output(sb, ADDRESSES) == before
            await sb.destroy()


@contextlib.contextmanager
def dhcp_server(hub, folder):
    settings = [f"interface {SWITCH}", f"start {address(100)}", f"end {address(120)}"]
    settings += [f"lease_file {folder}/leases", f"pidfile {folder}/pid", "opt subnet 255.255.255.0"]
    settings += [f"opt router {address(1)}", f"opt dns {address(1)}"]
    (folder / "leases").touch()
    (folder / "dhcp").write_text("\n".join(settings) + "\n")
    with subprocess.Popen([*hub.prefix, "busybox", "udhcpd", "-f", folder / "dhcp"]) as server:
        try:
            yield
        finally:
            server.kill()


@pytest.mark.slow
async def test_each_clone_has_its_own_lease_or_no_network(home, tmp_path):
    with namespaces.network(0) as (hub,), hub.entered(), dhcp_server(hub, tmp_path):
        starting = serving.process(home, prefix=hub.prefix, bridges=[SWITCH])
        async with starting as server, qsbx.connect(server.urls[0]) as host:
            sb = await host.create(bridge=SWITCH, **guests.SMALL)
            assert await output(sb, "cat /etc/resolv.conf") == f"nameserver {address(1)}"
            await start_echo(sb)
            own = (await output(sb, ADDRESSES)).split()
            async with await trio.open_tcp_stream(own[1], 7) as stream:
                assert await echoes(stream, b"before")
                (child,) = await sb.fork()
                assert len({*own, *(await output(child, ADDRESSES)).split()}) == 4
                assert await echoes(stream, b"after")
            plain = await host.create(checkpoint=await sb.checkpoint())
            assert (await plain.run(f"curl -fsS http://{address(1)}/")).exit_code == 7
            assert await host.audit.read(plain.id, types="ConnectionDenied")
            await sb.reboot()
            assert (await output(sb, ADDRESSES)).split() == own
            with pytest.raises(qsbx.InvalidOption, match="made without"):
                await (await host.create(**guests.SMALL)).fork(bridge=SWITCH)


def listening():
    every_protocol = socket.htons(3)
    return trio.socket.socket(socket.AF_PACKET, socket.SOCK_RAW, every_protocol)


async def first_frame(sock, start):
    with trio.fail_after(60):
        while True:
            frame, (_, _, kind, *_) = await sock.recvfrom(2000)
            if kind != socket.PACKET_OUTGOING and frame[12:].startswith(start):
                return frame


@pytest.mark.slow
async def test_a_guest_that_takes_its_card_down_as_it_resumes_does_not_hang(home):
    with namespaces.network(0) as (hub,), hub.entered():
        async with qsbx.open_host(home, bridges=[SWITCH]) as host:
            card = qsbx.Bridge(SWITCH, address=f"{address(50)}/24")
            sb = await host.create(bridge=card, **guests.SMALL)
            flapping = await sb.spawn(["python3", "-c", FLAP], user="root")
            for _ in range(10):
                await sb.sleep()
                with trio.fail_after(60):
                    await flapping.stdin.send_all(b"\n")
                    assert await flapping.stdout.receive_some() == b"\n"


@pytest.mark.slow
async def test_a_guest_tells_the_network_where_it_is(home):
    async def create(host, own):
        sb = await host.create(bridge=qsbx.Bridge(SWITCH, address=own), **guests.SMALL)
        return sb, bytes.fromhex((await output(sb, ADDRESSES)).split()[0].replace(":", ""))

    with namespaces.network(0) as (hub,), hub.entered():
        async with qsbx.open_host(home, bridges=[SWITCH]) as host:
            sb, mac = await create(host, f"{address(50)}/24")
            await sb.sleep()
            with listening() as sock:
                await sb.wake()
                frame, own = await first_frame(sock, ARP), socket.inet_aton(address(50))
                assert (frame[:12], frame[22:32]) == (b"\xff" * 6 + mac, mac + own)
                assert frame[38:42] == own

            with listening() as sock:
                sb, mac = await create(host, "fd00::50/64")
                advertisement, frame = (b"\x88", socket.inet_pton(socket.AF_INET6, "fd00::50")), b""
                with trio.fail_after(60):
                    while (frame[54:55], frame[62:78]) != advertisement:
                        frame = await first_frame(sock, IPV6)
                assert frame[-6:] == mac
            await sb.sleep()
            with listening() as sock:
                await sb.wake()
                assert (await first_frame(sock, RARP))[:12] == b"\xff" * 6 + mac


MAKE_BRIDGED = """
import sys, trio, qsbx
from tests.support import guests

async def main(home, bridge, own):
    async with qsbx.open_host(home, bridges=[bridge]) as host:
        card = qsbx.Bridge(bridge, address=own)
        await host.create(name="old", bridge=card, persistent=True, **guests.SMALL)

trio.run(main, *sys.argv[1:])
"""


@pytest.mark.slow
async def test_a_guest_of_the_first_release_still_tells_the_network_where_it_is(home):
    with namespaces.network(0) as (hub,), hub.entered():
        await released.run(MAKE_BRIDGED, home, SWITCH, f"{address(50)}/24")
        async with qsbx.open_host(home, bridges=[SWITCH]) as host, await host.get("old") as sb:
            with listening() as sock:
                await sb.wake()
                frame = await first_frame(sock, ARP)
            assert frame[28:32] == frame[38:42] == socket.inet_aton(address(50))
            assert not (await sb.info()).reason


@pytest.mark.slow
def test_a_user_who_may_not_make_a_tap_is_told_about_the_helper(monkeypatch, tmp_path):
    def refuse(bridge):
        raise PermissionError

    (helper := tmp_path / "helper").write_text("#!/bin/sh\necho access denied by acl >&2; exit 1")
    helper.chmod(0o755)
    monkeypatch.setattr(tap, "_make", refuse)
    monkeypatch.setattr(tap, "HELPERS", [helper])
    with namespaces.network(0) as (hub,), hub.entered():
        with pytest.raises(qsbx.BootError, match=f"(?s)denied by acl.*allow {SWITCH}"):
            tap.open_tap(SWITCH)
        with pytest.raises(qsbx.BootError, match="no bridge named"):
            tap.open_tap("absent")


async def test_a_bridge_needs_the_operators_permission_and_excludes_a_policy(tmp_path):
    async with qsbx.open_server(tmp_path, bridges=["br0"]) as server:
        with pytest.raises(qsbx.PermissionDenied, match="does not permit"):
            await server.host.create(bridge="br1")
        with pytest.raises(qsbx.InvalidOption, match="cannot have allow"):
            await server.host.create(bridge="br0", allow=["a.test"])
        token = await server.host.tokens.create(tenant="ann")
        async with qsbx.connect(server.urls[0], token.secret) as tenant:
            with pytest.raises(qsbx.PermissionDenied, match="tenant"):
                await tenant.create(bridge="br0")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("br0 -x", "name of a bridge"),
        ("br0,address=10.0.0.5", "with a prefix"),
        ("br0,address=10.0.0.5/24,gateway=10.0.1.1", "is not in 10.0.0.0/24"),
        ("br0,gateway=10.0.0.1", "need an address"),
        ("br0,address=10.0.0.5/24,nameserver=$(id)", "not an IP address"),
        ("br0,mtu=9000", "takes no 'mtu'"),
    ],
)
def test_a_wrong_bridge_is_refused_with_its_cause(text, cause):
    with pytest.raises(qsbx.InvalidOption, match=cause):
        network.bridge(text)


@pytest.mark.slow
async def test_a_named_cpu_is_what_the_guest_sees_wherever_it_goes(a, b):
    assert platform.machine() == "x86_64"
    for model, cause in (("Pentium-9", "Pentium-9"), ("KnightsMill", "lacks.*avx512")):
        with pytest.raises(qsbx.InvalidOption, match=cause):
            await a.host.create(cpu_model=model)
    sb = await a.host.create(cpu_model="Westmere", **guests.SMALL)
    await sb.migrate(b.host)
    assert "Westmere" in await output(sb, "grep -m1 'model name' /proc/cpuinfo")
    assert (await sb.info()).cpu_model == "Westmere"
