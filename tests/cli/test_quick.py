"""What a command imports, and `exec` as the quick client runs it or hands it over."""

import ast
import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import trio

import qsbx
from tests.support import homes, serving
from tests.support.cli import until

HOST = {"qsbx._host", "qsbx._machine", "qsbx._qemu", "qsbx._images", "qsbx._server"}
HOST |= {"qsbx._store.home", "qsbx._gateway", "qemu", "asyncio", "cryptography", "rich"}
ORDINARY_CLIENT = {"trio", "trio_websocket", "ssl", "qsbx._public", "qsbx._model.guest"}

# How long the quick client waits is fixed, so that no test depends on the machine's speed.
_PROGRAM = """
import sys
from qsbx._quick import connection
from qsbx.cli import main

connection.PATIENCE_SECONDS = connection._LEAVE_SECONDS = 200
{setup}
status = main()
print(*sys.modules, file=open("imported", "w"), flush=True)
sys.exit(status)
"""
# Its patience ends as soon as it has sent this call.
_IMPATIENT = """
post = connection.Connection.post
def impatient(self, op, args):
    post(self, op, args)
    if op == {op!r}:
        self._deadline = 0
connection.Connection.post = impatient
"""


def program(setup=""):
    return [sys.executable, "-c", _PROGRAM.format(setup=setup)]


def imported(folder):
    return set((folder / "imported").read_text().split())


@pytest.fixture
def web(user):
    user.run("create", "web")
    return user


def test_a_plain_exec_imports_neither_the_host_nor_the_ordinary_client(web):
    (web.folder / "input").write_bytes(b"\xff\0in")
    flags = ["-e", "A=b", "-u", "root", "-w", "/etc", "--timeout", "5m"]
    script = "cat; echo $A $PWD $(id -un) >&2; exit 3"
    with open(web.folder / "input") as stdin:
        argv = [*program(), "exec", *flags, "web", script]
        done = subprocess.run(argv, stdin=stdin, capture_output=True, cwd=web.folder, env=web.env)
    assert (done.returncode, done.stdout, done.stderr) == (3, b"\xff\0in", b"b /etc root\n")
    assert not imported(web.folder) & (HOST | ORDINARY_CLIENT)

    web.run("sleep", "web")
    with web.started("exec", "web", "echo", "stdin is idle", command=program()) as process:
        assert (process.stdout.read(), process.wait()) == (b"stdin is idle\n", 0)
    assert not imported(web.folder) & (HOST - {"rich"})  # A wake may warn of emulation.

    for words in (["cp", "input", "web:"], ["inspect", "web"], ["exec", "-d", "web", "true"]):
        web.run(*words, command=program())
        assert not imported(web.folder) & HOST


@pytest.mark.parametrize("op", ["find", "run", "poll"])
def test_a_command_that_is_taken_over_runs_once_and_is_logged_once(web, op):
    script = "echo x >> count; echo one; echo two >&2; sleep 1; cat count; exit 4"
    done = web.attempt("exec", "web", script, command=program(_IMPATIENT.format(op=op)))
    assert (done.returncode, done.stdout, done.stderr) == (4, b"one\nx\n", b"two\n")
    assert "trio" in imported(web.folder)
    log = web.run("audit", "web").splitlines()
    for kind in ("Requested", "CommandEnded"):
        assert sum(kind in line and "count" in line for line in log) == 1, log


def test_input_and_output_are_whole_across_a_takeover(web):
    data = os.urandom(3 << 20)
    assert web.attempt("exec", "web", "tee data", stdin=data, command=program()).stdout == data
    assert web.attempt("exec", "web", "cat data", command=program()).stdout == data

    with web.started("exec", "web", "echo ready; cat", command=program()) as process:
        assert process.stdout.readline() == b"ready\n"
        assert process.communicate(b"late") == (b"late", b"")


def test_failures_are_reported_as_the_ordinary_client_reports_them(web):
    for words, status, said in [
        (["nobody", "true"], 125, b"no sandbox"),
        (["-u", "", "web", "true"], 125, b"user must be non-empty"),
        (["-u", "stranger", "web", "true"], 125, b"stranger"),
        (["--timeout", "soon", "web", "true"], 125, b"timeout='soon'"),
        (["--timeout", "1s", "web", "sleep 1000"], 124, b"timed out"),
        (["web", "no-such-program"], 127, b"no-such-program"),
    ]:
        done = web.attempt("exec", *words, command=program())
        assert (done.returncode, done.stdout) == (status, b""), done.stderr
        assert done.stderr.count(said) == 1, done.stderr


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE])
def test_cutting_it_short_kills_the_command(web, ending):
    script = "echo $$; " + ("exec yes" if ending == signal.SIGPIPE else "exec sleep 1000")
    with web.started("exec", "web", script, command=program()) as process:
        pid = int(process.stdout.readline())
        if ending == signal.SIGPIPE:
            process.stdout.close()
        else:
            process.send_signal(ending)
        assert (process.wait(), process.stderr.read()) == (128 + ending, b"")
    assert web.attempt("exec", "web", f"test -e /proc/{pid}").returncode == 1


