"""How a sync begins and ends."""

import contextlib
import os
import stat
from collections.abc import AsyncIterator, Iterable

import trio

from ... import _tasks
from ..._model.errors import Error, InvalidOption, NotRunning, SandboxGone
from ..._model.results import GuestPath
from .. import local
from ..link import Link, guest_bytes
from ..local import LocalPath
from ..patterns import Patterns, exclude_lines
from .guard import Guard
from .handle import Sync
from .ignoring import Ignored
from .session import Session

LAST_FLUSH_SECONDS = 30  # When the block is cancelled.


@contextlib.asynccontextmanager
async def open_sync(
    link: Link,
    source: LocalPath,
    destination: GuestPath,
    *,
    exclude: Iterable[str],
    write_back: bool,
    max_size: int,
    user: str | None,
) -> AsyncIterator[Sync]:
    patterns = Patterns(exclude_lines(exclude), strict=True)
    path, there = guest_bytes(source, "source"), guest_bytes(destination, "destination")
    if not (path and there):
        raise InvalidOption("a path cannot be empty")
    if not stat.S_ISDIR((await local.on_thread(path, os.stat, path)).st_mode):
        raise InvalidOption(f"{os.fsdecode(path)!r} is not a folder", hint="upload a single file")
    ignored = await local.on_thread(path, Ignored, top := os.path.realpath(path), patterns)
    guard = Guard(top, ignored, max_size) if write_back else None
    async with contextlib.AsyncExitStack() as stack, _tasks.open_nursery() as nursery:
        session = Session(link, top, link.file(there, user), ignored, guard, nursery)
        stack.push_async_callback(session.close)
        await session.start()
        try:
            yield Sync(session)
        except BaseException as error:
            with trio.CancelScope() as last, contextlib.suppress(Error, OSError):
                if not isinstance(error, Exception):
                    last.shield, last.relative_deadline = True, LAST_FLUSH_SECONDS
                await session.finish()  # The guest's work is wanted at home all the more.
            raise
        # Nothing is owed to a guest that has gone, but it may have had changes of its own.
        with contextlib.suppress(*(() if write_back else (SandboxGone, NotRunning))):
            await session.finish()
        nursery.cancel_scope.cancel()
