"""`Sandbox.run`."""

import functools
import hashlib
import io
import tracemalloc

import pytest
import trio

import qsbx
from tests.support.commands import (
    THREE_CHILDREN,
    MiB,
    agent_peak_memory,
    living,
    noise,
    output,
    sha256,
)
from tests.support.processes import eventually


async def test_a_string_runs_under_bash_and_a_list_runs_as_it_is(sb):
    result = await sb.run("echo ${BASH_VERSION:+bash}; echo err >&2; exit 3")
    assert (result.stdout, result.stderr, result.exit_code) == ("bash\n", "err\n", 3)
    assert (result.signal, result.ok, result.truncated) == (None, False, False)
    words = ["$HOME", "a b", "", "*", b"\xff"]
    assert (await sb.run(["printf", "%s|", *words])).stdout_bytes == b"$HOME|a b||*|\xff|"
    assert (await sb.run("")).ok


async def test_a_background_child_does_not_hold_the_command_up_and_lives_on(sb):
    word, pid = (await output(sb, "sleep 300 & echo up $!")).split()
    assert word == "up"
    assert await living(sb, [pid]) == [int(pid)]


async def test_a_background_child_that_keeps_printing_is_neither_blocked_nor_killed(sb):
    child = "until [ -e go ]; do echo more; sleep 0.1; done; head -c 20M /dev/zero && touch done"
    assert "up" in await output(sb, f"({child}) & echo up")
    await sb.run("touch go")
    await eventually(lambda: sb.files.exists("done"))


async def test_stdin_is_at_its_end_by_default(sb):
    assert await output(sb, ["cat"]) == ""


async def test_stdin_comes_from_bytes_text_files_and_iterables(sb):
    async def pieces():
        yield b"a"
        yield b""
        yield "é"

    data = "aé".encode()
    for source in (data, "aé", bytearray(data), io.BytesIO(data), [b"a", data[1:]], pieces()):
        assert (await sb.run(["cat"], stdin=source)).stdout_bytes == data


async def test_large_stdin_flows_while_output_flows_back(sb):
    data = noise(6 * MiB + 1)
    assert sha256((await sb.run(["cat"], stdin=data)).stdout_bytes) == sha256(data)


async def test_a_command_need_not_read_its_stdin(sb):
    async def silent():
        await trio.sleep_forever()
        yield b""

    assert await output(sb, "head -c 3", stdin=b"x" * (8 * MiB)) == "xxx"
    assert await output(sb, "echo ok", stdin=silent()) == "ok"


async def test_a_failing_source_kills_the_command_rather_than_ending_its_input(sb):
    async def failing():
        yield b"half"
        await eventually(lambda: sb.files.exists("pid"))
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await sb.run("echo $$ >p; mv p pid; cat; touch finished", stdin=failing())
    assert await living(sb, [await output(sb, "cat pid")]) == []
    assert not await sb.files.exists("finished")


async def test_env_cwd_and_user_apply_to_one_command(sb):
    script = "echo $(id -un) $PWD $HOME ${A-unset}"
    assert await output(sb, script, env={"A": "é=1"}, cwd="/etc", user="root") == (
        "root /etc /root é=1"
    )
    assert await output(sb, script) == "agent /workspace /home/agent unset"
    assert await output(sb, "pwd", cwd="../tmp") == "/tmp"
    assert await output(sb, "id -u; id -G", user="1234:55") == "1234\n55"
    assert await output(sb, "sudo id -u") == "0"


async def test_a_command_inherits_nothing_from_the_agent(sb):
    assert (await output(sb, ["ls", "/proc/self/fd"])).split() == ["0", "1", "2", "3"]
    status = await output(sb, ["grep", "-E", "^(Uid|SigBlk|SigIgn|CapPrm)", "/proc/self/status"])
    assert [set(line.split()[1:]) for line in status.splitlines()] == [{"1000"}] + [{"0" * 16}] * 3
    assert await output(sb, ["cat", "/proc/self/oom_score_adj"]) == "0"
    assert await output(sb, "echo ok >/dev/stdout") == "ok"


async def test_a_login_shell_reads_the_profile(sb):
    await sb.run("echo export FROM_PROFILE=yes >>~/.profile", check=True)
    assert await output(sb, "echo $FROM_PROFILE") == ""
    assert await output(sb, "echo $FROM_PROFILE", login=True) == "yes"
    assert await output(sb, ["printenv", "FROM_PROFILE"], login=True) == "yes"


async def test_merged_output_keeps_its_order(sb):
    result = await sb.run("for i in {1..200}; do echo o$i; echo e$i >&2; done", merge_stderr=True)
    assert result.stdout.split() == [f"{s}{i}" for i in range(1, 201) for s in "oe"]
    assert result.stderr == ""


async def test_callbacks_get_output_while_the_command_runs(sb):
    errors = []

    async def on_stdout(data):
        await sb.files.write("seen", data)

    script = "echo first; until [ -e seen ]; do sleep 0.05; done; cat seen >&2"
    result = await sb.run(script, on_stdout=on_stdout, on_stderr=errors.append)
    assert b"".join(errors) == result.stdout_bytes == b"first\n"


