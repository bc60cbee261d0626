"""A home that the first release made, with real guests, opens whole."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

import qsbx
from tests.images.conftest import own_images  # noqa: F401
from tests.support import guests, homes, oci, processes, released, servers, trees
from tests.support.commands import MiB, noise
from tests.support.guests import output, state
from tests.support.network import curl
from tests.support.processes import eventually

pytestmark = pytest.mark.slow

MAKE = """
import json, sys, trio, qsbx
from qsbx_agent import wire
from tests.support import guests

async def main():
    assert wire.VERSION == 1
    async with qsbx.open_server(sys.argv[1], listen="ws://127.0.0.1:0") as server:
        tokens = {}
        for name in ("ann", "bob"):
            tokens[name] = (await server.host.tokens.create(tenant=name, scopes="manage")).secret
        async with qsbx.connect(server.urls[0], tokens["ann"]) as ann:
            await ann.volumes.create("data", size="64M")
            options = {"persistent": True, "volumes": {"/v": "data"}, **guests.SMALL}
            sb = await ann.create(name="web", **options)
            await guests.start_counter(sb)
            await sb.run("echo first | tee note >/v/note", check=True)
            checkpoint = await sb.checkpoint("ready")
            await sb.run("echo second | tee note >/v/note", check=True)
        async with qsbx.connect(server.urls[0], tokens["bob"]) as bob:
            his = await bob.create(name="db", persistent=True, **guests.SMALL)
            await his.checkpoint(checkpoint.id)
            await his.stop()
        await server.host.checkpoints.export("ready", sys.argv[2])
    print(json.dumps({**tokens, "checkpoint": checkpoint.id}))

trio.run(main)
"""


async def test_it_opens_whole_with_its_tenants_names(home, scratch):
    made = json.loads(await released.run(MAKE, home, scratch / "export"))
    async with (
        qsbx.open_server(home, listen="ws://127.0.0.1:0") as server,
        qsbx.connect(server.urls[0], made["ann"]) as ann,
        qsbx.connect(server.urls[0], made["bob"]) as bob,
    ):
        operator, sb = server.host, await ann.get("web")
        assert ((await operator.get("web")).id, await state(sb)) == (sb.id, "asleep")
        assert await guests.count(sb)
        assert await output(sb, "cat note /v/note") == "second\nsecond"
        assert (await sb.stats()).cpu_seconds is not None

        for host in (bob, operator):  # The names are now each one's own, and still hers too.
            await host.volumes.create("data", size="64M")
            async with await host.create(name="web", volumes={"/v": "data"}, **guests.SMALL) as own:
                assert (await host.get("web")).id == own.id
                assert await output(own, "ls /v") == ""
                await own.checkpoint("ready")
        with pytest.raises(qsbx.AlreadyExists):
            await ann.create(name="web")
        await sb.restore(made["checkpoint"])
        assert await output(sb, "cat note /v/note") == "first\nfirst"
        await bob.checkpoints.remove(made["checkpoint"])
        assert [each.name for each in await ann.checkpoints.list()] == ["ready"]

        await operator.checkpoints.import_(scratch / "export", name="imported")
        async with await operator.create(checkpoint="imported") as copy:
            assert await guests.count(copy)
            await copy.reboot()  # Which gives it today's agent.
            await copy.spawn(["sleep", "1000"])

            async def is_at_work():
                return "sleep" in str((await copy.stats()).kept_awake_by)

            await eventually(is_at_work)

        await sb.run("echo last >/v/note", check=True)
        await sb.sleep()
        await sb.destroy()
        async with await ann.create(volumes={"/v": "data"}, **guests.SMALL) as reader:
            assert await reader.files.read_text("/v/note") == "last\n"
        async with await bob.get("db") as stopped:
            await stopped.start()
            await stopped.run("true", check=True)
        assert all(report.ok for report in await operator.audit.verify())


MAKE_IMAGES = """
import io, sys, trio, qsbx
from tests.support import guests

async def main():
    async with qsbx.open_host(sys.argv[1]) as host:
        assert (await host.images.import_(sys.argv[2])).name == "app-1.2"
        sb = await host.create(image="app-1.2", name="old", persistent=True, **guests.SMALL)
        await sb.run("echo kept >/file", check=True)
        await sb.commit("Mine_1")
        await host.images.export("Mine_1", sys.argv[3])

trio.run(main)
"""


@pytest.mark.usefixtures("own_images")
async def test_its_images_work_under_their_names(home, scratch):
    saved, exported = scratch / "saved", scratch / "exported"
    saved.write_bytes(oci.docker_archive([oci.busybox_layer()], "team/app:1.2", Env=["A=b"]))
    await released.run(MAKE_IMAGES, home, saved, exported)
    async with qsbx.open_host(home) as host, await host.get("old") as old:
        with pytest.raises(qsbx.InvalidOption, match="`reboot` it"):
            await old.wait_for_port(80)
        for opening in (old.files.watch("."), old.sync(scratch, "copy"), old.interpreter()):
            with pytest.raises(qsbx.InvalidOption, match="`reboot` it"):
                async with opening:
                    pass
        await host.images.import_(exported, name="team/mine:2")
        await host.images.import_(saved)  # Which shares the old one's layer, and not its name.
        for image, file in {"app-1.2": "", "Mine_1": "kept", "team/mine:2": "kept"}.items():
            async with await host.create(image=image, **guests.SMALL) as sb:
                assert await output(sb, "echo $A $USER $(cat /file)") == f"b root {file}".strip()
        assert (
            len({(await host.images.inspect(x)).digest for x in ("app-1.2", "team/app:1.2")}) == 1
        )


LEAVE_RUNNING = """
import os, sys, trio, qsbx
from tests.support import guests

