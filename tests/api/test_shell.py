"""`Sandbox.shell`."""

import pytest
import trio

import qsbx
from tests.support.commands import THREE_CHILDREN, living
from tests.support.processes import eventually

SET_UP = """
cd /tmp; plain='a b'; export EXPORTED=$'1\\n2'; declare -A map=([k]=v); unset LOGNAME
greet() { echo hi; }; alias there='echo there'; umask 027; shopt -s extglob
"""
SHOW = 'echo $PWD "$plain" $(printenv EXPORTED) ${map[k]} ${LOGNAME-no} $(greet) "$(umask)"; there'
SHOWN = "/tmp a b 1 2 v no hi 0027\nthere\n"


async def test_state_lasts_and_streams_and_status_are_separate(sb):
    async with sb.shell() as shell:
        await shell.run(SET_UP, check=True)
        assert (await shell.run(SHOW)).stdout == SHOWN
        result = await shell.run("printf out; printf err >&2; (exit 3)")
        assert (result.stdout, result.stderr, result.exit_code) == ("out", "err", 3)
        assert (await shell.run("echo $?")).stdout == "3\n"
        merged = await shell.run("echo a; echo b >&2; echo c", merge_stderr=True)
        assert (merged.stdout, merged.stderr) == ("a\nb\nc\n", "")


async def test_a_shell_takes_options_and_shares_nothing_with_another(sb):
    await sb.run("echo PROFILE=read >>/root/.profile", user="root", check=True)
    options = {"env": {"A": "a"}, "cwd": "/etc", "user": "root", "login": True}
    async with sb.shell(**options) as one, sb.shell() as other:
        await one.run("B=b")
        script = "echo $USER $PWD $A $B $PROFILE"
        assert (await one.run(script)).stdout == "root /etc a b read\n"
        assert (await other.run(script)).stdout == "agent /workspace\n"


@pytest.mark.parametrize(
    "typed",
    [
        pytest.param(
            [
                ("set -e; false; echo unreachable", 1, ""),
                ("set +e", 0, ""),
                ("exec true", 0, ""),
                ("exit", 0, ""),
                ("echo bye; exit 9", 9, "bye\n"),
                ("kill -9 $$", 137, ""),
                ("echo ${missing?}", 127, ""),
                ("set -n", 0, ""),
                ("set -t", 0, ""),
            ],
            id="what ends it",
        ),
        pytest.param(
            [
                ("cat <<END\ntext\nEND", 0, "text\n"),
                ("cat <<END\nunfinished", 0, "unfinished\n"),
                ("echo 'unclosed", 2, ""),
                ("if true; then", 2, ""),
                ("echo $(", 2, ""),
                ("echo a \\", 0, "a \\\n"),
                ("", 0, ""),
                ("# only a comment", 0, ""),
                ("echo '!!' 😀", 0, "!! 😀\n"),
                (f": {'x' * 300_000}", 0, ""),
            ],
            id="odd syntax",
        ),
        pytest.param(
            [
                ("cat; read -r line", 1, ""),
                ("break", 0, ""),
                ("continue", 0, ""),
                ("return", 2, ""),
                ("exec >/dev/null 2>&1 <&-", 0, ""),
                ("exec 250<&- 251>&- 3>/dev/null 10>/dev/null 11>/dev/null", 0, ""),
                ("IFS=$'0\\n'; TMOUT=1; PROMPT_COMMAND=exit", 0, ""),
                ("unset IFS; read() { :; }; printf() { :; }; eval() { :; }", 0, ""),
                ("set -uCxv", 0, ""),
                ("set +uCxv; trap 'echo trapped' ERR; false", 1, "trapped\n"),
                ("trap - ERR EXIT; set -a", 0, ""),
                ("unset -f $(compgen -A function | grep -v greet)", 1, ""),
                ("unset $(compgen -v _)", 1, ""),
                ("sudo rm -rf /dev/.qsbx/shells/*", 0, ""),
            ],
            id="what could confuse its driver",
        ),
    ],
)
async def test_a_shell_survives_anything_typed_into_it(sb, typed):
    async with sb.shell() as shell:
        await shell.run(SET_UP, check=True)
        for command, status, stdout in typed:
            result = await shell.run(command, timeout=20)
            assert (result.exit_code, result.stdout) == (status, stdout), command[:80]
            assert (await shell.run(SHOW, timeout=20)).stdout == SHOWN, command[:80]


