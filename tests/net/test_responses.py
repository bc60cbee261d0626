"""Masking a server's responses, fed at every split."""

import http.client
import io
import types

import pytest

from qsbx._net.policy import Denied
from qsbx._net.responses import Responses
from qsbx._net.secrets import Mask
from qsbx._net.uplink import Unreachable
from tests.net.test_host_filter import splits

VALUE = b"deadbeef0123"  # Any part of it could be a chunk's size.
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
UNCHANGED = {
    "length": ([b"GET"], b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\ndeadbe"),
    "head": ([b"HEAD", b"HEAD"], CHUNKED * 2),
    "not-modified": ([b"GET"], CHUNKED.replace(b"200", b"304")),
    "continue": ([b"PUT"], b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n"),
    "to-the-end": ([b"GET"], b"HTTP/1.0 200 OK\r\n\r\nall of it"),
    "upgrade": ([b"GET"], b"HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\n\r\n\r\n\x81\x02hi"),
    "another-protocol": ([], b"* OK IMAP\r\n"),
}


def expecting(*methods):
    (mask := Mask()).add(VALUE)
    responses = Responses(mask)
    for method in methods:
        responses.expect(method)
    return responses


def chunks(*pieces):
    return b"".join(b"%x;x=y\r\n%s\r\n" % (len(piece), piece) for piece in pieces)


def body_of(data):
    response = http.client.HTTPResponse(types.SimpleNamespace(makefile=lambda _: io.BytesIO(data)))
    response.begin()
    return response.read()


@pytest.mark.parametrize("cut", range(1, len(VALUE)))
def test_a_value_is_masked_wherever_chunks_and_reads_split_it(cut):
    sent = (
        CHUNKED + chunks(b"<" + VALUE[:cut], VALUE[cut:], b">dead") + b"0\r\nX: %s\r\n\r\n" % VALUE
    )
    for pieces in splits(sent):
        passed = b"".join(map(expecting(b"GET").feed, pieces))
        body = body_of(passed)
        # The first three bytes are not held back.
        assert (body[0:1], body[4:]) == (b"<", b"*" * (len(VALUE) - 3) + b">dead")
        assert VALUE[3:] not in passed and passed.endswith(b"***\r\n\r\n")


@pytest.mark.parametrize("case", UNCHANGED)
def test_a_response_with_no_value_passes_whole(case):
    methods, sent = UNCHANGED[case]
    for pieces in splits(sent):
        assert b"".join(map(expecting(*methods).feed, pieces)) == sent


def test_a_pause_releases_the_start_of_a_value_only_outside_a_response():
    inside, outside = expecting(b"GET"), expecting()
    assert body_of(inside.feed(CHUNKED + chunks(b"a" + VALUE[:-1])) + b"0\r\n\r\n") == b"a"
    assert outside.feed(VALUE[:-1]) == b""
    assert (inside.needs_flush, outside.needs_flush) == (False, True)


def test_what_cannot_be_followed_is_cut_off():
    with pytest.raises(Unreachable, match=r"not valid HTTP/1\.1$"):
        expecting(b"GET").feed(CHUNKED.replace(b"chunked", b"gzip, chunked"))
    with pytest.raises(Denied, match="unanswered"):
        expecting(*[b"GET"] * 2000)
