"""OCI images in real guests."""

import gzip
import io
import json
import random
import subprocess
import tarfile

import pytest
import trio

import qsbx
from qsbx._machine import layers
from tests.support import cli, guests, oci, registry
from tests.support.guests import SMALL, output
from tests.support.network import read_all
from tests.support.oci import entry, hardlink, symlink, tar

EMBEDDED = pytest.mark.parametrize("host", ["embedded"], indirect=True)
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.usefixtures("own_images")]

USERS = tar(
    entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1234:99::/home/app:/bin/sh\n"),
    entry("etc/group", b"root:x:0:\nstaff:x:99:\n"),
    entry("opt/tools/greet", b"#!/bin/sh\necho $(id -un) $PWD $A $B $C\n", mode=0o755),
    entry("run/app/", uid=1234),
)


async def add(host, name, stack, **settings):
    return await host.images.import_(io.BytesIO(oci.docker_archive(stack, name, **settings)))


async def test_user_workdir_env_and_path_hold_and_the_entrypoint_does_not_run(host):
    await add(
        host,
        "app",
        [oci.busybox_layer(), USERS],
        User="app",
        WorkingDir="/srv/app",
        Env=["PATH=/opt/tools:/bin", "A=image", "B=image", "C=image"],
        Entrypoint=["/bin/sh", "-c", "echo >/tmp/ran"],
        Cmd=["x"],
    )
    sb = await host.create(image="app", env={"B": "sandbox", "C": "sandbox"}, **SMALL)
    wanted, env = "app /srv/app image sandbox command", {"C": "command"}
    for _ in range(2):
        assert (await sb.run(["greet"], env=env)).stdout.strip() == wanted
        assert (await sb.run("greet", env=env)).stdout.strip() == wanted
        terminal = await sb.spawn("greet", env=env, pty=True)
        assert (await read_all(terminal.stdout)).decode().strip() == wanted
        await sb.sleep()
    assert await output(sb, "echo >/run/app/pid; echo >own; ls /tmp /run/app") == (
        "/run/app:\npid\n\n/tmp:"
    )
    assert "localhost" in await sb.files.read_text("/etc/hosts")


@EMBEDDED
async def test_the_guests_tree_matches_the_layers(host, tmp_path):
    capability = "\x01\0\0\x02\0\x04" + "\0" * 14  # cap_net_bind_service
    xattrs = {"SCHILY.xattr.user.note": "é", "SCHILY.xattr.security.capability": capability}
    lower = tar(
        *(entry(f"t/{name}", b"lower") for name in ("gone", "kept", "replaced", "to-folder")),
        *(entry(f"t/{name}/old") for name in ("opaque", "opaque/sub", "gone-folder", "to-file")),
        entry("t/real/"),
        symlink("t/through", "/t/real"),
        symlink("t/out", str(tmp_path)),
        entry(f"{tmp_path}/"),
    )
    upper = tar(
        entry("t/.wh.gone"),
        entry("t/.wh.gone-folder"),
        entry("t/.wh.never-there"),
        entry("t/opaque/sub/new"),  # Before its marker, as the format allows.
        entry("t/opaque/.wh..wh..opq"),
        entry("./t/replaced", b"up", mtime=86400),
        entry("t/to-folder/", mode=0o1777),
        entry("t/to-file"),
        entry("t/setuid", b"x", mode=0o6755, uid=70000, gid=5, pax_headers=xattrs),
        hardlink("t/linked", "t/setuid"),
        hardlink("t/linked-down", "/t/kept"),
        entry("t/fifo", type=tarfile.FIFOTYPE),
        entry("t/through/naïve"),
        entry("t/out/escaped"),
        entry("../../t/climbed"),
    )
    await add(host, "tree", [oci.busybox_layer(), lower, upper])
    sb = await host.create(image="tree", **SMALL)
    listing = "cd /t; find . ! -type d -exec stat -c '%n %A %u:%g %h %s' {} + | sort"
    assert (await output(sb, listing)).splitlines() == [
        "./climbed -rw-r--r-- 0:0 1 0",
        "./fifo prw-r--r-- 0:0 1 0",
        "./kept -rw-r--r-- 0:0 2 5",
        "./linked -rwsr-sr-x 70000:5 2 1",
        "./linked-down -rw-r--r-- 0:0 2 5",
        "./opaque/sub/new -rw-r--r-- 0:0 1 0",
        f"./out lrwxrwxrwx 0:0 1 {len(str(tmp_path))}",
        "./real/naïve -rw-r--r-- 0:0 1 0",
        "./replaced -rw-r--r-- 0:0 1 2",
        "./setuid -rwsr-sr-x 70000:5 2 1",
        "./through lrwxrwxrwx 0:0 1 7",
        "./to-file -rw-r--r-- 0:0 1 0",
    ]
    assert await output(sb, "stat -c %A /t/to-folder; stat -c %Y /t/replaced; ls /t/out/") == (
        "drwxrwxrwt\n86400\nescaped"
    )
    assert list(tmp_path.iterdir()) == []
    assert "gone-folder" not in [each.name for each in await sb.files.list("/t")]

    # Busybox cannot show attributes, but the Python of the agent's runtime can.
    script = (
        "import os; f = '/proc/1/root/t/setuid'; "
        "print(os.getxattr(f, 'user.note').decode(), os.getxattr(f, 'security.capability').hex())"
    )
    in_runtime = ["busybox", "chroot", "/mnt", "/usr/bin/qsbx-agent", "-SBXutf8", "-c", script]
    await output(sb, "busybox mkdir /mnt; busybox mount -r /dev/vda /mnt")
    await output(sb, "busybox mount -t proc proc /mnt/proc")
    assert await output(sb, in_runtime) == f"é {capability.encode().hex()}"


