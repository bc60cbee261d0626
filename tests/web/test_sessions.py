"""Sessions, one-time links, and the routes of tokens. No VM runs here."""

import httpx
import pytest

import qsbx
from qsbx._host import sessions
from qsbx.cli import console


@pytest.fixture
async def ask(server):
    async def ask(secret, method, path, **options):
        headers = {"Authorization": f"Bearer {secret}", **options.pop("headers", {})}
        return await client.request(method, path, headers=headers, **options)

    async with httpx.AsyncClient(base_url=f"{server.http_url}/v1", trust_env=False) as client:
        yield ask


async def link_of(host):
    return (await host.console_link()).rpartition("=")[2]


async def session_of(ask, secret):
    return (await ask(secret, "POST", "/session")).raise_for_status().json()["secret"]


async def test_a_link_is_good_only_for_one_session_with_its_makers_rights(server, ask):
    token = await server.host.tokens.create(tenant="ann", scopes="read")
    async with qsbx.connect(server.urls[0], token.secret) as host:
        link = await link_of(host)
    assert (await ask(link, "GET", "/sandboxes")).status_code == 401
    session = await session_of(ask, link)
    assert (await ask(link, "POST", "/session")).status_code == 401
    assert (await ask(session, "GET", "/session")).json()["id"] == token.id
    for method, path in (("POST", "/session"), ("GET", "/tokens"), ("GET", "/host")):
        assert (await ask(session, method, path)).status_code == 403
    with pytest.raises(qsbx.PermissionDenied):
        async with qsbx.connect(server.urls[0], session):
            pass


async def test_links_and_sessions_expire_and_are_bounded(server, ask, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSIONS", 2)
    made = [await session_of(ask, await link_of(server.host)) for _ in range(3)]
    assert [(await ask(each, "GET", "/host")).status_code for each in made] == [401, 200, 200]
    link = await link_of(server.host)
    monkeypatch.setattr(sessions, "_SECONDS", {"session": 0, "link": 0})
    assert (await ask(link, "POST", "/session")).status_code == 401
    assert (await ask(made[2], "GET", "/host")).status_code == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Sec-Fetch-Site": "same-origin", "Origin": "https://behind.a.proxy.test"}, 200),
        ({"Origin": "http://a.test:1", "Host": "a.test:1"}, 200),
        ({"Origin": "http://a.test:2", "Host": "a.test:1"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
async def test_only_the_servers_own_origin_may_call(server, ask, headers, status):
    token = await server.host.tokens.create()
    assert (await ask(token.secret, "GET", "/sandboxes", headers=headers)).status_code == status


async def test_only_a_servers_own_user_makes_it_listen(home):
    async with qsbx.open_host(home) as host:
        with pytest.raises(qsbx.InvalidOption, match="only a server"):
            await host.console_link()
    async with qsbx.open_server(home) as server:
        token = await server.host.tokens.create(scopes="admin")
        async with qsbx.connect(server.urls[0], token.secret) as host:
            with pytest.raises(qsbx.InvalidOption, match="no HTTP address"):
                await host.console_link()


async def test_a_session_at_a_passing_address_ends_with_its_server(home):
    async with httpx.AsyncClient(trust_env=False) as client:
        async with qsbx.open_server(home) as server:
            url, link = (await server.host.console_link()).split("/#/sign-in?link=")
            made = await client.post(
                f"{url}/v1/session", headers={"Authorization": f"Bearer {link}"}
            )
            client.headers["Authorization"] = f"Bearer {made.json()['secret']}"
            assert (await client.get(f"{url}/v1/host")).status_code == 200
        async with qsbx.open_server(home, http=url):
            assert (await client.get(f"{url}/v1/host")).status_code == 401


@pytest.mark.parametrize(
    ("link", "server", "shown"),
    [
        ("https://0.0.0.0/#/a", "wss://a.test:7463", "https://a.test/#/a"),
        ("http://[::]:80/#/a", None, "http://localhost:80/#/a"),
        ("http://127.0.0.1:1/#/a", "wss://a.test", "http://127.0.0.1:1/#/a"),
    ],
)
def test_a_link_names_a_host_that_leads_to_the_server(link, server, shown):
    assert console._reachable(link, server) == shown
