"""Watching a guest's folder."""

import pytest
import trio

import qsbx
from tests.support.guests import is_in, output
from tests.support.processes import eventually


async def after(sb, changes, script):
    """Return the changes that a script makes."""
    await output(sb, f"cd w; {script}; rm -f end; mkdir end; rmdir end")
    found = []
    async for change in changes:
        if change.path != "end":
            found.append((change.kind, change.old_path, change.path + "/" * change.is_dir))
        elif change.kind == "removed":
            return [tuple(filter(None, each)) for each in dict.fromkeys(found)]
    pytest.fail("the watch has ended")


async def test_changes_come_in_order_across_a_sleep_until_the_folder_goes(host):
    sb = await host.create()
    await output(sb, "mkdir -p w/old outside/deep; touch outside/deep/x")
    async with sb.files.watch("w") as changes, sb.files.watch("w", recursive=False) as flat:
        assert await after(sb, changes, "echo 1 >old/a; chmod +x old/a; mv old/a b; rm b") == [
            *(("created", "old/a"), ("modified", "old/a"), ("metadata", "old/a")),
            *(("renamed", "old/a", "b"), ("removed", "b")),
        ]
        assert [(await anext(flat)).path for _ in range(3)] == ["b", "b", "end"]
        await sb.update(idle=1)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(anext, changes)
            await eventually(is_in(sb, "asleep"))
            nursery.cancel_scope.cancel()
        brought = await after(sb, changes, "mv ../outside in")
        assert brought == [("created", path) for path in ("in/", "in/deep/", "in/deep/x")]
        assert await after(sb, changes, "mv in new; >new/deep/y") == [
            *(("renamed", "in", "new/"), ("created", "new/deep/y")),
        ]
        await sb.files.write("w/new/deep/x", "1")
        assert await after(sb, changes, "mv new ..; touch ../new/deep/y") == [
            *(("created", "new/deep/x"), ("removed", "new/")),
        ]
        await output(sb, "rm -r w")
        assert [change.path async for change in changes] == ["old", "."]


async def test_an_edit_that_a_sync_brings_is_not_a_removal(sb, tmp_path):
    (file := tmp_path / "f").write_text("old")
    async with sb.sync(tmp_path, "w", write_back=True) as kept, sb.files.watch("w") as changes:
        file.write_text("newer")
        await kept.flush()
        assert await after(sb, changes, "true") == [("created", "f")]
        file.unlink()
        await kept.flush()
        assert await after(sb, changes, "true") == [("removed", "f")]


async def test_it_says_when_it_has_missed_changes_or_cannot_go_on(sb):
    await sb.run("echo 64 >/proc/sys/fs/inotify/max_queued_events", user="root", check=True)
    await sb.files.mkdir("w")
    checkpoint = await sb.checkpoint()
    async with sb.files.watch("w") as changes:
        await output(sb, "cd w; touch {1..100}; mkdir late")
        while (await anext(changes)).kind != "missed":
            pass
        assert ("created", "late/x") in await after(sb, changes, ">late/x")
        await sb.restore(checkpoint)
        with pytest.raises(qsbx.StaleHandle):
            await anext(changes)
    refused = {"no": FileNotFoundError, "/etc/passwd": NotADirectoryError, "/root": PermissionError}
    for path, error in refused.items():
        with pytest.raises(error):
            async with sb.files.watch(path):
                pass
