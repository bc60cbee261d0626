"""Programs for E2B's Python SDK, which run in its own environment. The argument names one."""

import asyncio
import io
import random
import sys
import time
import urllib.request

import e2b
import e2b_code_interpreter
import pytest


def until(condition):
    while not condition():
        time.sleep(0.1)


def commands():
    with e2b.Sandbox.create(envs={"A": "1"}) as sb:
        ran = sb.commands.run("echo $A $B $(whoami) $PWD; echo é >&2; cat", envs={"B": "2"})
        assert (ran.stdout, ran.stderr) == ("1 2 user /home/user\n", "é\n")
        assert sb.commands.run("sudo whoami").stdout == "root\n"
        assert sb.commands.run("pwd", user="root").stdout == "/root\n"
        assert sb.commands.run("seq 500000").stdout.split() == [*map(str, range(1, 500001))]
        with pytest.raises(e2b.CommandExitException) as failed:
            sb.commands.run("exit 3")
        assert failed.value.exit_code == 3
        with pytest.raises(e2b.TimeoutException):
            sb.commands.run("sleep 600", timeout=1)
        until(lambda: not sb.commands.list())
        with pytest.raises(e2b.InvalidArgumentException):
            sb.commands.run("true", cwd="/absent")

        reader = sb.commands.run("rev", background=True, stdin=True)
        assert [(x.pid, x.args[-1]) for x in sb.commands.list()] == [(reader.pid, "rev")]
        reader.disconnect()
        reader = sb.commands.connect(reader.pid)
        reader.send_stdin("ab")
        sb.commands.stream_input(reader.pid, [b"c", b"d\n"])
        reader.close_stdin()
        assert reader.wait().stdout == "dcba\n"
        sleeper = sb.commands.run("sleep 600", background=True)
        assert [sleeper.kill(), sleeper.kill()] == [True, False]

        terminal, shown = sb.pty.create(e2b.PtySize(rows=10, cols=50)), bytearray()
        sb.pty.resize(terminal.pid, e2b.PtySize(rows=11, cols=51))
        sb.pty.send_stdin(terminal.pid, b"stty size; exit\n")
        terminal.wait(on_pty=shown.extend)
        assert b"11 51" in shown


def files():
    data = random.Random(1).randbytes(3 << 20) + bytes(5 << 20)
    with e2b.Sandbox.create() as sb:
        for options in ({}, {"gzip": True}, {"use_octet_stream": True}):
            assert sb.files.write("a/big", data, **options).path == "/home/user/a/big"
            assert sb.files.read("~/a/big", format="bytes") == data
            sb.files.remove("a")
        sb.files.write_files(
            [{"path": "a/é b", "data": ""}, {"path": "a/c/d", "data": io.BytesIO(b"d")}]
        )
        sb.commands.run(r"ln -s c a/link; touch a/$'\xff'")
        listed = {x.path.removeprefix("/home/user/a/"): x for x in sb.files.list("a", depth=2)}
        assert set(listed) == {"c", "c/d", "link", "é b", "\ufffd"}
        assert (listed["c/d"].size, listed["c/d"].owner) == (1, "user")
        assert listed["link"].symlink_target == "/home/user/a/c"
        assert [sb.files.make_dir("w"), sb.files.make_dir("w")] == [True, False]

        watcher, seen = sb.files.watch_dir("w", include_entry=True), []
        assert sb.files.rename("a/c/d", "w/e").name == "e" and not sb.files.exists("a/c/d")
        until(lambda: seen.extend(watcher.get_new_events()) or seen)
        assert (seen[0].name, seen[0].type) == ("e", e2b.FilesystemEventType.CREATE)
        assert seen[0].entry.size == 1
        watcher.stop()
        for call in (sb.files.read, sb.files.get_info, sb.files.list, sb.files.watch_dir):
            with pytest.raises(e2b.FileNotFoundException):
                call("absent")
        with pytest.raises(e2b.SandboxException, match="Permission denied"):
            sb.files.write("/etc/new", "")
        sb.files.write("/etc/new", "", user="root")

        sb.files.write_files([{"path": 'q"', "data": "1"}], metadata={"by": "me"})
        assert sb.files.get_info('q"').metadata == {"by": "me"}
        assert (
            urllib.request.urlopen(sb.download_url('q"', use_signature_expiration=99)).read()
            == b"1"
        )
        sb.files.write('q"', "2")
        assert sb.files.get_info('q"').metadata is None


