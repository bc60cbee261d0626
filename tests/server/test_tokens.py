"""Tokens, and what a server tells those who have none. No VM runs here."""

import ipaddress
import os
import urllib.error
import urllib.request

import attrs
import pytest
import trio
import trio_websocket
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

import qsbx
from qsbx._host import tokens as stored
from qsbx._model.network import Network
from qsbx._model.rules import parse_address, parse_rules
from qsbx._model.transport import Scope
from qsbx._net.policy import Denied, Policy
from qsbx._remote import server as remote
from qsbx._server import tenancy
from qsbx._store.home import open_home
from tests.support import records, servers, serving


@pytest.fixture
async def server(tmp_path):
    async with qsbx.open_server(tmp_path / "home", listen="ws://127.0.0.1:0") as opened:
        yield opened


async def listing(url, token=None, **options):
    async with qsbx.connect(url, token, **options) as host:
        return await host.list()


async def page(server, path, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    request = urllib.request.Request("http" + server.urls[0][2:] + path, headers=headers)

    def fetch():
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    return await trio.to_thread.run_sync(fetch)


async def test_tcp_needs_a_token_and_the_servers_own_user_does_not(server, tmp_path):
    token = await server.host.tokens.create("ci")
    assert await listing(qsbx.local_url(tmp_path / "home")) == []
    assert await listing(server.urls[0], f"\ufeff{token.secret}\r\n") == []
    for url, wrong in [(0, None), (0, token.secret[:-1] + "x"), (0, "qsbx_../x"), (1, "junk")]:
        with pytest.raises(qsbx.PermissionDenied, match="token"):
            await listing(server.urls[url], wrong)
    assert len(await server.host.audit.read(denied=True)) == 4
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert token.id.encode() in stored and token.secret[-48:].encode() not in stored
    assert token.secret not in repr(token)


async def test_another_user_of_the_unix_socket_needs_a_token(server, monkeypatch):
    real = remote._identify

    def as_stranger(sock, request):
        return remote.Caller(real(sock, request).token, os.geteuid() + 1, "a stranger")

    monkeypatch.setattr(remote, "_identify", as_stranger)
    with pytest.raises(qsbx.PermissionDenied):
        await listing(server.urls[1])
    assert await listing(server.urls[1], (await server.host.tokens.create()).secret) == []


async def test_a_token_expires_and_is_revoked(server):
    tokens = server.host.tokens
    brief, kept = await tokens.create("brief", ttl=0.2), await tokens.create("kept", ttl=None)
    with pytest.raises(qsbx.AlreadyExists):
        await tokens.create("kept")
    await trio.sleep(0.25)
    with pytest.raises(qsbx.PermissionDenied, match="expired"):
        await listing(server.urls[0], brief.secret)
    assert [(each.name, each.expires_at) for each in await tokens.list()] == [("kept", None)]
    async with qsbx.connect(server.urls[0], kept.secret) as host:
        await tokens.revoke("kept")
        with pytest.raises(qsbx.PermissionDenied, match="revoked"):
            await host.list()
    with pytest.raises(qsbx.NotFound):
        await tokens.revoke(kept.id)


async def test_an_id_is_not_taken_for_another_tokens_name(server, monkeypatch):
    tokens, id = server.host.tokens, "a" * 16
    named = await tokens.create(id)
    monkeypatch.setattr(stored, "new_id", lambda: id)
    assert (await tokens.create()).id == id
    await tokens.revoke(id)
    assert [each.id for each in await tokens.list()] == [named.id]


async def test_a_token_that_came_with_no_move_has_no_forks(server, tmp_path):
    own = records.plant(home := tmp_path / "home")
    other = records.plant(home, id="b" * 16, name="other")
    await server.host.tokens.create(sandbox=own.id)
    (narrow,) = await server.host.tokens.list()
    # `create` gives no such token the scope manage, and the view must not depend on that.
    wide = attrs.evolve(narrow, id="c" * 16, scopes=tuple(Scope))
    async with open_home(home) as store:
        token = await stored._add(store, wide)
    async with qsbx.connect(server.urls[0], token.secret) as host:
        assert [info.id for info in await host.list()] == [own.id]
        with pytest.raises(qsbx.NotFound):
            await host.get(other.id)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scopes": "root"}, "not a scope"),
        ({"scopes": []}, "at least one"),
        ({"tenant": "a", "scopes": "admin"}, "cannot have the scope admin"),
        ({"sandbox": "a", "scopes": " Exec, MANAGE"}, "cannot have the scope manage"),
        ({"sandbox": "a", "tenant": "a"}, "not both"),
        ({"max_cpus": 2}, "for a tenant"),
        ({"tenant": "a", "max_memory": 5}, "not a size"),
        ({"tenant": "../a"}, "not a valid tenant"),
    ],
)
async def test_a_wrong_token_is_refused_with_its_cause(server, options, cause):
    with pytest.raises(qsbx.InvalidOption, match=cause):
        await server.host.tokens.create(**options)


async def test_health_is_open_and_metrics_need_a_token_for_the_whole_host(server):
    assert await page(server, "/healthz") == (200, "ok\n")
    assert (await page(server, "/metrics"))[0] == 401
    tenant = await server.host.tokens.create(tenant="a")
    assert (await page(server, "/metrics", tenant.secret))[0] == 403
    await listing(server.urls[0], tenant.secret)
    reader = await server.host.tokens.create(scopes="read")
    _, text = await page(server, "/metrics", reader.secret)
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert samples["qsbx_request_seconds_count", "list_sandboxes"] == 1
    assert samples["qsbx_request_seconds_bucket", "list_sandboxes", "+Inf"] == 1
    assert (samples["qsbx_denials_total",], samples["qsbx_sandboxes", "running"]) == (1, 0)


