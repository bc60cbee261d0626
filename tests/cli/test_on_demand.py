"""What passes between a command and the server that it starts."""

import os
from pathlib import Path


def with_sitecustomize(user, text):
    (user.folder / "site").mkdir()
    (user.folder / "site/sitecustomize.py").write_text(text)
    user.env["PYTHONPATH"] = str(user.folder / "site")


def test_it_keeps_only_the_variables_that_it_needs(newcomer):
    (newcomer.folder / "tmp").mkdir()
    needed = {"LC_TIME": "C", "TZ": "UTC", "http_proxy": "http://127.0.0.1:9", "TMPDIR": "tmp"}
    private = dict.fromkeys(("API_KEY", "QSBX_TO_TOKEN", "QSBX_REGISTRY_PASSWORD"), "hunter2")
    newcomer.run("token", "create", PWD=str(newcomer.folder), **needed, **private)
    process = Path(f"/proc/{newcomer.server_pid()}")
    text = (process / "environ").read_text()
    env = dict(entry.partition("=")[::2] for entry in text.split("\0"))
    assert "hunter2" not in text and "PWD" not in env
    assert env.items() >= (needed | {"TMPDIR": str(newcomer.folder / "tmp")}).items()
    assert os.readlink(process / "cwd") == "/"
    newcomer.run("serve", "--stop")
    assert newcomer.server_pid() is None


def test_what_it_warns_of_as_it_starts_is_printed_by_that_command(newcomer):
    warn = "import sys, warnings\nif '--on-demand' in sys.orig_argv: warnings.warn('mind the gap')"
    with_sitecustomize(newcomer, warn)
    assert b"mind the gap" in newcomer.attempt("token", "create").stderr
    assert newcomer.attempt("token", "ls").stderr == b""


def test_what_it_warns_of_in_a_request_is_printed_once_by_each_command(user):
    no_kvm = "from qsbx._qemu import probe\nprobe.kvm_problem = lambda: ('KVM is out', 'wait')"
    with_sitecustomize(user, no_kvm)
    for name in ("first", "second"):
        said = user.attempt("create", name).stderr.decode()
        assert "qsbx: warning: KVM is out, so guests are emulated" in said
        assert said.count("emulated") == 1


def test_a_command_is_told_that_its_server_runs_qemu_bare(newcomer):
    assert b"warning" not in newcomer.attempt("token", "create", QSBX_CONFINEMENT="off").stderr
    assert b"warning" not in newcomer.attempt("token", "create", QSBX_CONFINEMENT="off").stderr
    assert b"another QSBX_CONFINEMENT" in newcomer.attempt("token", "create").stderr
