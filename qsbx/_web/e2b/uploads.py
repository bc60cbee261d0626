"""Reading the files in a request's body as they come, so that none is held on the host."""

import collections
import contextlib
import os
import re
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from ..._http import MAX_HEAD
from ..._model.units import MiB
from .wire import Refused


class Gunzipped:
    def __init__(self, body: AsyncIterator[bytes]) -> None:
        self._body = body
        self._inflater = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)

    def __aiter__(self) -> "Gunzipped":
        return self

    async def __anext__(self) -> bytes:
        while not self._inflater.eof:
            data: bytes | None = self._inflater.unconsumed_tail
            if not data:
                data = await anext(self._body, None)
            try:
                if plain := self._inflater.decompress(data or b"", MiB):
                    return plain
            except zlib.error as error:
                raise Refused(400, f"the body is not gzip: {error}") from None
            if data is None:
                raise Refused(400, "the body's gzip is cut short")
        rest: bytes | None = self._inflater.unused_data
        while rest == b"":
            rest = await anext(self._body, None)
        if rest is not None:
            raise Refused(400, "the body has more after its gzip")
        raise StopAsyncIteration


class Form:
    """`next_file` moves to a file, and iterating gives its bytes."""

    def __init__(self, body: AsyncIterator[bytes], boundary: bytes) -> None:
        self._body = body
        self._events = collections.deque[tuple[str, bytes]]()

        def note(kind: str) -> Callable[..., None]:
            return lambda data=b"", start=0, end=0: self._events.append((kind, data[start:end]))

        kinds = "header_field header_value header_end headers_finished part_data part_end end"
        callbacks: Any = {f"on_{kind}": note(kind) for kind in kinds.split()}
        with _form_errors():
            self._parser = MultipartParser(boundary, callbacks)

    async def _next(self) -> tuple[str, bytes]:
        while not self._events:
            if (data := await anext(self._body, None)) is None:
                raise Refused(400, "the form is cut short")
            with _form_errors():
                self._parser.write(data)
        return self._events.popleft()

    async def next_file(self) -> str | None:
        """Return its name, or None after the last."""
        line, name = {"header_field": b"", "header_value": b""}, b""
        while (event := await self._next())[0] != "headers_finished":
            kind, data = event
            if kind == "end":
                return None
            if kind in line:
                line[kind] += data
                if len(line[kind]) > MAX_HEAD:
                    raise Refused(413, "a header in the form is too long")
            elif kind == "header_end":
                if line["header_field"].lower() == b"content-disposition":
                    name = parse_options_header(line["header_value"])[1].get(b"filename", b"")
                line = dict.fromkeys(line, b"")
        # HTML's forms spell these three so, and leave any other percent sign as it is.
        return os.fsdecode(re.sub(rb"%(22|0D|0A)", lambda m: bytes.fromhex(m[1].decode()), name))

    def __aiter__(self) -> "Form":
        return self

    async def __anext__(self) -> bytes:
        kind, data = await self._next()
        if kind == "part_end":
            raise StopAsyncIteration
        return data


@contextlib.contextmanager
def _form_errors() -> Iterator[None]:
    try:
        yield
    except FormParserError as error:
        raise Refused(400, f"the body is not a form: {error!s:.200}") from None
