"""Docker in the full image, and images made from Dockerfiles."""

import io
import os

import pytest

import qsbx
from qsbx._store.home import Home
from tests.images import ignore_cases
from tests.support import cli, oci, registry
from tests.support.guests import SMALL, output
from tests.support.network import pinned

EMBEDDED = pytest.mark.parametrize("host", ["embedded"], indirect=True)
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200), pytest.mark.usefixtures("full")]

COMPOSE = """
services:
  counter:
    image: busybox
    command: sh -c 'echo $$RANDOM$$RANDOM >/tmp/mark; exec busybox httpd -f -h /tmp'
    ports: ["8080:80"]
"""


async def with_busybox(host, **options):
    sb = await host.create(image="full", **options)
    archive = oci.docker_archive(
        [oci.busybox_layer(), oci.tar(oci.entry("tmp/"))], "busybox:latest"
    )
    await sb.run(["docker", "load"], stdin=archive, check=True)
    return sb


@EMBEDDED
async def test_a_build_reaches_an_allowed_name_and_no_other(host, web, seen):
    sb = await with_busybox(host, **pinned("a.test"))

    async def build(name):
        text = f"FROM busybox\nRUN wget -O /got http://{name}:{web.port}/\n"
        return await sb.run("docker build -t built -", stdin=text, merge_stderr=True)

    assert (allowed := await build("a.test")).ok, allowed.stdout
    assert await output(sb, "docker run --rm built cat /got") == "hello"
    assert not (denied := await build("b.test")).ok
    assert "bad address 'b.test" in denied.stdout
    assert "no rule allows b.test" in [event.reason for event in seen.of(qsbx.Lookup)]
    assert len(web.requests) == 1


@EMBEDDED
async def test_containers_obey_the_allowlist_and_run_on_through_sleep_and_fork(host, web):
    sb = await with_busybox(host, **pinned("a.test"))
    await sb.files.write("compose.yaml", COMPOSE)
    await output(sb, "docker compose up -d")
    ask = "curl -sSf --retry 30 --retry-all-errors localhost:8080/mark"
    mark = await output(sb, ask)
    await sb.sleep()
    assert await output(sb, ask) == mark
    (child,) = await sb.fork(allow=[])
    assert await output(child, ask) == mark
    fetch = f"docker exec workspace-counter-1 wget -qO- http://a.test:{web.port}/"
    assert "bad address 'a.test" in (await child.run(fetch)).stderr
    assert await output(sb, fetch) == "hello"


@EMBEDDED
async def test_a_container_uses_a_secret_once_it_has_the_sandboxs_authorities(
    host, authority, secure
):
    secrets = {"TOKEN": qsbx.Secret("the-real-token", hosts=["a.test"])}
    sb = await host.create(
        image="full", **pinned("a.test"), ca_certs=authority.pem, secrets=secrets
    )
    links = oci.tar(*(oci.symlink(name, f"usr/{name}") for name in ("lib", "lib64")))
    await sb.run("docker import - empty", stdin=links, check=True)
    run = "docker run --rm -v /usr:/usr:ro -v /etc/ssl/certs:/etc/ssl/certs:ro empty"
    fetch = f'curl -sS -H "Authorization: Bearer $TOKEN" https://a.test:{secure.port}/'
    assert await output(sb, f"{run} {fetch}") == "hello"
    assert [r.headers["Authorization"] for r in secure.requests] == ["Bearer the-real-token"]


async def test_a_dockerfile_becomes_an_image_from_a_registry_with_a_private_authority(
    host, tmp_path, authority
):
    authority.context("a.test")
    with registry.serving(tmp_path / "registry", tls=tmp_path / "server.pem") as port:
        registry.push(oci.layout(tmp_path / "layout", [oci.busybox_layer()]), port, "busybox:1")
        (context := tmp_path / "context").mkdir()
        (context / "file").write_text("copied")
        lines = [f"\ufeffFROM a.test:{port}/busybox:1", "ARG WORD", "WORKDIR /app", "COPY file ."]
        lines += ["RUN echo $WORD >word", "ENV A=b", "USER 7"]
        (context / "Dockerfile").write_text("\r\n".join(lines))
        shown = []
        await host.images.build_dockerfile(
            "built",
            context,
            build_args={"WORD": "two words"},
            on_output=shown.append,
            ca_certs=authority.pem,
            **pinned("a.test"),
        )
    assert b"COPY file" in b"".join(shown)
    assert await host.list() == []
    sb = await host.create(image="built", **SMALL)
    assert await output(sb, "echo $A $(id -u); cat word file") == "b 7\ntwo words\ncopied"


