"""What the network's tests share."""

import contextlib

import trio

import qsbx
from tests.support.processes import eventually

PUBLIC = "93.184.216.34"  # Only ever given to the stub dialler.


def pinned(*names):
    """Return the options that allow `names` and lead them to loopback."""
    return {"allow": list(names), "extra_hosts": dict.fromkeys(names, "127.0.0.1")}


async def curl(sb, *args):
    """Return all that curl prints."""
    return (await sb.run(["curl", "-sS", "-m", "60", *args], merge_stderr=True)).stdout


async def why_not(sb, seen, *args):
    """Return why qsbx has made a request fail, which only its events tell."""
    start = len(seen)
    result = await sb.run(["curl", "-sS", "-m", "60", *args])
    assert result.exit_code in (6, 7), result  # At the lookup, or at the connect.

    def reasons():
        kinds = (qsbx.Lookup, qsbx.ConnectionDenied, qsbx.ConnectionFailed)
        return [e.reason for e in seen[start:] if isinstance(e, kinds) and e.reason]

    return (await eventually(reasons))[-1]


async def python(sb, script, *args):
    return (await sb.run(["python3", "-Sc", script, *map(str, args)], check=True)).stdout.strip()


async def read_line(stream):
    line = b""
    while not line.endswith(b"\n") and (byte := await stream.receive_some(1)):
        line += byte
    return line.decode().strip()


async def read_all(stream):
    return b"".join([data async for data in stream])


class Seen(list):
    def of(self, kind):
        return [event for event in self if isinstance(event, kind)]


@contextlib.asynccontextmanager
async def recording(host):
    """Yield a list that the host's events are added to."""
    seen = Seen()

    async def record():
        async for event in events:
            seen.append(event)

    async with host.events() as events, trio.open_nursery() as nursery:
        nursery.start_soon(record)
        yield seen
        nursery.cancel_scope.cancel()
