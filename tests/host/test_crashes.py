"""The owner is killed at each step of each operation. The next finds the old state or the new."""

import itertools
import signal

import pytest
import trio

import qsbx
from qsbx._model.records import Manifest
from qsbx._store import folders
from tests.support import guests, homes, owners, processes

OPERATIONS = {
    "create": "await host.create(name='new', persistent=True, **guests.SMALL)",
    "create-ephemeral": "await host.create(name='new', **guests.SMALL)",
    "sleep": "await sb.sleep()",
    "wake": "await sb.wake()",
    "checkpoint": "await sb.checkpoint('saved')",
    "restore": "await sb.restore('start')",
    "fork": "await sb.fork(2, name='new')",
    "destroy": "await sb.destroy()",
}
MERGING = ("sleep", "checkpoint")  # They take other steps when much memory has changed.
NEW_SANDBOXES = {"create": {"new"}, "fork": {"new-1", "new-2"}}

slow = pytest.mark.slow


async def make_subject(host, operation):
    options = {"volumes": {"/data": "data"}} if operation == "destroy" else {}
    sb = await host.create(name="subject", persistent=True, **options, **guests.SMALL)
    await guests.start_counter(sb)
    await sb.run("echo mark | tee disk >/dev/shm/memory", check=True)
    if options:
        await sb.files.write("/data/file", sb.id)
    if operation == "restore":
        await sb.checkpoint("start")
    return sb.id


async def require_whole(sb):
    assert await guests.count(sb)
    for path in ("disk", "/dev/shm/memory"):
        assert await sb.files.read_text(path) == "mark\n"


async def require_no_strays(home, listed):
    assert len(processes.vms_in(home)) == sum(info.state.has_process for info in listed)
    assert sorted(path.name for path in home.glob("sandboxes/*")) == sorted(i.id for i in listed)
    assert list(home.glob("trash/*")) == []
    assert len(list(home.glob("owners/*"))) == 1
    await processes.eventually(lambda: not homes.staged(home))
    for folder in home.glob("sandboxes/*"):
        assert {path.name for path in folder.glob("*-*")} == set(
            folders.Folder(folder).read(Manifest).files()
        )


async def inspect(home, host, operation, subject):
    """Check what a crash left, undo the operation, and return whether it had taken effect."""
    names = {info.name for info in await host.list()}
    sandboxes = {name: await host.get(name) for name in names}
    await require_no_strays(home, await host.list())
    done = names - {"subject"}
    assert done in (set(), NEW_SANDBOXES.get(operation))
    if operation == "destroy" and not names:
        async with await host.create(volumes={"/data": "data"}, **guests.SMALL) as reader:
            assert await reader.files.read_text("/data/file") == subject
        return True
    sb = sandboxes["subject"]
    done = done or await guests.state(sb) == {"sleep": "asleep", "wake": "running"}.get(operation)
    if operation == "checkpoint" and await host.checkpoints.list():
        sandboxes["copy"] = await host.create(checkpoint="saved")
        await host.checkpoints.remove("saved")
        done = True
    if operation == "restore":
        both = {await sb.files.exists(path) for path in ("later", "/dev/shm/later")}
        assert len(both) == 1
        done = both == {False}
    for name, each in sandboxes.items():
        if operation == "create" and name == "new":
            await each.run(["true"], check=True)
        else:
            await require_whole(each)
        if each is not sb:
            await each.destroy()
    return bool(done)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("operation", "stride", "merges"),
    [
        *(pytest.param(name, 7, False, id=f"{name}-some") for name in ("sleep", "wake")),
        *(pytest.param(name, 1, False, id=f"{name}-every", marks=slow) for name in OPERATIONS),
        *(pytest.param(name, 1, True, id=f"{name}-merging", marks=slow) for name in MERGING),
    ],
)
async def test_a_crash_leaves_the_old_state_or_the_new(home, operation, stride, merges):
    outcomes = []
    async with qsbx.open_host() as host:
        await host.volumes.create("data", size="16M")
        subject = await make_subject(host, operation)
    for step in itertools.count(0, stride):
        body = f"""
            from tests.support import crashing
            sb = await host.get("subject")
            if {operation in ("sleep", "checkpoint", "restore", "fork", "destroy")}:
                await sb.files.write("later", "")
                await sb.files.write("/dev/shm/later", "")
            if {merges}:
                qsbx._store.memory.should_merge = lambda *_, **__: True
            crashing.arm({step})
            {OPERATIONS[operation]}
            os.write(1, b"finished")
            os.kill(os.getpid(), signal.SIGKILL)
        """
        owner = await trio.run_process(owners.argv(body), capture_stdout=True, check=False)
        assert owner.returncode == -signal.SIGKILL
        print(step, owner.stdout.decode().strip())  # noqa: T201 - a failure's report shows the step
        async with qsbx.open_host() as host:
            outcomes.append(await inspect(home, host, operation, subject))
            if owner.stdout == b"finished":
                for info in await host.list():
                    await (await host.get(info.id)).destroy()
                break
            if not await host.list():
                subject = await make_subject(host, operation)
    assert not outcomes[0]
    assert outcomes[-1] or operation == "create-ephemeral"
    assert homes.leftovers(home) == []
