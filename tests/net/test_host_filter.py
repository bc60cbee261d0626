"""What reads a guest's bytes, fed at every split."""

import base64
import contextlib
import ssl

import dns.flags
import dns.message
import dns.rcode
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qsbx._model.network import placeholder
from qsbx._net import secrets
from qsbx._net.host_filter import MAX_HEAD, Head, HostNameFilter
from qsbx._net.pace import Bucket
from qsbx._net.policy import Denied
from qsbx_agent import names

GET = b"GET / HTTP/1.1\r\nHost: A.test.:80\r\n\r\n"
OTHER = b"GET / HTTP/1.1\r\nHost: b.test\r\n\r\n"
POST = b"POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: %d\r\n\r\n%s" % (len(OTHER), OTHER)
UPGRADE = b"GET / HTTP/1.1\r\nHost: a.test\r\nUpgrade: websocket\r\n\r\n"


def hello(name):
    context, out = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname = False
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), out, server_hostname=name).do_handshake()
    return out.read()


def in_small_records(record):
    pieces = [record[at : at + 3] for at in range(5, len(record), 3)]
    return b"".join(record[:3] + len(piece).to_bytes(2) + piece for piece in pieces)


def splits(data):
    yield [data[at : at + 1] for at in range(len(data))]
    for at in range(0, len(data), 1 + len(data) // 200):
        yield [data[:at], data[at:]]


GOOD = {
    "keep-alive": GET + POST + GET,
    "absolute": b"GET http://a.test/x HTTP/1.1\r\nHost: a.test\r\n\r\n",
    "websocket": UPGRADE + b"\x81\x02hi",
    "tls": hello("A.test") + b"\x17\x03\x03later",
    "tls in pieces": in_small_records(hello("a.test")),
    "ssh": b"SSH-2.0-OpenSSH\r\n\x00\x01",
    "smtp": b"EHLO me\r\nDATA\r\n",
    "no newline": b"PING me",
    "binary": b"\x16\x01\x00\x00\x07\x00\x00\x00",
}
BAD = {
    "host": OTHER,
    "second request": GET + POST + OTHER,
    "after an upgrade": UPGRADE + OTHER,
    "blank lines first": b"\r\n\r\n" + OTHER,
    "space first": b" " + OTHER,
    "lower case": OTHER.lower(),
    "odd space": OTHER.replace(b" ", b"\v", 1),
    "no version": OTHER.replace(b" HTTP/1.1", b""),
    "long method": b"X" * 300 + OTHER,
    "bare newlines": OTHER.replace(b"\r", b""),
    "two hosts": b"GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test\r\n\r\n",
    "absolute": b"GET http://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n",
    "user in the url": b"GET http://a.test:1@b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n",
    "connect": b"CONNECT b.test:443 HTTP/1.1\r\nHost: a.test\r\n\r\n",
    "h2c": b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\nb.test",
    "two lengths": GET[:-2] + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n" + OTHER,
    "sni": hello("b.test"),
    "sni in pieces": in_small_records(hello("b.test")),
    "no sni": hello(None),
    "an alert first": b"\x15\x03\x01\x00\x02\x01\x5a" + hello("b.test"),
}


@pytest.mark.parametrize("case", GOOD)
def test_traffic_for_the_name_passes_unchanged(case):
    for pieces in splits(GOOD[case]):
        assert b"".join(map(HostNameFilter("a.test").feed, pieces)) == GOOD[case]


@pytest.mark.parametrize("case", BAD)
def test_a_request_for_another_name_is_never_completed(case):
    for pieces in splits(BAD[case]):
        host_filter, passed = HostNameFilter("a.test"), b""
        with pytest.raises(Denied):
            for piece in pieces:
                passed += host_filter.feed(piece)
        good = (GET + POST)[: len(passed)] if case == "second request" else b""
        rest = passed.removeprefix(good).removeprefix(UPGRADE)
        assert b"\n" not in rest.lstrip() and not rest.startswith(b"\x16")


def test_a_chunked_body_keeps_its_content_and_http_1_0_gets_a_host():
    head = b"PUT / HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\n\r\n"
    host_filter = HostNameFilter("a.test")
    assert host_filter.feed(head + b"2;x=y\r\nhi\r\n0\r\n\r\n") == head + b"2\r\nhi\r\n0\r\n\r\n"
    assert host_filter.feed(b"GET / HTTP/1.0\r\n\r\n") == b"GET / HTTP/1.0\r\nHost: a.test\r\n\r\n"


@pytest.mark.parametrize("start", [b"GET /", GET[:-2] + b"X: ", b"\x16\x03\x01\0\4\1\xff\xff\xff"])
def test_what_is_held_back_has_a_limit(start):
    host_filter = HostNameFilter("a.test")
    host_filter.feed(start)
    filler = b"\x16\x03\x01\x01\x00" + bytes(256) if start[0] == 22 else b"x" * 256
    with pytest.raises(Denied):
        for _ in range(MAX_HEAD // 256 + 2):
            host_filter.feed(filler)


@pytest.mark.parametrize("word", [b"x", b"x ", b" "])
def test_an_endless_first_line_passes_unless_it_ends_as_a_request(word):
    harmless, request, piece = HostNameFilter("a.test"), HostNameFilter("a.test"), word * 5000
    for _ in range(50):
        assert harmless.feed(piece) == request.feed(piece) == piece
    assert harmless.feed(b"end\n") == b"end\n"
    with pytest.raises(Denied):
        request.feed(OTHER)


@given(st.sampled_from([*GOOD.values(), *BAD.values()]), st.data())
def test_damaged_input_passes_or_is_denied_and_never_crashes(sample, data):
    damaged = bytearray(sample)
    for at in data.draw(st.lists(st.integers(0, min(len(sample), 200) - 1), max_size=4)):
        damaged[at] = data.draw(st.integers(0, 255))
    with contextlib.suppress(Denied):
        HostNameFilter("a.test").feed(bytes(damaged))


def test_only_the_placeholders_of_this_host_are_swapped_and_only_in_headers():
    mine, other = placeholder("MINE").encode(), placeholder("OTHER").encode()
    basic = b"basic " + base64.b64encode(b"me:" + mine)
    head = Head(b"GET", b"/" + mine, [(b"X", mine + b" " + other), (b"Authorization", basic)])
    swapped = secrets.swap(head, ["MINE"], lambda _: b"the value", secrets.Mask())
    assert swapped.target == head.target
    assert swapped.headers[:2] == [
        (b"X", b"the value " + other),
        (b"Authorization", b"Basic " + base64.b64encode(b"me:the value")),
    ]
    with pytest.raises(Denied, match="at most"):
        many = Head(b"GET", b"/", [(b"X", mine)] * 17)
        secrets.swap(many, ["MINE"], lambda _: b"the value", secrets.Mask())


def test_a_value_in_a_response_is_masked_wherever_it_is_split():
    response = b"a hunter2hunter2 b hunt"
    for pieces in splits(response):
        mask = secrets.Mask()
        mask.add(b"hunter2hunter2")
        passed = b"".join(map(mask.feed, pieces)) + mask.flush()
        assert len(passed) == len(response) and passed.endswith(b"*********** b hunt")


async def test_a_bucket_allows_a_burst_and_then_its_rate(autojump_clock):
    bucket = Bucket(10)
    assert [bucket.take() for _ in range(11)] == [True] * 10 + [False]
    await bucket.spend(30)
    assert autojump_clock.current_time() == pytest.approx(3)


def test_the_agents_dns_is_understood_by_another_implementation():
    query = dns.message.make_query("WWW.a.test", "A", use_edns=0)
    question = names.parse(query.to_wire())
    assert question.name == b"www.a.test"
    found = dns.message.from_wire(question.answer("found", [(1, 60, bytes([198, 18, 1, 0]))]))
    assert query.is_response(found) and found.answer[0][0].address == "198.18.1.0"
    assert dns.message.from_wire(question.answer("missing")).rcode() == dns.rcode.NXDOMAIN


@pytest.mark.parametrize(("edns", "whole", "count"), [(-1, False, 0), (0, False, 9), (-1, True, 9)])
def test_a_long_answer_is_cut_only_for_an_asker_that_has_no_room(edns, whole, count):
    question = names.parse(dns.message.make_query("a.test", "TXT", use_edns=edns).to_wire())
    records = [(16, 60, b"\x64" + bytes([65 + n]) * 100) for n in range(9)]
    found = dns.message.from_wire(question.answer("found", records, whole=whole))
    assert (sum(map(len, found.answer)), bool(found.flags & dns.flags.TC)) == (count, not count)


@given(st.binary(max_size=40))
def test_any_query_is_answered_or_ignored(tail):
    if question := names.parse(b"id\1\0\0\1\0\0\0\0\0\0" + tail):
        assert question.answer("found").startswith(b"id")


def test_stand_ins_are_bounded_and_the_used_ones_stay():
    table = names.StandIns()
    kept = table.address(b"kept")
    for number in range(20000):
        table.address(b"%d" % number)
        assert table.address(b"kept") == kept
    assert len(table.names) == 16384 and table.names[kept] == b"kept"
