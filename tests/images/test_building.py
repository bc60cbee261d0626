import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import qsbx
import qsbx_images
from qsbx._images import catalogue, initrd, steps, tools
from tests.support import cli, homes

ROOT = Path(__file__).parents[2]


async def tasks_during(host, work):
    """Return the long tasks that `work` caused."""
    async with host.events() as events:
        await work()
        await host.gc()
        tasks = set()
        while getattr(event := await anext(events), "operation", None) != "gc":
            if isinstance(event, qsbx.Progress):
                tasks.add(event.task)
        return tasks


def test_a_builds_bar_moves_with_its_packages_though_apt_sets_some_up_early():
    log = ["I: running apt-get update", "I: extracting archives", "Setting up dash (1) ..."]
    log += ["I: installing remaining packages inside the chroot"]
    log += [f"Get:1 http://example.com trixie/main amd64 {name} amd64 1" for name in "ab"]
    log += ["Fetched 2 kB", "Unpacking a", "Setting up a", "Unpacking b", "Setting up b"]
    events = []
    with steps.following(None, events.append, "it", steps.OF_IMAGE) as report:
        for line in [*log, "I: creating tarball"]:
            report(line)
    installing = [(e.step[-1], round(e.fraction, 2)) for e in events if "installing pa" in e.step]
    assert installing[1:] == [("a", 0.65), ("a", 0.7), ("b", 0.75), ("b", 0.8)]
    assert events[-2].step == "step 5 of 5, packing the filesystem" and events[-1].done


async def test_an_image_and_its_template_are_made_once(host):
    assert await tasks_during(host, host.images.build) == set()
    assert await tasks_during(host, host.create) == set()


@pytest.mark.slow
async def test_a_change_to_the_agent_boots_a_template_and_builds_nothing(host, monkeypatch):
    changed = initrd.agent_part() + bytes(4) + initrd._cpio([(os.urandom(4).hex(), 0o40755, b"")])
    monkeypatch.setattr(initrd, "agent_part", lambda: changed)
    tasks = await tasks_during(host, host.create)
    assert tasks == {"Preparing a guest of this shape", "Preparing a template of base"}
    await host.gc(template_limit="0B")


def test_an_images_key_follows_its_packages_script_and_mirror(monkeypatch):
    recipe = qsbx_images.RECIPES["base"]
    keys = [catalogue._recipe_key(recipe), catalogue._recipe_key(recipe)]
    keys.append(catalogue._recipe_key(type(recipe)(**{**vars(recipe), "packages": ("bash",)})))
    monkeypatch.setenv("QSBX_DEBIAN_MIRROR", "http://mirror.test/debian")
    keys.append(catalogue._recipe_key(recipe))
    monkeypatch.setattr(qsbx_images, "read", lambda name: "true")
    keys.append(catalogue._recipe_key(recipe))
    assert keys[0] == keys[1]
    assert len(set(keys)) == 4


async def test_where_user_namespaces_are_denied_the_error_names_the_sudo_command(
    monkeypatch, scratch
):
    # What the real one does under Ubuntu's AppArmor policy.
    (scratch / "mmdebstrap").write_text("#!/bin/sh\necho 'E: unshare failed' >&2; exit 1\n")
    (scratch / "mmdebstrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{scratch}:{os.environ['PATH']}")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(qsbx.BuildError, match=r"sudo .* image export base - \| .* image import -"):
        await tools.require_builder("base")


async def test_a_failed_build_shows_the_builders_output_and_leaves_nothing(scratch, monkeypatch):
    monkeypatch.setenv("QSBX_DEBIAN_MIRROR", f"copy://{scratch}/no-mirror")
    with pytest.raises(qsbx.BuildError, match=r"mmdebstrap exited(.|\n)*no-mirror") as caught:
        async with qsbx.open_host(scratch / "home") as host:
            await host.images.build()
    assert str(log := scratch / "home/failed-build.log") in caught.value.hint
    assert "no-mirror" in log.read_text()
    assert list(scratch.glob("home/runtimes/*")) == homes.leftovers(scratch / "home") == []


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_build_survives_interruption_and_two_builders_build_once(scratch):
    home = scratch / "a b,c:d"
    build = [*cli.QSBX, "--home", home, "image", "build"]
    for signum in (signal.SIGINT, signal.SIGKILL):
        with subprocess.Popen(build, stderr=subprocess.PIPE) as interrupted:
            while b"Building the image base" not in (line := interrupted.stderr.readline()):
                assert line
            interrupted.send_signal(signum)
        assert list(home.glob("images/*")) == []

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(build, **pipes) as one, subprocess.Popen(build, **pipes) as two:
        results = [builder.communicate() for builder in (one, two)]
    assert (one.returncode, two.returncode) == (0, 0)
    assert results[0][0] == results[1][0]
    assert sum(b"waiting for its builder" in stderr for _, stderr in results) == 1
    assert cli.qsbx("--home", home, "run", "--", "sudo", "id", "-u").stdout == b"0\n"
    assert homes.leftovers(home) == []


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_outside_the_checkout_as_an_ordinary_user(cached_home, source):
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        # The system's Python, since another user may not be able to reach this one.
        subprocess.run(
            [sys.executable, "-m", "pip", "-q", "wheel", "--no-deps", "-w", folder, ROOT],
            check=True,
        )
        subprocess.run(
            ["/usr/bin/python3", "-m", "venv", "--without-pip", folder / "env"], check=True
        )
        wanted = next(folder.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
        pip = [sys.executable, "-m", "pip", "-q", "--python", folder / "env/bin/python"]
        subprocess.run([*pip, "install", wanted], check=True)

        (home := folder / "home").mkdir()
        subprocess.run(["cp", "-a", cached_home / "images", home], check=True)
        user = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
        for path in [home, *home.glob("**/*")] if user else []:
            shutil.chown(path, 65534, 65534)
        env = {"PATH": os.defpath, "QSBX_HOME": str(home)}
        command = [folder / "env/bin/qsbx"]
        done = cli.qsbx("run", "--", "uname", "-r", command=command, cwd="/", env=env, **user)
        assert b"cloud" in done.stdout, done.stderr
