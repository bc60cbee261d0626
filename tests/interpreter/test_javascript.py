"""The JavaScript kernel on this machine's Node.js, with no VM."""

import contextlib
import json
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

import qsbx_images
from qsbx_agent import zmtp

pytestmark = pytest.mark.slow  # For its Node.js.

_PORTS = {f"{name}_port": name for name in ("iopub", "hb", "stdin", "control", "shell")}


def test_an_interrupt_in_the_midst_of_printing_loses_no_later_output(tmp_path):
    settings = {"transport": "ipc", "ip": "s", "key": "", **_PORTS}
    (tmp_path / "settings").write_text(json.dumps(settings))
    argv = ["node", Path(qsbx_images.__file__).with_name("kernel.js"), "settings"]
    with contextlib.ExitStack() as stack:
        stack.callback((kernel := stack.enter_context(subprocess.Popen(argv, cwd=tmp_path))).kill)
        stack.enter_context(contextlib.chdir(tmp_path))
        iopub, shell = (stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(2))
        for sock, name, kind in ((iopub, "iopub", b"SUB"), (shell, "shell", b"DEALER")):
            while sock.connect_ex(f"s-{name}"):
                time.sleep(0.05)
            sock.sendall(zmtp.opening(kind) + zmtp.encode([b"\x01"]) * (sock is iopub))
            sock.settimeout(60)
            sock.recv(1, socket.MSG_PEEK)
        messages = zmtp.Decoder()

        def run(code, *, interrupt):
            fields = [{"msg_type": "execute_request"}, {}, {}, {"code": code}]
            shell.sendall(
                zmtp.encode([b"<IDS|MSG>", b"", *(json.dumps(x).encode() for x in fields)])
            )
            printed = ""
            while True:
                for parts, _ in messages.feed(iopub.recv(1 << 20)):
                    printed += (content := json.loads(parts[-1])).get("text", "")
                    if interrupt and printed:
                        kernel.send_signal(signal.SIGINT)
                        interrupt = False
                    if content.get("execution_state") == "idle":
                        return printed

        for _ in range(30):
            run("for (;;) process.stdout.write('x')", interrupt=True)
        assert run("console.log('y'.repeat(3e6))", interrupt=False) == "y" * 3_000_000 + "\n"
