"""What a guest knows of the network, and is waiting for, moves with it."""

import socket

import pytest
import trio

from qsbx._net import uplink
from tests.migration.conftest import a, b, other_home  # noqa: F401
from tests.support.guests import SMALL, output
from tests.support.network import PUBLIC, curl, read_line
from tests.support.processes import eventually


@pytest.mark.slow
async def test_remembered_addresses_udp_and_a_connect_under_way_go_on(
    a,  # noqa: F811
    b,  # noqa: F811
    outside,
    web,
    monkeypatch,
):
    dial, dialling, go_on = uplink.dial, [], trio.Event()

    async def slow_dial(address, port):
        dialling.append(port)
        await go_on.wait()
        return await dial(address, port)

    monkeypatch.setattr(uplink, "dial", slow_dial)
    outside.answers = {"a.test": [PUBLIC]}
    with trio.socket.socket(type=socket.SOCK_DGRAM) as server:
        await server.bind(("127.0.0.1", 0))
        port = server.getsockname()[1]
        sb = await a.host.create(allow=["a.test", f"udp://a.test:{port}"], **SMALL)
        datagrams = await sb.spawn(f"exec 3<>/dev/udp/a.test/{port}; echo >&3; head -1 <&3")
        _, client = await server.recvfrom(9)
        waiting = await sb.spawn(["curl", "-s", f"a.test:{web.port}"])
        await eventually(lambda: dialling)
        await sb.migrate(b.host)
        go_on.set()
        await server.sendto(b"late\n", client)
        assert [await read_line(each.stdout) for each in (datagrams, waiting)] == ["late", "hello"]
    remembered = ("--resolve", f"a.test:{web.port}:{PUBLIC}", f"http://a.test:{web.port}/")
    assert await curl(sb, *remembered) == "hello"
    assert (await output(sb, "getent ahostsv4 a.test")).split()[0] == PUBLIC
