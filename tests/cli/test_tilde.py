"""`~` in a path of the guest."""

import pytest


@pytest.mark.slow
def test_cp_and_exec_read_it_as_the_users_home(user):
    user.run("create", "web")
    (user.folder / "notes").write_text("text")
    user.run("cp", "notes", "web:~")
    user.run("cp", "-u", "root", "notes", "web:~/deep/copy")
    user.run("cp", "notes", "web:~lock")
    assert user.run("exec", "web", "ls -A; sudo cat ~/notes /root/deep/copy") == "~lock\ntexttext"
    user.run("cp", "web:~/notes", "back")
    assert (user.folder / "back").read_text() == "text"
    assert user.run("exec", "-w", "~", "web", "pwd") == "/home/agent\n"
    assert user.run("exec", "-w", "~/", "-e", "HOME=/tmp", "web", "pwd") == "/tmp\n"
    assert user.run("shell", "-u", "root", "-w", "~/deep", "web", stdin=b"pwd") == "/root/deep\n"
    done = user.attempt("exec", "-w", "~", "-e", "HOME=", "web", "pwd")
    assert done.returncode == 125 and b"give an absolute path" in done.stderr


@pytest.mark.slow
def test_a_new_sandboxs_workdir_can_start_with_it(user):
    assert user.run("run", "-w", "~/new", "pwd") == "/home/agent/new\n"
    assert user.json("create", "web", "-u", "root", "-w", "~")["workdir"] == "/root"
    (fork,) = user.json("fork", "-u", "agent", "-w", "~/a", "web")
    assert fork["workdir"] == "/home/agent/a"
    assert len(user.json("ls")) == 2
