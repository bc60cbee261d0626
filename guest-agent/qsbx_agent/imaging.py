"""The request that unpacks image layers, which the host makes only of a VM started for that."""

import os

from .calls import Call, Refusal
from .loop import Loop
from .process import watch_exit

_PROGRAM = ("/usr/bin/qsbx-agent", "-S", "-B", "-Xutf8", "/run/qsbx_agent/unpack.py")


def unpack(loop: Loop, call: Call, size: int, limit: int, start: int, end: int) -> None:
    reader, writer = os.pipe()
    argv = [*_PROGRAM, *map(str, (size, limit, start, end))]
    pid = os.posix_spawn(argv[0], argv, {}, file_actions=[(os.POSIX_SPAWN_DUP2, writer, 1)])
    os.close(writer)

    def exited(status: int) -> None:
        with open(reader, "rb") as pipe:
            text = pipe.read().decode(errors="replace")
        if status:
            call.fail(Refusal("invalid", text or f"the unpacker ended with status {status}"))
        else:
            call.reply({"size": int(text)})

    watch_exit(loop, pid, exited)
