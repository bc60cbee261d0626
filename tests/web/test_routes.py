"""What each route does, against real guests."""

import base64
import contextlib
import json
import random
import time

import httpx
import pytest
import trio

import qsbx
from qsbx._web import options
from tests.images.conftest import own_images  # noqa: F401
from tests.support import guests, oci, records


async def ok(request):
    reply = await request
    assert reply.is_success, reply.text
    return reply.json() if reply.content else None


async def refused(request):
    error = (reply := await request).json()["error"]
    assert set(error) == {"type", "message", "hint", "retryable"} and error["message"]
    return reply.status_code, error["type"]


@contextlib.asynccontextmanager
async def streaming(api, method, path, **options):
    """Yield a function that returns the next line's value."""
    async with (
        api.stream(method, path, **options) as reply,
        contextlib.aclosing(reply.aiter_lines()) as lines,
    ):
        assert reply.headers["content-type"] == "application/x-ndjson"

        async def next_line():
            while not (line := await anext(lines)):
                pass
            return json.loads(line)

        yield next_line


def test_every_option_of_the_library_can_be_given():
    for ours, theirs, besides in (
        (options.SandboxOptions, qsbx.SandboxOptions, {"persistent"}),
        (options.ForkOptions, qsbx.ForkOptions, {"persistent", "count"}),
        (options.UpdateOptions, qsbx.UpdateOptions, set()),
    ):
        assert set(ours.model_fields) ^ set(theirs.__annotations__) == besides


async def test_a_sandbox_is_made_changed_copied_and_removed(server, api):
    await ok(api.post("/volumes", json={"name": "data", "size": "16M"}))
    wanted = {"name": "web", "env": {"A": "b"}, "labels": {"k": "v=w"}, "allow": ["a.test"]}
    wanted |= {"volumes": {"/data": {"volume": "data", "read_only": True}}}
    async with streaming(api, "GET", "/events") as next_event:
        info = await ok(api.post("/sandboxes", json=wanted))
        while (event := await next_event())["type"] != "StateChanged":
            pass
    assert (event["sandbox"], info["state"], info["tenant"]) == (info["id"], "running", "ann")
    assert info["expires_at"] == pytest.approx(time.time() + 86400, abs=600)
    assert await refused(api.post("/sandboxes", json=wanted)) == (409, "AlreadyExists")
    assert [(each["path"], each["read_only"]) for each in info["volumes"]] == [("/data", True)]
    changed = await ok(api.patch("/sandboxes/web", json={"ttl": None, "idle": "1m"}))
    assert (changed["expires_at"], changed["idle"], changed["allow"]) == (None, 60, ["a.test"])

    assert await refused(api.get("/sandboxes?labels=k=other")) == (400, "InvalidOption")
    await (await server.host.get(info["id"])).update(labels={"qsbx.own": "1"})
    changed = await ok(api.patch("/sandboxes/web", json={"labels": wanted["labels"]}))
    assert changed["labels"] == {"qsbx.own": "1", **wanted["labels"]}
    forged = api.patch("/sandboxes/web", json={"labels": {"qsbx.own": "2"}})
    assert await refused(forged) == (400, "InvalidOption")

    checkpoint = await ok(api.post("/sandboxes/web/checkpoints", json={"name": "ready"}))
    await ok(api.put("/sandboxes/web/files?path=f", content=b"later"))
    (fork,) = (await ok(api.post("/sandboxes/web/forks")))["items"]
    await ok(api.post("/sandboxes/web/restore", json={"checkpoint": "ready"}))
    assert await refused(api.get("/sandboxes/web/files?path=f")) == (404, "ENOENT")
    assert (await api.get(f"/sandboxes/{fork['id']}/files?path=f")).content == b"later"
    assert (await ok(api.get("/checkpoints")))["items"] == [checkpoint]
    assert (await ok(api.post("/sandboxes/web/state/sleep")))["state"] == "asleep"
    assert (await ok(api.get("/sandboxes/web/stats")))["cpu_seconds"] is None
    found = await ok(api.get("/sandboxes", params={"label": "k=v=w", "state": "asleep"}))
    assert [each["name"] for each in found["items"]] == ["web"]

    for path in (
        "/sandboxes/web",
        f"/sandboxes/{fork['id']}",
        "/checkpoints/ready",
        "/volumes/data",
    ):
        await ok(api.delete(path))
        assert await refused(api.delete(path)) == (404, "NotFound")
    logged = await server.host.audit.read(info["id"])
    assert api.token.id in next(e.data["principal"] for e in logged if e.type == "Requested")


