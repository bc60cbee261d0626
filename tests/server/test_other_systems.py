"""The client, in a Python that has lost what Windows lacks of Linux's. macOS lacks less."""

import sys

import trio

import qsbx

PROGRAM = """
import asyncio, ctypes, os, signal, socket, ssl, sys, uuid
import trio, trio_websocket

def refuse(*_, **__):
    raise TypeError("there is no C library by that name")

sys.platform, ctypes.CDLL = "win32", refuse
for name in ("fcntl", "termios", "tty", "pty", "pwd", "grp", "resource"):
    sys.modules[name] = None
ABSENT = "O_PATH O_DIRECTORY O_NOFOLLOW O_NONBLOCK O_TMPFILE uname geteuid getuid register_at_fork"
for module, names in ((os, ABSENT), (socket, "AF_NETLINK SO_PEERCRED"), (signal, "SIGKILL SIGURG")):
    for name in names.split():
        delattr(module, name)

import qsbx, qsbx.aio, qsbx.sync

with qsbx.sync.connect(*sys.argv[1:]) as host, host.create(memory="256M") as sb:
    sb.files.write("a", "text")
    print(sb.run("cat a").stdout, sb.files.read_text("a"))
    for refused in (lambda: sb.files.upload(".", "b"), qsbx.sync.open_host().__enter__):
        try:
            refused()
        except qsbx.InvalidOption as error:
            print(error.message)
print([name for name in sys.modules if name.startswith("qsbx") and "linux" in name])
"""


async def test_a_client_needs_nothing_of_linuxs(home):
    async with qsbx.open_server(home, listen="ws://127.0.0.1:0") as server:
        argv = [sys.executable, "-c", PROGRAM, server.urls[0]]
        argv.append((await server.host.tokens.create()).secret)
        done = await trio.run_process(argv, capture_stdout=True)
    needs = "needs Linux on this machine"
    assert done.stdout.decode().splitlines() == [
        "text text",
        f"upload {needs}",
        f"a host {needs}",
        "[]",
    ]
