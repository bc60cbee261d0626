"""Destroying a sandbox.

The step that counts is one rename into the trash, which needs no free space. Whoever holds the
lock on a folder in the trash finishes the job, and any process takes up one that nobody holds.
"""

import contextlib
from pathlib import Path

from .. import _tasks
from .._model.errors import Error, StorageError
from .._model.info import Removal
from .._model.records import Manifest, Snapshot
from .._model.states import State
from .._qemu import launcher
from .._store import files, folders, locks
from .._store.home import Home, blocking
from . import power, reservations, volumes, waking
from .machine import Machine

CHECKPOINTS = "checkpoints"
_UNFINISHED = "unfinished"


async def destroy(machine: Machine, why: str, *, unfinished: bool = False) -> Removal:
    """Destroy a sandbox, from any state. A cancelled caller still waits for the end.

    An `unfinished` one was never given to a caller, so its volumes stay as they were.
    """
    machine.end(why)
    keeps_data = machine.manifest.has_leases and not unfinished
    if machine.vm is not None and not keeps_data:
        machine.vm.abort()  # This also ends any transition that is waiting for it.

    async def work() -> Removal:
        if machine.state is State.DESTROYED:
            return Removal()
        if machine.onward is not None:
            raise machine.gone()
        had_process, home = machine.vm is not None, machine.context.home
        machine.channel.fail_all(machine.gone())
        # Only what a crash could leave harmlessly half done comes before the rename.
        if keeps_data and machine.state is State.ASLEEP:
            await _wake_if_unflushed(machine)
        answers = keeps_data and await power.flush(machine)
        held = condemn(home, machine.folder, unfinished=unfinished)
        if keeps_data and machine.vm is not None:
            flushed = answers and await machine.vm.flush("shut_down")
            await machine.vm.quit()
            if flushed:
                launcher.note_flushed(home.trash / machine.folder.name)
        await power.drop_vm(machine)
        machine.mark_destroyed()
        return await finish(home, machine.manifest.id, held, had_process)

    return await _tasks.shielded(machine.transition, work, final=True)


async def _wake_if_unflushed(machine: Machine) -> None:
    """Wake a guest whose memory may hold writes to a kept volume. It does not queue for room."""
    manifest = machine.manifest
    keeps = any(disk.leased and disk.keep for disk in manifest.disks)
    if keeps and not manifest.flushed and manifest.leaving is None:
        machine.flushing = True
        with contextlib.suppress(Error, OSError):  # Its volumes are then marked.
            await waking.resume(machine)


async def leave(machine: Machine, name: str) -> None:
    """Remove the copy of a sandbox that has migrated, and of the volumes that went with it."""
    home, manifest = machine.context.home, machine.manifest
    async with home.lock():
        for disk in manifest.disks:
            if (leased := volumes.leased_by(home, manifest, disk)) is not None:
                await home.discard(leased[0])
        held = locks.try_lock(machine.folder)
        machine.folder.rename(home.trash / name)
        home.sandbox_names.unlink(manifest)
    await finish(home, name, held)
    await blocking(files.sync, home.sandboxes, home.volumes)


def condemn(home: Home, folder: Path, *, unfinished: bool) -> int | None:
    """Move a sandbox's folder to the trash, and return the lock to `finish` it with."""
    try:
        held = locks.try_lock(folder)
    except FileNotFoundError:
        return None
    if unfinished:
        with contextlib.suppress(OSError):
            (folder / _UNFINISHED).touch()
    folder.rename(home.trash / folder.name)
    return held


async def finish(home: Home, id: str, held: int | None, had_process: bool = False) -> Removal:
    """Remove a folder from the trash, with all that belongs to it, and release its lock."""
    try:
        return await _tasks.shielded(_finish, home, home.trash / id, had_process)
    finally:
        if held is not None:
            locks.close(held)


async def _finish(home: Home, folder: Path, had_process: bool) -> Removal:
    removed, freed = ["process"] if had_process else [], 0
    kept: list[str] = []
    manifest = folders.read_if_whole(Manifest, folder)
    # A folder under another name is a copy on its way in or out, to which nothing belongs.
    if manifest is not None and manifest.id != folder.name:
        manifest = None
    hands_back = manifest is not None and not (folder / _UNFINISHED).exists()
    if (orphan := await launcher.find(folder)) is not None:
        if manifest and hands_back and _may_flush(manifest):
            await orphan.flush_and_kill()
        orphan.kill()
        await orphan.wait()
        removed = ["process"]
    if manifest is not None:
        if manifest.memory is not None:
            removed.append("memory")
            link = reservations.link_of(home, manifest.memory, manifest.hardware.memory)
            link.unlink(missing_ok=True)
            # First, so that a full disk has room for the volumes' records.
            freed += await blocking(folders.remove, folder / manifest.memory)
        removed.append("disk")
        own = folders.read_all(Snapshot, folder / CHECKPOINTS)
        removed += [f"checkpoint {snapshot.id}" for _, snapshot in own]
        if hands_back:
            flushed = power.is_flushed(manifest, folder)
            gone, kept = await volumes.hand_back(home, manifest, folder, flushed=flushed)
            removed += gone
        named = folders.read_all(Snapshot, home.checkpoints)
        kept += [f"checkpoint {each.name}" for _, each in named if each.sandbox == manifest.id]
        async with home.lock():
            home.sandbox_names.unlink(manifest)
    freed += await home.discard(folder)
    if folder.exists() or (home.sandboxes / folder.name).exists():
        raise StorageError(f"the files of the sandbox {folder.name} could not be removed")
    return Removal(removed=tuple(removed), kept=tuple(kept), freed=freed)


def _may_flush(manifest: Manifest) -> bool:
    """Whether a guest has volumes, and is certain to have no other copy that runs or is saved."""
    return manifest.has_leases and manifest.state.has_process and manifest.leaving is None
