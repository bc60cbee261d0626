"""A warning on a server reaches the client whose request caused it."""

import warnings

import msgpack
import pytest
import trio

import qsbx
from qsbx import _notices
from qsbx._host.dispatch import Dispatcher
from qsbx._model import errors
from qsbx._remote import messages
from tests.support import serving

DOUBT = errors.UnflushedVolumeWarning


@pytest.fixture
async def server(scratch, monkeypatch):
    """A server that warns of the name in any request that has one."""
    call = Dispatcher.call

    async def warning(self, principal, request):
        if name := getattr(request, "name", None):
            _notices.warn(DOUBT(f"about {name}\x1b"))
            await trio.lowlevel.checkpoint()
        return await call(self, principal, request)

    monkeypatch.setattr(Dispatcher, "call", warning)
    async with qsbx.open_server(scratch / "home", listen="ws://127.0.0.1:0") as opened:
        yield opened


async def test_a_result_and_an_error_each_bring_their_own_warnings(server):
    heard = {}

    async def ask(name):
        with _notices.collecting() as heard[name], pytest.raises(qsbx.NotFound):
            await host.volumes.remove(name)

    async with qsbx.connect(server.urls[-1]) as host:
        with pytest.warns(DOUBT, match=r"^about data\\x1b$"):
            await host.volumes.create("data", size="64M")
        async with trio.open_nursery() as nursery:
            for name in "ab":
                nursery.start_soon(ask, name)
    assert {name: [str(each)[:7] for each in heard[name]] for name in "ab"} == {
        "a": ["about a"],
        "b": ["about b"],
    }


async def test_a_client_that_does_not_ask_for_warnings_gets_replies_without_them(server):
    token = await server.host.tokens.create()
    headers = [(b"Authorization", f"Bearer {token.secret}".encode())]
    async with serving.websocket(server.urls[0], headers) as socket:
        await socket.send_message(msgpack.packb(["hello", 1, {"client": "0123456789abcdef"}]))
        await socket.get_message()
        with pytest.warns(DOUBT):  # On the server.
            await socket.send_message(msgpack.packb(["call", 1, "remove_volume", {"name": "a"}]))
            kind, _, error = msgpack.unpackb(await socket.get_message())
    assert (kind, error["type"]) == ("error", "NotFound")


@pytest.mark.parametrize("name", ["LaterWarning", "NotFound", "printable"])
def test_a_warning_of_an_unknown_class_is_still_a_warning(name):
    assert type(messages.load_warning({"type": name, "message": "text"})) is UserWarning


async def test_a_task_that_outlives_its_request_warns_in_its_own_process():
    async def later():
        await ended.wait()
        _notices.warn(DOUBT("late"))

    ended = trio.Event()
    with warnings.catch_warnings(record=True, action="always") as shown:
        async with trio.open_nursery() as nursery:
            with _notices.collecting() as collected:
                nursery.start_soon(later)
            ended.set()
    assert (collected, [str(each.message) for each in shown]) == ([], ["late"])
