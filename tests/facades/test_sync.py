"""`qsbx.sync`."""

import concurrent.futures
import os
import signal
import subprocess
import sys
import textwrap
import threading

import pytest

import qsbx.sync
from tests.support import homes, processes
from tests.support.commands import THREE_CHILDREN, MiB, noise, sha256


@pytest.fixture
def box(home):
    with qsbx.sync.open_sandbox() as sandbox:
        yield sandbox
    assert homes.leftovers(home) == []


def start_script(source):
    command = [sys.executable, "-Werror", "-Wignore::UserWarning", "-uc", textwrap.dedent(source)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, start_new_session=True)


def test_commands_shells_streams_and_files(box):
    assert box.run(["cat"], stdin=(word for word in ("a", "b"))).stdout == "ab"
    with box.shell() as shell:
        shell.run("cd /tmp")
        assert shell.run("pwd").stdout == "/tmp\n"
    process = box.spawn(["cat"])
    with process.stdin:
        process.stdin.send_all(b"echo")
    assert (b"".join(process.stdout), process.stdout.offset) == (b"echo", 4)
    assert process.wait().ok
    box.files.write("file", data := noise(MiB))
    with box.files.read_stream("file") as stream:
        assert box.run(["sha256sum"], stdin=stream).stdout.split()[0] == sha256(data)
    with pytest.raises(FileNotFoundError):
        box.files.read_text("missing")
    with pytest.raises(qsbx.sync.CommandFailed):
        box.run("false", check=True)


def test_a_host_its_events_and_its_sandboxes(home):
    with qsbx.sync.open_host() as host:
        with host.create(name="one") as sandbox, host.events(sandbox=sandbox.id) as events:
            host.get("one").sleep()
            assert any(getattr(event, "state", None) == "asleep" for event in events)
            (fork,) = sandbox.fork()
        assert [info.id for info in host.list()] == [fork.id]
    with pytest.raises(qsbx.SandboxGone):
        fork.run("true")


def test_exceptions_enter_and_leave_a_block_as_themselves(home):
    with pytest.raises(qsbx.InvalidOption), qsbx.sync.open_sandbox(memory=1):
        pass
    with pytest.raises(ZeroDivisionError), qsbx.sync.open_sandbox():
        raise ZeroDivisionError
    assert homes.leftovers(home) == []


def test_callbacks_run_in_the_callers_thread_and_may_call_back_in(box, tmp_path):
    threads = []

    def note(value):
        threads.append(threading.current_thread())
        box.files.write("seen", "x")

    box.run("echo; until [ -e seen ]; do sleep 0.05; done", on_stdout=note)
    box.files.download("seen", tmp_path / "seen", on_progress=note)
    assert threads == [threading.current_thread()] * 3


def test_async_arguments_are_refused(box):
    async def callback(data):
        pass

    async def source():
        yield b""

    for options in ({"on_stdout": callback}, {"stdin": source()}):
        with pytest.raises(qsbx.InvalidOption, match=r"qsbx\.aio"):
            box.run("echo", **options)


def test_threads_share_a_sandbox(box):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        outputs = pool.map(lambda n: box.run(["echo", str(n)]).stdout, range(16))
    assert list(outputs) == [f"{n}\n" for n in range(16)]


@pytest.mark.slow
def test_a_deadline_cancels_a_call_and_a_cancelled_read_loses_nothing(box):
    with pytest.raises(TimeoutError), qsbx.sync.fail_after(0.5), box.shell() as shell:
        shell.run("sleep 300")
    assert box.run(["pgrep", "sleep"]).stdout == ""
    expected = "".join(f"{n}\n" for n in range(1, 101)).encode()
    process, received, patience = box.spawn(["seq", "100"]), b"", 0
    while received != expected:
        patience += 0.00002
        try:
            with qsbx.sync.fail_after(patience):
                received += process.stdout.receive_some(3)
            patience = 0
        except TimeoutError:
            pass
        assert expected.startswith(received)
        assert process.stdout.offset == len(received)


def test_ctrl_c_ends_the_command_and_leaves_the_sandbox_usable(home):
    source = f"""
        import signal, qsbx.sync
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with qsbx.sync.open_sandbox() as sb:
            try:
                sb.run({THREE_CHILDREN!r}, on_stdout=print)
            except KeyboardInterrupt:
                print("left:", sb.run(["pgrep", "-c", "sleep"]).stdout.strip())
            sb.run("echo; sleep 300", on_stdout=print)
    """
    with start_script(source) as script:
        script.stdout.readline()
        os.killpg(script.pid, signal.SIGINT)
        assert script.stdout.readline() == "left: 0\n"
        script.stdout.readline()
        os.killpg(script.pid, signal.SIGINT)
        assert script.stderr.read().endswith("KeyboardInterrupt\n")
    assert script.returncode == -signal.SIGINT
    assert homes.leftovers(home) == []


def test_exiting_without_closing_closes_the_host(home):
    source = """
        import qsbx.sync
        host = qsbx.sync.open_host().__enter__()
        host.create().shell().__enter__().run("true")
        host.create(name="kept", persistent=True)
    """
    with start_script(source) as script:
        assert script.communicate() == ("", "")
    assert (script.returncode, processes.vms_in(home)) == (0, [])
    with qsbx.sync.open_host() as host:
        assert [(info.name, info.state) for info in host.list()] == [("kept", "asleep")]


def test_a_forked_process_needs_a_host_of_its_own_and_closes_no_other(home):
    source = """
        import os, sys, warnings, qsbx.sync
        warnings.simplefilter("ignore", DeprecationWarning)
        with qsbx.sync.open_sandbox() as sb:
            sandbox_id = sb.id
            if os.fork() == 0:
                try:
                    sb.run("true")
                except qsbx.StaleHandle:
                    print("stale")
                with qsbx.sync.open_host() as host:
                    print(host.get(sandbox_id).run("echo found").stdout.strip())
                sys.exit()
            os.wait()
            print(sb.run("echo fine").stdout.strip())
    """
    with start_script(source) as script:
        assert script.communicate() == ("stale\nfound\nfine\n", "")
