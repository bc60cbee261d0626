"""The same images and probes under real Docker, in a `full` sandbox, and as sandboxes."""

import json
import re
from pathlib import Path

import pytest
import trio

import qsbx
from tests.support import oci
from tests.support.guests import SMALL, output
from tests.support.network import read_all

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600), pytest.mark.usefixtures("full")]

FOLDER = Path(__file__).parent / "parity"
NAMES = re.findall(r"^FROM \S+ AS (\S+)", (FOLDER / "Dockerfile").read_text(), re.MULTILINE)[1:]
PROBE = ["sh", "/probe"]


def without_shell_extras(text):
    """A persistent shell turns pagers off."""
    return re.sub(r"^(GIT_)?PAGER=.*\n", "", text, flags=re.MULTILINE)


async def under_docker(sb, name):
    (image,) = json.loads(await output(sb, ["docker", "image", "inspect", name]))
    config = image["Config"]
    seen = {"id": image["Id"], "ports": sorted(config.get("ExposedPorts") or ())}
    seen["probe"] = (
        await sb.run(["docker", "run", "--entrypoint=sh", name, "/probe"], check=True)
    ).stdout
    if config.get("Healthcheck", {}).get("Test", ["NONE"]) != ["NONE"]:
        await output(sb, ["docker", "run", "--detach", f"--name={name}", name])
        state = ["docker", "inspect", "--format={{json .State.Health}}", name]
        while (health := json.loads(await output(sb, state)))["Status"] == "starting":
            await trio.sleep(1)
        seen["health"] = health["Status"], health["Log"][-1]["Output"]
        await output(sb, ["docker", "rm", "--force", name])
    elif config.get("Entrypoint") or config.get("Cmd"):
        done = await sb.run(["docker", "run", name])
        seen["service"] = done.exit_code, done.stdout, done.stderr
    return seen


async def as_sandbox(host, name):
    image = await host.images.inspect(name)
    config = image.config
    seen = {"id": image.id, "ports": list(config.ports)}
    has_service = bool(config.entrypoint or config.cmd)
    async with await host.create(image=name, entrypoint=has_service, disk="256M", **SMALL) as sb:
        if config.healthcheck:
            while (health := await sb.health()).status == "starting":
                await trio.sleep(1)
            seen["health"] = health.status, health.output
        elif has_service:
            job = await sb.attach("entrypoint")
            printed = [(await read_all(stream)).decode() for stream in (job.stdout, job.stderr)]
            seen["service"] = (await job.wait()).exit_code, *printed
        seen["probe"] = probed = (await sb.run(PROBE, check=True)).stdout
        if name in ("variables", "user-name", "own-path"):  # By every other way of starting one.
            assert (await read_all((await sb.spawn(PROBE)).stdout)).decode() == probed
            assert (await sb.run("sh /probe", login=True)).stdout == probed
            async with sb.shell() as shell:
                in_shell = (await shell.run("sh /probe")).stdout
            assert without_shell_extras(in_shell) == without_shell_extras(probed)
    return seen


@pytest.mark.parametrize("host", ["embedded"], indirect=True)
async def test_images_behave_as_under_docker(host, tmp_path):
    assert len(NAMES) >= 25
    docker = await host.create(image="full", memory="2G")
    more = [oci.entry("probe", (FOLDER / "probe").read_bytes()), oci.entry("shared/", mode=0o775)]
    tools = oci.docker_archive(
        [oci.tools_layer(), oci.tar(*more, oci.entry("run/"))], "tools:latest"
    )
    await docker.run(["docker", "load"], stdin=tools, check=True)
    theirs, ours = {}, {}
    saved, to_import = trio.open_memory_channel(len(NAMES))

    async def with_docker():
        async with saved:
            for name in NAMES:
                build = ["docker", "build", "--quiet", f"--target={name}", f"--tag={name}", "-"]
                await docker.run(build, stdin=(FOLDER / "Dockerfile").read_bytes(), check=True)
                archive = await docker.run(["docker", "save", name], max_output="64M", check=True)
                (tmp_path / name).write_bytes(archive.stdout_bytes)
                await saved.send(name)
                theirs[name] = await under_docker(docker, name)

    async def with_qsbx():
        async for name in to_import:
            assert (await host.images.import_(tmp_path / name)).name == name
            ours[name] = await as_sandbox(host, name)
            (tmp_path / "seen.json").write_text(json.dumps([theirs, ours], indent=1))

    await qsbx._tasks.gather([with_docker, with_qsbx])
    removed = theirs["files-removed"]  # The manual's one difference that the probe can see.
    removed["probe"] = removed["probe"].replace("/t/file 2 ", "/t/file 1 ")
    assert ours == theirs
    assert all(seen["probe"].endswith("low port\n") for seen in theirs.values())
