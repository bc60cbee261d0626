"""Telling a program in the guest why its connection ends, in its own protocol."""

import contextlib

import trio

from .host_filter import MAX_HEAD, Protocol, recognise
from .policy import Denied
from .relay import receive_from
from .uplink import Unreachable

LISTEN_SECONDS = 2.0  # For the client's first bytes. If it sends none, it gets a reset.
_TELL_SECONDS = 5.0
_ACCESS_DENIED, _INTERNAL_ERROR = 49, 80


def response(problem: Denied | Unreachable) -> bytes:
    if isinstance(problem, Denied):
        status, text = "403 Forbidden", f"qsbx denied this request: {problem}\n"
        if problem.rule and not problem.for_guest:
            text += f"The sandbox's owner can admit it with the rule {problem.rule}\n"
    else:
        status, text = "502 Bad Gateway", f"qsbx could not pass this request on: {problem}\n"
    body = text.encode(errors="backslashreplace")
    # pip, apt and git show the status line alone.
    summary = str(problem).encode("unicode_escape").decode()[:300]
    head = (
        f"{status} (qsbx: {summary})\r\nContent-Type: text/plain; charset=utf-8\r\n"
        f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return b"HTTP/1.1 " + head.encode() + body


async def explain(client: trio.abc.Stream, problem: Denied | Unreachable, seen: Protocol) -> None:
    """Answer an HTTP or TLS client and close its stream. Any other's is left for a reset."""
    with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
        start = b""
        with trio.move_on_after(LISTEN_SECONDS):
            while seen is Protocol.UNKNOWN and len(start) < MAX_HEAD:
                if not (data := await receive_from(client)):
                    break
                seen = recognise(start := start + data)
        if seen not in (Protocol.HTTP, Protocol.TLS):
            return
        alert = bytes([_ACCESS_DENIED if isinstance(problem, Denied) else _INTERNAL_ERROR])
        with trio.move_on_after(_TELL_SECONDS):
            await client.send_all(
                response(problem) if seen is Protocol.HTTP else b"\x15\x03\x03\x00\x02\x02" + alert
            )
            # Closing on unread bytes is a reset, which a client that is still sending sees first.
            while await client.receive_some():
                pass
        await client.aclose()
