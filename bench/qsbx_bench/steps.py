"""Samples that this qsbx and the baseline take by the same code, which uses only the public API.

Each returns figures by name, once its result is checked. This imports nothing of its own package,
since the baseline's Python loads it by its path.
"""

import contextlib
import filecmp
import hashlib
import os
import random
import shutil
import socket
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import trio

import qsbx

MiB = 1 << 20
HOST_NAME = "bench.test"
IMPORTS = ("import + first result", "the same with shared layers")

# These print a figure to a line, timed in the guest so that starting Python is left out.
_CONNECT = """
import socket, sys, time
name, port, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
for _ in range(count):
    began = time.perf_counter()
    with socket.create_connection((name, port)) as sock:
        sock.sendall(b"0\\n")
        assert sock.recv(1) == b"."
        print((time.perf_counter() - began) * 1000)
"""
_DOWNLOAD = """
import socket, sys, time
name, port, mib = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
buffer, size, began = bytearray(1 << 20), 0, time.perf_counter()
with socket.create_connection((name, port)) as sock:
    sock.sendall(b"%d\\n" % mib)
    while size <= mib << 20 and (count := sock.recv_into(buffer)):
        size += count
assert size == (mib << 20) + 1
print(mib / (time.perf_counter() - began))
"""
_UPLOAD = """
import os, socket, sys, time
name, port, mib = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
block = os.urandom(1 << 20)
began = time.perf_counter()
with socket.create_connection((name, port)) as sock:
    sock.sendall(b"0\\n")
    assert sock.recv(1) == b"."
    for _ in range(mib):
        sock.sendall(block)
    sock.shutdown(socket.SHUT_WR)
    assert int(sock.makefile().read()) == mib << 20
print(mib / (time.perf_counter() - began))
"""
PROGRAMS = {"connect": _CONNECT, "download": _DOWNLOAD, "upload": _UPLOAD}


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise qsbx.Error(f"the benchmark got a wrong result: {what}")


async def _seconds(operation: Awaitable[object]) -> float:
    began = time.perf_counter()
    await operation
    return time.perf_counter() - began


def _blocks(block: bytes, count: int) -> Iterator[bytes]:
    return (number.to_bytes(8) + block[8:] for number in range(count))


async def large_file(
    sb: qsbx.Sandbox, mib: int, each_chunk: Callable[[], object] = lambda: None
) -> dict[str, float]:
    """Return MiB/s, in and out."""
    block, sent, received = os.urandom(MiB), hashlib.sha256(), hashlib.sha256()

    async def source() -> AsyncIterator[bytes]:
        for data in _blocks(block, mib):
            each_chunk()
            yield data

    async def read_back() -> None:
        async with sb.files.read_stream("large") as stream:
            async for data in stream:
                received.update(data)
                each_chunk()

    inward = await _seconds(sb.files.write("large", source()))
    outward = await _seconds(read_back())
    for data in _blocks(block, mib):
        sent.update(data)
    _require(sent.digest() == received.digest(), "a file came back changed")
    await sb.files.remove("large")
    return {f"{mib} MiB file in": mib / inward, f"{mib} MiB file out": mib / outward}


async def streams(sb: qsbx.Sandbox, mib: int) -> dict[str, float]:
    """Return MiB/s, into a command's stdin and out of its stdout."""
    block, sizes = os.urandom(MiB), list[int]()

    async def source() -> AsyncIterator[bytes]:
        for _ in range(mib):
            yield block

    swallow = ["dd", "of=/dev/null", "bs=1M", "iflag=fullblock", f"count={mib + 1}"]
    began = time.perf_counter()
    counted = await sb.run(swallow, stdin=source(), check=True)
    inward = time.perf_counter() - began
    pour = ["dd", "if=/dev/zero", "bs=1M", f"count={mib}"]
    outward = await _seconds(sb.run(pour, on_stdout=lambda data: sizes.append(len(data))))
    _require(f"{mib}+0 records in" in counted.stderr and sum(sizes) == mib * MiB, "bytes were lost")
    return {f"{mib} MiB stdin": mib / inward, f"{mib} MiB stdout": mib / outward}