def test_a_dockerfile_that_fails_shows_why_and_leaves_nothing(home, tmp_path):
    (tmp_path / "Other").write_text("FROM scratch\nCOPY missing /\n")
    done = cli.qsbx("image", "build", "bad", tmp_path, "-f", tmp_path / "Other")
    assert done.returncode != 0
    assert b'"/missing": not found' in done.stderr
    assert [*home.glob("images/bad"), *home.glob("sandboxes/*")] == []


@EMBEDDED
async def test_a_dockerfiles_own_ignore_file_holds_and_its_arguments_are_not_logged(
    home, host, tmp_path
):
    for name in (".env", "app.py", "logs/a.log", "logs/keep.log", "src/deep/.env"):
        (file := tmp_path / "context" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("text")
    (tmp_path / "context/root.tar").write_bytes(oci.busybox_layer())
    (tmp_path / "context/.dockerignore").write_text("app.py\n")
    lines = ["FROM scratch", "ADD root.tar /", "COPY . /app/", "ARG HOME", 'RUN echo "$HOME" >/arg']
    (dockerfile := tmp_path / "web.Dockerfile").write_text("\n".join(lines))
    (tmp_path / "web.Dockerfile.dockerignore").write_text("**/.env\nlogs\n!logs/keep.log\n")
    value = "hunter2 '$A\""
    await host.images.build_dockerfile(
        "built", tmp_path / "context", dockerfile=dockerfile, build_args={"HOME": value}
    )
    logged = "".join(path.read_text() for path in home.glob("audit/*/*.jsonl"))
    sb = await host.create(image="built", **SMALL)
    found = await output(sb, "cd /app; find . -type f | sort")
    assert found.split() == ["./.dockerignore", "./app.py", "./logs/keep.log", "./root.tar"]
    assert await output(sb, "cat /arg") == value
    assert "app.py" in logged and "--build-arg=HOME" in logged
    assert "hunter2" not in logged
    assert ".env" not in logged  # So it was not even sent to the builder.


@EMBEDDED
async def test_builds_are_cached_and_stand_on_local_images(home, host, tmp_path):
    parent = oci.docker_archive([oci.busybox_layer()], "team/parent:1", Env=["A=b"], Cmd=["x"])
    await host.images.import_(io.BytesIO(parent))
    lines = ["ARG TAG", "FROM team/parent:$TAG", "RUN cat /proc/sys/kernel/random/uuid >/step"]
    (tmp_path / "Dockerfile").write_text("\n".join([*lines, "COPY word /"]))

    async def build(word, **options):
        (tmp_path / "word").write_text(word)
        os.utime(tmp_path / "word", (0, 0))
        await host.images.build_dockerfile(
            "team/app:1", tmp_path, build_args={"TAG": "1"}, **options
        )
        sb = await host.create(image="team/app:1", disk="256M", **SMALL)
        return (await output(sb, "echo $A; cat /step /word")).split()

    first, second = await build("one"), await build("two")
    assert (first[::2], second) == (["b", "one"], ["b", first[1], "two"])
    (cache,) = await host.checkpoints.list()
    assert (await build("two", cache=False))[1] != first[1]
    assert await host.checkpoints.list() == [cache]
    assert (await host.images.inspect("team/app:1")).config.cmd == ("x",)
    app, own = (Home(home).images.named(name, None) for name in ("team/app:1", "team/parent:1"))
    assert app.chain()[:-1] == own.chain()


@EMBEDDED
async def test_a_build_from_base_keeps_its_user_and_environment(host, tmp_path):
    (tmp_path / "Dockerfile").write_text(
        "FROM base AS base\nRUN id -un >built-by && sudo rm /usr/bin/git"
    )
    await host.images.build_dockerfile("mine", tmp_path, cache=False)
    sb = await host.create(image="mine", **SMALL)
    script = "cat built-by; echo $PWD $LANG ${PATH##*:}; command -v git || true"
    assert await output(sb, script) == "agent\n/workspace C.UTF-8 /home/agent/.local/bin"


@EMBEDDED
async def test_the_ignore_rules_are_read_as_docker_reads_them(host):
    sb = await host.create(image="full")
    for path in ignore_cases.PATHS:
        await sb.files.write(f"context/{path}", "")
    await sb.files.write("Dockerfile", "FROM scratch\nCOPY . /")
    for rules, left_out in ignore_cases.CASES.items():
        await sb.files.write("Dockerfile.dockerignore", rules)
        await output(sb, "rm -rf out; docker build -f Dockerfile -o out context")
        kept = (await output(sb, "find out -type f -printf '%P\\n'")).split()
        assert set(ignore_cases.PATHS) - set(kept) == set(left_out.split()), rules
