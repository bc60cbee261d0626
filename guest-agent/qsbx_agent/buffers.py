"""Memory for large data. Touching new pages costs more than filling them, so it is used again."""

import ctypes
import mmap
import weakref
from collections import deque

from .frames import MAX_PAYLOAD
from .linux import libc
from .wire import CHUNK, SOCKET_CHUNK

_MAX_SPARE = 6
_MAX_BUSY_STREAMS = 8
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_Block = ctypes.c_char * MAX_PAYLOAD

_spare: deque[mmap.mmap] = deque(maxlen=_MAX_SPARE)
_busy: set[object] = set()


def take(size: int) -> memoryview:
    """Return `size` bytes of any contents, which are in use for as long as a view of them is.

    If they are many, they are aligned for direct I/O. Any thread may call this.
    """
    if size <= SOCKET_CHUNK:
        return memoryview(bytearray(size))
    try:
        pages = _spare.pop()
    except IndexError:
        pages = mmap.mmap(-1, MAX_PAYLOAD, mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_HUGEPAGE)
    block = _Block.from_buffer(pages)
    weakref.finalize(block, _spare.append, pages)
    return memoryview(block).cast("B")[:size]


def keep_freed_memory() -> None:
    """Have the C library, too, use memory again until `give_back`."""
    libc.mallopt(_M_MMAP_THRESHOLD, 8 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 16 << 20)


def give_back() -> None:
    _spare.clear()
    libc.malloc_trim(0)


def room_for(stream: object, *, busy: bool) -> int:
    """Return the large size that a stream's next chunk may have, or 0.

    The agent holds a chunk until a program or the host takes it. So only a few busy streams get
    large ones. Each keeps that right until it says that it is not `busy`.
    """
    if not busy:
        _busy.discard(stream)
    elif len(_busy) < _MAX_BUSY_STREAMS:
        _busy.add(stream)
    return CHUNK if stream in _busy else 0
