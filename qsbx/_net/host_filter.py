"""Checking that a guest's traffic is for the host name that it was allowed to reach. No I/O.

Many names can share one address, and the server then chooses among them by the TLS server name or
the HTTP Host header.
"""

import enum
import re
from collections.abc import Callable

import attrs
import h11

from .._http import Headers, chunk, header_block, without
from .._model.errors import InvalidOption
from .._model.rules import normalise_host, split_port
from . import hello
from .policy import Denied

MAX_HEAD = 64 << 10  # Of one HTTP request.
_MALFORMED = "the HTTP request is malformed, or its head is too long"

_TOKEN = rb"[-!#$%&'*+.^_`|~0-9A-Za-z]"
# Looser than HTTP's grammar: whatever some server might take for a request must be checked as one.
_SPACE = rb"[ \t\v\f\r]"
_REQUEST_LINE = re.compile(
    rb"GET%s+/|%s+%s(?i:[^\n]*HTTP/|%s*[a-z]+://)" % (_SPACE, _TOKEN, _SPACE, _SPACE)
)
_START_OF_LINE = re.compile(rb"%s*(?:%s[^\n]*)?" % (_TOKEN, _SPACE))
_ABSOLUTE = re.compile(rb"[A-Za-z]+://([^/?#]*)(.*)")


class Protocol(enum.Enum):
    UNKNOWN = enum.auto()
    TLS = enum.auto()
    HTTP = enum.auto()
    OTHER = enum.auto()


@attrs.frozen
class Head:
    """The head of a request. Its `target` has no scheme or host."""

    method: bytes
    target: bytes
    headers: Headers


def recognise(start: bytes) -> Protocol:
    """Tell a protocol by the first bytes from its client."""
    if _may_be_tls(start):
        if len(start) < 2 or (start[0] == 22 and start[1] != 3 and len(start) < 6):
            return Protocol.UNKNOWN
        is_tls = start[1] == 3 or (start[0] == 22 and start[5] == 1)
        return Protocol.TLS if is_tls else Protocol.OTHER
    line = start.lstrip()
    if _REQUEST_LINE.match(line):
        return Protocol.HTTP
    return Protocol.UNKNOWN if _START_OF_LINE.fullmatch(line) else Protocol.OTHER


def claimed_host(start: bytes) -> str | None:
    """Return the host that a client's first bytes name, "" if none, or None if they may yet.

    This only says which rule to hold the client to. `HostNameFilter` does the holding.
    """
    protocol, found = recognise(start), list[bytes]()
    try:
        if protocol is Protocol.TLS:
            if (names := hello.server_names(start)) is None:
                return None
            found = names
        elif protocol is Protocol.HTTP:
            head, end, _ = start.lstrip().replace(b"\r", b"").partition(b"\n\n")
            if not end and len(start) < MAX_HEAD:
                return None
            found = re.findall(rb"(?im)^host:[ \t]*(\S+)", head)
        elif protocol is Protocol.UNKNOWN and _may_be_tls(start):
            return None
        return normalise_host(split_port(found[0].decode("ascii"))[0]) if found else ""
    except (Denied, InvalidOption, UnicodeError):
        return ""


def _may_be_tls(start: bytes) -> bool:
    return b"\x14" <= start[:1] <= b"\x17"


