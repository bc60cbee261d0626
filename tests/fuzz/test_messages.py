"""What a client sends to its server."""

import contextlib
import math

import trio
from hypothesis import strategies as st

import qsbx
from qsbx._model import packed
from qsbx._model.transport import Done
from qsbx._remote import messages, server
from qsbx._remote.session import Session
from tests.fuzz.harness import REFUSED, attempt, fuzz
from tests.fuzz.mutations import (
    ODD_PACKED,
    pack,
    payloads,
    restructured,
)


def is_plain(value):
    todo = [value]
    for each in todo:
        if type(each) is dict:
            todo += [*each, *each.values()]
        elif type(each) is list:
            todo += each
        elif type(each) not in (type(None), bool, int, float, str, bytes):
            return False
    return True


FROM_CLIENT = [
    ["call", 1, "sleep", {"sandbox": "a"}],
    ["call", 2, "release", {"sandbox": "a", "prefix": "a"}],
    ["call", 3, "events", {"sandbox": None}],
    ["call", 4, "next", {"stream": 3}],
    ["cancel", 3],
    ["bye"],
]
HELLO = ["hello", 1, {"client": "0" * 16, "waiting": [1], "name": "a"}]


@fuzz(150, payloads([*FROM_CLIENT, HELLO]))
def test_msgpack_comes_out_as_plain_data(data):
    for error, unpack in ((qsbx.ProtocolError, messages.unpack), (ValueError, packed.from_guest)):
        assert (value := attempt(error, unpack, data)) is REFUSED or is_plain(value)


@fuzz(50, restructured([HELLO], ODD_PACKED))
def test_a_hello_names_a_client_or_is_a_protocol_error(message):
    if (hello := attempt(qsbx.ProtocolError, server._read_hello, message)) is not REFUSED:
        assert hello[0] == "0" * 16 and all(type(number) is int for number in hello[1])


class Host:
    def __init__(self):
        self.asked = []

    async def call(self, request):
        self.asked.append(request)
        return Done()

    @contextlib.asynccontextmanager
    async def open_stream(self, request):
        sender, receiver = trio.open_memory_channel(math.inf)
        sender.send_nowait(qsbx.Event())
        yield receiver


class Connection:
    """Says goodbye after its messages, and leaves the server time to answer each."""

    def __init__(self, sent):
        self._sent = iter(sent)
        self.answers = []

    async def get_message(self):
        for _ in range(8):
            await trio.lowlevel.checkpoint()
        return next(self._sent, messages.pack(messages.BYE))

    async def send_message(self, message):
        self.answers.append(message)


async def converse(sent, host):
    connection = Connection(sent)
    async with trio.open_nursery() as nursery:
        try:
            await Session(host, nursery).attach(connection, (), takes_warnings=True)
        except* qsbx.ProtocolError:
            pass
        nursery.cancel_scope.cancel()
    assert all(len(answer) <= messages.MAX_MESSAGE for answer in connection.answers)
    return list(map(messages.unpack, connection.answers))


async def test_the_samples_from_a_client_are_answered():
    answers = await converse(map(pack, FROM_CLIENT), Host())
    assert [answer[0] for answer in answers] == ["welcome", *["result"] * 4, "cancelled"]


@fuzz(100, st.lists(payloads(FROM_CLIENT), max_size=6))
def test_a_session_answers_or_ends_with_a_protocol_error(sent):
    for kind, _, *rest in trio.run(converse, sent, Host()):
        if kind == messages.ERROR:
            assert type(messages.load_error(*rest)) in (qsbx.InvalidOption, qsbx.OutcomeUnknown)
