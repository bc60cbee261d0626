"""What an agent sends to its host, and what it fails to read."""

import socket
import zlib

import pytest
import trio
from hypothesis import strategies as st

import qsbx
from qsbx._channel.channel import Channel
from qsbx._model import packed
from qsbx_agent import frames, wire
from tests.fuzz.harness import REFUSED, attempt, fuzz
from tests.fuzz.mutations import cuts, in_pieces, mutated_bytes, pack, payloads

FRAMES = [frames.encode(b"\x91" + body) for body in (b"", frames.MARK * 2, bytes(100))]


@fuzz(150, mutated_bytes([b"".join(FRAMES)], [frames.MARK, frames.MARK[:-1], *FRAMES]), cuts)
def test_after_any_bytes_the_next_frame_is_found(noise, cuts):
    decoder, found = frames.Decoder(), []
    for piece in in_pieces(noise + frames.encode(b"\x90"), cuts):
        found += attempt((), decoder.feed, piece)
    assert found[-1] == b"\x90"


FROM_AGENT = [
    [wire.WELCOME, "s", 1, {"configured": "", "disk_sizes": {}}],
    *([wire.REPLY, "s", n, id, True, {}] for n in (1, 2, 3) for id in "ab"),
    [wire.LOST, "s"],
]


@fuzz(150, st.booleans(), st.lists(payloads(FROM_AGENT), max_size=6))
def test_a_host_takes_at_most_one_reply_to_each_of_its_requests(welcomed, sent):
    caller, answered = wire.Caller(packed.from_guest), []
    caller.hello("s", "epoch", {})
    for id in "ab":
        caller.request(id, "op", {})
    for payload in [pack(FROM_AGENT[0])] * welcomed + sent:
        if (events := attempt(wire.Violation, caller.receive, frames.encode(payload))) is REFUSED:
            break
        answered += [event.id for event in events if isinstance(event, wire.Reply)]
    assert sorted(answered) in ([], ["a"], ["b"], ["a", "b"])
    assert len(caller.outbox) <= 3


def welcomed_caller():
    caller = wire.Caller(packed.from_guest)
    caller.hello("s", "epoch", {})
    caller.receive(frames.encode(pack(FROM_AGENT[0])))
    return caller


def test_false_headers_do_not_have_the_same_bytes_summed_again(monkeypatch):
    summed, crc32 = [], zlib.crc32
    monkeypatch.setattr(zlib, "crc32", lambda data: summed.append(len(data)) or crc32(data))
    noise = (frames.MARK + (10_000).to_bytes(4)) * 2000
    assert set(frames.Decoder().feed(noise)) == {None}
    assert sum(summed) <= len(noise)


@pytest.mark.parametrize(
    "payload", [b"\x91" * 1020 + b"\0\0", pack([{}] * 1_000_000)], ids=["deep", "many maps"]
)
async def test_a_frame_that_is_costly_to_read_is_a_violation(nursery, payload):
    told, violations = trio.open_memory_channel(1)
    channel = Channel(nursery.start_soon, "owner", told.send_nowait)
    ours, theirs = socket.socketpair()
    nursery.start_soon(channel.attach, ours, "epoch", None)
    async with trio.SocketStream(trio.socket.from_stdlib_socket(theirs)) as guest:
        await guest.send_all(frames.encode(payload))
        assert "not valid msgpack" in await violations.receive()
    channel.detach()


@pytest.mark.parametrize("prefix", ["\udc80", "a" * frames.MAX_PAYLOAD, 1 << 64], ids=type)
def test_a_request_that_cannot_be_sent_is_refused_while_the_guest_sleeps(prefix):
    channel = Channel(None, "owner", None)
    with pytest.raises(qsbx.InvalidOption, match="cannot send the release request"):
        channel.post("release", {"prefix": prefix})
    assert channel.unanswered() == []


def test_a_guest_that_does_not_read_leaves_no_cancelled_data_with_the_host():
    caller, responder = welcomed_caller(), wire.Responder()
    for id in "abc":
        caller.request(id, "write", bytes(wire.CHUNK))
    caller.cancel("a")
    caller.cancel("c")
    assert sum(map(len, caller.outbox)) < wire.CHUNK + 1000
    heard = list(responder.receive(b"".join(caller.outbox)))
    assert heard[1:] == [("a",), ("b", "write", bytes(wire.CHUNK)), ("c",)]
