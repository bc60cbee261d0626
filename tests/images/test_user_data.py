"""Real cloud-init, in the full image."""

import hashlib
import subprocess

import pytest

import qsbx
from tests.support import cli, servers
from tests.support.guests import output
from tests.support.network import pinned

EMBEDDED = pytest.mark.parametrize("host", ["embedded"], indirect=True)
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200), pytest.mark.usefixtures("full")]

DOCKER_HOST = """\
#cloud-config
package_update: true
packages: [docker.io, build-essential, python3-pip]
runcmd:
  - systemctl enable --now docker
  - usermod -aG docker agent
"""


def make_mirror(folder):
    """Offer a build-essential that is newer than the image's."""
    control = "Package: build-essential\nVersion: 99\nArchitecture: all\nMaintainer: me\n"
    control += "Description: newer\n"
    (folder / "tree/DEBIAN").mkdir(parents=True)
    (folder / "tree/DEBIAN/control").write_text(control)
    subprocess.run(["dpkg-deb", "-b", "tree", "new.deb"], cwd=folder, check=True)
    data = (folder / "new.deb").read_bytes()
    where = f"Filename: new.deb\nSize: {len(data)}\nSHA256: {hashlib.sha256(data).hexdigest()}\n"
    (folder / "Packages").write_text(control + where)


async def test_packages_come_from_an_allowed_mirror_with_progress(host, tmp_path, seen):
    make_mirror(tmp_path)
    (saved := tmp_path / "user-data.yaml").write_text(DOCKER_HOST, "utf-8-sig", newline="\r\n")
    with servers.web(folder=tmp_path) as mirror:
        async with await host.create(image="full", user="root") as sb:
            source = f"deb [trusted=yes] http://a.test:{mirror.port}/ ./\n"
            await sb.files.write("/etc/apt/sources.list", source)
            await output(sb, "gpasswd -d agent docker; systemctl disable docker")
            await sb.checkpoint("mirrored")
        sb = await host.create(
            checkpoint="mirrored", user="agent", user_data=saved, **pinned("a.test")
        )
    assert await output(sb, "dpkg-query -Wf '${Version}' build-essential") == "99"
    assert await output(sb, "systemctl is-enabled docker; docker ps -q") == "enabled"
    steps = [event.step for event in seen.of(qsbx.Progress) if event.sandbox == sb.id]
    assert steps[0] == "read the user data"
    assert "Setting up build-essential (99) ..." in steps


@EMBEDDED
async def test_a_script_runs_once_for_all_forks_checkpoints_and_reboots(host, home, seen):
    script = "#!/bin/sh\r\necho hunter2 $A; echo $(id -un) $A >>/ran\r\n"
    sb = await host.create(image="full", name="box", user_data=script, env={"A": "b"})
    assert await output(sb, "cat /ran; hostname; getent passwd debian || true") == "root b\nbox"
    for child in (*await sb.fork(), await host.create(checkpoint=await sb.checkpoint())):
        async with child:
            assert await output(child, "cat /ran") == "root b"
    await sb.reboot()
    assert await output(sb, "cat /ran") == "root b"
    assert "hunter2" not in repr(seen)
    assert seen.of(qsbx.Lookup) == seen.of(qsbx.ConnectionEvent) == []


@pytest.mark.parametrize(
    ("text", "message", "log"),
    [
        ("runcmd: ['ls /not-there', 'true']", "run commands", "cannot access '/not-there'"),
        ("runcmd: [unclosed", "is not valid", "line 2"),
        ("runcmds: ['true']", "unknown key", "runcmds"),
        ("packages: [cowsay]", "install packages", "Could not resolve"),
    ],
    ids=["command", "yaml", "key", "package"],
)
@EMBEDDED
async def test_a_failure_is_raised_with_its_log_and_leaves_no_sandbox(host, text, message, log):
    with pytest.raises(qsbx.BootError, match=f"provisioning failed: .*{message}") as failed:
        await host.create(image="full", user_data=f"#cloud-config\n{text}\n")
    assert log in failed.value.console
    assert await host.list() == []


def test_the_cli_takes_a_file_and_shows_progress(home, tmp_path):
    (tmp_path / "data.yaml").write_text(
        "#cloud-config\n"
        "users: [default, {name: other, shell: /bin/sh}]\n"
        "write_files: [{path: /note, content: written, permissions: 0644}]\n"
    )
    flags = ["--image", "full", "--user-data", tmp_path / "data.yaml"]
    done = cli.qsbx("run", *flags, "cat /note; sudo -u other id -un")
    assert done.stdout == b"writtenother\n", done.stderr
    assert b"Provisioning" in done.stderr
