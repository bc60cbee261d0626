"""What a guest sends to the network, and what a browser sends to the gateway."""

import re

import h11
from hypothesis import strategies as st

from qsbx._gateway import credential
from qsbx._http import Refusal
from qsbx._model.rules import normalise_host
from qsbx._net import explain, hello
from qsbx._net.host_filter import HostNameFilter, Protocol, claimed_host
from qsbx._net.policy import Denied
from qsbx_agent import datagrams, names
from tests.fuzz.harness import REFUSED, attempt, fuzz
from tests.fuzz.mutations import cuts, in_pieces, mutated_bytes


def field(width, data):
    return len(data).to_bytes(width) + data


def client_hello(*hosts, record_size=1 << 14, padding=0):
    listed = field(2, b"".join(b"\0" + field(2, host) for host in hosts))
    extensions = b"\0\x15" + field(2, bytes(padding)) + b"\0\0" + field(2, listed)
    body = b"\3\3" + bytes(32) + field(1, b"") + field(2, b"\x13\1") + field(1, b"\0")
    message = b"\1" + field(3, body + field(2, extensions))
    starts = range(0, len(message), record_size)
    return b"".join(b"\x16\3\1" + field(2, message[at : at + record_size]) for at in starts)


HELLOS = [client_hello(b"a.test"), client_hello(b"A.test.", record_size=20)]
HELLOS += [client_hello(b"b.test"), client_hello(b"a.test", b"b.test")]
GET = b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n"
OTHER = b"GET / HTTP/1.1\r\nHost: b.test\r\n\r\n"
REQUESTS = [
    GET + GET,
    GET + OTHER,
    b"GET http://a.test:80/x HTTP/1.0\r\n\r\n",
    b"POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: %d\r\n\r\n%s" % (len(OTHER), OTHER),
    GET[:-2] + b"Transfer-Encoding: chunked\r\n\r\n%x;a\r\n%s\r\n0\r\nA: b\r\n\r\n" % (32, OTHER),
    GET[:-2] + b"Upgrade: websocket\r\n\r\n" + OTHER,
]
WORDS = [b" ", b"\t", b"\n", b"\r", b"b.test", b"@b.test", b"Host: b.test\r\n", b"\r\n ", OTHER]
WORDS += [b"Content-Length: 1\r\n", b"Transfer-Encoding: chunked\r\n", b"Expect: 100-continue\r\n"]


def filtered(host_filter, data, cuts):
    """Return what reaches the server before the end or a denial."""
    passed = b""
    for piece in in_pieces(data, cuts):
        if (ready := attempt(Denied, host_filter.feed, piece)) is REFUSED:
            break
        passed += ready
    return passed


def hosts_asked_for(data):
    """Yield the hosts in the requests that a server would read."""
    while data := data.lstrip(b"\r\n"):
        server = h11.Connection(h11.SERVER, 1 << 20)
        server.receive_data(data)
        try:
            while not isinstance(event := server.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    return
                if isinstance(event, h11.Request):
                    yield from (value for name, value in event.headers if name == b"host")
                    yield from re.findall(rb"^\w+://([^/?#]*)", event.target)
        except h11.RemoteProtocolError:
            return
        data = server.trailing_data[0]


def test_the_samples_are_understood():
    assert [hello.server_names(each) for each in HELLOS[::3]] == [
        [b"a.test"],
        [b"a.test", b"b.test"],
    ]
    assert list(hosts_asked_for(GET + OTHER)) == [b"a.test", b"b.test"]
    assert all(
        filtered(HostNameFilter("a.test"), each, []) for each in (REQUESTS[0], *REQUESTS[2:5])
    )


@fuzz(250, mutated_bytes(REQUESTS, WORDS), cuts)
def test_no_request_for_another_host_passes_the_filter(data, cuts):
    for only_http in (False, True):
        passed = filtered(HostNameFilter("a.test", only_http=only_http), data, cuts)
        for host in hosts_asked_for(passed):
            assert re.fullmatch(rb"\[?a\.test\.?]?(:\d+)?", host.lower())


@fuzz(200, mutated_bytes(HELLOS, [b"\x16\3\1", b"\0\0", b"\1", b"b"]), cuts)
def test_a_hello_passes_whole_and_for_the_host_or_not_at_all(data, cuts):
    passed = filtered(host_filter := HostNameFilter("a.test"), data, cuts)
    if passed and host_filter.protocol is Protocol.TLS:
        assert passed == data
        assert {name.lower().rstrip(b".") for name in hello.server_names(data)} == {b"a.test"}


@fuzz(70, mutated_bytes([OTHER, HELLOS[2]], WORDS))
def test_a_denial_is_one_valid_response_whatever_it_quotes(data):
    try:
        HostNameFilter("a.test").feed(data)
    except Denied as denied:
        client = h11.Connection(h11.CLIENT)
        client.receive_data(explain.response(denied))
        assert client.next_event().status_code == 403
        client.next_event()
        assert isinstance(client.next_event(), h11.EndOfMessage) and not client.trailing_data[0]


@fuzz(70, mutated_bytes([b"id\1\0\0\1" + bytes(6) + b"\1a\4test\0\0\1\0\1"], [b"\xc0\x0c", b"?"]))
def test_a_dns_question_can_be_answered_and_its_name_fits_a_wish(packet):
    if (question := names.parse(packet)) is not None:
        assert len(question.name) <= 512
        assert question.answer("found", [(1, 60, bytes(4))]).startswith(packet[:2])


SECRET = credential.PREFIX.encode() + b"ab" * 24
VISITS = [
    b"GET /?a=b&qsbx_token=%s HTTP/1.0\r\nAccept: text/html\r\n\r\n" % SECRET,
    b"GET / HTTP/1.0\r\nCookie: a=b; qsbx_token=%s\r\nOrigin: http://a\r\n\r\n" % SECRET,
    b"PUT /?qsbx_token=%s HTTP/1.0\r\nAuthorization: Bearer %s\r\n\r\n" % (SECRET, SECRET),
]


@fuzz(100, mutated_bytes(VISITS, [SECRET, b"&", b";", b"=", b"?", b"qsbx_token"]))
def test_the_gateway_admits_only_with_the_secret_and_keeps_it_from_the_guest(data):
    server = h11.Connection(h11.SERVER)
    server.receive_data(data)
    request = attempt(h11.RemoteProtocolError, server.next_event) if len(data) < 999 else None
    if isinstance(request, h11.Request):
        given = (request.method, request.target, list(request.headers), "http://a")
        admitted = attempt(Refusal, credential.admit, *given, credential.digest(SECRET))
        if admitted is not REFUSED:
            assert SECRET in data
            assert not any(SECRET in v for v in (admitted.target, *dict(admitted.headers).values()))


@fuzz(100, mutated_bytes([*REQUESTS, *HELLOS], WORDS))
def test_any_first_bytes_name_a_host_or_none(data):
    assert not (claimed := claimed_host(data)) or normalise_host(claimed) == claimed


@fuzz(100, st.lists(st.none() | st.binary(max_size=20)), cuts)
def test_datagrams_come_out_as_they_went_in_however_their_bytes_are_cut(sent, cuts):
    splitter, stream = datagrams.Splitter(), b"".join(map(datagrams.frame, sent))
    assert [each for piece in in_pieces(stream, cuts) for each in splitter.feed(piece)] == sent
