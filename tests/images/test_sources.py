"""Reading OCI images and user data, and all that is refused before a VM starts."""

import gzip
import io
import json
import platform
import tempfile

import pytest

import qsbx
from qsbx import _dockerfile
from qsbx._api import importing
from qsbx._images import blobs
from qsbx._images import oci as reading
from qsbx._model import references
from qsbx._model.image_config import ImageConfig
from qsbx._model.imaging import Platform
from qsbx._model.options import parse_options
from qsbx._model.records import Defaults
from tests.support import cli, homes, oci

LAYER = oci.tar(oci.entry("file", b"content"))
CONFIG = "#cloud-config\nruncmd:\n  - echo é\n"


def read(path, level=3):
    with reading.open_bundle(path, "it") as bundle:
        return bundle.read(Platform(arch=platform.machine(), level=level)).description


def test_an_images_settings_become_the_defaults_of_its_commands(tmp_path):
    settings = {"User": "app:staff", "WorkingDir": "srv", "Env": ["A=b=c", "EMPTY=", "UNSET"]}
    assert read(oci.layout(tmp_path / "set", [LAYER], **settings)).defaults == Defaults(
        user="app:staff",
        workdir="/srv",
        env={"A": "b=c", "EMPTY": ""},
        config=ImageConfig(as_docker=True),
    )
    unset = oci.layout(tmp_path / "unset", [LAYER], User="", Env=None)
    assert read(unset).defaults == Defaults(
        user="root", workdir="/", env={}, config=ImageConfig(as_docker=True)
    )


def test_of_several_platforms_the_native_one_is_read(tmp_path):
    manifests = []
    for os, arch in (("linux", "s390x"), ("linux", oci.ARCH), ("unknown", "unknown")):
        manifests.append(oci.add_manifest(tmp_path, [LAYER], User=arch))
        manifests[-1]["platform"] = {"os": os, "architecture": arch}
    index = oci.add_blob(tmp_path, "index.v1+json", json.dumps({"manifests": manifests}).encode())
    assert read(oci.write_index(tmp_path, index)).defaults.user == oci.ARCH


@pytest.mark.parametrize(("level", "chosen"), [(1, "None"), (2, "v2"), (3, "v2"), (4, "v4")])
def test_of_several_variants_the_best_that_a_guest_can_run_is_read(tmp_path, level, chosen):
    manifests = []
    for variant in ("v4", None, "v2"):
        manifests.append(oci.add_manifest(tmp_path, [LAYER], User=str(variant)))
        manifests[-1]["platform"] = {"os": "linux", "architecture": "amd64", "variant": variant}
    with reading.open_bundle(oci.write_index(tmp_path, *manifests), "it") as bundle:
        assert bundle.read(Platform(arch="x86_64", level=level)).description.defaults.user == chosen
        with pytest.raises(qsbx.InvalidOption, match="no image for Linux on aarch64"):
            bundle.read(Platform(arch="aarch64", level=1))
    with pytest.raises(qsbx.InvalidOption, match="needs x86-64-v4"):
        reading.choose(manifests[:1], Platform(arch="x86_64", level=3), "it")


DIGEST = oci.digest(b"")


@pytest.mark.parametrize(
    ("written", "name", "short"),
    [
        ("registry.test:5000/team/app:1.2", "registry.test:5000/team/app:1.2", "app-1.2"),
        ("docker.io/library/busybox:latest", "busybox", "busybox"),
        ("index.docker.io/team/app", "team/app", "app"),
        ("docker.io/docker.io/library/base", "base", "base"),
        ("library/a/b", "library/a/b", "b"),
        ("swebench/task.eval:latest", "swebench/task.eval", "task.eval"),
        (f"team/app:1@{DIGEST}", f"team/app@{DIGEST}", "app"),
        ("[::1]:5000/app:1", "[::1]:5000/app:1", "app-1"),
        ("Old_Name-1.2", "Old_Name-1.2", "Old_Name-1.2"),
    ],
)
def test_a_name_has_one_spelling_and_a_short_form(written, name, short):
    assert qsbx.parse_image_name(written) == qsbx.parse_image_name(name) == name
    assert references.parse(written).short_name == short


