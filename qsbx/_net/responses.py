"""Masking secrets in a server's HTTP responses, however their bodies are cut up. No I/O."""

from collections import deque

import h11

from .._http import chunk, header_block
from .policy import Denied
from .secrets import Mask
from .uplink import Unreachable

_MAX_HEAD = 256 << 10  # As much as browsers take.
_MAX_UNANSWERED = 1024  # Requests on one connection.


class Responses:
    """Passes a server's bytes through `mask`, which sees a chunked body without its framing.

    What answers no request that was `expect`ed, or follows an upgrade, is masked as it stands.
    """

    def __init__(self, mask: Mask) -> None:
        self._mask = mask
        self._methods: deque[bytes] = deque()
        self._parser: h11.Connection | None = None
        self._chunked = self._upgraded = False

    def expect(self, method: bytes) -> None:
        """Note a request that is about to be sent."""
        if len(self._methods) >= _MAX_UNANSWERED:
            raise Denied(f"one connection may have at most {_MAX_UNANSWERED} unanswered requests")
        self._methods.append(method)

    @property
    def needs_flush(self) -> bool:
        """Whether bytes are held back outside a response, whose end would release them."""
        return self._parser is None and self._mask.holding

    def flush(self) -> bytes:
        """Release what is held back, since the server has ended or fallen silent."""
        return self._framed(self._mask.flush())

    def feed(self, data: bytes) -> bytes:
        """Return what can go to the client now, or raise Unreachable."""
        out = []
        while data and self._methods and not self._upgraded:
            ready, data = self._response(data)
            out.append(ready)
        return b"".join([*out, self._mask.feed(data) if data else b""])

    def _response(self, data: bytes) -> tuple[bytes, bytes]:
        """Return what is ready, and what follows this response."""
        if self._parser is None:
            if not (data := data.lstrip(b"\r\n")):
                return b"", b""
            self._parser = _response_parser(self._methods[0])
        parser, mask, out = self._parser, self._mask, []
        parser.receive_data(data)
        while True:
            try:
                event = parser.next_event()
            except h11.RemoteProtocolError:  # Its message quotes the server's bytes.
                raise Unreachable("the server's response is not valid HTTP/1.1") from None
            if isinstance(event, h11.Response | h11.InformationalResponse):
                version, code = event.http_version, event.status_code
                status = b"HTTP/%s %d %s\r\n" % (version, code, event.reason)
                out.append(mask.feed(status + header_block(event.headers.raw_items())))
                self._upgraded = code == 101
                self._chunked = _has_chunks(self._methods[0], event)
            elif isinstance(event, h11.Data):
                out.append(self._framed(mask.feed(bytes(event.data))))
            elif isinstance(event, h11.EndOfMessage):
                out.append(self.flush())
                if self._chunked:
                    out.append(b"0\r\n" + mask.feed(header_block(event.headers.raw_items())))
            else:
                return b"".join(out), b""
            if self._upgraded or isinstance(event, h11.EndOfMessage):
                self._methods.popleft()
                self._parser, self._chunked = None, False
                return b"".join(out), parser.trailing_data[0]

    def _framed(self, piece: bytes) -> bytes:
        return chunk(piece) if piece and self._chunked else piece


def _response_parser(method: bytes) -> h11.Connection:
    """Return a parser for the response to a request, which may be an upgrade."""
    parser = h11.Connection(h11.CLIENT, max_incomplete_event_size=_MAX_HEAD)
    parser.send(h11.Request(method=method, target="/", headers=[("Host", "-"), ("Upgrade", "-")]))
    parser.send(h11.EndOfMessage())
    return parser


def _has_chunks(method: bytes, head: h11.Response | h11.InformationalResponse) -> bool:
    has_body = method != b"HEAD" and head.status_code >= 200 and head.status_code not in (204, 304)
    return has_body and b"transfer-encoding" in dict(head.headers)
