import os
import socket

import pytest
import trio

import qsbx
import qsbx.sync
from tests.support import owners
from tests.support.guests import is_in, state
from tests.support.network import read_all, read_line, why_not
from tests.support.processes import eventually

# Says its hostname, and then echoes.
SERVER = """
import socket, sys, _thread
def serve(sock):
    with sock:
        sock.sendall(socket.gethostname().encode() + b"\\n")
        while data := sock.recv(1 << 16):
            sock.sendall(data)
family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
server = socket.create_server((sys.argv[1], int(sys.argv[2])), family=family)
print(flush=True)
while True:
    _thread.start_new_thread(serve, (server.accept()[0],))
"""


async def serve(sb, address="127.0.0.1", port=8000):
    process = await sb.spawn(["python3", "-Sc", SERVER, address, str(port)])
    assert await process.stdout.receive_some() == b"\n"


async def test_the_last_bytes_of_a_long_stream_arrive_though_it_stays_open(sb):
    pour = "import socket; sock = socket.create_server(('', 8000)).accept()[0]"
    pour += "; sock.sendall(bytes(8 << 20)); input(); sock.send(b'!'); input()"
    process = await sb.spawn(["python3", "-Sc", pour])
    await sb.wait_for_port(8000)
    async with await sb.open_connection(8000) as stream:
        while stream.bytes_received < 8 << 20:
            assert await stream.receive_some()
        await process.stdin.send_all(b"\n")
        assert await stream.receive_some() == b"!"


async def test_a_connection_is_a_trio_stream(sb, seen):
    with pytest.raises(qsbx.ConnectionRefused, match="port 8000"):
        await sb.open_connection(8000)
    for wrong in (0, 65536, "80", None):
        with pytest.raises(qsbx.InvalidOption, match="port"):
            await sb.open_connection(wrong)
    await serve(sb)
    data = os.urandom(3 << 20)

    async def send():
        await stream.send_all(data)
        await stream.send_eof()

    async with await sb.open_connection(8000) as stream:
        assert await read_line(stream) == sb.name
        with trio.move_on_after(0.1):
            await stream.receive_some()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send)
            assert await read_all(stream) == data
    with pytest.raises(trio.ClosedResourceError):
        await stream.receive_some()
    (closed,) = await eventually(
        lambda: [e for e in seen.of(qsbx.Requested) if e.operation == "disconnect"]
    )
    assert closed.details["received"] == str(len(data))


def test_blocking_code_can_connect_and_forward(home):
    with qsbx.sync.open_sandbox() as sb:
        assert sb.spawn(["python3", "-Sc", SERVER, "0.0.0.0", "8000"]).stdout.receive_some()
        with sb.open_connection(8000) as stream:
            stream.send_all(b"ping")
            stream.send_eof()
            assert b"".join(stream) == f"{sb.name}\nping".encode()
        with sb.forward(8000) as address, socket.create_connection(address) as sock:
            assert sock.recv(1) == sb.name[0].encode()


async def test_it_outlasts_a_sleep_and_breaks_at_a_restore(host):
    sb = await host.create()
    await serve(sb)
    stream = await sb.open_connection(8000)
    await read_line(stream)
    checkpoint = await sb.checkpoint()
    await sb.sleep()
    await stream.send_all(b"ping\n")
    assert await read_line(stream) == "ping"
    await sb.restore(checkpoint)
    with pytest.raises(trio.BrokenResourceError, match="restored"):
        await stream.send_all(b"ping\n")


@pytest.mark.slow
async def test_each_fork_has_its_own_forwards_to_either_loopback(sb):
    await serve(sb, "127.0.0.1", 8000)
    await serve(sb, "::1", 8006)
    first, second = await sb.fork(2)
    for port in (8000, 8006):
        async with first.forward(port) as one, second.forward(port) as two:
            for child, address in ((first, one), (second, two)):
                assert address[0] == "127.0.0.1"
                async with await trio.open_tcp_stream(*address) as stream:
                    await stream.send_all(b"ping")
                    await stream.send_eof()
                    assert await read_all(stream) == f"{child.name}\nping".encode()


