"""The provider under the real `tofu`, which is given no way to install from a registry."""

import base64
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import cli, homes

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
EXAMPLE = (ROOT / "examples/opentofu/main.tf").read_text()
HEAD = EXAMPLE.partition("\ndata ")[0]
KEY = "ssh-ed25519 " + base64.b64encode(b"\0\0\0\x0bssh-ed25519\0\0\0 " + bytes(32)).decode()


class Project:
    def __init__(self, user):
        self.user = user
        path = os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent)])
        self._tofu = shutil.which("tofu", path=path)
        assert self._tofu, "`make test-slow` installs tofu"
        user.env = {k: v for k, v in user.env.items() if not k.startswith(("TF_", "XDG_"))}
        mirror = Path(user.env["HOME"], ".terraform.d/plugins")
        settings = user.folder / "tofurc"
        settings.write_text(
            f'provider_installation {{\n filesystem_mirror {{\n path = "{mirror}"\n }}\n}}\n'
        )
        user.env |= {"TF_CLI_CONFIG_FILE": str(settings), "CHECKPOINT_DISABLE": "1"}
        user.run("tofu", "install")
        self.write("")
        self.tofu("init")

    def write(self, text):
        (self.user.folder / "main.tf").write_text(HEAD + text.removeprefix(HEAD))

    def tofu(self, verb, *args, status=0):
        done = self.user.attempt(verb, "-no-color", *args, command=[self._tofu])
        assert done.returncode == status, (done.stdout + done.stderr).decode()
        return done.stdout.decode() if status == 0 else " ".join(done.stderr.decode().split())

    def _changes(self, verb, *args):
        lines = map(json.loads, self.tofu(verb, "-json", *args).splitlines())
        changes = [line["change"] for line in lines if line["type"] == "planned_change"]
        return {each["resource"]["resource_name"]: each["action"] for each in changes}

    def plan(self):
        return self._changes("plan")

    def apply(self):
        return self._changes("apply", "-auto-approve")

    def info(self, name):
        return self.user.json("inspect", name)[0]

    def volumes(self):
        return [volume["name"] for volume in self.user.json("volume", "ls")]


@pytest.fixture
def project(cached_home):
    with cli.new_user() as user:
        yield Project(user)
        homes.keep_templates(user.home)


def test_the_example_is_applied_updated_replaced_repaired_and_destroyed(project):
    assert EXAMPLE in (ROOT / "docs/opentofu.md").read_text()
    user = project.user
    project.write(EXAMPLE)
    assert project.apply() == {"dev": "create", "work": "create"}
    assert project.plan() == {}
    first = project.info("dev")
    assert (first["memory"], first["allow"]) == (256 << 20, ["example.com:443"])
    user.run("exec", "-u", "root", "dev", "sh", "-c", "echo kept > /data/file; sync")

    policy = f'["B.test:443", "a.test"]\n idle = "Never"\n ssh_keys = ["{KEY}\\r\\n"]'
    text = EXAMPLE.replace('["example.com:443"]', policy).replace('"256M"', '"256 MiB"')
    project.write(text)
    assert project.apply() == {"dev": "update"}
    info = project.info("dev")
    assert (info["id"], info["expires_at"]) == (first["id"], first["expires_at"])
    assert (info["idle"], info["ssh_keys"]) == (None, [KEY])
    assert "b.test:443" in info["allow"]
    project.write(text := text.replace('"8h"', '"2d"'))
    assert project.apply() == {"dev": "update"}
    assert project.info("dev")["expires_at"] > first["expires_at"] + 86400
    assert project.plan() == {}

    user.run("update", "dev", "--allow", "other.test", "--idle", "90s", "--ttl", "never")
    assert project.apply() == {"dev": "update"}
    repaired = project.info("dev")
    assert (repaired["allow"], repaired["idle"]) == (info["allow"], None)
    assert repaired["expires_at"] is not None

    project.write(text.replace("  ttl ", '  private_network = "team"\n  ttl '))
    assert project.apply() == {"dev": "replace"}
    assert project.info("dev")["private_network"] == "team"
    user.run("rm", "dev")
    assert project.apply() == {"dev": "create"}
    assert user.run("exec", "dev", "cat", "/data/file") == "kept\n"

    project.tofu("destroy", "-auto-approve")
    assert (user.json("ls"), project.volumes()) == ([], ["work"])


def test_what_exists_is_imported_and_a_volume_goes_if_so_declared(project):
    user = project.user
    user.run("volume", "create", "old", "--size", "64M")
    user.run("create", "box", "--memory", "256M", "--allow", "a.test", "-v", "old:/old:ro")
    text = """
        resource "qsbx_volume" "old" {
          name = "old"
        }
        resource "qsbx_sandbox" "box" {
          allow   = ["a.test"]
          volumes = { "/old" = "${qsbx_volume.old.id}:ro" }
        }
    """
    project.write(text)
    assert "tofu import qsbx_volume" in project.tofu("apply", "-auto-approve", status=1)
    assert "no volume named" in project.tofu("import", "qsbx_volume.old", "nope", status=1)
    project.tofu("import", "qsbx_volume.old", "old")
    project.tofu("import", "qsbx_sandbox.box", "box")
    assert project.plan() == {}

    project.write(text.replace('name = "old"', 'name = "old"\n size = "128M"'))
    assert "is kept, and its size cannot change" in project.tofu("plan", status=1)
    project.write(text.replace('name = "old"', 'name = "old"\n keep = false'))
    assert project.apply() == {"old": "update"}
    project.write(text.replace('name = "old"', 'name = "old"\n keep = false\n size = "128M"'))
    assert project.plan() == {"old": "replace", "box": "replace"}
    project.tofu("destroy", "-auto-approve")
    assert (user.json("ls"), project.volumes()) == ([], [])


def test_faults_are_named_and_leave_nothing(project):
    project.write("""
        resource "qsbx_sandbox" "bad" {
          memory    = 512
          ttl       = "soon"
          user_data = "packages: [git]"
          ssh_keys  = ["id.pub"]
          volumes   = { "data" = "work" }
        }
    """)
    said = project.tofu("validate", status=1)
    for fault in ("not a size", "not a duration", "#cloud-config", "not an SSH", "not absolute"):
        assert fault in said

    project.write('data "qsbx_image" "x" {\n name = "nope"\n}\n')
    assert "no image named 'nope'" in project.tofu("plan", status=1)

    project.write("""
        resource "qsbx_sandbox" "bridged" {
          memory = "256M"
          bridge = "unlisted0"
        }
        resource "qsbx_sandbox" "provisioned" {
          memory    = "256M"
          user_data = "#!/bin/sh\\ntrue"
        }
    """)
    said = project.tofu("apply", "-auto-approve", status=1)
    assert "unlisted0" in said
    assert "cloud-init" in said
    assert project.user.json("ls") == []


def test_a_server_is_reached_with_a_token_and_its_absence_is_not_taken_for_a_delete(project):
    user = project.user
    (user.folder / "token").write_text(user.run("token", "create"))
    with user.started("serve", "--listen", "ws://127.0.0.1:0") as server:
        url = server.stdout.readline().split()[-1].decode()
        project.write(f"""
            provider "qsbx" {{
              host       = "{url}"
              token_file = "token"
            }}
            resource "qsbx_volume" "far" {{
              name = "far"
              size = "64M"
            }}
        """)
        assert project.apply() == {"far": "create"}
        assert project.volumes() == ["far"]
    assert f"cannot reach {url}" in project.tofu("plan", status=1)