async def test_creates_with_one_key_make_one_sandbox(server, api, client_of):
    made, key = [], {"Idempotency-Key": "first"}

    async def create(client):
        made.append((await ok(client.post("/sandboxes", json=guests.SMALL, headers=key)))["id"])

    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(create, api)
    await create(api)
    assert set(made) == {each.id for each in await server.host.list()} == {made[0]}
    assert await refused(api.post("/sandboxes", json={}, headers=key)) == (400, "InvalidOption")
    async with client_of(tenant="bob", max_sandboxes=1, max_ttl="1h") as other:
        await create(other)
        assert await refused(other.post("/sandboxes")) == (429, "CapacityError")
    assert made[-1] != made[0]


async def test_pages_skip_and_repeat_nothing_while_items_come_and_go(home, client_of):
    ids = [f"{n:016x}" for n in range(7)]
    for n, id in enumerate(ids):
        records.plant(home, id=id, name=f"box-{n}")
    async with client_of() as api:
        seen, cursor = [], ""
        while cursor is not None:
            page = await ok(api.get("/sandboxes", params={"limit": 3, "cursor": cursor}))
            seen, cursor = seen + [each["id"] for each in page["items"]], page["next"]
            await ok(api.delete(f"/sandboxes/{seen[-1]}"))
        assert seen == ids
        assert await refused(api.get("/sandboxes?cursor=é")) == (400, "InvalidOption")


async def test_commands_give_results_and_streams_and_end_with_their_request(api, box):
    command = {"command": "cat; echo $A >&2; exit 3", "stdin": "é", "env": {"A": "b"}}
    result = await ok(api.post(f"{box}/commands", json=command))
    assert (result["stdout"], result["stderr"], result["exit_code"]) == ("é", "b\n", 3)
    binary = {"command": ["cat"], "stdin": (data := base64.b64encode(b"\xff\0").decode())}
    assert (await ok(api.post(f"{box}/commands", json=binary | {"encoding": "base64"})))[
        "stdout"
    ] == data
    assert (await ok(api.post(f"{box}/commands", json={"command": "sleep 99", "timeout": 0.2})))[
        "timed_out"
    ]
    for path in ("commands", "commands/stream"):
        wrong = api.post(f"{box}/{path}", json={"command": "true", "cwd": "/nowhere"})
        assert await refused(wrong) == (400, "InvalidOption")

    split = r"printf '\303'; sleep 0.3; printf '\251'; until [ -e go ]; do sleep 0.1; done"
    async with streaming(api, "POST", f"{box}/commands/stream", json={"command": split}) as line:
        assert await line() == {"stream": "stdout", "data": "é"}
        await ok(api.put(f"{box}/files?path=go"))
        assert (await line())["exit"]["exit_code"] == 0
    endless = {"command": "echo $$; exec sleep 1000"}
    async with streaming(api, "POST", f"{box}/commands/stream", json=endless) as line:
        pid = int((await line())["data"])
    await ok(
        api.post(f"{box}/commands", json={"command": f"while kill -0 {pid}; do sleep 0.1; done"})
    )
    async with streaming(api, "POST", f"{box}/commands/stream", json=endless) as line:
        await line()
        await ok(api.delete(box))
        assert (await line())["error"]["type"] == "SandboxGone"


