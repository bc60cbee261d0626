"""The operations. Each keeps the model true whether its calls succeed or fail."""

import contextlib
import shutil

import httpx

import qsbx
from tests.support import guests, network, processes

from .model import DISK, MEMORY, SURVEY, digest
from .scene import POPULATION

# Idling is what makes room for the others.
_OPTIONS = {**guests.SMALL, **network.pinned("echo.test"), "idle": "2s"}
_MAX_CHECKPOINTS = 8


async def verify(scene, subject):
    survey = await subject.sb.run(SURVEY, check=True)
    assert subject.contents.differences(survey.stdout) == {}


async def write(scene, subject):
    old = subject.contents.on_disk()
    path = scene.random.choice(old) if len(old) > scene.random.randrange(8) else scene.fresh(DISK)
    data = scene.random.randbytes(scene.random.choice([1, 5000, 100_000, 700_000]))
    subject.contents.attempt(path, data)
    await subject.sb.files.write(path, data)
    subject.contents.acknowledge(path, data, synced=True)


async def read(scene, subject):
    path = scene.random.choice(subject.contents.on_disk())
    assert digest(await subject.sb.files.read_bytes(path)) == subject.contents.certain[path]


async def remove(scene, subject):
    path = scene.random.choice(subject.contents.on_disk())
    subject.contents.attempt(path, None)
    await subject.sb.files.remove(path)
    subject.contents.acknowledge(path, None, synced=False)


async def run(scene, subject):
    """Append to new files in memory and on disk, so that a command that ran twice would show."""
    paths, text = [scene.fresh(MEMORY), scene.fresh(DISK)], scene.fresh("text")
    for path in paths:
        subject.contents.attempt(path, text.encode())
        subject.contents.unsynced.add(path)
    try:
        result = await subject.sb.run(["tee", "-a", *paths], stdin=text, check=True)
    except qsbx.Error:
        subject.contents.spoiled.update(paths)  # It may have been killed at any point.
        raise
    assert result.stdout == text
    for path in paths:
        subject.contents.acknowledge(path, text.encode(), synced=False)


@contextlib.contextmanager
def _local_folder(scene):
    (folder := scene.local / scene.fresh("folder")).mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


async def copy_tree(scene, subject):
    """Send the same tree twice, changed between, and fetch it back."""
    with _local_folder(scene) as folder:
        (sent := folder / "sent").mkdir()
        for _ in range(2):
            for number in scene.random.sample(range(20), 8):
                (sent / str(number)).write_bytes(scene.random.randbytes(number * 1000))
            await subject.sb.files.upload(sent, "tree", delete=True)
        await subject.sb.files.download("tree", folder / "back")
        assert _bytes_in(folder / "back") == _bytes_in(sent)


def _bytes_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


async def sync(scene, subject):
    there, text = scene.fresh("/tmp/synced"), scene.fresh("text").encode()
    with _local_folder(scene) as folder:
        async with subject.sb.sync(folder, there, write_back=True) as kept:
            (folder / "ours").write_bytes(text)
            await kept.flush()
            await subject.sb.run(["cp", "ours", "theirs"], cwd=there, check=True)
        assert _bytes_in(folder) == {"ours": text, "theirs": text}
    await subject.sb.files.remove(there, recursive=True)


async def connect_out(scene, subject):
    text = scene.fresh("text")
    script = f"exec 3<>/dev/tcp/echo.test/{scene.echo_port}; echo {text} >&3; head -1 <&3"
    # A guest's connections end with its owner.
    assert (await subject.sb.run(script)).stdout == f"{text}\n" or subject.faults


async def write_by_http(scene, subject):
    path, data = scene.fresh(DISK), scene.random.randbytes(5000)
    url = f"{scene.server.http_url}/v1/sandboxes/{subject.sb.id}/files"
    headers = {"Authorization": f"Bearer {scene.token}"}
    subject.contents.attempt(path, data)
    try:
        async with httpx.AsyncClient(headers=headers, timeout=None, trust_env=False) as client:
            reply = await client.put(url, params={"path": path}, content=data)
    except httpx.TransportError as error:
        raise qsbx.HostUnreachable(repr(error)) from None
    if reply.is_error:
        raise getattr(qsbx, reply.json()["error"]["type"])(reply.text)
    subject.contents.acknowledge(path, data, synced=True)


async def persist(scene, subject):
    await subject.sb.persist()


