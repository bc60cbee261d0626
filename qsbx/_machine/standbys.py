"""QEMUs that are started before they are needed, since starting one is most of a wake.

A standby has mapped a base and opened the first layers of a root disk, so it can become any guest
that has those. It has run no guest. It lives in a staging folder, and ends with its owner.
"""

import contextlib
import functools
import itertools
import logging
import os

import attrs
import trio

from .._model.errors import Error
from .._model.records import Hardware, Manifest
from .._store import memory
from .._store.folders import Folder
from .._store.home import blocking
from .vm import Shared, Vm, VmContext

MAX_STANDBYS = 4  # Each has a QEMU and a watchdog.
_REFILL_SECONDS = 0.2  # Leaves the CPUs to the guest that has just woken.

_log = logging.getLogger("qsbx")


@attrs.frozen
class _Start:
    """What a guest starts with, or what several have in common.

    Attributes:
        layers: The root disk's, with their inodes, since an archive can give any name to any data.
        pages: Those that will be changed, of which a standby takes its own copies beforehand.
    """

    base: str
    layers: tuple[tuple[str, int], ...]
    pages: set[int]

    @classmethod
    def of(cls, folder: Folder, guest: Manifest, pages: set[int]) -> "_Start":
        layers = tuple((name, folder.inode(name)) for name in guest.disks[0].layers[:-1])
        return cls(str(guest.memory), layers, pages)

    def suits(self, guest: "_Start") -> bool:
        """A base gets a new name when it is written to, which copies of its pages do not follow."""
        is_current = self.base == guest.base or not self.pages
        return is_current and guest.layers[: len(self.layers)] == self.layers

    def in_common_with(self, older: "_Start") -> "_Start":
        pairs = zip(self.layers, older.layers, strict=False)
        layers = tuple(ours for ours, _ in itertools.takewhile(lambda p: p[0] == p[1], pairs))
        return _Start(self.base, layers, self.pages & older.pages or self.pages)


@attrs.define(eq=False)
class _Standby:
    start: _Start
    shared: Shared
    vm: Vm | None = None
    is_taken: bool = False
    retire: trio.CancelScope = attrs.Factory(trio.CancelScope)
    started: trio.Event = attrs.Factory(trio.Event)  # Or failed to.
    gone: trio.Event = attrs.Factory(trio.Event)


class Standbys:
    """At most one for each hardware and base, for those that were most recently wanted."""

    def __init__(self, context: VmContext) -> None:
        self._context = context
        self._offered: dict[tuple[Hardware, int], _Standby] = {}  # By inode, the oldest first.
        self._alive: set[_Standby] = set()
        self._closed = False

    def prepare(self, folder: Folder, guest: Manifest, *, at_once: bool = False) -> None:
        """Have one started for a guest like this. It is only for speed, so nothing is raised."""
        try:
            if self._closed or (key := _key(folder, guest)) is None:
                return
            size, changes = guest.hardware.memory, guest.changes
            pages = memory.few_pages(folder, changes, size) if changes else set()
            start = _Start.of(folder, guest, pages)
            if (old := self._offered.pop(key, None)) is not None:
                if old.start.suits(start) and not old.is_taken:
                    self._offered[key] = old
                    return
                old.retire.cancel()
                start = start.in_common_with(old.start)
            self._offered[key] = self._launch_soon(folder, guest.hardware, start, at_once)
        except (Error, OSError) as error:
            _log.debug("a QEMU was not started ahead: %s", error)
        while len(self._offered) > MAX_STANDBYS:
            self._offered.pop(next(iter(self._offered))).retire.cancel()

    async def take(self, folder: Folder, guest: Manifest) -> Vm | None:
        """Return a VM for this guest, moved to its folder, if one is ready or on its way."""
        plan = await self._context.confiner.plan()
        standby = None if (key := _key(folder, guest)) is None else self._offered.get(key)
        if standby is None or standby.is_taken or (vm := standby.vm) is None:
            return None
        if not standby.start.suits(_Start.of(folder, guest, set())):
            return None
        # It stays on offer, so that `prepare` knows what its users had in common.
        standby.is_taken = True
        try:
            await standby.started.wait()
            try:
                async with vm.step("reach QEMU"):
                    await vm.require_alive()  # Its end may be too recent to have been noticed.
            except Error:
                return None
            if vm.plan is not plan or standby.vm is None:
                return None
            vm.move_to(folder)
            standby.vm = None
            return vm
        finally:
            standby.retire.cancel()

    def drop_unused(self) -> None:
        """End those that keep the space of a removed file."""
        for standby in self._alive:
            held = filter(None, [standby.shared.base, *standby.shared.layer_fds()])
            if not standby.is_taken and any(os.fstat(fd).st_nlink == 0 for fd in held):
                standby.retire.cancel()

    async def aclose(self) -> None:
        self._closed = True
        await self.end_all()

    async def end_all(self) -> None:
        for standby in (ending := list(self._alive)):
            standby.retire.cancel()
        with trio.CancelScope(shield=True):
            for standby in ending:
                await standby.gone.wait()

    def _launch_soon(
        self, source: Folder, hardware: Hardware, start: _Start, at_once: bool
    ) -> _Standby:
        """Take hold of its files now, since `source` may not last."""
        home = self._context.home
        with contextlib.ExitStack() as stack, contextlib.ExitStack() as on_error:
            shared = Shared.open(stack, source, start.base, {0: [name for name, _ in start.layers]})
            on_error.callback(home.remove, folder := home.owners.new_folder())
            folder.link(hardware.files(), source)
            on_error.pop_all()
            self._alive.add(standby := _Standby(start, shared))
            delay = 0 if at_once else _REFILL_SECONDS
            keep = functools.partial(self._keep, standby, folder, hardware, delay, stack.pop_all())
        self._context.spawn(keep)
        return standby

    async def _keep(
        self,
        standby: _Standby,
        folder: Folder,
        hardware: Hardware,
        delay: float,
        descriptors: contextlib.ExitStack,
    ) -> None:
        context = self._context
        try:
            with standby.retire:
                await trio.sleep(delay)
                plan = await context.confiner.plan()
                vm = Vm.launch(context, plan, folder, hardware, standby.shared, incoming=True)
                standby.vm = vm
                async with vm.step("start QEMU"):
                    await vm.connect()
                    await vm.devices.expect()
                    if not standby.is_taken:
                        await blocking(memory.take_copies, vm.ram, standby.start.pages)
                standby.started.set()
                await vm.ended.wait()
        except (Error, OSError) as error:
            _log.debug("a QEMU was not started ahead: %s", error)
        finally:
            left, standby.vm, standby.is_taken = standby.vm, None, True
            standby.started.set()
            try:
                if left is not None:
                    await left.kill()
                await context.home.discard(folder)
            finally:
                # The last close of a removed file frees its space, and waits for the disk.
                await blocking(descriptors.close)
                self._alive.remove(standby)
                standby.gone.set()


def _key(folder: Folder, guest: Manifest) -> tuple[Hardware, int] | None:
    """A tap must be given to QEMU at its start, so a guest on a bridge has no standby."""
    if guest.memory is None or guest.network.bridge is not None:
        return None
    return guest.hardware, folder.inode(guest.memory)
