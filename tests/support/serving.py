"""Servers for tests, and a link between a client and a server that a test can break."""

import contextlib
import functools
import os
import subprocess
import sys
import urllib.parse

import trio
import trio_websocket

import qsbx
from qsbx import _tasks

_PROGRAM = """
import os, signal, sys, trio, qsbx

async def main():
    with trio.open_signal_receiver(signal.SIGTERM) as signals:
        async with qsbx.open_server(sys.argv[1], **{options!r}) as server:
            os.write(1, " ".join([str(server.http_url), *server.urls]).encode())  # In one piece.
            await anext(signals)

trio.run(main)
"""


@contextlib.asynccontextmanager
async def remote_host(home):
    async with qsbx.open_server(home, listen="ws://127.0.0.1:0") as server:
        token = await server.host.tokens.create(scopes="admin")
        async with qsbx.connect(server.urls[0], token.secret) as host:
            yield host


async def principal(host):
    """Return what the audit log must call the user of the `host` fixture."""
    if tokens := await host.tokens.list():
        return f"token {tokens[0].id}, from 127.0.0.1"
    return f"uid {os.geteuid()}, pid {os.getpid()}"


@contextlib.asynccontextmanager
async def process(home, *, prefix=(), setup="", **options):
    """Yield a server's process, which has its `urls`. It is stopped in good order on exit."""
    argv = [*prefix, sys.executable, "-Wignore", "-c", setup + _PROGRAM.format(options=options)]
    server = await trio.lowlevel.open_process([*argv, home], stdout=subprocess.PIPE)
    async with server.stdout:
        try:
            urls = (await server.stdout.receive_some()).decode().split()
            assert urls, "the server did not start"
            yield Running(server, *urls)
        finally:
            with trio.CancelScope(shield=True):
                server.terminate()
                await server.wait()


class Running:
    def __init__(self, process, http_url, *urls):
        self.process, self.http_url, self.urls = process, http_url, list(urls)

    async def kill(self):
        self.process.kill()
        await self.process.wait()

    async def stop(self):
        self.process.terminate()
        assert await self.process.wait() == 0


class Link:
    """Passes TCP on to a port. `cut_after` can return how many bytes a connection lasts for."""

    def __init__(self, port):
        self._port = port
        self._scopes = set()
        self.url = None
        self.down = self.deaf = False
        self.cut_after = lambda: float("inf")
        self.connections = 0

    def cut(self):
        for scope in self._scopes:
            scope.cancel()

    async def carry(self, client):
        self.connections += 1
        left = self.cut_after()

        async def copy(source, target):
            nonlocal left
            with contextlib.suppress(trio.BrokenResourceError):
                async for data in source:
                    if not (self.deaf and target is client):
                        await target.send_all(data[: max(0, min(len(data), left))])
                    if (left := left - len(data)) <= 0:
                        break
            nursery.cancel_scope.cancel()

        with contextlib.suppress(OSError):
            async with client, await trio.open_tcp_stream("127.0.0.1", self._port) as server:
                async with trio.open_nursery() as nursery:
                    if not self.down:
                        self._scopes.add(nursery.cancel_scope)
                        nursery.start_soon(copy, client, server)
                        nursery.start_soon(copy, server, client)
                self._scopes.discard(nursery.cancel_scope)


@contextlib.asynccontextmanager
async def link_to(url):
    link = Link(int(url.rpartition(":")[2]))
    async with _tasks.open_nursery() as nursery:
        serve = functools.partial(trio.serve_tcp, link.carry, 0, host="127.0.0.1")
        (listener,) = await nursery.start(serve)
        link.url = f"ws://127.0.0.1:{listener.socket.getsockname()[1]}"
        yield link
        nursery.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def websocket(url, headers=()):
    """Like trio-websocket's own, which leaves its socket open when the other end hangs up."""
    parts = urllib.parse.urlsplit(url)
    stream = await trio.open_tcp_stream(parts.hostname, parts.port)
    async with stream, _tasks.open_nursery() as nursery:
        yield await trio_websocket.wrap_client_stream(
            nursery, stream, parts.netloc, f"/?{parts.query}", extra_headers=list(headers)
        )
        nursery.cancel_scope.cancel()
