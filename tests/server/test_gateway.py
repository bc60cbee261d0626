"""`Sandbox.expose`."""

import json
import subprocess
import urllib.parse

import pytest
import trio
import trio_websocket

import qsbx
from qsbx._gateway import credential
from qsbx._http import Refusal
from qsbx._model.exposure import parse_origins
from tests.support import guests, servers, serving
from tests.support.commands import MiB, noise, sha256

APP = r"""
import base64, hashlib, http.server, json, socketserver

class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if key := self.headers["Sec-WebSocket-Key"]:
            magic = (key + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11").encode()
            self.send_response(101)
            self.send_header("Upgrade", "websocket")
            self.send_header("Connection", "Upgrade")
            self.send_header("Sec-WebSocket-Accept", base64.b64encode(hashlib.sha1(magic).digest()).decode())
            self.end_headers()
            while len(head := self.rfile.read(6)) == 6:
                data = bytes(b ^ head[2 + i % 4] for i, b in enumerate(self.rfile.read(head[1] & 127)))
                self.wfile.write(bytes([head[0], len(data)]) + data)
            return
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        seen = {"path": self.path, "head": str(self.headers), "body": hashlib.sha256(body).hexdigest()}
        self.send_response(200)
        self.send_header("Set-Cookie", "app=1; Domain=localhost; Path=/")
        self.send_header("Set-Cookie", "qsbx_token=forged")
        self.send_header("Content-Length", len(text := json.dumps(seen).encode()))
        self.end_headers()
        self.wfile.write(text)

    do_POST = do_GET

socketserver.ThreadingTCPServer(("127.0.0.1", 8000), Handler).serve_forever()
"""  # noqa: E501


async def start_app(host, **options):
    sb = await host.create(**guests.SMALL, **options)
    await sb.spawn(["python3", "-c", APP])
    await sb.run("until curl -s localhost:8000; do sleep 0.2; done", timeout=120, check=True)
    return sb


async def curl(*args, stdin=b""):
    """Return the last status, and all that was printed before it."""
    argv = ["curl", "-sS", "--noproxy", "*", "-w", "%{http_code}", *map(str, args)]
    done = await trio.run_process(
        argv, stdin=stdin, capture_stdout=True, stderr=subprocess.DEVNULL, check=False
    )
    return int(done.stdout[-3:]), done.stdout[:-3].decode()


async def test_a_url_wakes_the_guest_which_never_sees_its_credential(host, tmp_path):
    sb = await start_app(host)
    url, other = await sb.expose(8000), await sb.expose(8001)
    origin, secret = url.split("/?qsbx_token=")
    assert urllib.parse.urlsplit(url).hostname != urllib.parse.urlsplit(other).hostname
    await sb.sleep()
    for stranger in (origin, origin + other[other.index("/?") :]):
        assert (await curl(stranger))[0] == 401
    assert await guests.state(sb) == "asleep"

    jar, body = tmp_path / "jar", noise(MiB)
    browser = ["-L", "-H", "Accept: text/html", "-b", jar, "-c", jar]
    for args, path in [
        ([f"{origin}/a?b=%20&qsbx_token={secret}&c", "-e", url], "/a?b=%20&c"),
        ([f"{origin}/a", "-H", f"Authorization: Bearer {secret}"], "/a"),
        ([*browser, url], "/"),
        ([*browser, f"{origin}/again"], "/again"),
    ]:
        status, text = await curl(*args)
        assert (status, json.loads(text)["path"]) == (200, path)
        assert secret not in text and "qsbx_token" not in text
    assert "Cookie: app=1" in text and "forged" not in jar.read_text()
    status, text = await curl("--data-binary", "@-", "-u", "a:b", url, stdin=body)
    assert json.loads(text)["body"] == sha256(body) and "Authorization: Basic" in text
    assert (await curl(url, url, url))[1].count('"path"') == 3
    assert (await curl(other))[0] == 502

    async with serving.websocket(url) as socket:
        for word in ("before", "after"):
            await socket.send_message(word)
            assert await socket.get_message() == word
            await sb.sleep()
        assert (await sb.exposures())[0].origin == origin
        await sb.unexpose(url)
        with pytest.raises(trio_websocket.ConnectionClosed):
            await socket.get_message()
    assert (await curl(url))[0] == 0
    with pytest.raises(qsbx.NotFound):
        await sb.unexpose(url)
    (child,) = await sb.fork()
    assert await child.exposures() == []
    assert secret not in "".join(entry.line for entry in await host.audit.read())
    await sb.destroy()
    assert (await curl(other))[0] == 0