def test_a_signal_kills_a_command_whose_run_is_unanswered(web):
    argv = [*program(), "exec", "web", "echo $$ > pid; exec sleep 1000"]
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, cwd=web.folder, env=web.env) as process:
        pid = int(until(lambda: web.attempt("exec", "web", "cat pid").stdout))
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert web.attempt("exec", "web", f"test -e /proc/{pid}").returncode == 1


@contextlib.asynccontextmanager
async def waiting_exec(sb, url, token, folder, *, is_answered=True):
    """During the block, the quick client is waiting for a command. Afterwards that must end.

    Its `run` is answered only when the command prints.
    """
    script = "mkdir began || exit; until test -e go; do sleep 0.1; done; echo two; exit 5"
    script = "echo one; " * is_answered + script
    argv = [*program(), "--host", url, "exec", sb.name, script]
    env = os.environ | {"QSBX_TOKEN": token.secret}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    process = await trio.lowlevel.open_process(argv, cwd=folder, env=env, **streams)
    async with process.stdout:
        try:
            if is_answered:
                assert await process.stdout.receive_some() == b"one\n"
            await sb.run("until test -e began; do sleep 0.1; done")
            yield
            await sb.files.write("go", b"")
            assert b"".join([data async for data in process.stdout]) == b"two\n"
            assert await process.wait() == 5
        finally:
            process.kill()
            await process.wait()


@pytest.mark.parametrize("is_cut", [False, True])
async def test_it_reaches_a_server_over_tcp_and_survives_a_break(home, scratch, is_cut):
    async with qsbx.open_server(home, listen="ws://127.0.0.1:0") as server:
        token = await server.host.tokens.create(scopes="admin")
        async with (
            serving.link_to(server.urls[0]) as link,
            await server.host.create() as sb,
            waiting_exec(sb, link.url, token, scratch),
        ):
            if is_cut:
                link.cut()
    assert ("trio" in imported(scratch), link.connections) == (is_cut, 1 + is_cut)


@pytest.mark.parametrize("is_answered", [False, True])
@pytest.mark.slow
async def test_it_follows_a_migration(home, scratch, is_answered):
    async with (
        qsbx.open_server(home, listen="ws://127.0.0.1:0") as a,
        qsbx.open_server(homes.stock(scratch / "other"), listen="ws://127.0.0.1:0") as b,
    ):
        here, there = [await each.host.tokens.create(scopes="admin") for each in (a, b)]
        async with (
            qsbx.connect(a.urls[0], here.secret) as source,
            qsbx.connect(b.urls[0], there.secret) as target,
            await source.create() as sb,
            waiting_exec(sb, a.urls[0], here, scratch, is_answered=is_answered),
        ):
            await sb.migrate(target)


@pytest.mark.slow
def test_it_waits_for_a_server_that_restarts(web):
    script = "mkdir began || exit; until test -e go; do sleep 0.1; done; echo done"
    argv = [*program(), "exec", "web", script]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, cwd=web.folder, env=web.env, **streams) as process:
        web.run("exec", "web", "until test -e began; do sleep 0.1; done")
        web.run("serve", "--stop")
        web.run("exec", "web", "touch go")
        assert (process.stdout.read(), process.wait()) == (b"done\n", 0)


def test_every_public_name_resolves_in_a_new_process():
    tree = ast.parse(Path(qsbx.__file__).with_name("_public.py").read_text())
    names = sorted(n.name for line in tree.body for n in getattr(line, "names", ()))
    check = (
        "import sys, qsbx\n"
        "first = qsbx.local_url\n"
        "assert 'trio' not in sys.modules\n"
        "from qsbx import *\n"
        "assert first is local_url and set(qsbx.__all__) <= {*dir(qsbx)} & {*globals()}\n"
        "print(*qsbx.__all__); print(*sys.modules)"
    )
    exported, modules = subprocess.check_output(
        [sys.executable, "-c", check], text=True
    ).splitlines()
    assert exported.split() == names
    assert not set(modules.split()) & HOST
