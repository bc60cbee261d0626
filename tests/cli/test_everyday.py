"""The commands for sandboxes that stay, as one person uses them on one machine."""

import os
import signal
import urllib.request

import pytest

from tests.support.cli import new_user, until

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def owner(cached_home):
    """Someone with the sandbox `web`."""
    with new_user() as user:
        assert user.run("create", "web", "-l", "task=42", "-e", "A=sandbox") == "web\n"
        yield user


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return response.read()


def test_a_sandbox_runs_on_between_commands_and_exec_passes_everything(owner):
    header, row = owner.run("ls").splitlines()
    assert (header.split()[:2], row.split()[:2]) == (["NAME", "STATE"], ["web", "running"])
    data = os.urandom(300_000)
    script = "cat; echo $A $B $(id -un) $PWD >&2; exit 3"
    flags = ("-e", "B=command", "-u", "root", "-w", "/etc")
    done = owner.attempt("exec", *flags, "web", "sh", "-c", script, stdin=data)
    assert (done.returncode, done.stdout) == (3, data)
    assert done.stderr == b"sandbox command root /etc\n"


@slow
def test_lists_are_filtered_and_looking_wakes_nothing(owner):
    owner.run("sleep", "web")
    for flags, names in (
        ("-l task", "web\n"),
        ("-l task=42 --state ASLEEP", "web\n"),
        ("-l task=4", ""),
        ("--state running", ""),
    ):
        assert owner.run("ps", "-aq", *flags.split()) == names
    assert owner.json("ls")[0]["labels"] == {"task": "42"}
    assert owner.json("inspect", "--stats", "web")[0]["stats"]["stored"] > 0
    owner.run("logs", "--console", "web")
    owner.run("update", "web", "--ttl", "2h", "--idle", "never", "--allow", "a.test")
    (info,) = owner.json("inspect", "web")
    assert (info["state"], info["idle"], info["allow"]) == ("asleep", None, ["a.test"])
    owner.run("update", "web", "--ttl", "never", "--clear", "allow", "--clear", "ca-cert")
    (info,) = owner.json("inspect", "web")
    assert (info["expires_at"], info["allow"], info["labels"]) == (None, [], {"task": "42"})


@slow
@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("exec nobody true", 125, "no sandbox with the name or id 'nobody'"),
        ("exec web -u root id", 2, "options go first"),
        ("run", 2, "no command to run"),
        ("exec web no-such-program", 127, "command not found"),
        ("exec -d web no-such-program", 127, "command not found"),
        ("exec --timeout 1s web sleep 1000", 124, "timed out"),
        ("create web", 1, "web"),
        ("update web", 1, "nothing to change"),
        ("cp web:/no/such/file .", 1, "/no/such/file: No such file"),
        ("cp a b", 1, "SANDBOX:PATH"),
        ("restore web nothing", 1, "nothing"),
        ("forward web 99999", 1, "out of range"),
        ("logs web nothing", 1, "no process"),
        ("import /dev/null", 1, "not an intact"),
    ],
)
def test_a_mistake_is_named(owner, words, status, cause):
    done = owner.attempt(*words.split())
    assert (done.returncode, done.stdout) == (status, b"")
    assert cause in done.stderr.decode()


