"""The scenario for the replicated store, beside a plain S3 client that copies the same bytes."""

import contextlib
import functools
import os
import time
import uuid
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import trio

import qsbx

from .. import store, system
from ..bench import Bench, MiB, Unavailable, require, true

_CHANGE_MIB = 10
_REST_SECONDS = 0.05


class _Plain:
    """obstore with its defaults: a multipart upload, and one streamed download."""

    def __init__(self, url: str) -> None:
        from obstore.store import S3Store

        options: Any = {"allow_http": True, "timeout": "1h"}
        self._store = S3Store.from_url(url, client_options=options)

    async def upload(self, path: Path) -> None:
        await trio.to_thread.run_sync(self._store.put, "plain", path)

    async def download(self, path: Path) -> None:
        def download() -> None:
            with open(path, "wb") as file:
                file.writelines(self._store.get("plain"))
                os.fsync(file.fileno())

        await trio.to_thread.run_sync(download)

    def clear(self) -> None:
        if keys := [each["path"] for page in self._store.list() for each in page]:
            self._store.delete(keys)


async def _write(sb: qsbx.Sandbox, name: str, mib: int) -> None:
    await sb.files.write(f"/var/tmp/{name}", os.urandom(mib * MiB))


async def _commands_during_upload(bench: Bench, sb: qsbx.Sandbox) -> None:
    async def persist() -> None:
        await sb.persist()
        nursery.cancel_scope.cancel()

    await _write(sb, "more", bench.settings.transfer_mib)
    for _ in range(bench.settings.samples):
        await trio.sleep(_REST_SECONDS)
        await bench.timed("command", true, sb)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(persist)
        while True:
            with trio.CancelScope(shield=True):
                await bench.timed("command during an upload", true, sb)
            await trio.sleep(_REST_SECONDS)


@contextlib.asynccontextmanager
async def _own_prefix(url: str) -> AsyncIterator[tuple[str, _Plain]]:
    plain = _Plain(url := f"{url.strip().rstrip('/')}/bench-{uuid.uuid4().hex}")
    try:
        yield url, plain
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(plain.clear)


async def _sample(bench: Bench, measured: Path, url: str, plain: _Plain) -> None:
    opening = functools.partial(qsbx.open_host, store=url, store_interval="1d")
    async with store.temporary_home(measured) as first, store.temporary_home(measured) as second:
        store.lend(measured, first, "images", "runtimes", "templates")
        async with (
            opening(first) as host,
            await host.create(**bench.shape, persistent=True, idle=None) as sb,
            opening(second) as other,
        ):
            await _write(sb, "data", bench.settings.transfer_mib)
            os.sync()
            began = time.perf_counter()
            await sb.persist()
            upload = time.perf_counter() - began
            await sb.pause()
            os.sync()
            began = time.perf_counter()
            recovered = await other.recover(sb.id, force=True)
            recovery = time.perf_counter() - began
            await recovered.pause()
            size = await trio.to_thread.run_sync(store.pack, second, sb.id, packed := first / "all")
            bench.add("first upload", size / MiB / upload, "MiB/s")
            bench.add("recovery", size / MiB / recovery, "MiB/s")
            for name, copy in (("upload", plain.upload), ("download", plain.download)):
                os.sync()
                began = time.perf_counter()
                await copy(packed)
                bench.add(f"floor: {name}", size / MiB / (time.perf_counter() - began), "MiB/s")
            require(packed.stat().st_size == size, "the plain client's copy is short")
            async with recovered:
                await recovered.persist()
                await _write(recovered, "change", _CHANGE_MIB)
                sent = (await bench.timed("persist a change", recovered.persist)).sent
                bench.add(f"sent for {_CHANGE_MIB} MiB", sent / MiB, "MiB")
                await _commands_during_upload(bench, recovered)


async def replicate(bench: Bench) -> None:
    """The first `persist` of a guest that has written noise, and its recovery into an empty home.

    The floor is obstore copying those files, less their zeros, as one object. Then comes a
    `persist` after 10 MiB more, and commands during a larger one. Each sample has two temporary
    homes, and a new prefix under $QSBX_STORE, which is removed.
    """
    bench.require_local()
    if not bench.store:
        raise Unavailable("it needs QSBX_STORE")
    measured = await system.home_of(model := await bench.create())
    await bench.destroy(model)
    for _ in range(bench.settings.boots):
        async with _own_prefix(bench.store) as (url, plain):
            await _sample(bench, measured, url, plain)
