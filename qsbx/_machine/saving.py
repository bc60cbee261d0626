"""Storing the memory of a guest that is going to sleep, which a waiting call can interrupt."""

import contextlib
import functools
import math
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

import attrs
import trio

from .._model.records import Manifest
from .._store import memory
from .._store.home import blocking
from . import capacity
from .machine import Transition

T = TypeVar("T")

_check = trio.from_thread.check_cancelled


class Interrupted(Exception):
    """A call wants the guest to run."""


async def changed(t: Transition) -> list[memory.Run]:
    async with t.vm.step("find the changed pages"):
        return await blocking(t.vm.ram.changed)


def room_to_merge(t: Transition, runs: list[memory.Run]) -> int:
    """Return the most disk space that a new base could take."""
    copied = t.machine.folder.allocated(filter(None, [t.manifest.memory]))
    return min(t.manifest.hardware.memory, copied + memory.total(runs))


class Saving:
    """One try at saving a guest. If it `gives_way`, a waiting call raises Interrupted in it."""

    def __init__(self, t: Transition, *, gives_way: bool) -> None:
        self._t, self._folder = t, t.machine.folder
        self._gives_way = gives_way
        self._target: str | None = None  # The base to merge into.
        self._made: list[str] = []

    @contextlib.contextmanager
    def cleaning_up(self) -> Iterator[None]:
        """Remove, without waiting for that, the new files that the manifest does not name."""
        try:
            yield
        finally:
            context = self._t.machine.context
            for name in set(self._made).difference(self._t.manifest.files()):
                aside = context.home.set_aside(self._folder, name)
                context.spawn(functools.partial(context.home.discard, aside))

    async def unless_woken(self, job: Callable[[], Awaitable[T]]) -> T:
        activity = self._t.machine.activity
        with activity.until_woken() if self._gives_way else contextlib.nullcontext():
            await trio.lowlevel.checkpoint_if_cancelled()
            return await job()
        raise Interrupted

    async def begin(self) -> None:
        """Do what can be done while the guest still runs."""
        capacity.require_reserve(self._t.machine.context.home, 0)
        if not self._t.vm.writes_its_base:
            await self._choose_target(await changed(self._t))
        await self.unless_woken(trio.lowlevel.checkpoint)

    async def finish(self, lap: Callable[[str], None]) -> Manifest:
        """Save a frozen guest, and return a manifest that names its files."""
        t, vm, folder = self._t, self._t.vm, self._folder
        await self.unless_woken(trio.lowlevel.checkpoint)
        async with vm.step("save the guest"):
            self._made.append(saved := await vm.save_devices(folder, close_disks=True))
        lap("save devices")
        changes = None if vm.writes_its_base else await self._write_pages()
        base = self._target or t.manifest.memory
        assert base is not None
        lap("save memory")
        if t.manifest.persistent:
            base, changes = await self._seal(base), changes and await self._seal(changes)
            sync = functools.partial(folder.sync, list(filter(None, [base, changes, saved])))
            await self.unless_woken(lambda: trio.to_thread.run_sync(sync, abandon_on_cancel=True))
            lap("sync memory")
        await self.unless_woken(trio.lowlevel.checkpoint)
        return attrs.evolve(t.manifest, memory=base, changes=changes, saved=saved)

    async def _write_pages(self) -> str | None:
        """Merge them into a base, or else return the name of their own file."""
        t, vm, folder, changes = self._t, self._t.vm, self._folder, None
        await self._choose_target(runs := await changed(t))
        async with vm.step("save the guest's memory", math.inf):
            ram = vm.ram
            if (target := self._target) is not None:
                is_blank = t.manifest.memory is None
                await self._work(lambda: memory.merge(ram, runs, folder, target, _check, is_blank))
            else:
                capacity.require_reserve(t.machine.context.home, memory.total(runs))
                changes = name = self._new_name("pages")
                await self._work(lambda: memory.pack(ram, runs, folder, name, _check))
        async with vm.step("save the guest's memory"):
            await vm.require_alive()
        return changes

    async def _choose_target(self, runs: list[memory.Run]) -> None:
        """If so many pages are to be merged, get a base that is this sandbox's alone."""
        t, folder, context = self._t, self._folder, self._t.machine.context
        base = t.manifest.memory
        in_place = base is not None and folder.is_only_holder(base)
        if self._target or not memory.should_merge(folder, base, runs, in_place=in_place):
            return
        if base is not None and in_place:
            # QEMU has its own copy of each page that a merge writes, so one may end half way. But
            # a name stands for one content, and others may still link the old name until it goes.
            await t.commit(memory=(base := memory.alias(folder, base, self._new_name("memory"))))
            in_place = folder.is_only_holder(base)
        if base is not None and in_place:
            unused = t.manifest.hardware.memory - folder.allocated([base])
            capacity.require_reserve(context.home, min(unused, memory.total(runs)))
            self._target = base
        else:
            capacity.require_reserve(context.home, room_to_merge(t, runs))
            memory.new_base(folder, target := self._new_name("memory"), t.manifest.hardware.memory)
            if (source := base) is not None:
                await self._work(lambda: memory.copy_base(folder, source, target, _check))
            self._target = target
        merged = attrs.evolve(t.manifest, memory=self._target)
        context.standbys.prepare(folder, merged, at_once=True)

    async def _seal(self, name: str) -> str:
        def seal() -> str:
            self._made.append(sealed := memory.seal(self._folder, name, _check))
            return sealed

        return await self._work(seal)

    async def _work(self, job: Callable[[], T]) -> T:
        return await self.unless_woken(lambda: trio.to_thread.run_sync(job))

    def _new_name(self, kind: str) -> str:
        self._made.append(name := memory.new_name(kind))
        return name