async def test_a_terminal_is_typed_at_resized_and_followed(api, box):
    shell = {"command": ["sh"], "name": "sh", "pty": {"rows": 24, "columns": 80}}
    started, path = await ok(api.post(f"{box}/processes", json=shell)), f"{box}/processes/sh"
    assert (
        (await ok(api.get(f"{box}/processes")))["items"] == [started] == [await ok(api.get(path))]
    )
    await ok(api.put(f"{path}/size", json={"rows": 30, "columns": 100}))
    async with streaming(api, "GET", f"{path}/stream") as next_line:
        await ok(api.post(f"{path}/stdin", content=b"stty size; exit 4\n"))
        shown = ""
        while "exit" not in (line := await next_line()):
            shown += line["data"]
    assert "30 100" in shown and line["exit"]["exit_code"] == 4
    assert (await ok(api.get(f"{path}/output")))["data"] == shown

    for end, status in (("stdin?close=true", 0), ("signal", 143)):
        cat = await ok(api.post(f"{box}/processes", json={"command": "cat"}))
        path = f"{box}/processes/{cat['id']}"
        await ok(api.post(f"{path}/{end}", json={"signal": "TERM"}))
        async with streaming(api, "GET", f"{path}/stream?offset=99") as next_line:
            assert (await next_line())["exit"]["exit_code"] == status
    assert await refused(api.post(f"{box}/cells", json={"code": "1"})) == (404, "NotFound")


async def test_files_go_in_and_out_whole_or_not_at_all(api, box):
    data, files = random.Random(0).randbytes(20 << 20), f"{box}/files"
    async with streaming(api, "GET", f"{files}/watch") as change:
        await ok(api.post(f"{files}/mkdir?path=d"))
        assert (await change())["path"] == "d"
    await ok(api.put(files, params={"path": "d/é?", "mode": "600"}, content=data))
    await ok(api.post(f"{files}/move", json={"source": "d/é?", "destination": "d/f"}))
    assert (await ok(api.get(f"{files}/stat?path=d/f")))["mode"] == 0o600
    assert (await api.get(f"{files}?path=d/f&offset=5&length=2")).content == data[5:7]

    async def broken():
        yield bytes(3 << 20)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await api.put(f"{files}?path=d/f", content=broken())
    assert (await api.get(f"{files}?path=d/f")).content == data
    await ok(api.post(f"{box}/commands", json={"command": r"touch d/$'\xff'"}))
    assert [each["name"] for each in (await ok(api.get(f"{files}/list?path=d")))["items"]] == [
        "f",
        "\udcff",
    ]
    assert await refused(api.get(f"{files}?path=/etc/shadow")) == (403, "EACCES")
    assert await refused(api.delete(f"{files}?path=d")) == (409, "ENOTEMPTY")

    async with api.stream("GET", f"{files}?path=/dev/vda&user=root") as device:
        assert device.status_code == 400
    await ok(api.post(f"{box}/commands", json={"command": "truncate -s 1G large"}))
    async with api.stream("GET", f"{files}?path=large") as reply:
        await ok(api.delete(box))
        with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
            await reply.aread()


@pytest.mark.usefixtures("own_images")
@pytest.mark.slow
async def test_an_image_is_imported_and_its_server_is_waited_for_and_exposed(api):
    archive = oci.docker_archive(
        [oci.tools_layer()], "team/app:1", Cmd=["httpd", "-f", "-h", "/bin"]
    )
    assert (await ok(api.post("/images", content=archive)))["name"] == "team/app:1"
    assert (await ok(api.get("/images/inspect?name=team/app:1")))["config"]["cmd"][0] == "httpd"
    assert await refused(api.post("/images", content=b"docker://example.com/a")) == (
        400,
        "InvalidOption",
    )
    await ok(
        api.post("/sandboxes", json={"name": "web", "image": "team/app:1", "entrypoint": True})
    )
    await ok(api.post("/sandboxes/web/ports/80/wait"))
    assert await refused(api.post("/sandboxes/web/ports/81/wait", json={"timeout": 0.1})) == (
        409,
        "NotReady",
    )
    url = httpx.URL((await ok(api.post("/sandboxes/web/exposures", json={"port": 80})))["url"])
    assert (await api.get(url.copy_with(path="/busybox"))).content == oci.busybox()
    (exposure,) = (await ok(api.get("/sandboxes/web/exposures")))["items"]
    await ok(api.delete(f"/sandboxes/web/exposures/{exposure['id']}"))
    await ok(api.post("/sandboxes/web/commit", json={"image": "copy"}))
    await ok(api.delete("/images?name=team/app:1"))
    assert [each["name"] for each in (await ok(api.get("/images")))["items"]] == ["base", "copy"]
