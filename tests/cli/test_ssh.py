"""The SSH gateway, with OpenSSH's own programs."""

import json
import os
import shlex
import socket
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from qsbx.cli import ssh_files
from tests.support.cli import new_user, until

ODD = 'it\'s "odd"\n$HOME `x` \\ é'


def tool(user, name="ssh", config=None):
    """OpenSSH finds ~/.ssh through /etc/passwd, never $HOME, so it is told where this user's is."""
    return [name, "-F", str(config or user.dot_ssh / "config")]


def ssh(user, *args, **options):
    return user.attempt(*args, command=tool(user), **options)


@pytest.fixture(scope="module")
def owner(cached_home):
    """Someone with the sandbox `Web`, and SSH set up."""
    with new_user() as user:
        settings = ("-e", f"ODD={ODD}", "-e", "key=k", "-w", "/srv/app", "--secret", "KEY@a.test")
        user.run("create", "Web", *settings, "--allow", "a.test", KEY="the real key")
        user.run("ssh-config")
        yield user


def test_a_first_connection_wakes_it_asks_nothing_and_passes_stdin_and_the_status(owner):
    owner.run("sleep", "Web")
    data = os.urandom(300_000)
    done = ssh(owner, "agent@Web.qsbx", "cat; echo said >&2; exit 5", stdin=data)
    assert (done.returncode, done.stderr, done.stdout) == (5, b"said\n", data)
    entries = owner.run("audit", "Web", "--type", "spawn")
    assert "ssh-gateway" in entries


@pytest.mark.slow
def test_the_log_of_a_connection_names_the_user_and_the_key(owner):
    ssh(owner, "Web.qsbx", "true")
    done = owner.attempt("logs", "Web", owner.run("jobs", "-q", "Web").split()[-1])
    assert (done.stdout, done.stderr[:28]) == (b"", b"Accepted publickey for agent")


@pytest.mark.slow
def test_a_session_has_the_variables_and_workdir_that_exec_has(owner):
    show = "env -0; printf 'cwd=%s' \"$(pwd)\""
    over_ssh, direct = (
        dict(item.split("=", 1) for item in text.split("\0"))
        for text in (
            owner.run("Web.qsbx", show, command=tool(owner)),
            owner.run("exec", "Web", show),
        )
    )
    assert (direct["ODD"], direct["cwd"], direct["KEY"][:12]) == (ODD, "/srv/app", "qsbx_secret_")
    assert direct["key"] == "k"
    del direct["SHLVL"]
    assert {name: over_ssh.get(name) for name in direct} == direct
    assert not [name for name in over_ssh if name.startswith("QSBX")]


@pytest.mark.slow
def test_the_status_is_always_5_and_nothing_is_left_in_the_guest(owner):
    with ThreadPoolExecutor(3) as pool:
        ended = list(pool.map(lambda _: ssh(owner, "Web.qsbx", "exit 5"), range(21)))
    assert [(done.returncode, done.stderr) for done in ended] == [(5, b"")] * 21
    until(lambda: all(job["exit"] for job in owner.json("jobs", "Web")))
    left = "ls /run | grep qsbx-ssh; pgrep sshd; grep -i ':0016 ' /proc/net/tcp*; true"
    assert owner.run("exec", "Web", left) == ""


@pytest.mark.slow
def test_scp_sftp_and_rsync_carry_a_tree_there_and_back(owner):
    tree = owner.folder / "tree"
    (tree / "a folder").mkdir(parents=True)
    (tree / "a folder" / "data").write_bytes(data := os.urandom(2_000_000))
    owner.run("-r", "tree", "Web.qsbx:by-scp", command=tool(owner, "scp"))
    owner.run("-O", "-r", "Web.qsbx:/srv/app/by-scp", "scp", command=tool(owner, "scp"))
    batch = b"put -r tree by-sftp\nget -r by-sftp sftp\n"
    owner.run("-b", "-", "Web.qsbx", command=tool(owner, "sftp"), stdin=batch)
    rsync = ["rsync", "-a", "-e", shlex.join(tool(owner))]
    owner.run("tree/", "agent@Web.qsbx:by-rsync", command=rsync)
    owner.run("agent@Web.qsbx:by-rsync/", "rsync", command=rsync)
    for way in ("scp", "sftp", "rsync"):
        assert (owner.folder / way / "a folder" / "data").read_bytes() == data
    assert owner.run("exec", "Web", "ls").split() == ["by-rsync", "by-scp", "by-sftp"]