@EMBEDDED
async def test_an_image_with_no_shell_runs_programs_and_takes_files(host, tmp_path):
    def zstd(data):
        return subprocess.run(["zstd"], input=data, capture_output=True, check=True).stdout

    stack = [tar(entry("busybox", oci.busybox(), mode=0o755), symlink("run", "/var/run")), b""]
    await host.images.import_(oci.layout(tmp_path, stack, compress=zstd), name="bare")
    sb = await host.create(image="bare", **SMALL)
    await sb.files.write("note", "text")
    assert await output(sb, ["/busybox", "cat", "/note"]) == "text"
    assert await output(sb, ["/busybox", "id", "-u"]) == "0"
    assert (await sb.run("true")).exit_code == 127


@EMBEDDED
async def test_the_filesystem_grows_for_large_files_and_for_many(host, tmp_path):
    many = tar(*(entry(f"many/{n // 100}/{n}") for n in range(17_000)))
    large = tar(entry("large", b"x" * (300 << 20)))
    (archive := tmp_path / "large.tar.gz").write_bytes(
        gzip.compress(oci.docker_archive([oci.busybox_layer(), many, large], "large"), 1)
    )
    await host.images.import_(archive)
    sb = await host.create(image="large", **SMALL)
    assert await output(sb, "find /many -type f | grep -c .") == "17000"
    assert (await sb.files.stat("/large")).size == 300 << 20


@pytest.mark.parametrize(
    ("layer", "fault"),
    [
        (b"not a tar archive" * 100, "not an intact tar"),
        (tar(hardlink("link", "missing")), "'link': No such file"),
        (tar(entry("cut", b"x" * 5000))[:2000], "'cut': the layer ends"),
    ],
    ids=["garbage", "dangling", "cut"],
)
@EMBEDDED
async def test_a_layer_that_cannot_be_applied_is_named(host, layer, fault):
    with pytest.raises(qsbx.BuildError, match=f"layer 2 of 2: .*{fault}"):
        await add(host, "bad", [tar(entry("fine")), layer])
    assert "bad" not in [image.name for image in await host.images.list()]


async def test_images_with_one_parent_store_it_once_and_outlive_each_other(host, home, monkeypatch):
    def own_bytes(name):
        found = (path.stat() for path in (home / "images" / name).iterdir())
        return sum(each.st_blocks * 512 for each in found if each.st_nlink == 1)

    parent = [oci.busybox_layer(), tar(entry("parent", random.Random(0).randbytes(40 << 20)))]
    async with trio.open_nursery() as nursery:
        for name in ("one", "two"):
            nursery.start_soon(add, host, name, [*parent, tar(entry(name))])
    assert max(own_bytes("one"), own_bytes("two")) < 4 << 20

    # The parent's own data is not even read again.
    spoilt = oci.docker_archive(parent, "parent").replace(parent[1], bytes(len(parent[1])))
    await host.images.import_(io.BytesIO(spoilt))
    for name in ("one", "parent"):
        await host.images.remove(name)
    assert own_bytes("two") > 40 << 20

    await host.images.prepare("two", **SMALL)
    templates = set(home.glob("templates/*"))
    sb = await host.create(image="two", **SMALL)
    assert set(home.glob("templates/*")) == templates
    assert (await sb.run("ls -d /one /parent /two")).stdout.split() == ["/parent", "/two"]

    def chain():
        return guests.manifest(home, sb)["disks"][0]["layers"]

    monkeypatch.setattr(layers, "LONG_CHAIN", 4)
    shared = chain()[:-2]
    for n in range(4):
        await sb.files.write(f"/{n}", "x")
        await sb.checkpoint()
    assert chain()[: len(shared)] == shared
    assert len(chain()) <= len(shared) + 3