@pytest.mark.parametrize(
    "bad", ["", "../x", "a/../b", "a//b", "a:", "a@sha256:00", "a\n", "-a", "é", "a" * 600, None]
)
def test_what_is_no_name_is_refused(bad):
    with pytest.raises(qsbx.InvalidOption, match="not a valid image name"):
        qsbx.parse_image_name(bad)


@pytest.mark.parametrize(
    ("name", "number"),
    [(None, 15), ("SIGINT", 2), ("quit", 3), ("9", 9), ("SIGRTMIN+3", 37), ("99", 15), ("x", 15)],
)
def test_a_stop_signal_is_read_as_docker_reads_it(name, number):
    assert ImageConfig(stop_signal=name).stop_number() == number


DOCKERFILE = """# FROM commented
ARG REPO=team TAG="1.0"
arg WHOLE=${REPO}/task:$TAG
FROM --platform=linux/amd64 \\
  # A comment in the middle.
  $WHOLE AS Base
ARG TAG=later
COPY --chown=1 --from=tools:${MISSING:-2} /a /b
RUN --mount=type=bind,from=data,target=/d --mount=from=base,target=/e echo from=nothing
from base
COPY --from=0 /a /b
FROM scratch
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_images_of_a_dockerfile_are_found_and_its_stages_are_not(newline):
    text = DOCKERFILE.replace("\n", newline)
    assert _dockerfile.images_named(text, {}) == ["team/task:1.0", "tools:2", "data"]
    assert _dockerfile.images_named(text, {"TAG": "3"})[0] == "team/task:3"
    assert _dockerfile.images_named("FROM app AS app\nFROM app", {}) == ["app"]


def test_an_archive_has_only_the_digests_that_lead_to_its_image(tmp_path):
    def digests():
        with reading.open_bundle(tmp_path, "it") as bundle:
            return bundle.read(Platform(arch=platform.machine(), level=3)).digests

    own, other = (oci.add_manifest(tmp_path, [LAYER], User=user) for user in "ab")
    config = reading.blob_path({"digest": oci.digest(oci.configuration([LAYER], User="a"))})
    (tmp_path / "manifest.json").write_text(json.dumps([{"Config": config, "Layers": ["x"]}]))
    oci.write_index(tmp_path, own)
    assert digests() == (own["digest"],)
    oci.write_index(tmp_path, other)
    assert digests() == ()


def test_a_chain_id_covers_every_layer_beneath():
    a, b, c = map(oci.digest, (b"a", b"b", b"c"))
    assert blobs.chain_ids([a, b]) == [a, oci.digest(f"{a} {b}".encode())]
    assert blobs.chain_ids([a, c])[1] != blobs.chain_ids([b, c])[1]


def archive_with(**files):
    return oci.tar(*(oci.entry(f"{name}.json", text.encode()) for name, text in files.items()))


SAVED = oci.docker_archive([LAYER], "app")
REFUSED = {
    "neither index.json nor manifest.json": LAYER,
    "description is damaged": archive_with(manifest="[{"),
    "holds 2 images": archive_with(manifest="[{}, {}]"),
    "lacks /etc/passwd": archive_with(manifest='[{"Config": "/etc/passwd", "Layers": []}]'),
    "is no digest": archive_with(index='{"manifests": [{"digest": "sha256:../../x"}]}'),
    "not an intact tar": SAVED[:2000],
    "headers take more": oci.tar(oci.entry("x", pax_headers={"a": "b" * (17 << 20)})),
    "not an intact gzip": gzip.compress(SAVED)[:-20],
    "for windows": oci.docker_archive([LAYER], "app", os="windows"),
    "for s390x": oci.docker_archive([LAYER], "app", architecture="s390x"),
    "has no name": oci.docker_archive([LAYER]),
    "neither a tar archive nor an export": b"PK\3\4" + bytes(1000),
    "not a valid image name": oci.docker_archive([LAYER], "a b"),
    "configuration has a NUL": oci.docker_archive([LAYER], "app", Cmd=["\0"]),
    "damaged.*healthcheck": oci.docker_archive([LAYER], "app", Healthcheck={"Test": ["CMD", 1]}),
    "lacks layers": oci.docker_archive([], "app"),
    "has a NUL": oci.docker_archive([LAYER], "app", Env=["A=\0"]),
    "built-in image": oci.docker_archive([LAYER], "full"),
    "layer 1 of 1 has the digest": SAVED.replace(b"content", b"changed"),
}


async def test_a_bad_archive_is_refused_with_its_fault_and_leaves_nothing(host, home):
    before = await host.images.list()
    for fault, archive in REFUSED.items():
        with pytest.raises(qsbx.Error, match=fault):
            await host.images.import_(io.BytesIO(archive))
    assert await host.images.list() == before
    assert [path.name for path in home.glob("owners/*/*") if not path.is_socket()] == []


async def test_a_layout_cannot_have_a_file_outside_it_sent(host, tmp_path):
    layout = oci.layout(tmp_path / "layout", [LAYER], compress=bytes)
    (blob := layout / "blobs" / oci.digest(LAYER).replace(":", "/")).rename(tmp_path / "private")
    blob.symlink_to(tmp_path / "private")
    with pytest.raises(qsbx.InvalidOption, match="lacks blobs/"):
        await host.images.import_(layout, name="app")


async def test_a_bare_name_is_never_fetched(host):
    with pytest.raises(qsbx.NotFound, match="qsbx image import"):
        await host.create(image="ubuntu")
    with pytest.raises(qsbx.NotFound, match="qsbx image import"):
        await host.create(image="ubuntu:24.04")
    with pytest.raises(qsbx.InvalidOption, match="docker://"):
        await host.images.import_("ubuntu:24.04")


async def test_a_password_in_a_reference_is_refused_and_not_shown(host):
    with pytest.raises(qsbx.InvalidOption, match="credentials") as refused:
        await host.images.import_("docker://me:hunter2@127.0.0.1/app")
    assert "hunter2" not in str(refused.value)


def test_the_flags_of_a_dockerfile_are_refused_without_one(home):
    done = cli.qsbx("image", "build", "base", "--allow", "example.com")
    assert done.returncode != 0
    assert b"for a Dockerfile" in done.stderr
    assert homes.leftovers(home) == []


@pytest.mark.parametrize(
    "saved",
    [
        CONFIG.replace("\n", "\r\n"),
        CONFIG.encode("utf-8-sig"),
        CONFIG.replace("\n", "\r\n").encode("utf-16"),
        f"\ufeff\r\n\n{CONFIG}",
    ],
)
def test_user_data_is_the_same_however_it_was_saved(saved):
    options = parse_options({"user_data": saved}, ["user_data"])
    assert options.user_data == CONFIG
    assert "runcmd" not in repr(options)


@pytest.mark.parametrize(
    "bad",
    ["", "hunter2.yaml", "runcmd: [hunter2]", b"#!\xff", "#!\0", {}, "#!" + "x" * (1 << 20)],
    ids=range(7),
)
def test_user_data_that_cloud_init_would_ignore_is_refused_unquoted(bad):
    with pytest.raises(qsbx.InvalidOption, match="user_data") as refused:
        parse_options({"user_data": bad}, ["user_data"])
    assert "hunter2" not in str(refused.value)


async def test_an_image_without_cloud_init_refuses_user_data_and_logs_none_of_it(host, home):
    with pytest.raises(qsbx.InvalidOption, match='image="full"'):
        await host.create(user_data="#!/bin/sh\necho hunter2\n" + "#\n" * 400_000)
    assert await host.list() == []
    await host.audit.verify()
    log = b"".join(path.read_bytes() for path in home.glob("audit/*/*") if path.is_file())
    assert b"needs cloud-init" in log
    assert b"hunter2" not in log


@pytest.mark.parametrize(
    ("bound", "value", "error", "message"),
    [
        ("MAX_UNPACKED", 1 << 20, qsbx.InvalidOption, "holds at most 1 MiB"),
        ("DISK_FLOOR", 1 << 60, qsbx.CapacityError, "would leave under"),
    ],
)
async def test_unzipping_an_archive_stops_at_its_bounds_and_leaves_nothing(
    tmp_path, monkeypatch, bound, value, error, message
):
    (path := tmp_path / "big.tar.gz").write_bytes(gzip.compress(LAYER + bytes(8 << 20)))
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.setattr(importing, bound, value)
    async with qsbx.open_host(tmp_path / "home") as host:
        with pytest.raises(error, match=message):
            await host.images.import_(path, name="big")
    assert list(temporary.iterdir()) == []
