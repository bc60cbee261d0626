"""The request that unpacks image layers, which the host makes only of a VM started for that."""

import os
from typing import Any

from .calls import Call, Refusal
from .loop import Loop
from .process import watch_exit

_PROGRAM = ("/usr/bin/qsbx-agent", "-S", "-B", "-Xutf8", "/run/qsbx_agent/unpack.py")
_TOO_LARGE = 3


def unpack(loop: Loop, call: Call, size: int, limit: int, layers: list[list[Any]]) -> None:
    """Each layer is what to call it, and where it starts and ends."""
    reader, writer = os.pipe()
    argv = [*_PROGRAM, str(size), str(limit), *(str(field) for each in layers for field in each)]
    pid = os.posix_spawn(argv[0], argv, {}, file_actions=[(os.POSIX_SPAWN_DUP2, writer, 1)])
    os.close(writer)

    def exited(status: int) -> None:
        with open(reader, "rb") as pipe:
            text = pipe.read().decode(errors="replace")
        if status:
            kind = "capacity" if status == _TOO_LARGE else "invalid"
            call.fail(Refusal(kind, text or f"the layers: the unpacker ended with status {status}"))
        else:
            call.reply({"size": int(text)})

    watch_exit(loop, pid, exited)
