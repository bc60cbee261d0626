"""A server with its HTTP API, and clients of that."""

import contextlib

import httpx
import pytest

import qsbx
from tests.support import homes


@pytest.fixture
async def server(home, caplog):
    async with qsbx.open_server(home, http="http://127.0.0.1:0") as opened:
        yield opened
        for info in await opened.host.list():
            await (await opened.host.get(info.id)).destroy()
    assert homes.leftovers(home) == []
    assert [r.getMessage() for r in caplog.get_records("call") if r.levelname == "ERROR"] == []


@pytest.fixture
def client_of(server):
    @contextlib.asynccontextmanager
    async def client(**options):
        token = await server.host.tokens.create(**options)
        headers = {"Authorization": f"Bearer {token.secret}"}
        url = f"{server.http_url}/v1"
        async with httpx.AsyncClient(
            base_url=url, headers=headers, timeout=120, trust_env=False
        ) as made:
            made.token = token
            yield made

    return client


@pytest.fixture
async def api(client_of):
    async with client_of(tenant="ann", allow=["a.test"]) as client:
        yield client


@pytest.fixture
async def box(api):
    """The path of a new sandbox."""
    return f"/sandboxes/{(await api.post('/sandboxes')).raise_for_status().json()['id']}"


@pytest.fixture
def control_of(server):
    """Clients of E2B's API."""

    @contextlib.asynccontextmanager
    async def control(**options):
        token = await server.host.tokens.create(**options)
        async with httpx.AsyncClient(
            base_url=server.http_url,
            headers={"X-API-KEY": token.secret},
            timeout=120,
            trust_env=False,
        ) as client:
            client.token = token
            yield client

    return control
