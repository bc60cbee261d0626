"""A host inside somebody else's program."""

import os
import stat
import subprocess
import threading

import pytest
import trio

import qsbx
from tests.support import homes, processes, serving
from tests.support.guests import output


async def test_open_sandbox_leaves_nothing_and_lets_a_lone_exception_out_as_itself(home):
    before = processes.descriptors()
    with pytest.raises(KeyError):
        async with qsbx.open_sandbox() as sb:
            await sb.run("true", check=True)
            raise KeyError
    assert homes.leftovers(home) == processes.vms_in(home) == []
    assert processes.descriptors() == before
    assert "qsbx-qmp" not in [thread.name for thread in threading.enumerate()]
    with pytest.raises(qsbx.SandboxGone):
        await sb.run("true")


async def test_cancellation_at_any_moment_leaves_nothing(home):
    before, delay, outcomes = processes.descriptors(), 0.0, []
    while "finished" not in outcomes:
        with trio.move_on_after(delay) as scope:
            async with qsbx.open_sandbox() as sb:
                await sb.sleep()
                await sb.files.write("file", "x")
        outcomes.append("cancelled" if scope.cancelled_caught else "finished")
        assert homes.leftovers(home) == processes.vms_in(home) == processes.watchdogs_in(home) == []
        assert processes.descriptors() == before
        delay = delay * 1.4 + 0.005
    assert len(outcomes) > 5


async def test_cancelling_a_templates_boot_leaves_nothing(home):
    templates = sorted(home.glob("templates/*"))
    async with qsbx.open_host() as host:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: host.create(memory="333M"))
            await processes.eventually(lambda: processes.vms_in(home))
            nursery.cancel_scope.cancel()
        assert processes.vms_in(home) == []
        await processes.eventually(lambda: not homes.staged(home))
    assert sorted(home.glob("templates/*")) == templates


@pytest.mark.slow
async def test_twenty_sandboxes_leave_no_zombie_or_descriptor_and_spare_the_programs_child(host):
    await processes.end_standbys()
    others = processes.children()  # Such as a store that earlier tests share.
    child = subprocess.Popen(["sh", "-c", "exit 7"])
    await (await host.create()).destroy()
    await processes.end_standbys()
    before = processes.descriptors()
    for _ in range(20):
        await (await host.create()).destroy()
    await processes.end_standbys()
    assert processes.descriptors() == before
    assert child.wait() == 7
    assert processes.children() == others


@pytest.mark.parametrize(
    "name", ["a b,c=d:é'\"%s\n" + "x" * 200, os.fsdecode(b"not-utf8-\xff")], ids=["odd", "bytes"]
)
async def test_a_home_can_have_any_path(cached_home, scratch, name):
    async with qsbx.open_sandbox(home=homes.stock(scratch / name)) as sb:
        await sb.sleep()
        assert await output(sb, "echo fine") == "fine"


async def test_a_home_is_private(home, sb):
    await sb.checkpoint("saved")
    await sb.sleep()
    for path in [home, *home.glob("**/*")]:
        if not path.is_symlink() and not path.is_socket():
            found = path.stat()
            # Under root, QEMUs have a group of their own, which may read what they are to open.
            for_qemu = path.name == "tunnels" or (path.is_file() and found.st_gid != os.getegid())
            assert stat.S_IMODE(found.st_mode) & (0o027 if for_qemu else 0o077) == 0, path


async def test_an_unusable_home_is_named(scratch):
    (scratch / "file").touch()
    with pytest.raises(qsbx.StorageError, match=r"cannot use .*file/home(.|\n)*QSBX_HOME"):
        async with qsbx.open_host(scratch / "file/home"):
            pass


async def test_sandboxes_are_found_by_name_id_label_and_state(host):
    one = await host.create(name="one", labels={"task": "a", "try": "1"})
    two = await host.create(labels={"task": "a"})
    await two.sleep()

    async def listed(**filters):
        return [info.id for info in await host.list(**filters)]

    assert await listed(labels={"task": "a"}) == [one.id, two.id]
    assert await listed(labels={"try": "1"}) == [one.id]
    assert await listed(state="asleep") == [two.id]
    assert [(await host.get(key)).id for key in ("one", one.id, two.name)] == [
        one.id,
        one.id,
        two.id,
    ]
    with pytest.raises(qsbx.AlreadyExists):
        await host.create(name="one")
    with pytest.raises(qsbx.InvalidOption):
        await host.get("../x")
    await one.destroy()
    with pytest.raises(qsbx.NotFound):
        await host.get("one")
    await host.create(name="one")


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"image": "ubuntu"}, qsbx.NotFound, "no image named 'ubuntu'\nhint: images: base"),
        ({"user": "nobody-here"}, qsbx.InvalidOption, "no user named 'nobody-here'"),
        ({"workdir": "/etc/passwd"}, qsbx.InvalidOption, "Not a directory"),
        ({"disk": "100M"}, qsbx.InvalidOption, "base needs"),
    ],
)
async def test_a_create_that_cannot_work_says_why_and_leaves_nothing(host, options, error, cause):
    with pytest.raises(error, match=cause):
        await host.create(**options)
    assert await host.list() == []


async def test_events_tell_who_asked_for_what(host, sb):
    async with host.events(sandbox=sb.id) as events:
        await sb.run("echo hi", env={"TOKEN": "hidden"})
        event = await anext(events)
    assert (event.operation, event.details["command"]) == ("run", "echo hi")
    assert "hidden" not in repr(event)
    assert event.principal == await serving.principal(host)


async def test_gc_removes_templates_over_the_limit_and_spares_their_sandboxes(home, host, sb):
    await sb.sleep()
    removal = await host.gc(template_limit="0B")
    assert set(removal.removed) == {"template of base", "template of no image"}
    assert list(home.glob("templates/*")) == []
    await sb.run("true", check=True)


@pytest.mark.parametrize("home", [123, b"/tmp", "a\0b"])
async def test_a_home_that_is_no_path_is_refused(home):
    with pytest.raises(qsbx.InvalidOption, match="is not a path"):
        async with qsbx.open_host(home):
            pass
