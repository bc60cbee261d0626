"""Every call ends, whatever the guest does, and a guest that is stuck or changed lives on."""

import pytest
import trio

import qsbx
from qsbx._machine import supervision
from qsbx._qemu import launcher, qmp
from tests.support import guests, processes
from tests.support.guests import output
from tests.support.processes import eventually

RENAME_USER = "sed -i s/^agent:/dev:/ /etc/passwd"
READ_ONLY_ROOT = "echo u >/proc/sysrq-trigger; while touch /x; do sleep 0.1; done"
AUTHORITY = "openssl req -x509 -newkey ed25519 -keyout /dev/null -nodes -subj /CN=test"


@pytest.fixture
async def pem():
    done = await trio.run_process(AUTHORITY.split(), capture_stdout=True, capture_stderr=True)
    return done.stdout.decode()


async def witness(sb):
    """Start a process, and return a check that it is still there."""
    pid = (await sb.spawn("exec sleep infinity", user="root")).pid

    async def check():
        await sb.run(f"kill -0 {pid}", user="root", cwd="/", check=True)

    return check


async def reason(sb):
    info = await sb.info()
    assert info.state == "running"
    return info.reason


@pytest.mark.slow
async def test_a_timeout_ends_a_command_on_a_frozen_filesystem(sb):
    await sb.run("fsfreeze -f /", user="root", check=True)
    with trio.fail_after(120):
        result = await sb.run("echo before; echo hi >x", timeout=2)
    assert (result.timed_out, result.stdout) == (True, "before\n")
    await sb.run("fsfreeze -u /", user="root", check=True)


@pytest.mark.parametrize("how", ["run", "shell", "wait"])
@pytest.mark.slow
async def test_a_timeout_ends_a_command_that_has_stopped_the_agent(sb, monkeypatch, how):
    monkeypatch.setattr(supervision, "SILENCE_SECONDS", 3600)
    monkeypatch.setattr("qsbx._machine.timeouts.ALLOWANCE_SECONDS", 1)
    command = "sleep 1; pkill -STOP qsbx-agent; sleep 1000"
    with trio.fail_after(120):
        if how == "run":
            ended = await sb.run(command, user="root", timeout=4)
        elif how == "shell":
            async with sb.shell(user="root") as sh:
                ended = await sh.run(command, timeout=4)
        else:
            ended = await (await sb.spawn(command, user="root", timeout=4)).wait()
    assert (ended.timed_out, ended.exit_code) == (True, 137)


@pytest.mark.slow
async def test_time_asleep_and_a_slow_reader_do_not_count_against_a_timeout(sb, monkeypatch):
    monkeypatch.setattr("qsbx._machine.timeouts.ALLOWANCE_SECONDS", 0)
    job = await sb.spawn("read line", timeout=5)
    await sb.sleep()

    async def dawdle(data):
        if not heard:
            await trio.sleep(6)
        heard.append(data)

    heard = []
    await trio.sleep(6)
    await job.stdin.send_all(b"\n")
    assert (await job.wait()).ok
    result = await sb.run("echo one; sleep 0.5; echo two", timeout=5, on_stdout=dawdle)
    assert (result.ok, b"".join(heard)) == (True, b"one\ntwo\n")


async def test_a_file_call_on_a_frozen_filesystem_ends(sb, monkeypatch):
    await sb.run("fsfreeze -f /", user="root", check=True)
    monkeypatch.setattr("qsbx._machine.timeouts.CALL_SECONDS", 2)
    with pytest.raises(qsbx.OutcomeUnknown, match="frozen"):
        await sb.files.write("x", "hi")


@pytest.mark.slow
async def test_the_state_says_that_the_guest_does_not_answer_while_that_lasts(sb, monkeypatch):
    alive = await witness(sb)
    monkeypatch.setattr(supervision, "SILENCE_SECONDS", 2)
    await guests.stop_agent(sb, seconds=20)
    await sb.update(idle=4)
    assert await eventually(lambda: reason(sb)) == "the guest does not answer"
    monkeypatch.setattr(supervision, "SILENCE_SECONDS", 30)
    await sb.update(idle=None)
    await sb.checkpoint()  # Which stops the guest, and must not take it for lost.

    async def has_recovered():
        return not await reason(sb)

    await eventually(has_recovered)
    await alive()


@pytest.mark.parametrize(
    ("damage", "change", "told"),
    [
        (RENAME_USER, "disk", "its user"),
        (READ_ONLY_ROOT, "disk", "its disk"),
        (READ_ONLY_ROOT, "ca_certs", "its ca_certs"),
    ],
    ids=["renamed user", "disk", "ca_certs"],
)
@pytest.mark.slow
async def test_a_guest_that_cannot_take_a_setting_at_its_wake_lives(sb, pem, damage, change, told):
    alive = await witness(sb)
    await sb.run(damage, user="root", check=True)
    await sb.sleep()
    await sb.update(**{change: {"disk": "11G", "ca_certs": pem}[change]})
    await alive()
    assert told in await reason(sb)
    await (await sb.fork())[0].run("true", user="root", check=True)


async def test_a_setting_that_was_refused_is_offered_again_at_the_next_wake(sb):
    await sb.run(RENAME_USER, user="root", check=True)
    await sb.update(disk="11G")
    assert "its user" in await reason(sb)
    await sb.run("sed -i s/^dev:/agent:/ /etc/passwd", user="root", check=True)
    await sb.sleep()
    assert int(await output(sb, "df --output=size -BM / | tr -dc 0-9")) > 10500
    assert await reason(sb) == ""


@pytest.mark.parametrize("change", ["disk", "ca_certs"])
async def test_an_update_that_the_guest_refuses_changes_nothing(home, sb, pem, change):
    alive = await witness(sb)
    await sb.run(READ_ONLY_ROOT, user="root", check=True)
    before = guests.manifest(home, sb), await output(sb, "env | sort")
    with pytest.raises(qsbx.InvalidOption, match="Read-only"):
        await sb.update(labels={"a": "b"}, **{change: {"disk": "11G", "ca_certs": pem}[change]})
    assert (guests.manifest(home, sb), await output(sb, "env | sort")) == before
    await sb.sleep()
    await alive()


async def test_a_guest_cannot_veto_what_is_taken_from_it(host, pem):
    sb = await host.create(ca_certs=pem, allow=["example.test"])
    await sb.run(READ_ONLY_ROOT, user="root", check=True)
    await sb.update(ca_certs=[], allow=[])
    assert (await sb.info()).allow == ()


@pytest.mark.parametrize(
    "target",
    [
        (launcher.Process, "wait_started"),
        (launcher.Process, "wait"),
        (launcher, "launch"),
        (supervision, "watch"),
    ],
    ids=lambda target: target[1],
)
async def test_an_unexpected_exception_in_a_launch_ends_the_call(home, host, monkeypatch, target):
    def fail(*args, **kwargs):
        raise AttributeError("made to fail")

    async def fail_later(*args):
        fail()

    monkeypatch.setattr(*target, fail if target[1] == "launch" else fail_later)
    with trio.fail_after(60), pytest.raises((AttributeError, qsbx.Error), match="made to fail"):
        async with await host.create() as sb:
            await sb.run("sleep 1000")
    await eventually(lambda: not processes.vms_in(home))


async def test_a_failure_in_closing_the_monitor_holds_up_nobody(sb, monkeypatch, caplog):
    async def fail(self, real=qmp.Monitor.aclose):
        await real(self)
        raise AssertionError("made to fail")

    monkeypatch.setattr(qmp.Monitor, "aclose", fail)
    await sb.sleep()
    assert "made to fail" in caplog.text
