"""Builds of Python for an old C library, such as conda's and uv's, which lack some calls."""

import re
import subprocess
import sys
from pathlib import Path

import qsbx
from tests.support import cli

# What conda-forge's 3.13 lacks of the calls and constants that a host might use.
LACKING = {
    "os": r"pidfd_open|P_PIDFD|memfd_create|MFD_\w+|copy_file_range|RWF_\w+",
    "signal": r"pidfd_send_signal",
    "fcntl": r"F_(?:ADD_|GET_)?SEAL\w+",
    "socket": r"TCP_NOTSENT_LOWAT|IPPROTO_MPTCP|SO_INCOMING_CPU",
    "select": r"EPOLLEXCLUSIVE",
    "mmap": r"MADV_FREE",
}
SITECUSTOMIZE = f"""
import re
for module, pattern in {LACKING!r}.items():
    names = vars(__import__(module))
    for name in list(filter(re.compile(pattern).fullmatch, names)):
        del names[name]
        if name in names.get("__all__", ()):
            names["__all__"].remove(name)
"""


def test_sandboxes_and_the_server_work_without_those_calls(cached_home, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    with cli.new_user() as user:
        user.env["PYTHONPATH"] = str(tmp_path)
        look = [sys.executable, "-c", "import os; print(hasattr(os, 'pidfd_open'))"]
        assert subprocess.check_output(look, env=user.env) == b"False\n"
        limited = ["timeout", "--signal=KILL", "120", *cli.QSBX]  # A hang would ignore SIGTERM.
        assert user.run("run", "--", "echo", "hi", command=limited) == "hi\n"
        user.run("create", "kept")
        user.run("checkpoint", "kept")
        user.run("serve", "--stop")
        assert user.server_pid() is None


def test_the_host_names_none_of_them():
    named = re.compile("|".join(rf"\b{module}\.(?:{names})\b" for module, names in LACKING.items()))
    sources = Path(qsbx.__file__).parent.rglob("*.py")
    assert [(path.name, use) for path in sources for use in named.findall(path.read_text())] == []
