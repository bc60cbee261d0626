"""What E2B's SDKs cannot show of their API: its secrets, egress, timeouts and odd bodies."""

import gzip
import random

import httpx
import pytest

from qsbx._web.e2b.uploads import Form, Gunzipped
from qsbx._web.e2b.wire import Refused
from tests.support.processes import eventually


async def create(control, **options):
    reply = await control.post("/v2/sandboxes", json={"templateID": "base", **options})
    assert reply.status_code == 201, reply.text
    return reply.json()


def access(made):
    return {"E2b-Sandbox-Id": made["sandboxID"], "X-Access-Token": made["envdAccessToken"]}


async def test_a_sandboxs_secret_reaches_only_its_guest_and_ends_with_its_key(server, control_of):
    async with control_of(tenant="ann") as ann:
        one, other = await create(ann), await create(ann)
        secret, id = one["envdAccessToken"], one["sandboxID"]

        async def status(path, headers):
            request = httpx.Request("GET", server.http_url + path, headers=headers)
            return (await ann.send(request)).status_code

        assert await status("/health", access(one)) == 204
        assert await status("/health", {**access(other), "X-Access-Token": secret}) == 401
        assert await status("/health", {"E2b-Sandbox-Id": id}) == 401
        for_ports = {"X-Access-Token": one["trafficAccessToken"]}
        assert await status("/health", {**access(one), **for_ports}) == 401
        assert await status("/health", {"E2b-Sandbox-Id": f"{id} ports", **for_ports}) >= 400
        assert await status("/health", {**access(one), "Origin": "https://example.com"}) == 403
        assert await status("/v2/sandboxes", {"X-API-KEY": secret}) == 401
        assert await status("/v1/sandboxes", {"Authorization": f"Bearer {secret}"}) == 401
        for path in ("/v1/sandboxes", "/v2/sandboxes", f"/sandboxes/{other['sandboxID']}"):
            assert await status(path, access(one)) == 501
        assert await status("/", {**access(one), "E2b-Sandbox-Port": "8000"}) == 501
        assert await status("/files?path=/etc/passwd&signature=v1_x", {}) == 401

        async with control_of(tenant="ann", scopes=["read"]) as reader:
            shown = (await reader.get(f"/sandboxes/{id}")).json()
            assert await status("/files?path=/etc/passwd", access(shown)) == 403
        await server.host.tokens.revoke(ann.token.id)
        assert await status("/health", access(one)) == 401


async def test_the_internet_is_what_the_token_allows(server, control_of):
    async def allowed(made):
        return (await (await server.host.get(made["sandboxID"])).info()).allow

    async with control_of() as owner, control_of(tenant="ann", allow=["*.a.test"]) as ann:
        assert await allowed(await create(owner, allow_internet_access=True)) == ()
        assert await allowed(await create(ann, allow_internet_access=False)) == ()
        assert await allowed(await create(ann, network={"allowInternetAccess": False})) == ()
        made = await create(ann)
        assert await allowed(made) == ("*.a.test",)
        for network, status in (
            ({"denyOut": ["0.0.0.0/0"], "allowOut": ["x.a.test"]}, 204),
            ({"denyOut": ["192.0.2.1"]}, 501),
            ({"allowOut": ["b.test"]}, 403),
            ({"rules": {"x.a.test": [{}]}}, 501),
            ({"new": 1}, 400),
        ):
            reply = await ann.put(f"/sandboxes/{made['sandboxID']}/network", json=network)
            assert reply.status_code == status, reply.text
            assert await allowed(made) == ("x.a.test",)


async def test_a_timeout_can_pause_a_busy_sandbox_and_use_resumes_it(server, control_of):
    async with control_of(tenant="ann", max_ttl="1h") as ann:
        made = await create(ann, autoPause=True, autoResume={"enabled": True})
        sb, path = await server.host.get(made["sandboxID"]), f"/sandboxes/{made['sandboxID']}"
        await sb.spawn("sleep infinity", keep_awake=True)
        await ann.post(f"{path}/timeout", json={"timeout": 1})

        async def is_asleep():
            return (await sb.info()).state == "asleep"

        await eventually(is_asleep)
        assert (await ann.get(path)).json()["state"] == "paused"
        assert (await ann.get("/health", headers=access(made))).status_code == 204
        assert (await ann.get(path)).json()["endAt"] != made["endAt"]
        assert [each.exit for each in await sb.processes()] == [None]


async def test_a_pause_keeps_the_memory_that_it_was_asked_to(server, control_of):
    async with control_of(tenant="ann", max_ttl="1h") as ann:
        late = {"templateID": "base", "autoPause": True, "timeout": 3600}
        assert (await ann.post("/v2/sandboxes", json=late)).status_code == 403
        made = await create(ann, autoPause=True, autoPauseMemory=False)
        sb, path = await server.host.get(made["sandboxID"]), f"/sandboxes/{made['sandboxID']}"
        await ann.post(f"{path}/pause", json={})
        await sb.files.write("/dev/shm/kept", "")
        assert (await ann.post(f"{path}/connect", json={})).json()["state"] == "running"
        assert await sb.files.exists("/dev/shm/kept")


async def test_an_operator_is_not_given_a_tenants_sandbox_or_snapshot(server, control_of):
    async with control_of() as owner, control_of(tenant="ann") as ann:
        owner.headers["Idempotency-Key"] = "guessed"
        first = await server.host.get((await create(owner))["sandboxID"])
        planted = await server.host.get((await create(ann))["sandboxID"])
        await planted.update(labels=(await first.info()).labels)
        await planted.checkpoint("base")
        await first.destroy()
        assert (await create(owner))["sandboxID"] != planted.id


class Pieces:
    def __init__(self, data, dice):
        cuts = sorted(dice.choices(range(len(data) + 1), k=20))
        self._left = [data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self._left:
            raise StopAsyncIteration
        return self._left.pop(0)


async def files_in(body, boundary):
    form, found = Form(body, boundary), {}
    while (name := await form.next_file()) is not None:
        found[name] = b"".join([data async for data in form])
    return found


@pytest.mark.parametrize("seed", range(30))
async def test_an_upload_is_whole_however_it_is_split_and_refused_if_cut_short(seed):
    dice = random.Random(seed)
    parts = [b"\r\n", b"--", b"edge", b"\r\n--edg", b"\0" * 300_000]
    files = {f"d/é {n}": b"-".join(dice.choices(parts, k=dice.randrange(9))) for n in range(3)}
    request = httpx.Request(
        "POST",
        "http://example.com",
        files=[("file", each) for each in files.items()],
        headers={"Content-Type": "multipart/form-data; boundary=edgy"},
    )
    zipped = gzip.compress(body := request.read())
    assert await files_in(Pieces(body, dice), b"edgy") == files
    assert await files_in(Gunzipped(Pieces(zipped, dice)), b"edgy") == files
    with pytest.raises(Refused, match="cut short"):
        await files_in(Pieces(body[: dice.randrange(len(body) - 4)], dice), b"edgy")
    for broken in (zipped[: dice.randrange(len(zipped))], zipped + b"x", b"not gzip"):
        with pytest.raises(Refused):
            [data async for data in Gunzipped(Pieces(broken, dice))]
