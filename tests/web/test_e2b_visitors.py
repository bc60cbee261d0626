"""What reaches a guest of E2B's API from others than its SDK: hosts for ports, and signed URLs."""

import base64
import contextlib
import hashlib
import json
import time

import httpx
import pytest

import qsbx
from tests.web.test_e2b import create

ECHO = """
import http.server, json
class Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({k.lower(): v for k, v in self.headers.items()}).encode())
http.server.HTTPServer(("", 8000), Echo).serve_forever()
"""
ANYWHERE = "http://127.0.0.1:0"


@contextlib.asynccontextmanager
async def serving(home, key=None, **options):
    async with qsbx.open_server(home, http=ANYWHERE, gateway=ANYWHERE, **options) as server:
        key = key or await server.host.tokens.create(tenant="ann")
        async with httpx.AsyncClient(
            base_url=server.http_url,
            headers={"X-API-KEY": key.secret},
            timeout=120,
            trust_env=False,
        ) as control:
            yield server.host, control, key


async def send(control, method, url, **options):
    return await control.send(httpx.Request(method, url, **options))


async def visit(control, made, token=None, port=8000):
    headers = {"Host": f"{port}-{made['sandboxID']}.{made['domain']}"}
    headers |= {"e2b-traffic-access-token": token} if token else {}
    address = made["domain"].replace("localhost", "http://127.0.0.1")
    return await send(control, "GET", address, headers=headers)


async def echoing(host, control, **options):
    made = await create(control, **options)
    await (sb := await host.get(made["sandboxID"])).spawn(["python3", "-c", ECHO])
    await sb.wait_for_port(8000, 120)
    return made, sb


async def test_ports_are_public_only_if_both_the_owner_and_the_sandbox_say_so(home):
    async with serving(home, public_ports=True) as (host, control, key):
        mask = {"maskRequestHost": "app.test:${PORT}"}
        made, sb = await echoing(host, control, network=mask, autoResume={"enabled": True})
        await control.post(f"/sandboxes/{sb.id}/pause")
        assert (await visit(control, made)).json()["host"] == "app.test:8000"
        assert (await visit(control, made, port=8001)).status_code == 502
        (fork,) = (await control.post(f"/sandboxes/{sb.id}/fork", json={})).json()
        assert (await visit(control, fork["sandbox"])).status_code == 200
        private = await create(control, network={"allowPublicTraffic": False})
        await (await host.get(private["sandboxID"])).update(labels=(await sb.info()).labels)
        assert (await visit(control, private)).status_code == 403
        assert (await visit(control, {**made, "sandboxID": "absent"})).status_code == 403
        for each in (private, fork["sandbox"]):
            await control.delete(f"/sandboxes/{each['sandboxID']}")

    async with serving(home, key) as (host, control, _):
        made = (await control.get(f"/sandboxes/{sb.id}")).json()
        assert made["network"]["allowPublicTraffic"] is False
        labels = (await (sb := await host.get(sb.id)).info()).labels
        for wrong in (None, made["envdAccessToken"], labels["qsbx.e2b-public"], key.secret):
            reply = await visit(control, made, wrong)
            assert (reply.status_code, "--public-ports" in reply.text) == (403, True)
        seen = (await visit(control, made, made["trafficAccessToken"])).json()
        assert made["trafficAccessToken"] not in json.dumps(seen)
        visitor = {"e2b-sandbox-id": sb.id, "e2b-traffic-access-token": made["trafficAccessToken"]}
        for method, path, status in (("GET", "/contexts", 200), ("POST", "/execute", 401)):
            url = control.base_url.join(path)
            assert (await send(control, method, url, headers=visitor)).status_code == status
        assert seen["x-forwarded-host"] == f"8000-{sb.id}.{made['domain']}"
        await host.tokens.revoke(key.id)
        assert (await visit(control, made, made["trafficAccessToken"])).status_code == 403
        await sb.destroy()


async def test_public_ports_need_a_gateway(tmp_path):
    with pytest.raises(qsbx.InvalidOption, match="gateway"):
        async with qsbx.open_server(tmp_path, http=ANYWHERE, public_ports=True):
            pass


async def test_a_signed_url_does_only_what_was_signed_and_outlasts_its_server(home):
    def signed(operation, path, expires=None):
        parts = [path, operation, "user", made["envdAccessToken"], *[str(expires)] * bool(expires)]
        digest = base64.b64encode(hashlib.sha256(":".join(parts).encode()).digest()).decode()
        query = {"path": path, "username": "user", "signature": f"v1_{digest.rstrip('=')}"}
        return query | ({"signature_expiration": expires} if expires else {})

    async def use(method, query, **options):
        return await send(control, method, control.base_url.join("/files"), params=query, **options)

    async with serving(home) as (host, control, key):
        made = await create(control)
        assert (await use("POST", signed("write", "a"), content=b"1")).status_code == 200
    async with serving(home, key) as (host, control, _):
        query, link = signed("read", "a"), {"Sec-Fetch-Site": "cross-site"}
        assert (await use("GET", query, headers=link)).status_code == 403
        assert (await use("GET", query, headers=link | {"Sec-Fetch-Dest": "document"})).text == "1"
        assert (await use("GET", signed("read", "a", int(time.time()) + 999))).text == "1"
        as_root = {"Authorization": f"Basic {base64.b64encode(b'root:').decode()}"}
        assert (await use("GET", signed("read", "/etc/shadow"), headers=as_root)).status_code == 403
        for method, wrong in (
            ("POST", query),
            ("GET", query | {"path": "b"}),
            ("GET", query | {"username": "root"}),
            ("GET", signed("read", "a", 1)),
            ("GET", signed("read", "a", 1) | {"signature_expiration": 1 << 40}),
            ("GET", {"path": "a"}),
        ):
            assert (await use(method, wrong)).status_code == 401, wrong
        await host.tokens.revoke(key.id)
        assert (await use("GET", query)).status_code == 401
        await (await host.get(made["sandboxID"])).destroy()