async def main():
    async with qsbx.open_host(sys.argv[1]) as host:
        sb = await host.create(name="web", persistent=True, **guests.SMALL)
        await guests.start_counter(sb)
        await sb.run("echo mark | tee note >/dev/shm/note", check=True)
        os._exit(0)

trio.run(main)
"""


async def test_a_guest_that_it_left_running_goes_on(home):
    await released.run(LEAVE_RUNNING, home)
    (old,) = processes.vms_in(home)
    async with qsbx.open_host(home) as host, await host.get("web") as sb:
        async with (await sb.fork())[0] as fork:
            await fork.run("echo other | tee note >/dev/shm/note", check=True)
            assert await guests.count(fork)
        assert await output(sb, "cat note /dev/shm/note") == "mark\nmark"
        assert await guests.count(sb) and not processes.is_alive(old)


async def test_a_guest_that_it_saved_still_moves_files_and_streams(home, tmp_path):
    await released.run(LEAVE_RUNNING, home)
    (top := tmp_path / "top").mkdir()
    trees.change(top, random.Random(0), 60)
    (top / "large").write_bytes(data := noise(3 * MiB + 1))

    def without_what_it_cannot_keep(path):
        return {
            name: (mode, value) for name, (mode, _, _, value, _) in trees.describe(path).items()
        }

    async with qsbx.open_host(home) as host, await host.get("web") as sb:
        await sb.sleep()
        await sb.run("mkdir -p t/old t/.git; touch t/old/file", check=True)
        options = {"exclude": [".git"], "delete": True}
        for _ in range(2):
            await sb.files.upload(top, "t", **options)
            await sb.files.download("t", tmp_path / "back", **options)
            assert without_what_it_cannot_keep(tmp_path / "back") == without_what_it_cannot_keep(
                top
            )
        await sb.files.write("large", data)
        assert await sb.files.read_bytes("large") == data and await sb.files.exists("t/.git")
        assert (await sb.run("cat", stdin=data)).stdout_bytes == data
        await sb.reboot()
        await sb.files.upload(top, "t", **options)
        await sb.files.download("t", tmp_path / "back", **options)
        assert trees.describe(tmp_path / "back") == trees.describe(top)


async def test_a_guest_that_it_saved_keeps_its_network_and_gets_todays_at_a_reboot(home):
    await released.run(LEAVE_RUNNING, home)
    with servers.web() as web:
        async with qsbx.open_host(home) as host, await host.get("web") as sb:
            await sb.update(allow=[f"a.test:{web.port}"], extra_hosts={"a.test": "127.0.0.1"})
            await sb.sleep()
            assert await curl(sb, f"a.test:{web.port}") == "hello"
            assert "not on port 1" in await curl(sb, "a.test:1")
            assert "Could not resolve" in await curl(sb, "b.test")
            await sb.reboot()
            assert await curl(sb, f"a.test:{web.port}") == "hello"
            assert "(7)" in await curl(sb, "a.test:1")


SEND = """
import sys, trio, qsbx
from tests.support import guests

async def main(home, url, token):
    async with qsbx.open_host(home) as host, qsbx.connect(url, token) as there:
        for name in ("running", "asleep"):
            sb = await host.create(name=name, persistent=True, **guests.SMALL)
            await guests.start_counter(sb)
            if name == "asleep":
                await sb.sleep()
            await sb.migrate(there)

trio.run(main, *sys.argv[1:])
"""


THERE_AND_BACK = """
import sys, trio, qsbx
from tests.support import guests

async def main(home, url, token):
    async with qsbx.open_host(home) as host, qsbx.connect(url, token) as there:
        sb = await host.create(**guests.SMALL)
        await guests.start_counter(sb)
        for target in (there, host):
            assert (await sb.migrate(target)).live and await guests.count(sb)

trio.run(main, *sys.argv[1:])
"""


async def test_its_guests_move_back_from_this_release(home):
    async with qsbx.open_server(home, listen="ws://127.0.0.1:0") as server:
        token = await server.host.tokens.create(scopes="admin")
        old = homes.stock(home.with_name("old"))
        await released.run(THERE_AND_BACK, old, server.urls[0], token.secret)


async def test_its_guests_move_to_this_release(home):
    old = homes.stock(home.with_name("old"))
    async with qsbx.open_server(home, listen="ws://127.0.0.1:0") as server:
        token = await server.host.tokens.create(scopes="admin")
        await released.run(SEND, old, server.urls[0], token.secret)
        for name in ("running", "asleep"):
            async with await server.host.get(name) as sb:
                await sb.sleep()
                assert await guests.count(sb)


def test_its_examples_that_have_changed_since_still_run_as_they_were(home):
    """The others are today's, which have their own tests."""
    ours = Path(__file__).parents[2] / "examples"
    theirs = sorted((released.source() / "examples").glob("*.py"))
    changed = [path for path in theirs if path.read_bytes() != (ours / path.name).read_bytes()]
    assert changed
    for path in changed:
        assert subprocess.check_output([sys.executable, path])