def lifetimes():
    sb = e2b.Sandbox.create(metadata={"a b": "c=%&"}, timeout=1000, idempotency_key="once")
    again = e2b.Sandbox.create(metadata={"a b": "c=%&"}, timeout=1000, idempotency_key="once")
    assert again.sandbox_id == sb.sandbox_id
    assert 900 < (info := sb.get_info()).end_at.timestamp() - time.time() <= 1000
    assert (info.metadata, info.template_id, info.state) == ({"a b": "c=%&"}, "base", "running")
    assert 0 < (sample := sb.get_metrics()[0]).mem_used < sample.mem_total

    pid = sb.commands.run("sleep infinity", background=True, timeout=0).pid
    assert [sb.pause(), sb.pause(), sb.is_running()] == [True, False, False]
    with pytest.raises(e2b.SandboxException, match="is paused"):
        sb.files.read("/etc/passwd")
    assert [each.pid for each in e2b.Sandbox.connect(sb.sandbox_id).commands.list()] == [pid]

    sb.files.write("kept", "1")
    (fork,), snapshot = sb.fork(), sb.create_snapshot()
    clone = e2b.Sandbox.create(snapshot.snapshot_id)
    assert fork.files.read("kept") == clone.files.read("kept") == "1"
    pages, ids = e2b.Sandbox.list(e2b.SandboxQuery(metadata={"a b": "c=%&"}), limit=1), []
    while pages.has_next:
        ids += [each.sandbox_id for each in pages.next_items()]
    assert ids == [fork.sandbox_id, sb.sandbox_id]
    assert e2b.Sandbox.list_snapshots().next_items() == [snapshot]
    assert [e2b.Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in "12"] == [True, False]
    clone.set_timeout(1)
    until(lambda: not clone.is_running())

    cold = e2b.Sandbox.create(lifecycle={"on_timeout": {"action": "pause", "keep_memory": False}})
    cold.files.write_files([{"path": each, "data": ""} for each in ("kept", "/dev/shm/lost")])
    cold.set_timeout(0)
    assert not cold.is_running()
    assert [*map(cold.connect().files.exists, ("kept", "/dev/shm/lost"))] == [True, False]
    assert [fork.kill(), fork.kill()] == [True, False]

    for options in ({"mcp": {"x": {}}}, {"network": {"rules": {"example.com": []}}}):
        with pytest.raises(e2b.SandboxException, match="does not support"):
            e2b.Sandbox.create("base", **options)
    with pytest.raises(e2b.VolumeException, match="does not support"):
        e2b.Volume.list()
    with pytest.raises(e2b.AuthenticationException):
        e2b.Sandbox.create(api_key="e2b_" + "0" * 64)


def asynchronous():
    async def main():
        async with await e2b.AsyncSandbox.create() as sb:
            events = asyncio.Queue()
            watcher = await sb.files.watch_dir(".", events.put)
            await sb.files.write("new", "é")
            while (await events.get()).name != "new":
                pass
            await watcher.stop()
            assert (await sb.commands.run("cat new")).stdout == "é"
            waiting = await sb.commands.run("sleep 600", background=True)
        with pytest.raises(e2b.SandboxException, match="killed"):
            await waiting.wait()

    asyncio.run(main())


def cells():
    with e2b_code_interpreter.Sandbox.create(timeout=1200, request_timeout=600) as sb:
        ran = sb.run_code("x = 6; print('é'); x * 7", timeout=600)
        assert (ran.text, "".join(ran.logs.stdout)) == ("42", "é\n")
        assert sb.run_code("1 / 0").error.name == "ZeroDivisionError"
        with pytest.raises(e2b.TimeoutException):
            sb.run_code("import time; time.sleep(600)", timeout=2)
        assert sb.run_code("x").text == "6"
        chart = sb.run_code("import matplotlib.pyplot as p; p.plot([1, 2]); p.show()", timeout=600)
        assert chart.results[0].png.startswith("iVBOR")
        assert chart.results[0].chart.elements[0].points == [(0, 1), (1, 2)]
        table = sb.run_code("import pandas; pandas.DataFrame({'a': [1, None]})", timeout=600)
        assert (table.results[0].data, table.execution_count) == ({"a": [1, None]}, 6)
        ran = sb.run_code("echo $A", "bash", envs={"A": "' $x"}, timeout=600)
        assert ran.logs.stdout + sb.run_code("echo ${A-no}", "bash").logs.stdout == [
            "' $x\n",
            "no\n",
        ]
        for language, code, unset in (
            ("python", "import os; os.environ.get('A') == '\"%s'", "False"),
            ("js", "process.env.A === '\"%s'", "false"),
        ):
            assert sb.run_code(code, language, envs={"A": '"%s'}).text.lower() == "true"
            with pytest.raises(e2b.SandboxException):
                sb.run_code(code, language, envs={"A=B": "1"})
            assert sb.run_code(code, language).text == unset

        context = sb.create_code_context("/tmp", "javascript")
        assert sb.run_code("y = process.cwd()", context=context).text == "/tmp"
        assert sb.list_code_contexts()[2:] == [context]
        sb.restart_code_context(context)
        assert sb.run_code("y", context=context).error.name == "ReferenceError"
        sb.remove_code_context(context)
        for options in ({"context": context}, {"language": "cobol"}):
            with pytest.raises(e2b.NotFoundException):
                sb.run_code("1", **options)


globals()[sys.argv[1]]()