async def test_a_forward_lets_it_sleep_wakes_it_and_ends_with_its_block(sb):
    await serve(sb)
    await sb.sleep()
    async with sb.forward(8000) as address, sb.forward(8001) as nowhere:
        assert await state(sb) == "asleep"
        stream = await trio.open_tcp_stream(*address)
        assert await read_line(stream) == sb.name
        await sb.update(idle=1)
        await eventually(is_in(sb, "asleep"))
        await stream.send_all(b"ping\n")
        assert await read_line(stream) == "ping"
        async with await trio.open_tcp_stream(*nowhere) as refused:
            with pytest.raises(trio.BrokenResourceError):
                await refused.receive_some()
        with pytest.raises(qsbx.AlreadyExists, match=str(address[1])):
            async with sb.forward(8000, address[1]):
                pass
    async with stream:
        with pytest.raises(trio.BrokenResourceError):
            await stream.receive_some()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


async def greeting(sb, name):
    return (await sb.run(f"head -1 </dev/tcp/{name}.internal/8000")).stdout.strip()


@pytest.mark.slow
async def test_a_private_network_joins_its_members_and_no_others(host, seen, outside):
    server = await host.create(name="Web", private_network="team")
    await serve(server)
    member = await host.create(private_network="team")
    await server.sleep()
    for options in ({"private_network": "rivals"}, {}):
        async with await host.create(allow="*", **options) as stranger:
            assert (
                await why_not(stranger, seen, "web.internal:8000") == "no rule allows web.internal"
            )
    assert await state(server) == "asleep"
    assert await greeting(member, "web") == "Web"
    assert "nothing in the guest listens on port 80" in await why_not(member, seen, "web.internal")
    (child,) = await server.fork(name="copy")
    assert await greeting(child, "web") == "Web" and await greeting(member, "copy") == "copy"
    assert {event.route for event in seen.of(qsbx.ConnectionOpened)} == {"private"}
    assert (outside.asked, outside.dialled) == ([], [])
    assert not [e for e in seen.of(qsbx.Requested) if "connect" in e.operation]  # Not rationed.


@pytest.mark.slow
async def test_a_host_closes_cleanly_over_open_connections(home):
    async with qsbx.open_host(home) as host:
        server = await host.create(name="web", private_network="team", persistent=True)
        await serve(server)
        client = await host.create(private_network="team")
        process = await client.spawn("cat </dev/tcp/web.internal/8000")
        assert await read_line(process.stdout) == "web"
        stream = await server.open_connection(8000)
        with trio.move_on_after(1):
            await stream.send_all(bytes(64 << 20))  # Its echo is never read, so this stalls.
    with pytest.raises(trio.BrokenResourceError, match="closed"):
        await stream.receive_some()
    async with qsbx.open_host(home) as host, await host.get("web") as server:
        assert await read_line(await server.open_connection(8000)) == "web"


@pytest.mark.slow
async def test_a_sandbox_that_another_process_owns_is_reached_the_same_way(host):
    async with owners.running('await host.create(name="far", private_network="team")'):
        far = await host.get("far")
        await serve(far)
        await far.sleep()
        assert await greeting(await host.create(private_network="team"), "far") == "far"
        async with await far.open_connection(8000) as stream:
            assert await read_line(stream) == "far"
        with pytest.raises(qsbx.ConnectionRefused):
            await far.open_connection(8001)


CLIENT = """
import socket, sys
try:
    print(socket.create_connection((sys.argv[1], sys.argv[2])).recv(99).decode(), end="")
except ConnectionResetError:
    print("reset")
"""


@pytest.mark.slow
async def test_a_forward_admits_other_users_only_if_asked(sb, caplog):
    async def visit(uid, host, port):
        argv = ["/usr/bin/python3", "-Ic", CLIENT, host, str(port)]
        done = await trio.run_process(argv, capture_stdout=True, user=uid, cwd="/")
        return done.stdout.decode().strip()

    own, other = os.geteuid(), 65534
    assert own == 0, "this test acts as a second user, and so needs root"
    await serve(sb)
    async with sb.forward(8000) as (host, port):
        assert await visit(other, host, port) == "reset"
        assert await visit(own, host, port) == await visit(own, f"::ffff:{host}", port) == sb.name
    assert f"it is from uid {other}" in caplog.text
    async with sb.forward(8000, any_user=True) as address:
        assert await visit(other, *address) == sb.name


async def test_what_a_client_sends_just_before_it_closes_arrives(sb):
    script = "import socket; s = socket.create_server(('', 8000)); print(flush=True)"
    sink = await sb.spawn(["python3", "-Sc", f"{script}; print(s.accept()[0].recv(9))"])
    await sink.stdout.receive_some()
    async with sb.forward(8000) as address:
        with socket.create_connection(address) as sock:  # It blocks, so it is never seen open.
            sock.sendall(b"data")
        assert await read_line(sink.stdout) == "b'data'"