async def test_a_failing_callback_kills_the_command(sb):
    pids = []

    def fail(data):
        pids.extend(data.decode().split())
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await sb.run(THREE_CHILDREN, on_stdout=fail)
    assert len(pids) == 3
    assert await living(sb, pids) == []


@pytest.mark.parametrize("size", [24, 100])
@pytest.mark.slow
async def test_a_flood_is_streamed_exactly_and_captured_at_both_ends(sb, size):
    block = noise(MiB)
    await sb.files.write("block", block)
    flood = f"{{ printf head; cat {'block ' * size}; printf tail; }}"
    expected = hashlib.sha256(b"head" + block * size + b"tail").hexdigest()
    hashes, flowing, other_ran = [hashlib.sha256(), hashlib.sha256()], trio.Event(), trio.Event()

    async def take(index, data):
        hashes[index].update(data)
        flowing.set()
        await other_ran.wait()

    async def run_beside():
        await flowing.wait()
        await sb.run(["true"], check=True)
        other_ran.set()

    before = await agent_peak_memory(sb)
    tracemalloc.start()
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run_beside)
            result = await sb.run(
                f"{flood} >&2 & {flood}; wait",
                max_output="1 MiB",
                on_stdout=functools.partial(take, 0),
                on_stderr=functools.partial(take, 1),
            )
        assert tracemalloc.get_traced_memory()[1] < 16 * MiB
    finally:
        tracemalloc.stop()
    assert await agent_peak_memory(sb) - before < 24 * MiB
    assert [each.hexdigest() for each in hashes] == [expected] * 2
    kept = b"head" + block[: MiB // 2 - 4] + block[-(MiB // 2 - 4) :] + b"tail"
    assert sha256(result.stdout_bytes) == sha256(result.stderr_bytes) == sha256(kept)
    assert result.truncated
    assert result.omitted == ((size - 1) * MiB + 8,) * 2


async def test_the_default_capture_limit_is_16_mib(sb):
    result = await sb.run(f"head -c {16 * MiB + 1} /dev/zero")
    assert (len(result.stdout_bytes), result.omitted) == (16 * MiB, (1, 0))


async def test_bytes_are_exact_and_text_never_raises(sb):
    pieces = []
    script = r"for b in f0 9f 98 80; do printf \\x$b; sleep 0.05; done"
    assert (await sb.run(script, on_stdout=pieces.append)).stdout == "😀"
    assert b"".join(pieces) == "😀".encode()
    every = await sb.run(["cat"], stdin=bytes(range(256)))
    assert every.stdout_bytes == bytes(range(256))
    assert every.stdout == bytes(range(128)).decode() + "\ufffd" * 128
    half = await sb.run(r"printf 'a\xf0\x9f' >&2")
    assert (half.stderr_bytes, half.stderr) == (b"a\xf0\x9f", "a\ufffd")


async def test_a_timeout_ends_the_whole_tree_and_nothing_else(sb):
    bystander = await sb.spawn(["sleep", "300"])
    result = await sb.run(THREE_CHILDREN, timeout=3)
    assert (result.timed_out, result.signal, len(result.stdout.split())) == (True, 9, 3)
    assert await living(sb, [*result.stdout.split(), bystander.pid]) == [bystander.pid]


async def test_cancellation_ends_the_whole_tree_and_nothing_else(sb):
    bystander, pids = await sb.spawn(["sleep", "300"]), []

    def cancel(data):
        pids.extend(data.decode().split())
        scope.cancel()

    with trio.CancelScope() as scope:
        await sb.run(THREE_CHILDREN, on_stdout=cancel)
    assert len(pids) == 3
    assert await living(sb, [*pids, bystander.pid]) == [bystander.pid]


async def test_cancellation_at_any_moment_leaves_nothing_running(sb):
    for step in range(20):
        with trio.move_on_after(step * 0.004):
            await sb.run(["sleep", "777"])
    assert (await sb.run(["pgrep", "sleep"])).stdout == ""


async def test_a_timeout_keeps_partial_output_and_does_not_retry(sb):
    result = await sb.run("echo x >>runs; echo a; echo b >&2; sleep 60", timeout="2s")
    assert (result.stdout, result.stderr, result.timed_out) == ("a\n", "b\n", True)
    assert result.duration >= 2
    assert await sb.files.read_text("runs") == "x\n"


async def test_the_guest_enforces_a_timeout_while_the_caller_is_stuck(sb):
    async def stall(data):
        async def dead():
            return not await living(sb, [int(data)])

        await eventually(dead)

    assert (await sb.run("echo $$; sleep 300", timeout=2, on_stdout=stall)).timed_out


async def test_statuses_tell_failures_apart(sb):
    await sb.files.write("plain", "echo from a script\n")
    missing = await sb.run(["no-such-program"])
    assert (missing.exit_code, missing.stderr) == (127, "no-such-program: command not found\n")
    for command, status in [
        ("no-such-program", 127),
        (["./no-such-program"], 127),
        ([""], 127),
        (["./plain"], 126),
        ("./plain", 126),
        (["/tmp"], 126),
    ]:
        assert (await sb.run(command)).exit_code == status, command
    await sb.files.chmod("plain", 0o755)
    assert await output(sb, ["./plain"]) == "from a script"
    exited = await sb.run("exit 124", timeout=60)
    assert (exited.exit_code, exited.timed_out, exited.signal) == (124, False, None)
    killed = await sb.run("kill -9 $$")
    assert (killed.exit_code, killed.signal, killed.oom_killed) == (137, 9, False)


async def test_an_unusable_cwd_is_an_error_that_names_it(sb):
    for cwd in ("/no/such/folder", "/etc/passwd", "/root"):
        for command in ("true", ["true"]):
            with pytest.raises(qsbx.InvalidOption, match=cwd):
                await sb.run(command, cwd=cwd)


async def test_check_raises_for_a_failure_or_a_timeout(sb):
    with pytest.raises(qsbx.CommandFailed, match=r"(?s)status 3.*why") as failed:
        await sb.run("echo out; echo why >&2; exit 3", check=True)
    assert failed.value.result.stdout == "out\n"
    with pytest.raises(qsbx.CommandFailed, match="timed out"):
        await sb.run("sleep 60", timeout=0.1, check=True)


async def test_a_pipeline_ends_quietly(sb):
    result = await sb.run("yes | head -1")
    assert (result.stdout, result.stderr, result.exit_code) == ("y\n", "", 0)


async def test_a_script_may_be_longer_than_one_argument(sb):
    script = f"cat <<'END' | wc -c\n{'x' * 500_000}\nEND\necho $0; cat"
    assert (await output(sb, script, stdin="input")).split() == ["500001", "/bin/bash", "input"]
    assert (await sb.run(["echo", "x" * 500_000])).exit_code == 126


@pytest.mark.slow
async def test_200_commands_at_once_each_get_their_own_output(sb):
    results = {}

    async def run(number):
        script = f"echo out {number}; read -r line; echo err $line >&2; exit {number}"
        results[number] = await sb.run(["sh", "-c", script], stdin=line(number))

    async def line(number):
        # No command can end before all have started.
        started.add(number)
        if len(started) == 200:
            all_started.set()
        await all_started.wait()
        yield f"{number}\n"

    started, all_started = set(), trio.Event()
    async with trio.open_nursery() as nursery:
        for number in range(200):
            nursery.start_soon(run, number)
    assert {n: (r.stdout, r.stderr, r.exit_code) for n, r in results.items()} == {
        n: (f"out {n}\n", f"err {n}\n", n) for n in range(200)
    }


async def test_commands_leave_no_descriptors_or_cgroups_in_the_agent(sb):
    count = """ls /proc/$(head -1 /sys/fs/cgroup/qsbx-agent/cgroup.procs)/fd | wc -l
               ls -d /sys/fs/cgroup/qsbx-work/*/ | wc -l"""

    async def exercise():
        await sb.run(["no-such-program"])
        await sb.run(["sleep", "9"], timeout=0.01)
        await (await sb.spawn(["true"], pty=True)).wait()
        with pytest.raises(qsbx.InvalidOption):
            await sb.run(["true"], cwd="/nowhere")
        async with sb.shell() as shell:
            await shell.run("exit")
            await shell.run("sleep 9", timeout=0.001)
            await shell.run("true")

    await exercise()
    before = [int(n) for n in (await output(sb, count, user="root")).split()]
    for _ in range(6):
        await exercise()
    after = [int(n) for n in (await output(sb, count, user="root")).split()]
    # The last shell may still be closing.
    assert after[0] <= before[0] + 3
    assert after[1] <= before[1] + 3


async def test_a_command_goes_on_across_sleep_and_wake(sb):
    data = noise(3 * MiB)

    async def source():
        for start in range(0, len(data), MiB):
            yield data[start : start + MiB]
            await sb.sleep()

    result = await sb.run("echo x >>runs; cat", stdin=source())
    assert sha256(result.stdout_bytes) == sha256(data)
    assert await sb.files.read_text("runs") == "x\n"


async def test_bad_arguments_are_refused_before_anything_runs(sb):
    for command in ([], None, b"true", 3, ["echo", 3], "a\0b", ["a\0b"], "x" * (2 * MiB)):
        with pytest.raises(qsbx.InvalidOption):
            await sb.run(command)
    for options in [
        {"env": {"A=B": "c"}},
        {"env": {"A": 1}},
        {"env": ["A"]},
        {"cwd": 3},
        {"user": ""},
        {"user": "nobody-at-all"},
        {"user": "agent:no-such-group"},
        {"timeout": 0},
        {"timeout": float("nan")},
        {"timeout": "soon"},
        {"max_output": 100},
        {"stdin": 3},
        {"on_stdout": "print"},
    ]:
        with pytest.raises(qsbx.InvalidOption):
            await sb.run("touch ran; echo ran", **options)
    assert not await sb.files.exists("ran")
