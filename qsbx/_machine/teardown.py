"""Destroying a sandbox. Once its folder is in the trash, any process can finish the job."""

import contextlib

from .. import _tasks
from .._model.errors import Error, StorageError
from .._model.info import Removal
from .._model.records import Manifest, Release
from .._model.states import Phase, State
from .._qemu import launcher
from .._store.home import Home, blocking
from .._store.sandboxes import Trashed, checkpoints_in
from . import power, volumes
from .machine import Machine, Transition


async def destroy(machine: Machine, why: str, *, unfinished: bool = False) -> Removal:
    """Destroy a sandbox, from any state. A cancelled caller still waits for the end.

    An `unfinished` one was never given to a caller, so its volumes stay as they were.
    """
    machine.end(why)
    keeps_data = machine.manifest.has_leases and not unfinished
    if machine.vm is not None and not keeps_data:
        machine.vm.abort()  # This also ends any transition that is waiting for it.

    async def work(t: Transition) -> Removal:
        if machine.state is State.DESTROYED:
            return Removal()
        if machine.phase is Phase.MOVED:
            raise machine.refusal()
        had_process, home = machine.vm is not None, machine.context.home
        machine.channel.fail_all(machine.refusal())
        # Only what a crash could leave harmlessly half done comes before the move to the trash.
        if keeps_data and machine.state is State.ASLEEP:
            await _wake_if_unflushed(t)
        answers = keeps_data and await power.flush(t)
        trashed = home.trash.add(machine.folder, unfinished=unfinished)
        if keeps_data and machine.vm is not None:
            if answers and await machine.vm.flush("shut_down"):
                # Noted while QEMU lives, since after a crash nobody could ask the guest again.
                await machine.vm.quit(lambda: launcher.note_flushed(trashed.folder.path))
            else:
                await machine.vm.quit()
        await t.drop_vm()
        t.mark_destroyed()
        return await finish(home, trashed, had_process)

    return await _tasks.shielded(machine.transition, work, final=True)


async def _wake_if_unflushed(t: Transition) -> None:
    """Wake a guest whose memory may hold writes to a kept volume, even beyond the capacity."""
    manifest = t.manifest
    keeps = any(disk.leased and disk.keep for disk in manifest.disks)
    if keeps and not manifest.flushed and manifest.leaving is None:
        with contextlib.suppress(Error, OSError):  # Its volumes are then marked as unflushed.
            await power.resume(t)


async def remove_copy(t: Transition, name: str) -> None:
    """Remove this home's copy of a sandbox that has left, and of its writable volumes."""
    home, manifest = t.machine.context.home, t.manifest
    async with home.lock():
        for disk in manifest.disks:
            if (leased := volumes.leased_by(home, manifest, disk)) is not None:
                await home.discard(leased[0])
        trashed = home.trash.add(t.machine.folder, name)
        home.sandboxes.unlist(manifest)
    await finish(home, trashed)
    await blocking(home.sandboxes.sync)
    await blocking(home.volumes.sync)


async def finish(home: Home, trashed: Trashed, had_process: bool = False) -> Removal:
    """Remove a folder from the trash, with all that belongs to it, and release its lock."""
    try:
        return await _tasks.shielded(_finish, home, trashed, had_process)
    finally:
        trashed.release()


async def _finish(home: Home, trashed: Trashed, had_process: bool) -> Removal:
    folder, removed, freed = trashed.folder, ["process"] if had_process else [], 0
    kept: list[str] = []
    manifest = folder.read_if_whole(Manifest)
    # A folder under another name is a copy on its way in or out, to which nothing belongs.
    if manifest is not None and manifest.id != folder.name:
        manifest = None
    if (orphan := await launcher.find(folder.path)) is not None:
        if manifest and not trashed.is_unfinished and _may_flush(manifest):
            await orphan.flush_and_kill()
        orphan.kill()
        await orphan.wait()
        removed = ["process"]
    if manifest is not None:
        home.reservations.release(home.reservations.name_of(folder, manifest.hardware.memory))
        removed += ["memory"] * (manifest.state.has_memory or manifest.memory is not None)
        # First, so that a full disk has room for the volumes' records.
        for name in filter(None, (manifest.changes, manifest.memory)):
            freed += await blocking(folder.remove, name)
        removed += ["disk", *(f"checkpoint {each.id}" for each in checkpoints_in(folder).all())]
        if not trashed.is_unfinished:
            flushed = power.is_flushed(manifest, folder)
            gone, kept = await volumes.hand_back(home, manifest, folder, flushed=flushed)
            removed += gone
        named = home.checkpoints.all()
        kept += [f"checkpoint {each.name}" for each in named if each.sandbox == manifest.id]
        if (stored := manifest.stored) is not None:
            release = Release(store=stored.store, sandbox=manifest.id, leases=stored.leases)
            await blocking(home.release, release)
        async with home.lock():
            home.sandboxes.unlist(manifest)
    freed += await home.discard(folder)
    if folder.exists() or folder.name in home.sandboxes:
        raise StorageError(f"the files of the sandbox {folder.name} could not be removed")
    return Removal(removed=tuple(removed), kept=tuple(kept), freed=freed)


def _may_flush(manifest: Manifest) -> bool:
    """Whether a guest has volumes, and is certain to have no other copy that runs or is saved."""
    return manifest.has_leases and manifest.state.has_process and manifest.leaving is None