@pytest.mark.slow
def test_a_forwarded_port_reaches_a_server_that_an_earlier_session_left_running(owner):
    serve = "echo hello >/tmp/page; nohup python3 -m http.server -d /tmp 8000 >/dev/null 2>&1 &"
    wait = "until curl -s localhost:8000 >/dev/null; do sleep 0.2; done"
    assert ssh(owner, "Web.qsbx", f"{serve} {wait}").returncode == 0
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    forward = ("-L", f"127.0.0.1:{port}:localhost:8000", "-o", "ExitOnForwardFailure=yes")
    with owner.started(*forward, "Web.qsbx", "echo up; cat", command=tool(owner)) as session:
        assert session.stdout.readline() == b"up\n"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port}/page") as page:
            assert page.read() == b"hello\n"


@pytest.mark.slow
def test_a_terminal_is_resized_and_a_quiet_one_lets_it_sleep_and_carries_on(owner):
    with owner.terminal("Web.qsbx", command=tool(owner)) as terminal:
        terminal.expect("agent@Web:")
        terminal.type("kept=7; stty size; pwd\n")
        terminal.expect("30 100\r\n/srv/app")
        terminal.resize(41, 133)
        terminal.type("until [ \"$(stty size)\" = '41 133' ]; do sleep 0.1; done; echo $((6*7))\n")
        terminal.expect("42\r\n")
        owner.run("update", "Web", "--idle", "2s")
        until(lambda: owner.state("Web") == "asleep")
        owner.run("update", "Web", "--idle", "5m")
        terminal.type("exit $kept\n")
        assert terminal.process.wait(60) == 7


@pytest.mark.slow
def test_a_fork_and_a_name_used_again_raise_no_alarm_and_a_wrong_key_is_refused(owner):
    def host_key(name):
        done = ssh(owner, f"{name}.qsbx", "cat /etc/ssh/ssh_host_ed25519_key.pub")
        assert (done.returncode, done.stderr) == (0, b"")
        return done.stdout.split()[1]

    keys = [host_key("Web")]
    owner.run("fork", "Web", "twin")
    keys.append(host_key("twin"))
    owner.run("rm", "twin")
    owner.run("create", "twin")
    with ThreadPoolExecutor(3) as pool:  # Each finds that it has no key yet.
        keys += set(pool.map(host_key, ["twin"] * 3))
    assert len(set(keys)) == len(keys) == 3

    misled = owner.folder / "misled"
    misled.write_text(owner.run("ssh-config", "--print").replace("'%n'", "twin.qsbx"))
    done = owner.attempt("Web.qsbx", "true", command=tool(owner, config=misled))
    assert (done.returncode, b"Host key verification failed" in done.stderr) == (255, True)
    owner.run("rm", "twin")


@pytest.mark.slow
def test_an_extra_key_works_only_while_it_is_listed(owner):
    key, config = owner.folder / "friend", owner.folder / "friend.config"
    subprocess.run(["ssh-keygen", "-q", "-t", "ecdsa", "-N", "", "-f", key], check=True)
    lines = owner.run("ssh-config", "--print").splitlines()
    config.write_text("\n".join(line for line in lines if "IdentityFile" not in line))

    def admitted():
        done = owner.attempt("-i", key, "Web.qsbx", "true", command=tool(owner, config=config))
        assert done.returncode == 0 or b"Permission denied (publickey)" in done.stderr
        return done.returncode == 0

    planted = "mkdir -p ~/.ssh; cat >~/.ssh/authorized_keys"
    owner.run("exec", "Web", planted, stdin=key.with_suffix(".pub").read_bytes())
    assert not admitted()
    owner.run("update", "Web", "--ssh-key", "friend.pub")
    assert admitted()
    owner.run("update", "Web", "--clear", "ssh-key")
    assert not admitted()


