"""No test here can send a query, or a packet to anything but loopback: see `outside`."""

import errno
import ipaddress
import socket
import types

import dns.message
import dns.resolver
import dns.rrset
import pytest

from qsbx._net import uplink
from tests.support import network, servers


@pytest.fixture(autouse=True)
def outside(monkeypatch, caplog):
    """A stub resolver and dialler, which note what they are `asked` and what is `dialled`.

    `answers` has a list of addresses for a name, or a function that returns one, and `records`
    a type and its data. The address `network.PUBLIC` leads to loopback, and all others but
    loopback refuse.
    """
    stub = types.SimpleNamespace(answers={}, records={}, asked=[], dialled=[], own=set())
    real_dial, real_dial_udp = uplink.dial, uplink.dial_udp

    async def resolve(name, threads):
        stub.asked.append(name)
        if name not in stub.answers:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return found() if callable(found := stub.answers[name]) else found

    async def dial(address, port):
        stub.dialled.append(str(address))
        if str(address) not in ("127.0.0.1", network.PUBLIC):
            raise OSError(errno.ECONNREFUSED, "Connection refused")
        return await real_dial(ipaddress.ip_address("127.0.0.1"), port)

    async def dial_udp(address, port):
        stub.dialled.append(f"udp://{address}")
        return await real_dial_udp(ipaddress.ip_address("127.0.0.1"), port)

    async def query(name, kind, threads):
        stub.asked.append(name)
        if name not in stub.records:
            raise dns.resolver.NXDOMAIN
        reply = dns.message.make_response(dns.message.make_query(name, kind))
        rrset = dns.rrset.from_text(f"{name}.", 60, "IN", *stub.records[name])
        reply.find_rrset(reply.answer, rrset.name, 1, rrset.rdtype, create=True).update(rrset)
        return dns.resolver.Answer(rrset.name, kind, 1, reply)

    monkeypatch.setattr(uplink, "dial_udp", dial_udp)
    monkeypatch.setattr(uplink, "query", query)
    monkeypatch.setattr(uplink, "resolve", resolve)
    monkeypatch.setattr(uplink, "dial", dial)
    monkeypatch.setattr(uplink, "is_own", lambda address: str(address) in stub.own)
    monkeypatch.delenv("QSBX_PROXY", raising=False)
    yield stub
    # A fault in carrying a connection is logged rather than raised.
    assert [
        r.getMessage() for r in caplog.get_records("call") if r.name == "qsbx" and r.exc_info
    ] == []


@pytest.fixture
async def seen(host):
    async with network.recording(host) as events:
        yield events


@pytest.fixture
def web():
    with servers.web() as server:
        yield server


@pytest.fixture
def authority(tmp_path):
    return servers.Authority(tmp_path)


@pytest.fixture
def secure(authority):
    with servers.web(authority.context("a.test", "b.test")) as server:
        yield server