@EMBEDDED
async def test_an_export_keeps_its_layers_but_is_no_parent(host, home, tmp_path):
    made = await add(host, "app", [oci.busybox_layer()])
    await host.images.export("app", tmp_path / "app.tar.gz")
    await host.images.remove("app")
    assert (await host.images.import_(tmp_path / "app.tar.gz")).digest == made.digest
    record = json.loads((home / "images/app/record.json").read_text())
    assert [layer["chain_id"] for layer in record["layers"]] == [None]
    assert await output(await host.create(image="app", **SMALL), "echo runs") == "runs"


async def test_a_sandbox_of_an_oci_image_commits_on_top_of_its_layers(host, home):
    await add(host, "app", [oci.busybox_layer()], WorkingDir="/srv")
    sb = await host.create(image="app", **SMALL)
    await output(sb, "echo kept >file")
    await sb.commit("later")
    assert await output(await host.create(image="later", **SMALL), "cat /srv/file") == "kept"
    (shared,) = home.glob("images/app/layer-*")
    assert shared.samefile(home / "images/later" / shared.name)


def test_the_cli_pulls_with_credentials_and_reads_a_pipe(home, tmp_path, monkeypatch):
    stack = [oci.busybox_layer()]
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "no-logins.json"))
    with registry.serving(tmp_path / "registry", login=True) as port:
        registry.push(oci.layout(tmp_path / "layout", stack, Env=["A=b"]), port, "team/app:1.2")
        pull = ["image", "import", f"docker://127.0.0.1:{port}/team/app:1.2"]
        monkeypatch.setenv("QSBX_REGISTRY_PASSWORD", "wrong")
        pull += ["--username", registry.USER]
        assert b"unauthorized" in cli.qsbx(*pull, "--insecure").stderr
        monkeypatch.setenv("QSBX_REGISTRY_PASSWORD", registry.PASSWORD)
        assert b"HTTP response to HTTPS client" in cli.qsbx(*pull).stderr
        assert cli.qsbx(*pull, "--insecure").stdout.startswith(b"127.0.0.1:%d/team/app:1.2 " % port)
    piped = gzip.compress(oci.docker_archive(stack, "piped:latest"))
    assert cli.qsbx("image", "import", "-", stdin=piped).stdout.startswith(b"piped ")
    assert cli.qsbx("image", "prepare", "app-1.2", "-m", "256M").stdout == b"app-1.2\n"
    done = cli.qsbx("run", "--image", "app-1.2", "-m", "256M", "echo $A")
    assert done.stdout == b"b\n"
    assert b"template" not in done.stderr


async def test_a_pull_keeps_the_healthcheck_and_downloads_no_layer_twice(host, tmp_path):
    parent = [oci.busybox_layer(), tar(entry("big", random.Random(0).randbytes(8 << 20)))]
    check = {"Test": ["CMD", "true"]}

    def downloads():
        return (tmp_path / "registry/log").read_text().count('"GET /v2/team/app/blobs/')

    with registry.serving(tmp_path / "registry") as port:
        repository = f"127.0.0.1:{port}/team/app"
        for tag in ("1", "2"):
            archive = oci.docker_archive([*parent, tar(entry(tag))], "x:y", Healthcheck=check)
            (tmp_path / "saved.tar").write_bytes(archive)
            registry.push(tmp_path / "saved.tar", port, f"team/app:{tag}", kind="docker-archive")
        first = await host.images.import_(f"docker://{repository}:1", insecure=True)
        before = downloads()
        assert await host.images.import_(f"docker://{repository}:1", insecure=True) == first
        pinned = f"{repository}@{first.digests[0]}"
        assert (await host.images.import_(f"docker://{pinned}", insecure=True)).name == pinned
        assert downloads() == before
        await host.images.import_(f"docker://{repository}:2", insecure=True)
        assert downloads() - before == before - len(parent)
    sb = await host.create(image=f"{repository}:2", **SMALL)
    assert await output(sb, "ls /2 /big") == "/2\n/big"
    assert (await sb.health()).status == "healthy"
