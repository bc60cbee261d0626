"""Blanks: guests that have booted as far as they can with no image, and wait for their disks.

Each hardware boots once. Every image's template, and the VM that unpacks layers, resumes that.
"""

import contextlib
import hashlib
import time
from collections.abc import AsyncIterator, Sequence

import trio

from qsbx_agent.wire import BLANK_DISK

from .._images import initrd
from .._model.errors import StorageError
from .._model.records import Defaults, Disk, Hardware, Snapshot
from .._qemu import control
from .._store import memory
from .._store.folders import Folder
from .._store.home import blocking, verify
from . import hardware as fitting
from . import template_cache
from .context import Context
from .vm import BOOT_SECONDS, MemoryUnusable, Vm, open_temporary

_SETTLE_SECONDS = 0.5  # For work that the kernel has put off, which every clone would inherit.


@contextlib.asynccontextmanager
async def open_booted(
    context: Context, hardware: Hardware, folder: Folder, disks: Sequence[Disk]
) -> AsyncIterator[tuple[Vm, Snapshot]]:
    """Yield a VM that is mounting the first of `disks`, and the blank that it has resumed.

    `folder` has the files of `hardware` and of `disks`. The VM is killed on exit.
    """
    async with contextlib.AsyncExitStack() as stack:
        try:
            vm, blank = await stack.enter_async_context(_loaded(context, hardware, folder, disks))
        except MemoryUnusable:  # As after a change of microcode. It has been removed.
            vm, blank = await stack.enter_async_context(_loaded(context, hardware, folder, disks))
        async with vm.step("give a guest its disks"):
            await vm.run()
            for disk in reversed(disks):  # The guest goes on once it has the first.
                await control.announce_size(vm.monitor, disk)
        yield vm, blank


@contextlib.asynccontextmanager
async def _loaded(
    context: Context, hardware: Hardware, folder: Folder, disks: Sequence[Disk]
) -> AsyncIterator[tuple[Vm, Snapshot]]:
    blank = await _link(context, hardware, folder)
    async with contextlib.AsyncExitStack() as stack:
        try:
            try:
                await verify(folder, [blank.memory])
            except StorageError as error:
                raise MemoryUnusable(error.message) from None
            opening = open_temporary(context, folder, blank.hardware, disks, blank.memory)
            vm = await stack.enter_async_context(opening)
            await vm.load(folder, disks, None, blank.saved)
        except MemoryUnusable:
            await template_cache.discard(context.home, blank)
            for name in (blank.memory, blank.saved):  # The next may have the same name.
                folder.remove(name)
            raise
        yield vm, blank


async def _link(context: Context, hardware: Hardware, into: Folder) -> Snapshot:
    key = hashlib.sha256(repr(hardware).encode() + initrd.agent_part()).hexdigest()[:32]

    async def boot(staging: Folder) -> Snapshot:
        staging.link(hardware.files(), into)
        await verify(staging, hardware.files())
        return await _boot(context, key, fitting.with_current_agent(hardware, staging), staging)

    return template_cache.link(context.home, key, into) or await template_cache.make(
        context, key, into, "Preparing a guest of this shape", "booting it once", boot
    )


async def _boot(context: Context, key: str, hardware: Hardware, folder: Folder) -> Snapshot:
    disk = Disk(slot=0, size=BLANK_DISK, layers=(folder.new_layer(BLANK_DISK),))
    async with (
        open_temporary(context, folder, hardware, [disk]) as vm,
        vm.step("boot a guest", BOOT_SECONDS),
    ):
        await vm.attach(folder, [disk])
        await vm.run_until_blank()
        await trio.sleep(_SETTLE_SECONDS)
        await vm.freeze()
        saved = await vm.save_devices(folder, close_disks=True)
        base, _ = await blocking(memory.save, vm.ram, folder, None)
        await vm.require_alive()
    return Snapshot(
        id=key,
        name=None,
        sandbox=None,
        created_at=time.time(),
        image="",
        defaults=Defaults(),
        hardware=hardware,
        disks=(disk,),
        memory=base,
        saved=saved,
    )
