"""Waiting for a server in a sandbox, and saying why if it does not come."""

import math

import trio

from .._model import guest
from .._model.errors import NotReady
from .._model.units import Duration, parse_duration
from .link import Link, require_range

_SLICE_SECONDS = 300.0  # Of one request, which must end well within the host's limit for any call.


async def wait_for_port(link: Link, port: int, timeout: Duration | None) -> None:
    require_range("port", port, 1, 65535)
    seconds = math.inf if timeout is None else parse_duration(timeout, "timeout")
    deadline = trio.current_time() + seconds
    while True:
        left = min(max(0.0, deadline - trio.current_time()), _SLICE_SECONDS)
        found = await link.call(guest.WaitForPort(sandbox=link.sandbox, port=port, seconds=left))
        if found.is_open:
            return
        if found.has_died or left < _SLICE_SECONDS:
            raise _not_ready(port, seconds, found)


def _not_ready(port: int, seconds: float, found: guest.PortWait) -> NotReady:
    job, why = found.job, "no job has been started"
    if job is not None:
        name = job.name or job.command
        why = f"the job {name[:80]!r} {job.exit.describe() if job.exit else 'is still running'}"
    when = "" if found.has_died else f" after {seconds:g} s"
    error = NotReady(
        f"nothing listens on port {port}{when}: {why}",
        stderr=found.output[-4096:].decode(errors="replace"),
        hint=""
        if job
        else "to run the image's ENTRYPOINT, create the sandbox with entrypoint=True",
    )
    error.exit = job.exit if job is not None and found.has_died else None
    return error
