"""`qsbx df`, `rm --all`, `wait` and `ssh`, as someone with a server in a sandbox uses them."""

import subprocess

import pytest


@pytest.mark.slow
def test_a_server_is_started_waited_for_reached_measured_and_cleared(user):
    user.run("create", "web", "--entrypoint-command", "python3 -m http.server 8000")
    user.run("create", "broken", "--entrypoint-command", "echo no such table; exit 4")
    user.run("wait", "web", "8000", "--timeout", "never")
    failed = user.attempt("wait", "broken", "8000", "--timeout", "never")
    assert failed.returncode and b"status 4" in failed.stderr and b"no such table" in failed.stderr
    assert b"has no HEALTHCHECK" in user.attempt("health", "web").stderr

    done = user.attempt("ssh", "web", "-T", "id -un; pwd; cat; exit 5", stdin=b"in")
    assert (done.returncode, done.stdout) == (5, b"agent\n/workspace\nin")
    assert not (user.dot_ssh / "config").exists()

    user.run("sleep", "web", "broken")
    listed = user.json("df")
    things = {(each["kind"], each["name"]): each for each in listed}
    image, web = things["image", "base"], things["sandbox", "web"]
    assert 0 < web["own"] <= web["counted"] < image["counted"] < web["size"]
    du = int(subprocess.check_output(["du", "-sB1", user.home]).split()[0])
    assert abs(du - sum(each["counted"] for each in listed)) < 4 << 20  # The folders.
    assert ["sandbox", "2"] in [line.split()[:2] for line in user.run("df").splitlines()]
    assert "web" in user.run("df", "-v")

    assert user.attempt("rm", "--all", "web").returncode == 2
    assert sorted(user.run("rm", "--all").split()) == ["broken", "web"]
    assert (user.json("ls"), user.run("rm", "--all")) == ([], "")
