"""Docker's names for images, and each tenant's own."""

import io
import json

import pytest

import qsbx
from tests.support import cli, oci
from tests.support.guests import SMALL, output
from tests.support.oci import entry, tar

pytestmark = pytest.mark.usefixtures("own_images")


async def add(host, name, word="", **settings):
    layers = [tar(entry("bin/cat", oci.busybox(), mode=0o755), entry("word", word.encode()))]
    return await host.images.import_(io.BytesIO(oci.docker_archive(layers, name, **settings)))


async def word(host, image):
    async with await host.create(image=image, disk="256M", **SMALL) as sb:
        return await output(sb, ["cat", "/word"])


@pytest.mark.slow
async def test_a_tag_moves_while_a_sandbox_keeps_the_old_image(host, home):
    first = await add(host, "docker.io/team/task:1.0", "one", Cmd=["cat"], Labels={"a": "b"})
    assert first.name == "team/task:1.0"
    files = {path: path.stat().st_ino for path in home.glob("images/_*/layer-*")}
    again = await add(host, "team/task:1.0", "one", Cmd=["cat"], Labels={"a": "b"})
    assert (again, {path: path.stat().st_ino for path in files}) == (first, files)
    for spelling in ("task-1.0", first.id, first.digest[:12], f"team/task@{first.id}"):
        found = await host.images.inspect(spelling)
        assert (found.name, found.config.cmd, found.config.labels) == (
            first.name,
            ("cat",),
            {"a": "b"},
        )
    with pytest.raises(qsbx.NotFound):
        await host.images.inspect(f"other/task@{first.id}")
    with pytest.raises(qsbx.InvalidOption, match="does not have the digest"):
        await host.images.tag(first.name, f"team/task@{oci.digest(b'')}")

    sb = await host.create(image="task-1.0", disk="256M", **SMALL)
    await host.images.tag(first.name, "old/task:1.0")
    await add(host, "team/task:1.0", "two")
    await sb.sleep()
    assert ((await sb.info()).image, await output(sb, ["cat", "/word"])) == (first.name, "one")
    assert [await word(host, name) for name in ("team/task:1.0", first.id)] == ["two", "one"]
    with pytest.raises(qsbx.InvalidOption, match="several images"):
        await host.create(image="task-1.0")
    await host.images.remove("old/task:1.0")
    assert [image.name for image in await host.images.list()] == ["base", "team/task:1.0"]

    (shown,) = json.loads(cli.qsbx("image", "inspect", "task-1.0").stdout)
    assert (shown["user"], shown["config"]["as_docker"]) == ("root", True)


@pytest.mark.slow
async def test_a_tenants_images_are_its_own_and_within_its_quota(home):
    async with qsbx.open_server(home, listen="ws://127.0.0.1:0") as server:
        ann, bob = [
            await server.host.tokens.create(tenant=t, max_disk="600M") for t in ("ann", "bob")
        ]
        async with (
            qsbx.connect(server.urls[0], ann.secret) as ann,
            qsbx.connect(server.urls[0], bob.secret) as bob,
        ):
            hers = await add(ann, "team/task", "hers")
            assert [image.name for image in await bob.images.list()] == ["base"]
            for key in (hers.name, "task", hers.id, hers.digest):
                for attempt in (bob.images.inspect, bob.images.remove, server.host.images.inspect):
                    with pytest.raises(qsbx.NotFound) as caught:
                        await attempt(key)
                    assert "team/task" not in caught.value.hint
            with pytest.raises(qsbx.PermissionDenied):
                await bob.images.inspect(hers.name, tenant="ann")
            with pytest.raises(qsbx.PermissionDenied, match="operator's"):
                await bob.images.remove("base")

            # To know the digest of her layer does not give him its files.
            layer = tar(entry("bin/cat", oci.busybox(), mode=0o755), entry("word", b"hers"))
            claim = oci.docker_archive([layer], "stolen").replace(layer, bytes(len(layer)))
            with pytest.raises(qsbx.BuildError, match="has the digest"):
                await bob.images.import_(io.BytesIO(claim))
            await add(bob, "team/task", "his")
            assert [await word(host, "team/task") for host in (ann, bob)] == ["hers", "his"]

            await ann.images.tag("team/task", "free")
            await ann.volumes.create("data", size="200M")
            with pytest.raises(qsbx.CapacityError, match="max_disk"):
                await add(ann, "more", "more")
            with pytest.raises(qsbx.CapacityError, match="max_disk"):
                await ann.images.tag("base", "copy")
            with pytest.raises(qsbx.CapacityError, match="max_disk"):
                await ann.images.import_(io.BytesIO(oci.docker_archive([bytes(200 << 20)], "big")))
            await ann.images.export("free", exported := io.BytesIO())
            with pytest.raises(qsbx.PermissionDenied):
                await ann.images.import_(io.BytesIO(exported.getvalue()))
            await server.host.images.import_(io.BytesIO(exported.getvalue()), name="theirs")
            assert (await server.host.images.inspect("theirs")).id is None  # It is only a claim.
            await server.host.images.remove("theirs")
            used = {(each.kind, each.name) for each in await ann.disk_usage()}
            assert used == {("image", "team/task"), ("image", "free"), ("volume", "data")}
            assert list(home.glob("owners/*/upload-*")) == []
            await server.host.images.remove("team/task", tenant="bob")
            assert [image.name for image in await bob.images.list()] == ["base"]
