"""A guest that streams numbered lines, writes checksummed files and holds a download open."""

import contextlib
import hashlib
import threading

from qsbx import _tasks
from tests.support import servers
from tests.support.commands import noise, output
from tests.support.processes import eventually

_LINES = "for ((n = 1; ; n++)); do echo $n; [ -e /tmp/done ] && exit 7; read -t .02 <> <(:); done"

# With O_DIRECT, so that what is checked is the disk and not the guest's cache of it.
_WRITER = """
import hashlib, mmap, os, sys, time
block, count = mmap.mmap(-1, 65536), 0
def contents(n): return hashlib.sha256(b"%d" % n).digest() * 2048
def file(n, flags): return os.open(f"{sys.argv[1 + n % (len(sys.argv) - 1)]}/{n}", flags | os.O_DIRECT)
while not os.path.exists("/tmp/done"):
    block[:] = contents(count)
    os.write(fd := file(count, os.O_WRONLY | os.O_CREAT), block)
    os.close(fd)
    count += 1
    time.sleep(0.05)
for n in range(count):
    os.readv(fd := file(n, os.O_RDONLY), [block])
    os.close(fd)
    assert block[:] == contents(n), n
print(count)
"""  # noqa: E501


@contextlib.contextmanager
def endless_download():
    """A server that sends until `finish` is set. It keeps a `digest` of what it has sent."""

    def handle(sock):
        sock.recv(4096)
        sock.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
        while not server.finish.wait(0.02):
            sock.sendall(data := noise(4096, seed=server.pieces))
            server.digest.update(data)
            server.pieces += 1

    with servers.tcp(handle) as server:
        server.finish, server.digest, server.pieces = threading.Event(), hashlib.sha256(), 0
        try:
            yield server
        finally:
            server.finish.set()


class Workload:
    def __init__(self):
        self.pieces = []

    async def goes_on(self):
        count = len(self.pieces)
        await eventually(lambda: len(self.pieces) > count + 2)


@contextlib.asynccontextmanager
async def running(sb, *folders, download=None):
    """Run it during the block, and then check that nothing was lost or repeated."""
    workload, results = Workload(), {}

    async def run(name, command, **options):
        results[name] = await sb.run(command, **options)

    async with _tasks.open_nursery() as nursery:
        nursery.start_soon(lambda: run("lines", _LINES, on_stdout=workload.pieces.append))
        writer = ["python3", "-c", _WRITER, "/workspace", *folders]
        nursery.start_soon(lambda: run("files", writer, user="root", check=True))
        if download is not None:
            fetch = f"set -o pipefail; curl -fsS http://mirror.test:{download.port}/ | sha256sum"
            nursery.start_soon(lambda: run("download", fetch, check=True))
            await eventually(lambda: download.pieces)
        await output(sb, "until [ -e 1 -o -e 2 ]; do sleep 0.1; done")
        await workload.goes_on()
        yield workload
        await sb.files.write("/tmp/done", "")
        if download is not None:
            download.finish.set()
    lines = b"".join(workload.pieces).split()
    assert lines == [b"%d" % n for n in range(1, len(lines) + 1)]
    assert results["lines"].exit_code == 7
    assert int(results["files"].stdout) > 1
    if download is not None:
        assert results["download"].stdout.split()[0] == download.digest.hexdigest()
