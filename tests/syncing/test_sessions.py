"""A sync with a real guest, through all that can happen to one."""

import contextlib
import itertools
import random
import shutil

import pytest
import trio

import qsbx
from qsbx._api.syncing import hints, session
from qsbx._model.syncing import ReadWatch, Report, Reports
from qsbx_agent import inotify, syncing
from tests.support import guests, homes, serving
from tests.support.folders import Tokens, describe, fill, random_change, texts
from tests.support.guests import output
from tests.support.processes import eventually


async def in_guest(sb, scratch, path="project"):
    await sb.files.download(path, scratch / "seen", delete=True)
    return describe(scratch / "seen")


def guest_has(sb, path, text):
    async def check():
        with contextlib.suppress(FileNotFoundError):
            return await sb.files.read_text(f"project/{path}") == text

    return check


async def test_changes_go_both_ways_by_themselves(host, sb, ours, scratch):
    fill(ours, {".gitignore": "*.log", "src/a": "1", "old": "", "large": "x" * (3 << 20)})
    async with sb.sync(ours, "project", write_back=True) as sync:
        assert await in_guest(sb, scratch) == describe(ours)
        fill(ours, {"src/a": "2", "new/deep/b": "3", "own.log": ""})
        await eventually(guest_has(sb, "src/a", "2"))
        await eventually(guest_has(sb, "new/deep/b", "3"))
        await output(sb, "cd project; rm old; mv src lib; echo 4 >lib/c; echo >>large; >its.log")
        await eventually(lambda: (ours / "lib/c").exists() and not (ours / "old").exists())
        await output(sb, "cd project; printf 5 >>lib/a; ln -s /etc/passwd link")
        assert (await sync.next_conflict()).path == "link"
        await output(sb, "cd project; rm link; echo last >words")
    assert texts(ours)["lib/a"] == "25" and texts(ours)["words"] == "last\n"
    there, here = await in_guest(sb, scratch), describe(ours)
    assert (there.pop("its.log"), here.pop("own.log"), sync.conflicts) == ("", "", [])
    assert there == here
    logged = [entry.data for entry in await host.audit.read(sb.id) if entry.type == "Requested"]
    assert any(e["operation"] == "swap_entries" and "src/a" in str(e["details"]) for e in logged)
    with pytest.raises(qsbx.StaleHandle, match="has ended"):
        await sync.flush()


