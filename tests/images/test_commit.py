import pytest

import qsbx
import qsbx.sync
from tests.support import cli, guests
from tests.support.guests import SMALL, output

pytestmark = pytest.mark.usefixtures("own_images")


async def test_a_commit_has_the_disk_and_defaults_and_shares_its_image(host, home):
    await host.volumes.create("data", size="64M")
    sb = await host.create(env={"A": "b"}, workdir="/srv/app", volumes={"/data": "data"}, **SMALL)
    await output(sb, "echo old >before; sudo rm /usr/bin/git")
    await sb.checkpoint()
    await output(sb, "echo unsynced >file; echo >/data/file; echo >/dev/shm/file")
    image = await sb.commit("mine")
    await output(sb, "echo later >file")
    with pytest.raises(qsbx.AlreadyExists):
        await sb.commit("base")
    await sb.destroy()
    (base,) = (each for each in await host.images.list() if each.name == "base")
    assert image.digest != base.digest
    own = [path.stat() for path in (home / "images/mine").iterdir()]
    assert sum(each.st_blocks * 512 for each in own if each.st_nlink == 1) < 32 << 20

    child = await host.create(image="mine", **SMALL)
    seen = await output(child, "echo $A $PWD $USER $HOSTNAME; cat before file; ls /data /dev/shm")
    assert seen == f"b /srv/app agent {child.name}\nold\nunsynced\n/data:\n\n/dev/shm:"
    assert (await child.run(["git"])).exit_code == 127


@pytest.mark.slow
async def test_a_stopped_or_sleeping_sandbox_commits_and_so_does_its_child(host):
    sb = await host.create(disk="12G", **SMALL)
    await output(sb, "echo one >file")
    await sb.stop()
    await sb.commit("one")
    assert await guests.state(sb) == "stopped"
    child = await host.create(image="one", **SMALL)
    assert (await child.info()).disk == 12 << 30
    await output(child, "echo two >>file")
    await child.sleep()
    await child.commit("two")
    await host.images.remove("one")
    assert await output(await host.create(image="two", **SMALL), "cat file") == "one\ntwo"


@pytest.mark.slow
def test_the_cli_commits_a_sandbox_by_name(home):
    with qsbx.sync.open_sandbox(name="box", **SMALL):
        assert cli.qsbx("image", "commit", "box", "mine").stdout.startswith(b"mine ")
    assert b"mine" in cli.qsbx("image", "list").stdout