class HostNameFilter:
    """Passes on a client's bytes, but no TLS hello or HTTP request for another host.

    Each request is serialised again, so that the server cannot parse it differently.

    Args:
        rewrite: Changes each request that has passed, or raises Denied.
        only_http: Whether to refuse every other protocol.
    """

    def __init__(
        self, host: str, rewrite: Callable[[Head], Head] | None = None, *, only_http: bool = False
    ) -> None:
        self.protocol = Protocol.HTTP if only_http else Protocol.UNKNOWN
        self._host = host
        self._rewrite = rewrite
        self._only_http = only_http
        self._start = b""  # The first bytes, until they show the protocol.
        self._passed = 0  # How many of those have been passed on.
        self._unfiltered = self._overlong = False
        self._parser: h11.Connection | None = None
        self._chunked = self._upgrading = False

    def feed(self, data: bytes) -> bytes:
        """Return what can go to the server now, or raise Denied."""
        out = []
        while data and not self._unfiltered:
            step = self._requests if self.protocol is Protocol.HTTP else self._opening
            ready, data = step(data)
            out.append(ready)
        return b"".join([*out, data])

    def _opening(self, data: bytes) -> tuple[bytes, bytes]:
        start = self._start = self._start + data
        self.protocol = recognise(start)
        if self.protocol is Protocol.HTTP:
            if self._overlong:
                raise Denied(_MALFORMED)
            blank = len(start) - len(start.lstrip(b"\r\n"))
            self._start, self._passed = b"", max(0, self._passed - blank)
            return b"", start
        if self.protocol is Protocol.TLS:
            if (names := hello.server_names(start)) is None:
                return b"", b""
            if not names:
                raise Denied(f"the TLS handshake with {self._host} names no server")
            for name in names:
                self._require_host(name, "the TLS server name")
        elif self.protocol is Protocol.UNKNOWN and _may_be_tls(start):
            return b"", b""
        # Part of a first line is passed on too: a client of another protocol may await an answer,
        # and an HTTP server does nothing until the rest comes.
        self._unfiltered = self.protocol is not Protocol.UNKNOWN
        ready = start[self._passed :]
        if self._unfiltered:
            self._start = b""
        elif len(start) > MAX_HEAD:  # Keep just enough to tell how the line ends.
            spaced = len((start + b".").split(None, 1)) > 1
            self._start, self._overlong = (b"X " if spaced else b"") + start[-8:], True
        self._passed = len(self._start)
        return ready, b""

    def _requests(self, data: bytes) -> tuple[bytes, bytes]:
        if self._parser is None:
            if not (data := data.lstrip(b"\r\n")):
                return b"", b""
            self._parser = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD)
        parser, out = self._parser, []
        parser.receive_data(data)
        while True:
            try:
                event = parser.next_event()
            except h11.RemoteProtocolError:  # Its message quotes the guest's headers.
                raise Denied(_MALFORMED) from None
            if isinstance(event, h11.Request):
                out.append(self._head(event)[self._passed :])
                self._passed = 0
            elif isinstance(event, h11.Data) and event.data:
                piece = bytes(event.data)
                out.append(chunk(piece) if self._chunked else piece)
            elif isinstance(event, h11.EndOfMessage):
                if self._chunked:
                    out.append(b"0\r\n" + header_block(without(list(event.headers), b"host")))
                if self._upgrading:
                    self.protocol = Protocol.UNKNOWN
                self._parser = None
                return b"".join(out), parser.trailing_data[0]
            elif not isinstance(event, h11.Data):
                return b"".join(out), b""

    def _head(self, request: h11.Request) -> bytes:
        fields, target = dict(request.headers), request.target
        if not request.http_version.startswith(b"1."):
            raise Denied("HTTP/2 without TLS cannot be held to a name; allow the address instead")
        if request.method.upper() == b"CONNECT":
            raise Denied(f"{self._host} may be reached, but not used as a proxy")
        self._chunked = b"transfer-encoding" in fields
        if self._chunked and (b"content-length" in fields or request.http_version == b"1.0"):
            raise Denied("the HTTP request's length is ambiguous")
        prefix = b""
        if absolute := _ABSOLUTE.fullmatch(target):
            self._require_host(absolute[1], "the request's URL")
            prefix, target = target[: absolute.start(2)], absolute[2]
        elif not target.startswith(b"/") and target != b"*":
            raise Denied("the HTTP request's target is malformed")
        headers = request.headers.raw_items()
        if b"host" in fields:
            self._require_host(fields[b"host"], "the Host header")
        else:
            host = f"[{self._host}]" if ":" in self._host else self._host
            headers.append((b"Host", host.encode()))
        self._upgrading = b"upgrade" in fields
        if self._upgrading and (self._only_http or b"h2" in fields[b"upgrade"].lower()):
            self._upgrading = False
            headers = without(headers, b"upgrade")
        head = Head(request.method, target, headers)
        head = self._rewrite(head) if self._rewrite else head
        target = prefix + target if head.target == target else head.target
        first_line = b"%s %s HTTP/%s\r\n" % (head.method, target, request.http_version)
        return first_line + header_block(head.headers)

    def _require_host(self, claimed: bytes, where: str) -> None:
        text = claimed[:300].decode(errors="replace")
        try:
            if normalise_host(split_port(text)[0]) == self._host and claimed.isascii():
                return
        except InvalidOption:
            pass
        raise Denied(f"{where} is {text!r}, on a connection to {self._host}")
