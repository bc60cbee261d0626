"""The tools for files. Every path is the guest's."""

from typing import Annotated

import trio
from pydantic import Field

import qsbx
from qsbx._text import without_bom
from qsbx.cli import tilde

from .._output import with_note
from .replies import Reply, image_of
from .session import MAIN, MAX_OUTPUT, SandboxName, Session

_MAX_FILE = 16 << 20  # A file is read whole, to count its lines or to edit it.

Path = Annotated[str, Field(description="in the sandbox; may start at ~ or the working directory")]


class FileTools:
    def __init__(self, session: Session) -> None:
        self._get = session.get
        self._writing = trio.Lock()  # Models send several edits of one file at once.

    async def read_file(
        self,
        path: Path,
        start_line: Annotated[int, Field(ge=1)] = 1,
        max_lines: Annotated[int, Field(ge=1)] = 2000,
        sandbox: SandboxName = MAIN,
    ) -> str | Reply:
        """Return a text file's lines, each after its number and a tab, in pages; or an image."""
        data = await self._read(sandbox, path)
        if image := image_of(data):
            return Reply(f"[{image.mime_type}, {len(data)} bytes]", [image])
        if b"\0" in data[:8192]:
            raise qsbx.InvalidOption(f"{path!r} is binary", hint="look at it with `run`")
        return page(data, start_line, max_lines)

    async def write_file(self, path: Path, content: str, sandbox: SandboxName = MAIN) -> str:
        """Create or replace a file, making its parent folders."""
        async with self._writing:
            await self._write(sandbox, path, data := content.encode())
        return f"wrote {len(data)} bytes"

    async def edit_file(
        self,
        path: Path,
        old_text: Annotated[str, Field(min_length=1, description="without the line numbers")],
        new_text: str,
        replace_all: bool = False,
        sandbox: SandboxName = MAIN,
    ) -> str:
        """Replace exact text in a file. Unless `replace_all`, it must occur just once."""
        async with self._writing:
            data = await self._read(sandbox, path)
            data, count = replace(data, old_text.encode(), new_text.encode(), replace_all)
            await self._write(sandbox, path, data)
        return f"replaced {count} occurrence{'s' * (count > 1)}"

    async def _write(self, sandbox: str, path: str, data: bytes) -> None:
        sb = self._get(sandbox)
        await sb.files.write(await tilde.expand(sb, path), data)

    async def _read(self, sandbox: str, path: str) -> bytes:
        sb = self._get(sandbox)
        try:
            return await sb.files.read_bytes(
                await tilde.expand(sb, path), max_size=f"{_MAX_FILE} B"
            )
        except qsbx.LimitExceeded as error:
            raise qsbx.LimitExceeded(error.message, hint="use `run`, with sed or grep") from None


def page(data: bytes, start: int, max_lines: int) -> str:
    """Return whole numbered lines that fit in a reply, and say what is left out."""
    if not (data := without_bom(data)):
        return "[the file is empty]"
    lines = data.removesuffix(b"\n").split(b"\n")
    if start > len(lines):
        raise qsbx.InvalidOption(f"the file ends at line {len(lines)}")
    shown, last = bytearray(), start - 1
    for line in lines[start - 1 : start - 1 + max_lines]:
        line = b"%d\t%s" % (last + 1, line.removesuffix(b"\r"))
        if shown and len(shown) + len(line) >= MAX_OUTPUT:
            break
        if (excess := len(line) - MAX_OUTPUT) > 0:
            line = line[:MAX_OUTPUT] + b"\n[truncated: this line has %d more bytes]" % excess
        shown += line + b"\n"
        last += 1
    text = shown.decode(errors="replace")
    if last == len(lines):
        return text
    return with_note(text, f"truncated: there are {len(lines)} lines; next start_line {last + 1}")


def replace(data: bytes, old: bytes, new: bytes, every: bool) -> tuple[bytes, int]:
    """Return the edited file and the count. The model sees LF where the file may have CRLF."""
    all_crlf = data.count(b"\r\n") == data.count(b"\n") > 0
    if all_crlf or old not in data:
        old, new = (text.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") for text in (old, new))
    if not (count := data.count(old)):
        raise qsbx.NotFound("old_text is not in the file", hint="white space must match too")
    if not every and data.find(old) != data.rfind(old):
        raise qsbx.InvalidOption(
            "old_text occurs more than once", hint="give more of its context, or set replace_all"
        )
    if len(data) + count * (len(new) - len(old)) > _MAX_FILE:
        raise qsbx.LimitExceeded(f"the result would be larger than {qsbx.format_size(_MAX_FILE)}")
    return data.replace(old, new), count
