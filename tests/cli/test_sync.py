"""`qsbx sync` and `qsbx run --sync`."""

import signal

import pytest

from tests.support.cli import until
from tests.support.folders import fill, texts


@pytest.mark.slow
def test_run_starts_in_the_folder_and_brings_its_changes_home(user):
    project = fill(user.folder / "my:project", {"a": "1", "skipped": ""})
    script = "ls; printf 2 >a; ln -s / root; exit 3"
    flags = ("--sync", "my:project:project", "--write-back", "--exclude", "skipped")
    done = user.attempt("run", *flags, "--", script)
    assert (done.returncode, done.stdout, texts(project)) == (3, b"a\n", {"a": "2", "skipped": ""})
    assert b"'root': it stays in the guest" in done.stderr
    assert user.attempt("run", *flags, "--", "ln -s / root").returncode == 125


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["run", "--sync", "project", "true"], "is not LOCAL:PATH"),
        (["run", "--sync", "nothing:project", "true"], "is not a local folder"),
        (["run", "--write-back", "true"], "go with --sync"),
        (["sync", ".", "project"], "is not SANDBOX:PATH"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(newcomer, args, cause):
    assert cause in newcomer.attempt(*args).stderr.decode()


@pytest.mark.slow
def test_sync_goes_on_until_it_is_interrupted_or_the_sandbox_goes(user):
    project = fill(user.folder / "project", {"a": "1"})
    user.run("create", "web")
    with user.started("sync", "--write-back", "project", "web:~/project") as process:
        assert b"keeping" in process.stderr.readline()
        fill(project, {"a": "2"})
        until(lambda: user.run("exec", "web", "cat ~/project/a") == "2")
        user.run("exec", "web", "printf 3 >~/project/b")
        process.send_signal(signal.SIGINT)
        assert (process.wait(), texts(project)) == (0, {"a": "2", "b": "3"})
    fill(project, {"a": "ours"})
    user.run("exec", "web", "printf theirs >~/project/a")
    done = user.attempt("sync", "--once", "--write-back", "project", "web:~/project")
    assert b"'a': both sides changed it" in done.stderr
    assert sorted(texts(project).values()) == ["3", "ours", "theirs"]
    with user.started("sync", "project", "web:other") as process:
        assert b"keeping" in process.stderr.readline()
        user.run("rm", "web")
        assert process.wait() == 1 and b"destroyed" in process.stderr.read()