async def test_a_web_page_cannot_connect_even_with_a_token(server):
    token = await server.host.tokens.create()
    headers = [(b"Origin", b"http://a.test"), (b"Authorization", f"Bearer {token.secret}".encode())]
    with pytest.raises(trio_websocket.ConnectionRejected) as caught:
        async with serving.websocket(server.urls[0], headers):
            pass
    assert caught.value.status_code == 403


async def test_tls_is_verified(tmp_path):
    authority = servers.Authority(tmp_path)
    authority.context("localhost")
    options = {"listen": "wss://localhost:0", "tls_cert": tmp_path / "server.pem"}
    async with qsbx.open_server(tmp_path / "home", **options) as server:
        url, token = server.urls[0], (await server.host.tokens.create()).secret
        assert await listing(url, token, ca_certs=authority.pem) == []
        with pytest.raises(qsbx.HostUnreachable, match="certificate is not trusted"):
            await listing(url, token)
        with pytest.raises(qsbx.HostUnreachable):
            await listing(url.replace("wss", "ws"), token)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"listen": "ws://0.0.0.0:0"}, "needs TLS"),
        ({"listen": "wss://127.0.0.1:0"}, "needs a certificate"),
        ({"listen": "wss://127.0.0.1:0", "tls_cert": "/no/such.pem"}, "No such file"),
        ({"listen": "127.0.0.1:80"}, "not a server's URL"),
        ({"listen": "ws://127.0.0.1:port"}, "not a URL"),
        ({"listen": "unix:///no/such/folder/socket"}, "cannot listen"),
        ({"gateway": "http://0.0.0.0:0"}, "needs TLS"),
        ({"gateway_domain": "a.test"}, "needs a gateway"),
    ],
)
async def test_a_wrong_server_is_refused_with_its_cause(tmp_path, options, cause):
    with pytest.raises(qsbx.InvalidOption, match=cause):
        async with qsbx.open_server(tmp_path, **options):
            pass


async def test_a_wrong_client_is_refused_with_its_cause(server, tmp_path):
    with pytest.raises(qsbx.InvalidOption, match="needs TLS"):
        await listing("ws://a.test:80", "token")
    with pytest.raises(qsbx.InvalidOption, match="not a token"):
        await listing(server.urls[0], "a\r\nHeader: b")
    with pytest.raises(qsbx.HostUnreachable, match="No such file"):
        await listing(qsbx.local_url(tmp_path))
    with servers.web() as web, pytest.raises(qsbx.ProtocolError, match="no qsbx server"):
        await listing(f"ws://127.0.0.1:{web.port}")
    with pytest.raises(qsbx.AlreadyExists, match="has a server"):
        async with qsbx.open_server(tmp_path / "home"):
            pass
    assert await listing(server.urls[1]) == []


NAMES = ["a.test", "x.a.test", "y.x.a.test", "b.test", "printer", "db.internal"]
ADDRESSES = ["8.8.8.8", "8.8.4.4", "10.1.2.3", "127.0.0.1", "169.254.169.254", "169.254.1.1", "::1"]
HOSTS = [
    *NAMES,
    *ADDRESSES[:-1],
    *("*", "*.a.test", "*.x.a.test", "*.test", "*.internal", "[::1]", "[::/0]"),
    *("0.0.0.0/0", "8.0.0.0/7", "8.8.8.0/24", "10.0.0.0/7", "10.0.0.0/8", "169.254.0.0/16"),
]
RULES = st.lists(
    st.tuples(st.sampled_from(HOSTS), st.sampled_from(["", ":80", ":443"])).map("".join), max_size=3
).map(lambda rules: parse_rules(rules, "allow"))
PINS = st.dictionaries(st.sampled_from(NAMES), st.sampled_from(ADDRESSES), max_size=1)


def admits(policy, host, address, port):
    try:
        policy.check(host, address, port)
    except Denied:
        return False
    return True


@given(RULES, st.lists(st.tuples(RULES, PINS), min_size=12, max_size=12))
def test_what_a_tenant_is_permitted_reaches_nothing_that_its_token_does_not(permitted, attempts):
    outer = Policy(Network(allow=permitted), lambda _: False)
    tenancy.require_within(permitted, permitted, {}, lambda _: False)
    for allow, pins in attempts:
        try:
            tenancy.require_within(permitted, allow, pins, lambda _: False)
        except qsbx.PermissionDenied:
            continue
        inner = Policy(Network(allow=allow, extra_hosts=pins), lambda _: False)
        for host in [*NAMES, *ADDRESSES]:
            fixed = pins.get(host) or (host if parse_address(host) else None)
            for address in map(ipaddress.ip_address, [fixed] if fixed else ADDRESSES):
                for port in (22, 80, 443):
                    if admits(inner, host, address, port):
                        by_name = host not in pins and admits(outer, host, address, port)
                        assert by_name or admits(outer, str(address), address, port)


@pytest.mark.parametrize("answer", [b"SSH-2.0-mock\r\n\r\n", b"HTTP/1.1 101 Hm\r\n\r\n", b""])
async def test_a_port_that_speaks_something_else_is_an_error_and_no_crash(answer):
    serving_it = servers.tcp(lambda sock: sock.recv(999) and sock.sendall(answer))
    with serving_it as other, pytest.raises(qsbx.HostUnreachable):
        await listing(f"ws://127.0.0.1:{other.port}")