async def test_a_servers_gateway_has_tls_subdomains_and_expiry(home, tmp_path):
    (ca := tmp_path / "ca.pem").write_text((authority := servers.Authority(tmp_path)).pem)
    authority.context("*.boxes.test")
    options = {"gateway": "https://127.0.0.1:0", "gateway_domain": "*.Boxes.test"}
    async with qsbx.open_server(home, tls_cert=tmp_path / "server.pem", **options) as server:
        sb = await start_app(server.host)
        url, brief = await sb.expose(8000), await sb.expose(8000, ttl=0.1)
        assert urllib.parse.urlsplit(url).hostname.endswith(".boxes.test")
        reach = ["--cacert", ca, "--connect-to", "::127.0.0.1:", "-i"]
        status, text = await curl(*reach, url)
        assert status == 200 and "Secure" in text and "Domain" not in text
        await trio.sleep(0.1)
        assert (await curl(*reach, brief))[0] == 404
        assert len(await sb.exposures()) == 1


@pytest.mark.slow
async def test_a_url_outlives_its_server(home):
    async with serving.process(home) as first, qsbx.connect(first.urls[0]) as host:
        sb = await start_app(host, persistent=True)
        url = await sb.expose(8000)
        await first.kill()
        async with serving.process(home):
            assert (await curl(url))[0] == 200
            await sb.destroy()


@pytest.mark.parametrize(
    ("method", "headers", "status"),
    [
        ("POST", {"Origin": "https://a.boxes.test", "Sec-Fetch-Site": "same-origin"}, 200),
        ("GET", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ("GET", {"Service-Worker": "script", "Sec-Fetch-Site": "same-origin"}, 403),
        ("POST", {"Origin": "https://b.boxes.test"}, 403),
        ("GET", {"Origin": "https://b.boxes.test", "Upgrade": "websocket"}, 403),
        ("GET", {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "script"}, 403),
        ("GET", {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"}, 403),
    ],
)
def test_a_page_of_another_sandbox_cannot_use_a_browsers_cookie(method, headers, status):
    fields = [(k.encode(), v.encode()) for k, v in {**headers, "Cookie": "qsbx_token=s"}.items()]
    try:
        credential.admit(
            method.encode(), b"/", fields, "https://a.boxes.test", credential.digest(b"s")
        )
    except Refusal as refusal:
        assert refusal.status == status
    else:
        assert status == 200


def test_only_the_origins_in_embed_may_frame_a_page():
    framed = [
        (b"Sec-Fetch-Site", b"cross-site"),
        (b"Sec-Fetch-Dest", b"iframe"),
        (b"Accept", b"text/html"),
    ]
    cookie, given = (
        [(b"Cookie", b"qsbx_token=s")],
        ("https://a.boxes.test", credential.digest(b"s")),
    )
    embed = parse_origins(["HTTPS://App.test:443/", "http://localhost:3000"])

    def refusal(*args):
        with pytest.raises(Refusal) as caught:
            credential.admit(*args)
        return caught.value

    assert "embed=" in refusal(b"GET", b"/?qsbx_token=s", framed, *given).text
    signed_in = dict(refusal(b"GET", b"/?qsbx_token=s", framed, *given, embed).headers)
    assert signed_in[b"Set-Cookie"].endswith(b"SameSite=None; Secure; Partitioned")
    assert credential.admit(b"GET", b"/", framed + cookie, *given, embed).added == [
        (
            b"Content-Security-Policy",
            b"frame-ancestors 'self' https://app.test http://localhost:3000",
        )
    ]
    assert refusal(b"GET", b"/", framed, *given, embed).status == 401
    assert refusal(b"POST", b"/", framed + cookie, *given, embed).status == 403
    for bad in ("*", "https://a.test; script-src *", "https://a.test/page", "http://a.test", 1):
        with pytest.raises(qsbx.InvalidOption, match=r"embed|TLS"):
            parse_origins([bad])