def make_tree(top: Path, count: int) -> None:
    """Files of up to 4 KiB, 50 to a folder, and 10 of those to a folder above."""
    chance = random.Random(0)
    for number in range(count):
        (folder := top / str(number // 500) / str(number // 50)).mkdir(parents=True, exist_ok=True)
        (folder / f"file{number}.py").write_bytes(chance.randbytes(chance.randrange(4096)))


def _require_same(one: Path, other: Path) -> None:
    names = [str(path.relative_to(one)) for path in one.rglob("*.py")]
    same = filecmp.cmpfiles(one, other, names, shallow=False)[0]
    _require(len(same) == len(names) == len([*other.rglob("*.py")]), "a tree came back changed")


async def tree(sb: qsbx.Sandbox, top: str, *, again: bool) -> dict[str, float]:
    """Return ms, in and out; and `again`, with one file changed. The guest is left with `tree`."""
    back, figures = Path(top + "-back"), {}
    await sb.run("rm -rf tree; sync", check=True)
    try:
        for suffix in ("", " again")[: 1 + again]:
            Path(top, "0/0/file0.py").write_bytes(os.urandom(2048))
            figures[f"tree in{suffix}"] = 1000 * await _seconds(sb.files.upload(top, "tree"))
            figures[f"tree out{suffix}"] = 1000 * await _seconds(sb.files.download("tree", back))
            await trio.to_thread.run_sync(_require_same, Path(top), back)
    finally:
        await trio.to_thread.run_sync(shutil.rmtree, back, True)
    return figures


async def import_images(
    host: qsbx.Host, shape: dict[str, Any], archives: Sequence[str]
) -> dict[str, float]:
    """Return the ms from an import to a first result: of an image, and of one that adds a layer."""
    figures, names = {}, [f"bench-{os.urandom(4).hex()}" for _ in archives]
    try:
        for row, archive, name in zip(IMPORTS, archives, names, strict=True):
            began = time.perf_counter()
            await host.images.import_(archive, name=name)
            options: dict[str, Any] = {**shape, "image": name}
            async with await host.create(**options) as sb:
                found = await sb.run(["/bin/cat", "/mark"], check=True)
                figures[row] = 1000 * (time.perf_counter() - began)
            _require(found.stdout == archive, "an image has another's file")
    finally:
        with trio.CancelScope(shield=True):
            for name in names:
                with contextlib.suppress(qsbx.NotFound):
                    await host.images.remove(name)
    return figures


@contextlib.asynccontextmanager
async def network_server(sb: qsbx.Sandbox) -> AsyncIterator[int]:
    """Yield its port. It answers a number with a dot and that many MiB, and counts what it gets."""
    block = os.urandom(MiB)

    async def serve(stream: trio.SocketStream) -> None:
        with contextlib.suppress(trio.BrokenResourceError, ValueError):
            mib = int(await stream.receive_some())
            await stream.send_all(b".")
            for _ in range(mib):
                await stream.send_all(block)
            size = 0
            while data := await stream.receive_some(MiB):
                size += len(data)
            if size:
                await stream.send_all(b"%d" % size)

    with trio.socket.from_stdlib_socket(socket.create_server(("127.0.0.1", 0))) as sock:
        port = sock.getsockname()[1]
        async with trio.open_nursery() as nursery:
            await sb.update(allow=[f"{HOST_NAME}:{port}"], extra_hosts={HOST_NAME: "127.0.0.1"})
            await sb.update(max_lookups=1000)
            nursery.start_soon(trio.serve_listeners, serve, [trio.SocketListener(sock)])
            yield port
            nursery.cancel_scope.cancel()


async def network_figures(sb: qsbx.Sandbox, program: str, port: int, number: int) -> list[float]:
    argv = ["python3", "-c", PROGRAMS[program], HOST_NAME, str(port), str(number)]
    return [float(line) for line in (await sb.run(argv, check=True)).stdout.split()]


async def command_line(home: str, sb: qsbx.Sandbox) -> dict[str, float]:
    """Return the ms of a whole `qsbx exec`, in a home whose server has `sb`."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("QSBX_")}
    argv = [sys.executable, "-P", "-m", "qsbx", "--home", home, "exec", sb.name, "true"]
    return {
        "qsbx exec": 1000 * await _seconds(trio.run_process(argv, env=env, capture_stderr=True))
    }
