"""A gate with no guest behind it, or with one that lies."""

import ipaddress
import random

import dns.rdata
import pytest
import trio

from qsbx._model.network import Network
from qsbx._model.traffic import OutboundRequest
from qsbx._net.gate import Gate
from qsbx._net.host_network import HostNetwork
from qsbx._net.policy import Denied
from qsbx._net.udp import HandshakeFilter
from qsbx._net.way import Destination, Way
from qsbx_agent.datagrams import frame
from tests.support.network import PUBLIC

A, PTR, MX, TXT, AAAA, SRV, HTTPS, ANY = 1, 12, 15, 16, 28, 33, 65, 255
OTHER = "93.184.216.35"


@pytest.fixture
async def make(tmp_path, nursery):
    def make(*allow, **settings):
        network, events = Network(allow=allow, **settings), []
        shared = HostNetwork(tmp_path / "authority.pem", None)
        gate = Gate("id", network, shared, nursery.start_soon, events.append)
        gate.events = events
        return gate

    return make


async def ask(gate, name, kind):
    outcome, records = await gate.lookups.answer(name.encode(), kind)
    texts = [dns.rdata.from_wire(1, k, x, 0, len(x)).to_text() for k, _, x in records or ()]
    return outcome if outcome != "found" else "stand-in" if records is None else texts


async def test_a_burst_of_lookups_waits_its_turn_and_each_name_counts_once(
    make, outside, autojump_clock
):
    outside.answers = {f"n{number}.test": [PUBLIC] for number in range(30)}
    gate, answers = make("*.test", max_lookups=3), []
    for number, name in enumerate([*outside.answers] * 5):
        request = OutboundRequest(number=number, host=name.encode(), port=None, type=A)
        gate.look_up(request, lambda answer: answers.append((answer.outcome, trio.current_time())))
    await trio.sleep(60)
    assert [outcome for outcome, _ in answers] == ["found"] * 150
    assert answers[-1][1] == pytest.approx(9) and len(outside.asked) == 30


async def test_lookups_without_end_hold_a_bounded_number_of_tasks(make, autojump_clock):
    gate, answers = make("*.test", max_lookups=1), []
    for number in range(3000):
        request = OutboundRequest(number=number, host=b"n%d.test" % number, port=None, type=A)
        gate.look_up(request, answers.append)
    await trio.sleep(60)
    assert len(answers) == 1024


async def test_a_guest_sees_real_addresses_but_none_that_it_may_not_reach(make, outside):
    outside.answers = {
        "a.test": [PUBLIC, "2606:2800::1", "10.9.0.1"],
        "db.test": ["10.1.0.1"],
        "hidden.test": ["10.9.0.1"],
    }
    pins = {"local.test": "127.0.0.1", "pinned.test": "192.168.0.9"}
    gate = make("*.test", "10.1.0.0/16:5432", extra_hosts=pins)
    assert await ask(gate, "a.test", AAAA) == [PUBLIC, "2606:2800::1"]
    assert [(e.name, e.record) for e in gate.events] == [("a.test", "A")]
    found = [
        await ask(gate, f"{name}.test", A) for name in ("db", "hidden", "local", "pinned", "no")
    ]
    assert found == [["10.1.0.1"], "missing", "stand-in", ["192.168.0.9"], "missing"]
    assert await ask(gate, "pinned.test", MX) == []


async def test_only_queries_that_a_rule_covers_leave_the_host(make, outside):
    outside.answers = {"a.test": [PUBLIC]}
    outside.records = {
        "_mongodb._tcp.a.test": ("SRV", "0 0 27017 db.a.test."),
        "a.test": ("HTTPS", f"1 . alpn=h2 ipv4hint={OTHER} ech=AAj+DQAEAAAAAA=="),
        "34.216.184.93.in-addr.arpa": ("PTR", "a.test."),
    }
    gate = make("a.test:443")
    for name, kind in (
        *(("b.test", kind) for kind in (A, AAAA, MX, TXT, SRV, PTR)),
        *(("_mongodb._tcp.b.test", SRV), ("_mongodb._tcp.a.test", TXT), ("x._tcp.a.test", SRV)),
        *(("_a-long-piece-of-data._tcp.a.test", SRV), ("34.216.184.93.in-addr.arpa", PTR)),
    ):
        assert await ask(gate, name, kind) == "missing"
    assert await ask(gate, "a.test", ANY) == "unsupported"
    assert outside.asked == [] and not any(event.allowed for event in gate.events)
    assert await ask(gate, "_mongodb._tcp.a.test", SRV) == ["0 0 27017 db.a.test."]
    assert await ask(gate, "a.test", HTTPS) == ['1 . alpn="h2"']
    await ask(gate, "a.test", A)
    assert await ask(gate, "34.216.184.93.in-addr.arpa", PTR) == ["a.test."]
    everything = make("*")
    for name in ("1.0.0.10.in-addr.arpa", "10.in-addr.arpa", "254.169.254.169.in-addr.arpa"):
        assert [await ask(everything, name, kind) for kind in (PTR, TXT)] == ["missing"] * 2
        assert name not in outside.asked


@pytest.mark.parametrize("claimed", [OTHER, "10.0.0.5", "169.254.169.254", "127.0.0.1"])
async def test_a_name_that_a_guest_claims_for_an_address_never_leads_there(
    make, outside, web, claimed
):
    outside.answers = {"a.test": [PUBLIC]}
    way = Way(make("a.test"), Destination(host=claimed, port=web.port, names=("a.test",)))
    try:
        way.choose_host()
        await way.open()
    except Denied:
        assert outside.dialled == []
    else:
        assert (way.address, way.is_filtered) == (ipaddress.ip_address(PUBLIC), True)
        assert outside.dialled == [PUBLIC]
    await way.close()


async def test_a_newer_name_that_has_moved_on_does_not_divert_a_connection(make, outside, web):
    outside.answers = {"a.test": [PUBLIC], "moved.test": [OTHER]}
    hints = ("gone.test", "moved.test", "a.test")
    way = Way(make("*.test"), Destination(host=PUBLIC, port=web.port, names=hints))
    way.choose_host()
    await way.open()
    assert (way.host, outside.dialled) == ("a.test", [PUBLIC])
    await way.close()


@pytest.mark.parametrize(("rules", "is_cut"), [((PUBLIC,), False), (("b.test",), True)])
async def test_a_connection_outlasts_its_names_rule_only_if_its_address_has_one(
    make, outside, web, rules, is_cut
):
    outside.answers, gate = {"a.test": [PUBLIC], "b.test": [PUBLIC]}, make("a.test", PUBLIC)
    way = Way(gate, Destination(host=PUBLIC, port=web.port, names=("a.test",)))
    way.choose_host()
    await way.open()
    await gate.change(Network(allow=rules), None)
    assert bool(way.objection()) == is_cut
    await way.close()


def test_the_handshakes_that_name_a_server_are_refused_and_noise_is_not():
    def record(kind, body):
        return bytes([kind, 0xFE, 0xFD]) + bytes(8) + len(body).to_bytes(2) + body

    hello, chance = record(22, b"\1hello"), random.Random(0)
    for datagram in (hello, record(23, b"junk") + hello, b"\xc3\0\0\0\1", b"\x81Q050"):
        with pytest.raises(Denied):
            HandshakeFilter("a.test").feed(frame(datagram))
    noise = b"".join(frame(chance.randbytes(20)) for _ in range(200_000))
    assert HandshakeFilter("a.test").feed(noise) == noise
