import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qsbx_agent import frames

# Payloads full of the very bytes that framing relies on.
pieces = st.sampled_from([frames.MARK, frames.MARK[:-1], frames.MARK[:4], b"\0", b"\1"])
payloads = st.lists(pieces | st.binary(max_size=12), max_size=6).map(
    lambda p: b"\x91" + b"".join(p)
)


def decode(stream, cuts=()):
    decoder, edges = frames.Decoder(), [0, *sorted(cuts), len(stream)]
    return [p for a, b in itertools.pairwise(edges) for p in decoder.feed(stream[a:b])]


@given(st.lists(payloads, max_size=5), st.lists(st.integers(0, 400)))
def test_payloads_come_through_however_the_stream_is_split(sent, cuts):
    assert decode(b"".join(map(frames.encode, sent)), cuts) == sent


@given(payloads, payloads)
def test_the_frame_after_half_a_frame_is_found_wherever_the_cut_is(first, second):
    whole = frames.encode(first)
    for cut in range(1, len(whole)):
        stream = whole[:cut] + frames.encode(second)
        for cuts in ([], range(len(stream))):
            found = decode(stream, cuts)
            assert found[0] is None
            assert [payload for payload in found if payload is not None] == [second]


@given(payloads, st.data())
def test_a_changed_byte_is_never_delivered(payload, data):
    damaged = bytearray(frames.encode(payload))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] ^= data.draw(st.integers(1, 255))
    found = decode(bytes(damaged) + frames.encode(b"\x90"))
    assert [each for each in found if each is not None] == [b"\x90"]


def test_an_endless_frame_is_not_buffered():
    decoder = frames.Decoder()
    decoder.feed(frames.MARK + b"\xff\xff\xff\xff")
    for _ in range(50):
        decoder.feed(bytes(1 << 20))
    assert len(decoder._buffer) < 100


def test_the_largest_payload_fits_and_no_larger():
    largest = b"\x91" + (frames.MARK[:-1] * frames.MAX_PAYLOAD)[: frames.MAX_PAYLOAD - 1]
    assert decode(frames.encode(largest)) == [largest]
    with pytest.raises(ValueError, match="exceeds the limit"):
        frames.encode(largest + b"x")
