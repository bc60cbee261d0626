"""The protocol as a client in another language meets it."""

import re
from pathlib import Path

import msgpack
import pytest
import trio_websocket

import qsbx
from tests.support import serving

HELLO = ["hello", 1, {"client": "0123456789abcdef"}]


@pytest.fixture
async def dial(home):
    async with qsbx.open_server(home, listen="ws://127.0.0.1:0") as server:
        token = await server.host.tokens.create()
        headers = [(b"Authorization", f"Bearer {token.secret}".encode())]
        yield lambda: serving.websocket(server.urls[0], headers)


async def exchange(socket, message):
    await socket.send_message(message if isinstance(message, bytes) else msgpack.packb(message))
    return msgpack.unpackb(await socket.get_message())


async def test_the_documented_client_runs_a_command(dial):
    text = (Path(__file__).parents[2] / "docs/server-protocol.md").read_text()
    exec(re.search(r"```python\n(.*?)```", text, re.S)[1], names := {})
    async with dial() as socket:
        output, status = await names["run_once"](socket, b"seq 100000; exit 3")
    assert (output.split(), status) == ([b"%d" % n for n in range(1, 100001)], 3)


async def test_a_wrong_call_fails_alone_and_a_wrong_message_ends_its_connection(dial):
    async with dial() as socket:
        await exchange(socket, HELLO)
        for number, (op, args, cause) in enumerate(
            [
                ("teleport", {}, "does not know"),
                ("find", {}, "key is missing"),
                ("find", [], "expected dict"),
                ("find", {"key": "../../etc"}, "not a valid"),
                ("create", {"options": {"gpus": 1}}, "unknown to this release"),
                ("create", {"options": {"cpus": 0, "gpus": None}}, "out of range"),
                ("info", {"sandbox": "/etc"}, "not a valid"),
            ]
        ):
            _, answered, error = await exchange(socket, ["call", number, op, args])
            assert (answered, error["type"]) == (number, "InvalidOption")
            assert cause in error["message"]
        assert await exchange(socket, ["call", 99, "list_volumes", {}]) == ["result", 99, []]
    for messages in ([b"\xc1"], [["hello", 1, {"client": "a"}]], [HELLO, ["call"]]):
        async with dial() as socket:
            replies = [await exchange(socket, message) for message in messages]
            assert replies[-1][:2] == ["error", None]
            with pytest.raises(trio_websocket.ConnectionClosed):
                await socket.get_message()
