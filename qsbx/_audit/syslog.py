"""Copying entries to syslog, in datagrams that are dropped rather than waited for."""

import os
import socket
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

import trio

from .._model.errors import InvalidOption
from .folder import Tip

VARIABLE = "QSBX_SYSLOG"
MAX_MESSAGE = 2048  # What RFC 5424 asks every receiver to take.

_PRIORITY = 10 * 8 + 6  # authpriv.info: commands are not for a log that all users read.
_HINT = "give the path of a Unix datagram socket, such as /dev/log, or udp://host:port"


class Syslog:
    """Every message starts with its chain's head, so that cutting it short never loses that."""

    def __init__(self, family: socket.AddressFamily, address: Any) -> None:
        self._socket = socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._address = address  # Named in each send, so a restarted daemon is found again.
        self._dropped = 0

    def send(self, chain: str, head: Tip, text: bytes) -> None:
        start = (
            f"{self._header()}chain={chain} head={head.seq}:{head.hash} dropped={self._dropped} "
        )
        try:
            self._socket.sendto((start.encode() + text)[:MAX_MESSAGE], self._address)
        except OSError:
            self._dropped += 1
        else:
            self._dropped = 0

    def close(self) -> None:
        self._socket.close()

    def _header(self) -> str:
        if isinstance(self._address, str):  # journald does not parse RFC 5424.
            return f"<{_PRIORITY}>qsbx[{os.getpid()}]: "
        now = datetime.now(UTC).isoformat()
        return f"<{_PRIORITY}>1 {now} {socket.gethostname() or '-'} qsbx {os.getpid()} - - "


async def open_syslog(target: str | os.PathLike[str] | None) -> Syslog | None:
    """Open `target`, or for None what $QSBX_SYSLOG names. Return None if that is empty."""
    option, given = (
        ("syslog", target) if target is not None else (VARIABLE, os.getenv(VARIABLE, ""))
    )
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if text == "":
        return None
    try:
        if not isinstance(text, str):
            raise ValueError("it is not text")
        return _open_unix(text) if text.startswith("/") else await _open_udp(text.strip())
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidOption(f"{option}={text!r} cannot be used: {reason}", hint=_HINT) from None


def _open_unix(path: str) -> Syslog:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        probe.connect(path)
    return Syslog(socket.AF_UNIX, path)


async def _open_udp(url: str) -> Syslog:
    parts = urlsplit(url)
    extra = parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc
    if parts.scheme != "udp" or not parts.hostname or parts.port == 0 or extra:
        raise ValueError("it is neither an absolute path nor a udp:// address")
    found = await trio.socket.getaddrinfo(parts.hostname, parts.port or 514, type=socket.SOCK_DGRAM)
    family, *_, address = found[0]
    return Syslog(family, address)