@pytest.mark.slow
def test_root_and_a_user_with_no_password_get_their_own_homes(owner):
    owner.run("exec", "-u", "root", "Web", "useradd", "-m", "carol")
    for name, home in (("root", "/root"), ("carol", "/home/carol")):
        done = ssh(owner, f"{name}@Web.qsbx", "echo $USER $HOME ${PATH##*:}")
        assert done.stdout.decode().split() == [name, home, f"{home}/.local/bin"]
    assert b"its own is agent@Web.qsbx" in ssh(owner, "dave@Web.qsbx", "true").stderr


@pytest.mark.slow
def test_a_path_of_the_sandboxs_own_reaches_commands_and_terminals_after_a_wake(owner):
    owner.run("create", "own", "-e", "PATH=/opt/app/bin:/usr/bin", "-e", "HOME=/tmp")
    owner.run("sleep", "own")
    expected, show = "/opt/app/bin:/usr/bin /tmp /workspace", "echo $PATH $HOME $PWD"
    assert ssh(owner, "own.qsbx", show).stdout.decode() == f"{expected}\n"
    with owner.terminal("own.qsbx", command=tool(owner)) as terminal:
        terminal.type(f"{show}\n")
        terminal.expect(expected)
    owner.run("rm", "own")


@pytest.mark.slow
def test_it_works_through_a_server_with_a_token_for_one_sandbox(user, newcomer):
    with user.started("serve", "--listen", "ws://127.0.0.1:0") as server:
        url = server.stdout.readline().split()[-1].decode()
        user.run("create", "far")
        (newcomer.folder / "token").write_text(user.run("token", "create", "--sandbox", "far"))
        newcomer.run("--host", url, "--token-file", "token", "ssh-config")
        done = ssh(newcomer, "far.qsbx", "hostname; exit 5")
        assert (done.returncode, done.stdout) == (5, b"far\n")
        assert not newcomer.home.exists()

        user.run("exec", "-u", "root", "far", "rm", "/usr/sbin/sshd")
        assert b"install openssh-server" in ssh(newcomer, "far.qsbx", "true").stderr
        assert b"no sandbox with the name or id 'near'" in ssh(newcomer, "near.qsbx", "true").stderr
    assert json.loads(user.run("ls", "--json"))[0]["state"] == "asleep"


def test_the_users_config_gains_one_line_and_loses_it_again(newcomer):
    newcomer.dot_ssh.mkdir()
    real, config = newcomer.folder / "dotfile", newcomer.dot_ssh / "config"
    real.write_bytes(before := b"User me\r\n\r\nHost *\n  ForwardAgent yes # \xff")
    real.chmod(0o640)
    config.symlink_to(real)
    newcomer.run("ssh-config")
    key = (newcomer.dot_ssh / "qsbx" / "id_ed25519").read_bytes()
    newcomer.run("ssh-config")
    assert real.read_bytes().partition(b"\n")[2] == before
    assert (config.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)
    assert (newcomer.dot_ssh / "qsbx" / "id_ed25519").read_bytes() == key

    def settings(host):
        return newcomer.run("-G", host, command=tool(newcomer)).splitlines()

    assert {"user agent", "forwardagent no"} <= set(settings("web.qsbx"))
    assert {"user me", "forwardagent yes"} <= set(settings("example.test"))
    newcomer.run("ssh-config", "--remove")
    assert real.read_bytes() == before


def test_pins_are_replaced_and_bounded(tmp_path):
    (tmp_path / "known_hosts").write_text("".join(f"n{n}.qsbx old\n" for n in range(2000)))
    ssh_files.pin(tmp_path, "N1500.qsbx", "new")
    lines = (tmp_path / "known_hosts").read_text().splitlines()
    assert len(lines) == 1000
    assert [line for line in lines if line.startswith("n1500.")] == ["n1500.qsbx new"]
