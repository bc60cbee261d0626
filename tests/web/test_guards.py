"""Who gets in, and what no client can do to the server or to others."""

import contextlib
import re
import ssl

import httpx
import pytest
import trio

import qsbx
from qsbx._web import app, listener
from tests.support import servers
from tests.web.test_routes import ok, refused, streaming


async def raw(server, api, head):
    """Send the start of a request, and return the stream."""
    stream = await trio.open_tcp_stream("127.0.0.1", httpx.URL(server.http_url).port)
    token = f"Host: a\r\nAuthorization: Bearer {api.token.secret}"
    await stream.send_all(head.replace("\n", f" HTTP/1.1\r\n{token}\r\n", 1).encode())
    return stream


async def until_closed(stream):
    with contextlib.suppress(trio.BrokenResourceError):
        async for _ in stream:
            pass


async def test_every_route_but_the_health_check_needs_a_token_and_no_page_gets_in(server, api):
    schema = await ok(api.get(f"{server.http_url}/openapi.json"))
    routes = [(m, re.sub("{.*?}", "1", path)) for path, ms in schema["paths"].items() for m in ms]
    assert len(routes) > 30
    for method, path in (*routes, ("get", "/openapi.json"), ("get", "/nothing"), ("options", "/")):
        for headers, status in (
            ({"Authorization": ""}, 401),
            ({"Authorization": f"Bearer {api.token.secret[:-1]}x"}, 401),
            ({"Origin": "https://example.com"}, 403),
            ({"Sec-Fetch-Site": "cross-site"}, 403),
        ):
            request = api.request(method, server.http_url + path, headers=headers)
            assert await refused(request) == (status, "PermissionDenied")
    assert (await api.get(f"{server.http_url}/healthz", headers={"Authorization": ""})).text == "ok"


async def test_a_token_does_only_what_its_scope_and_sandbox_allow(server, client_of, api, box):
    command, id = {"command": "true"}, box.rpartition("/")[2]
    async with client_of(scopes="read") as reader, client_of(sandbox=id) as guest:
        await ok(reader.get(box))
        await ok(guest.post(f"{box}/commands", json=command))
        assert (await refused(reader.post(f"{box}/commands", json=command)))[0] == 403
        assert (await refused(guest.delete(box)))[0] == 403
        async with streaming(guest, "GET", f"{box}/files/watch") as next_line:
            await server.host.tokens.revoke(guest.token.id)
            with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
                await next_line()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"memroy": "1G"}', "body.memroy: Extra inputs"),
        (b'{"cpus": "2"}', "body.cpus"),
        (b'{"memory": "5"}', "not a size"),
        (b'{"ttl": NaN}', "body.ttl"),
        (b'{"name": "\\ud800"}', "name"),
        (b'{"secrets": {"A": {"value": "hidden\\n", "hosts": ["a.test"]}}}', "control character"),
        (b'{"secrets": {"A": "hidden"}}', "body.secrets.A"),
        (b"{", "JSON"),
        (b"[" * 100_000, "body"),
    ],
    ids=range(9),
)
async def test_a_wrong_body_is_named_and_no_secret_is_repeated(api, body, cause):
    reply = await api.post("/sandboxes", content=body, headers={"Content-Type": "application/json"})
    assert reply.status_code == 400 and cause in reply.text and "hidden" not in reply.text


async def test_a_body_has_a_limit_and_one_that_is_not_read_holds_nothing_up(
    server, api, monkeypatch
):
    monkeypatch.setattr(app, "MAX_JSON", 1000)
    assert await refused(api.post("/volumes", json={"name": "a" * 2000})) == (413, "LimitExceeded")
    head = "PUT /v1/sandboxes/none/files?path=a\nContent-Length: 100000000\r\n\r\n"
    async with await raw(server, api, head) as stream:
        with contextlib.suppress(trio.BrokenResourceError):
            await stream.send_all(bytes(100_000_000))
        await until_closed(stream)


async def test_clients_that_stall_hold_nobody_up_and_are_dropped(server, api, box, monkeypatch):
    body = '{"command": "exec yes"}'
    as_json = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    monkeypatch.setattr(listener, "STALL_SECONDS", 2)

    async def runs_yes():
        return (await ok(api.post(f"{box}/commands", json={"command": "pgrep yes"})))["stdout"]

    async with (
        await raw(server, api, f"POST /v1{box}/commands/stream\n{as_json}") as deaf,
        await raw(server, api, f"PUT /v1{box}/files?path=a\nContent-Length: 9\r\n\r\n1") as mute,
    ):
        await deaf.receive_some()
        while await runs_yes():
            await trio.sleep(0.2)
        await until_closed(mute)
    assert await refused(api.get(f"{box}/files?path=a")) == (404, "ENOENT")


async def test_a_server_stops_though_a_client_does_not_read_and_its_sandboxes_last(home):
    async with qsbx.open_server(home, http="http://127.0.0.1:0") as server:
        token = await server.host.tokens.create()
        async with httpx.AsyncClient(
            headers={"Authorization": f"Bearer {token.secret}"}, timeout=120, trust_env=False
        ) as api:
            api.token, box = token, f"{server.http_url}/v1/sandboxes/web"
            await ok(api.post(f"{server.http_url}/v1/sandboxes", json={"name": "web"}))
            await ok(api.post(f"{box}/commands", json={"command": "truncate -s 1G large"}))
        deaf = await raw(server, api, "GET /v1/sandboxes/web/files?path=large\n\r\n")
        await deaf.receive_some()
        await trio.sleep(1)
    await deaf.aclose()
    async with qsbx.open_host(home) as host, await host.get("web") as sb:
        assert await sb.files.exists("large")


async def test_another_address_needs_tls_or_a_choice(scratch):
    with pytest.raises(qsbx.InvalidOption, match=r"(?s)needs TLS.*insecure_http"):
        async with qsbx.open_server(scratch, http="http://192.0.2.1:0"):
            pass
    with pytest.raises(qsbx.InvalidOption, match="cannot listen"):
        async with qsbx.open_server(scratch, http="http://192.0.2.1:0", insecure_http=True):
            pass
    (authority := servers.Authority(scratch)).context("localhost")
    certificate = scratch / "server.pem"
    async with (
        qsbx.open_server(
            scratch / "home", http="https://localhost:0", tls_cert=certificate
        ) as server,
        httpx.AsyncClient(
            verify=ssl.create_default_context(cadata=authority.pem), trust_env=False
        ) as client,
    ):
        assert (await client.get(f"{server.http_url}/healthz")).text == "ok"