@pytest.mark.parametrize("is_polled", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_only_a_change_that_counts_wakes_the_sandbox(host, ours, monkeypatch, is_polled):
    monkeypatch.setattr(syncing, "is_shared", lambda _: is_polled)
    monkeypatch.setattr(session, "_POLL_SECONDS", 0.1)
    if is_polled:
        monkeypatch.setattr(inotify.Watches, "add", lambda *_: None)
    sb = await host.create(idle=1)
    async with sb.sync(fill(ours, {".gitignore": "out", "d/a": "1"}), "project", write_back=True):
        await eventually(guests.is_in(sb, "asleep"))
        async with host.events(sandbox=sb.id) as events:
            fill(ours, {"out/x": "", "d/out": ""})
            (ours / "d/a").read_text()
            with trio.move_on_after(1.5):
                async for event in events:
                    assert not isinstance(event, qsbx.Requested)
        assert await guests.state(sb) == "asleep"
        fill(ours, {"d/a": "2"})
        await eventually(guests.is_in(sb, "running"))
        await eventually(guest_has(sb, "d/a", "2"))


async def test_a_restore_or_a_removed_folder_is_not_taken_for_edits(sb, ours, scratch, monkeypatch):
    monkeypatch.setattr(hints, "_LATER_SECONDS", 10)  # However slow the guest's `rm` is.
    async with sb.sync(fill(ours, {"a": "1", "b": "1"}), "project", write_back=True) as sync:
        await output(sb, "printf 2 >project/a")
        checkpoint = await sb.checkpoint()
        await sync.flush()
        await output(sb, "cd project; printf 3 >a; rm b; mkdir d; printf 3 >d/c")
        await sync.flush()
        await sb.restore(checkpoint)
        await eventually(guest_has(sb, "d/c", "3"))
        for script in ("true", "rm -r project", "mv project other; mkdir -p project"):
            await output(sb, script)
            await sync.flush()
            assert texts(ours) == {"a": "3", "d/c": "3"} and sync.conflicts == []
            assert await in_guest(sb, scratch) == describe(ours)


@pytest.mark.slow
async def test_it_goes_on_after_a_stop_and_a_reboot(sb, ours, scratch):
    async with sb.sync(fill(ours, {"a": "1"}), "project", write_back=True) as sync:
        await sb.stop()
        fill(ours, {"a": "2"})
        with pytest.raises(qsbx.NotRunning):
            await sync.flush()
        await sb.start()
        await eventually(guest_has(sb, "a", "2"))
        await sb.reboot()
        await sync.flush()
        await output(sb, "printf 3 >project/a")
    assert texts(ours) == await in_guest(sb, scratch) == {"a": "3"}


async def test_a_later_sync_goes_on_from_the_last_also_in_a_fork(sb, ours, scratch):
    fill(ours, dict.fromkeys(["ours", "theirs", "we remove", "they remove"], "1"))
    async with sb.sync(ours, "project", write_back=True):
        (fork,) = await sb.fork()
    fill(ours, {"ours": "2"})
    (ours / "we remove").unlink()
    await output(sb, "cd project; printf 2 >theirs; rm 'they remove'")
    for each in (sb, fork):
        async with each.sync(ours, "project", write_back=True) as sync:
            assert texts(ours) == await in_guest(each, scratch) == {"ours": "2", "theirs": "2"}
            assert sync.conflicts == []
    await output(sb, "rm -r project; mkdir project; >project/new")
    async with sb.sync(ours, "project", write_back=True):
        assert set(texts(ours)) == {"ours", "theirs", "new"}
        (ours / "new").unlink()
    for path in ours.iterdir():
        path.unlink()
    async with sb.sync(ours, "project", write_back=True):
        assert texts(ours) == {"ours": "2", "theirs": "2"}


async def test_the_guests_work_comes_home_however_the_block_ends(sb, ours):
    with pytest.raises(qsbx.CommandFailed):
        async with sb.sync(ours, "project", write_back=True):
            await sb.run("exec 3>project/failed; echo 1 >&3; sleep 100 & false", check=True)
    with trio.CancelScope() as scope:
        async with sb.sync(ours, "project", write_back=True):
            await sb.run("exec 3>project/cancelled; echo 2 >&3; sleep 100 &")
            scope.cancel()
            await trio.sleep_forever()
    assert texts(ours) == {"failed": "1\n", "cancelled": "2\n"}


async def test_each_failure_names_its_cause(sb, ours, monkeypatch):
    fill(ours, {"file": "", "d/a": ""})
    for source, destination, kind, cause in (
        (ours / "nothing", "project", qsbx.InvalidOption, "No such file"),
        (ours / "file", "project", qsbx.InvalidOption, "not a folder"),
        (ours, "/etc", PermissionError, "/etc"),
        (ours, "/etc/passwd", NotADirectoryError, "/etc/passwd"),
    ):
        with pytest.raises(kind, match=cause):
            async with sb.sync(source, destination):
                pass
    with pytest.raises(qsbx.InvalidOption, match="local"):
        async with sb.sync(ours, "project") as sync:
            await output(sb, "chmod a-w project/d")
            fill(ours, {"d/a": "1"})
            await sync.flush()
            assert [(c.path, c.reason) for c in sync.conflicts] == [
                ("d/a", "in the guest: Permission denied")
            ]
            await output(sb, "chmod u+w project/d")
            await sync.flush()
            assert sync.conflicts == [] and await guest_has(sb, "d/a", "1")()
            ours.rename(ours.with_name("moved"))
    assert await guest_has(sb, "d/a", "1")()

    async def lying(request):
        if isinstance(request, ReadWatch):
            return Reports(number=1, events=(Report(mask=8, cookie=0, path=b"../x"),), is_all=True)
        return await sb._link.transport.call(request)

    monkeypatch.setattr(sb._link, "call", lying)
    with pytest.raises(qsbx.ProtocolError, match="impossible name"):
        async with sb.sync(ours.with_name("moved"), "project", write_back=True):
            pass


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
async def test_random_changes_among_sleeps_restores_and_dropped_connections_lose_nothing(
    home, ours, scratch, seed
):
    chance, tokens, numbers = random.Random(seed), Tokens(), itertools.count()
    unflushed, checkpoints = set(), []  # A restore gives up what only the guest has.

    async def change_at_home():
        script = ["sh", "-c", random_change(chance, f"h{next(numbers)}"), "sh", ours.parent]
        options = {"capture_stdout": True, "capture_stderr": True, "check": False}
        tokens.note((await trio.run_process(script, cwd=ours, **options)).stdout.decode())

    async def change_in_guest():
        unflushed.add(token := f"g{next(numbers)}")
        script = ["sh", "-c", random_change(chance, token), "sh", "/workspace"]
        tokens.note((await direct.run(script, cwd="project")).stdout)

    async def flush():
        await sync.flush()
        unflushed.clear()
        assert not tokens.lost_from(ours)

    async def checkpoint():
        checkpoints.append(await direct.checkpoint())

    async def restore():
        tokens.owed -= unflushed
        await direct.restore(chance.choice(checkpoints))

    async def drop():
        link.cut()

    async with (
        qsbx.open_server(home, listen="ws://127.0.0.1:0") as server,
        serving.link_to(server.urls[0]) as link,
        qsbx.connect(link.url, (await server.host.tokens.create(tenant="ann")).secret) as host,
        await host.create() as sb,
    ):
        direct = await server.host.get(sb.id)
        steps = [change_at_home, change_in_guest] * 9 + [
            direct.sleep,
            checkpoint,
            restore,
            drop,
            flush,
        ]
        link.cut_after = lambda: chance.randint(4_000, 40_000)
        async with sb.sync(ours, "project", write_back=True) as sync:
            await checkpoint()
            for _ in range(3):
                chance.shuffle(steps)
                for step in steps:
                    await step()
        assert await in_guest(direct, scratch) == describe(ours)
    assert not tokens.lost_from(ours) and tokens.checked
    copies = {path for path in describe(ours) if ".conflict-" in path.rpartition("/")[2]}
    assert {each.copy for each in sync.conflicts} - {None} == copies


@pytest.mark.slow
async def test_it_follows_a_sandbox_to_another_host(home, ours, scratch):
    other = homes.stock(home.with_name("other"))
    async with (
        serving.remote_host(home) as a,
        serving.remote_host(other) as b,
        await a.create() as sb,
        sb.sync(fill(ours, {"a": "1"}), "project", write_back=True),
    ):
        await sb.migrate(b)
        fill(ours, {"a": "2"})
        await eventually(guest_has(sb, "a", "2"))
        await output(sb, "rm project/a")
        await eventually(lambda: not (ours / "a").exists())
    shutil.rmtree(other)
