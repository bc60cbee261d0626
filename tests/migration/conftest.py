"""Two servers on loopback, each with a home of its own."""

import contextlib
import types

import pytest

import qsbx
from tests.support import homes


@pytest.fixture
def other_home(home):
    return homes.stock(home.with_name("other"))


@contextlib.asynccontextmanager
async def _site(home, **options):
    async with qsbx.open_server(home, listen="ws://127.0.0.1:0", **options) as server:
        url, token = server.urls[0], await server.host.tokens.create(scopes="admin")
        async with qsbx.connect(url, token.secret) as host:
            yield types.SimpleNamespace(home=home, url=url, host=host, own=server.host)
        for info in await server.host.list():
            await (await server.host.get(info.id)).destroy()
    assert homes.leftovers(home) == []


@pytest.fixture
def site():
    return _site


@pytest.fixture
async def a(home):
    async with _site(home) as opened:
        yield opened


@pytest.fixture
async def b(other_home):
    async with _site(other_home) as opened:
        yield opened