async def recover_elsewhere(scene, subject):
    """Have another home take it from the store. The one that it leaves must then drop its copy."""

    async def is_dropped():
        return subject.name not in [info.name for info in await scene.host.list()]

    await subject.sb.sleep()
    await subject.sb.persist()
    subject.sb = await scene.other.recover(subject.sb.id, force=True)
    await verify(scene, subject)
    await processes.eventually(is_dropped)
    await subject.sb.destroy()
    scene.subjects.remove(subject)


async def pause(scene, subject):
    await subject.sb.pause()


async def sleep(scene, subject):
    await subject.sb.sleep()


async def wake(scene, subject):
    await subject.sb.wake()


@contextlib.contextmanager
def _halting(subject):
    """Only a halt that no fault came near is sure to have written out the guest's caches."""
    try:
        yield
    finally:
        if subject.faults:
            subject.contents.crash()
        else:
            subject.contents.halt()


async def stop(scene, subject):
    subject.stopped = True
    with _halting(subject):
        await subject.sb.stop()


async def start(scene, subject):
    await subject.sb.start()
    subject.stopped = False
    await verify(scene, subject)


async def reboot(scene, subject):
    subject.stopped = True
    with _halting(subject):
        await subject.sb.reboot()
    subject.stopped = False
    await verify(scene, subject)


async def checkpoint(scene, subject):
    old = subject.checkpoint
    subject.checkpoint = (await subject.sb.checkpoint(), subject.contents.copy())
    if old is not None:
        await scene.host.checkpoints.remove(old[0])


async def restore(scene, subject):
    saved, contents = subject.checkpoint
    subject.alternative = contents.copy()
    await subject.sb.restore(saved)
    subject.contents, subject.alternative, subject.stopped = subject.alternative, None, False
    await verify(scene, subject)


async def fork(scene, subject):
    child = scene.add(contents=subject.contents.copy(), elsewhere=subject.elsewhere)
    child.faults += subject.faults
    try:
        (child.sb,) = await subject.sb.fork(name=child.name)
        child.persistent = guests.manifest(scene.home, child.sb)["persistent"]
    finally:
        child.busy = False


async def create(scene, subject):
    subject.persistent = persistent = subject.elsewhere or scene.random.random() < 0.5
    if subject.elsewhere:
        async with qsbx.connect(scene.server.urls[0], reconnect="1s") as other:
            await other.create(name=subject.name, persistent=True, **_OPTIONS)
        subject.sb = await scene.host.get(subject.name)
    else:
        subject.sb = await scene.host.create(name=subject.name, persistent=persistent, **_OPTIONS)


async def destroy(scene, subject):
    await verify(scene, subject)
    subject.doomed = True
    await subject.sb.destroy()
    assert subject.name not in [info.name for info in await scene.host.list()]
    scene.subjects.remove(subject)


def _runs(scene, subject):
    return not subject.stopped


def _has_files(scene, subject):
    return not subject.stopped and subject.contents.on_disk()


def _has_room(scene, subject):
    return not subject.stopped and len(scene.subjects) < POPULATION


def _is_crowded(scene, subject):
    return not subject.stopped and len(scene.subjects) > POPULATION - 2


def _may_checkpoint(scene, subject):
    count = sum(each.checkpoint is not None for each in scene.subjects)
    return not subject.stopped and (subject.checkpoint or count < _MAX_CHECKPOINTS)


# Each operation's weight, and which subjects it suits. A boot takes as long as dozens of the rest.
OPERATIONS = {
    write: (20, _runs),
    read: (10, _has_files),
    remove: (5, _has_files),
    run: (12, _runs),
    verify: (10, _runs),
    copy_tree: (3, _runs),
    sync: (3, _runs),
    connect_out: (4, _runs),
    write_by_http: (4, lambda _, subject: subject.elsewhere and not subject.stopped),
    persist: (4, lambda _, subject: subject.persistent),
    pause: (5, _runs),
    sleep: (6, _runs),
    wake: (4, _runs),
    checkpoint: (6, _may_checkpoint),
    restore: (4, lambda _, subject: subject.checkpoint),
    fork: (4, _has_room),
    create: (6, _has_room),
    destroy: (6, _is_crowded),
    stop: (1, _runs),
    start: (12, lambda _, subject: subject.stopped),
    reboot: (1, _runs),
}