async def test_changes_made_before_an_exit_are_kept(sb):
    async with sb.shell() as shell:
        await shell.run("shopt -s extglob")
        await shell.run("f() { case $1 in +(a)) echo match;; esac; }; A=1; cd /etc; cd /usr; exit")
        assert (await shell.run("echo $A $PWD $OLDPWD; f aa")).stdout == "1 /usr /etc\nmatch\n"


async def test_a_shell_outlives_its_directory(sb):
    async with sb.shell() as shell:
        await shell.run("A=1; mkdir gone; cd gone; rmdir ../gone; exit")
        assert (await shell.run("echo $A $PWD; pwd -P")).stdout == "1 /\n/\n"


async def test_a_long_git_log_does_not_wait_for_a_pager(sb):
    history = "".join(
        f"commit refs/heads/main\ncommitter a <a@b> {n} +0000\ndata 1\nx\n" for n in range(500)
    )
    await sb.run("git init -qb main . && git fast-import --quiet", stdin=history, check=True)
    async with sb.shell() as shell:
        assert (await shell.run("git log", check=True)).stdout.count("Author:") == 500


async def test_a_timeout_ends_the_command_and_spares_the_state_and_earlier_jobs(sb):
    async with sb.shell() as shell:
        await shell.run(SET_UP)
        job = int((await shell.run("sleep 300 & echo $!")).stdout)
        result = await shell.run(THREE_CHILDREN, timeout=3)
        assert (result.timed_out, len(result.stdout.split())) == (True, 3)
        assert await living(sb, [*result.stdout.split(), job]) == [job]
        assert (await shell.run("while :; do :; done", timeout=0.5)).timed_out
        assert (await shell.run(SHOW)).stdout == SHOWN


async def test_cancellation_at_any_moment_leaves_the_shell_usable(sb):
    async with sb.shell() as shell:
        await shell.run(SET_UP)
        for step in range(12):
            with trio.move_on_after(step * 0.01):
                await shell.run("sleep 777" if step % 2 else "true")
            assert (await shell.run(SHOW)).stdout == SHOWN
    assert (await sb.run(["pgrep", "sleep"])).stdout == ""


async def test_a_background_job_does_not_write_into_later_commands(sb):
    async with sb.shell() as shell:
        await shell.run("(until [ -e go ]; do sleep 0.05; done; seq 100000 && touch done) &")
        assert (await shell.run("touch go; wait; ls done")).stdout == "done\n"


async def test_overlapping_calls_take_turns(sb):
    async with sb.shell() as shell:
        async with trio.open_nursery() as nursery:
            for _ in range(10):
                nursery.start_soon(shell.run, "m=$n; sleep 0.01; n=$((m + 1))")
        assert (await shell.run("echo $n")).stdout == "10\n"


async def test_a_shell_lasts_across_sleep_and_a_kill_between_commands(sb):
    async with sb.shell() as shell:
        pid = int((await shell.run("A=1; echo $$")).stdout)
        await sb.sleep()
        assert (await shell.run("echo $A $$")).stdout == f"1 {pid}\n"
        await sb.run(f"kill -9 {pid}; while [ -e /proc/{pid} ]; do sleep 0.01; done", check=True)
        assert (await shell.run("echo $A")).stdout == "1\n"


async def test_closing_ends_bash_and_leaves_its_jobs(sb):
    async with sb.shell() as shell:
        bash, job = map(int, (await shell.run("sleep 300 & echo $$ $!")).stdout.split())

    async def only_the_job_is_left():
        folders = await sb.files.list("/dev/.qsbx/shells", user="root")
        return await living(sb, [bash, job]) == [job] and not folders

    await eventually(only_the_job_is_left)
    with pytest.raises(qsbx.StaleHandle):
        await shell.run("true")


async def test_bad_arguments_are_refused(sb):
    for options in ({"cwd": "/nowhere"}, {"user": "nobody-at-all"}, {"env": {"": "a"}}):
        with pytest.raises(qsbx.InvalidOption):
            async with sb.shell(**options):
                pass
    async with sb.shell() as shell:
        for command in (["true"], "a\0b"):
            with pytest.raises(qsbx.InvalidOption):
                await shell.run(command)
        with pytest.raises(qsbx.CommandFailed):
            await shell.run("false", check=True)