@slow
def test_cp_leaves_out_and_deletes_both_ways(owner, tmp_path):
    for name in ("top/kept", "top/a.log", "top/.git/x", "back/stray", "back/mine.log"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    owner.run("exec", "web", "sh", "-c", "mkdir mirror; touch mirror/stray mirror/theirs.log")
    flags = ["--exclude", "*.log", "--exclude", ".git", "--delete"]
    owner.run("cp", *flags, f"{tmp_path}/top/.", "web:mirror")
    owner.run("cp", *flags, "web:mirror/.", tmp_path / "back")
    owner.run("cp", "web:mirror", tmp_path / "whole")
    assert sorted(path.name for path in (tmp_path / "back").iterdir()) == ["kept", "mine.log"]
    assert sorted(path.name for path in (tmp_path / "whole").iterdir()) == ["kept", "theirs.log"]


@pytest.mark.slow
def test_cp_follows_dockers_rules(owner):
    (owner.folder / "tree" / "sub").mkdir(parents=True)
    (owner.folder / "tree" / "sub" / "a:b").write_text("text")
    owner.run("exec", "web", "mkdir", "-p", "cp/folder", "cp/contents")
    owner.run("cp", "tree", "web:cp/new")
    owner.run("cp", "tree/", "web:cp/folder")
    owner.run("cp", "tree/.", "web:/workspace/cp/contents")
    owner.run("cp", "./tree/sub/a:b", "web:cp")
    (out := owner.folder / "out").mkdir()
    owner.run("cp", "web:cp", "out")
    owner.run("cp", "web:cp/a:b", "out/renamed")
    assert {str(p.relative_to(out)): p.read_text() for p in out.rglob("*") if p.is_file()} == {
        **{f"cp/{way}sub/a:b": "text" for way in ("new/", "folder/tree/", "contents/")},
        "cp/a:b": "text",
        "renamed": "text",
    }


@slow
def test_a_job_is_listed_followed_and_killed(owner):
    script = "trap 'echo hup' HUP; seq 3; echo oops >&2; while :; do sleep 0.2; done"
    assert owner.run("exec", "-d", "--name", "job", "web", script) == "job\n"
    with owner.started("logs", "-f", "web") as follower:
        assert [follower.stdout.readline() for _ in range(3)] == [b"1\n", b"2\n", b"3\n"]
        assert follower.stderr.readline() == b"oops\n"
        owner.run("kill", "-s", "HUP", "web", "job")
        assert follower.stdout.readline() == b"hup\n"
        owner.run("kill", "web", "job")
        assert follower.wait(60) == 0
    assert owner.run("logs", "-n", "2", "web", "job") == "3\nhup\n"
    assert owner.json("jobs", "web")[-1]["exit"]["signal"] == 9


@slow
def test_a_shell_follows_its_terminal_sleeps_when_quiet_and_ends_despite_a_background_job(owner):
    with owner.terminal("shell", "web") as terminal:
        terminal.expect("agent@web:")
        assert terminal.is_raw()
        terminal.type("stty size; sleep infinity & sh -c 'echo $((6*7)); exec sleep 1000'\n")
        terminal.expect("30 100")
        terminal.expect("42\r\n")
        terminal.type("\x03")
        terminal.expect("agent@web:")
        terminal.resize(41, 133)
        terminal.type("until [ \"$(stty size)\" = '41 133' ]; do sleep 0.1; done; echo $((7*8))\n")
        terminal.expect("56\r\n")
        owner.run("update", "web", "--idle", "2s")
        until(lambda: owner.state("web") == "asleep")
        owner.run("update", "web", "--idle", "5m")
        terminal.type("exit 7\n")
        assert terminal.process.wait(60) == 7
        assert not terminal.is_raw()
    assert owner.run("shell", "web", stdin=b"echo $A\n") == "sandbox\n"


@slow
@pytest.mark.parametrize("flag", ["-i", "-t"])
def test_an_interrupted_exec_takes_its_command_with_it(owner, flag):
    with owner.started("exec", flag, "web", "echo up; exec sleep 4321") as process:
        assert process.stdout.readline().strip() == b"up"
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert owner.attempt("exec", "web", "pgrep", "-fx", "sleep 4321").returncode == 1


@slow
def test_a_port_is_forwarded_and_exposed_and_a_request_wakes_it(owner):
    owner.run("exec", "-d", "web", "echo hello >/tmp/page; python3 -m http.server -d /tmp 8000")
    owner.run("exec", "web", "until curl -s localhost:8000 >/dev/null; do sleep 0.2; done")
    with owner.started("forward", "web", ":8000") as forward:
        address = forward.stdout.readline().split()[0].decode()
        owner.run("sleep", "web")
        assert fetch(f"http://{address}/page") == b"hello\n"
        forward.send_signal(signal.SIGINT)
        assert forward.wait(60) == 0

    url = owner.run("expose", "web", "8000", "--ttl", "1h").strip().replace("/?", "/page?")
    assert url.startswith("http://127.")
    assert fetch(url) == b"hello\n"
    assert [each["port"] for each in owner.json("expose", "ls", "web")] == [8000]
    owner.run("expose", "rm", "web", owner.run("expose", "ls", "-q", "web").strip())
    assert owner.json("expose", "ls", "web") == []


@slow
def test_checkpoints_forks_and_exports_keep_what_was_there(owner, user):
    owner.run("exec", "web", "echo before >state")
    assert owner.run("checkpoint", "web", "ready") == "ready\n"
    owner.run("exec", "web", "echo after >state")
    assert owner.run("fork", "-n", "2", "web", "try") == "try-1\ntry-2\n"
    owner.run("restore", "web", "ready")
    assert owner.run("exec", "web", "cat", "state") == "before\n"
    owner.run("export", "try-2", "-o", archive := owner.folder / "try.tar.gz")
    assert owner.run("checkpoint", "ls", "-q") == "ready\n"
    owner.run("checkpoint", "rm", "ready")

    done = owner.attempt("rm", "try-1", "nobody", "try-2")
    assert (done.returncode, done.stdout) == (1, b"try-1\ntry-2\n")
    owner.run("rm", "-f", "try-1")
    assert user.run("import", "-", "moved", stdin=archive.read_bytes()) == "moved\n"
    assert user.run("exec", "moved", "cat", "state") == "after\n"
    assert user.json("checkpoint", "ls") == owner.json("checkpoint", "ls") == []


@slow
def test_each_state_is_reached_and_a_volume_outlives_its_sandbox(user):
    user.run("volume", "create", "data", "--size", "32M")
    (user.folder / "db.toml").write_text('name = "db"\n[volumes]\n"/data" = "data"\n')
    assert user.json("create", "-f", "db.toml")["persistent"]
    user.run("exec", "db", "echo kept >/data/file")
    for verb, state in (
        *(("pause", "paused"), ("wake", "running"), ("reboot", "running")),
        *(("stop", "stopped"), ("start", "running")),
    ):
        assert (user.run(verb, "db"), user.state("db")) == ("db\n", state)
    assert user.attempt("volume", "rm", "data").returncode == 1
    assert b"kept volume data" in user.attempt("rm", "db").stderr
    user.run("volume", "export", "data", "data.tar.gz")
    user.run("volume", "import", "data.tar.gz", "--name", "copy")
    user.run("volume", "rm", "data")
    assert user.run("volume", "ls", "-q") == "copy\n"
    assert user.run("run", "--rm", "-v", "copy:/d:ro", "cat", "/d/file") == "kept\n"
