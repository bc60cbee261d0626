"""A command and a file through each HTTP API, beside the native client of the same server."""

import contextlib
import functools
import http.client
import importlib.util
import json
import os
import struct
import urllib.parse
from collections.abc import Awaitable, Callable

import trio

import qsbx

from .. import store, system
from ..bench import Bench, Unavailable, require, true

_FILE = "/var/tmp/bench"
_FILE_MIB = 64


def _ask(
    connection: http.client.HTTPConnection,
    headers: dict[str, str],
    method: str,
    path: str,
    body: bytes | None = None,
) -> Awaitable[bytes]:
    def ask() -> bytes:
        connection.request(method, path, body, {"Content-Type": "application/json", **headers})
        data = (reply := connection.getresponse()).read()
        require(reply.status < 300, f"{path} gave {reply.status}: {data[:200]!r}")
        return data

    return trio.to_thread.run_sync(ask)


async def _sample(
    bench: Bench, sb: qsbx.Sandbox, connection: http.client.HTTPConnection, secret: str
) -> None:
    own = functools.partial(_ask, connection, {"Authorization": f"Bearer {secret}"})
    shown = json.loads(await _ask(connection, {"X-API-KEY": secret}, "GET", f"/sandboxes/{sb.id}"))
    access = {"E2b-Sandbox-Id": sb.id, "X-Access-Token": shown["envdAccessToken"]}
    e2b, top = functools.partial(_ask, connection, access), f"/v1/sandboxes/{sb.id}"
    start = json.dumps({"process": {"cmd": "true"}, "stdin": False}).encode()

    async def own_command() -> None:
        ran = json.loads(await own("POST", f"{top}/commands", b'{"command": ["true"]}'))
        require(ran["exit_code"] == 0, "`true` failed")

    async def e2b_command() -> None:
        ran = await e2b("POST", "/process.Process/Start", struct.pack(">BI", 0, len(start)) + start)
        require(b'"exitCode":0' in ran, "`true` failed")

    data, query = os.urandom(_FILE_MIB << 20), f"/files?path={_FILE}"
    ways: dict[str, tuple[Callable[[], Awaitable[object]], ...]] = {
        "native": (
            functools.partial(true, sb),
            functools.partial(sb.files.write, _FILE, data),
            functools.partial(sb.files.read_bytes, _FILE),
        ),
        "/v1": (
            own_command,
            functools.partial(own, "PUT", top + query, data),
            functools.partial(own, "GET", top + query),
        ),
        "E2B": (
            e2b_command,
            functools.partial(e2b, "POST", query, data),
            functools.partial(e2b, "GET", query),
        ),
    }
    for _ in range(bench.settings.samples):
        for way, (_, write, read) in ways.items():
            await bench.timed(f"{way}: file in", write)
            require(await bench.timed(f"{way}: file out", read) == data, "the file has changed")
            await sb.run(f"rm {_FILE}; sync", check=True)
    for _ in range(3 * bench.settings.samples):
        for way, (command, _, _) in ways.items():
            await bench.timed(f"{way}: command", command)


async def web(bench: Bench) -> None:
    """`true`, and 64 MiB in and out, through /v1, E2B's routes and the native client.

    The server is in the measuring process, in a temporary home. It needs the extra `http`.
    """
    bench.require_local()
    if importlib.util.find_spec("hypercorn") is None:
        raise Unavailable("it needs the extra `http`")
    measured = await system.home_of(await bench.create())
    async with store.temporary_home(measured) as home:
        store.lend(measured, home, "images", "runtimes", "templates")
        async with qsbx.open_server(home, http="http://127.0.0.1:0") as server:
            secret = (await server.host.tokens.create()).secret
            address = urllib.parse.urlsplit(str(server.http_url)).netloc
            async with (
                qsbx.connect(server.urls[0]) as host,
                await host.create(**bench.shape) as sb,
            ):
                await true(sb)
                with contextlib.closing(http.client.HTTPConnection(address)) as connection:
                    await _sample(bench, sb, connection, secret)
