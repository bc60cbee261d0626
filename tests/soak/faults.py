"""The faults. Each strikes only the soak's own processes, disk or store."""

import contextlib
import os
import shutil
import signal

import trio

import qsbx
from qsbx._machine import capacity
from tests.support import disks, processes, serving

from .scene import SERVER_OPTIONS

KILLED_QEMU, KILLED_WATCHDOG, KILLED_OWNER = "killed QEMU", "killed watchdog", "killed owner"
LOW_DISK, FULL_DISK = "low disk", "full disk"
CUT_STORE, SILENT_STORE = "store cut off", "silent store"
KINDS = (KILLED_QEMU, KILLED_WATCHDOG, KILLED_OWNER, LOW_DISK, FULL_DISK, CUT_STORE, SILENT_STORE)


class Faults:
    """Runs the server, and one fault at a time."""

    def __init__(self, scene, stack):
        self._scene, self._stack = scene, stack

    async def start_server(self):
        await self._stack.aclose()
        starting = serving.process(self._scene.home, **SERVER_OPTIONS)
        self._scene.server = await self._stack.enter_async_context(starting)

    async def strike_until(self, deadline):
        """Deal the kinds in shuffled rounds, so that none is left out."""
        scene = self._scene
        while True:
            for kind in scene.random.sample(KINDS, len(KINDS)):
                with trio.move_on_at(deadline):
                    await trio.sleep(scene.random.uniform(2, 14))
                    # A cold boot may outlast that gap, and struck every time it would never end.
                    while scene.overdue:
                        await trio.sleep(0.5)
                if trio.current_time() >= deadline:
                    return
                scene.counts[kind] += await self._strike(kind)

    async def _strike(self, kind):
        """Return whether there was anything to strike."""
        if kind == KILLED_OWNER:
            return await self._kill_owner()
        if kind in (CUT_STORE, SILENT_STORE):
            return await self._lose_store(kind)
        if kind in (LOW_DISK, FULL_DISK):
            return await self._fill(
                kind, capacity.DISK_FLOOR - (16 << 20) if kind == LOW_DISK else 0
            )
        return self._kill(kind, processes.vms_in if kind == KILLED_QEMU else processes.watchdogs_in)

    def _kill(self, kind, find):
        scene = self._scene
        known = [subject for subject in scene.subjects if subject.sb is not None]
        # Those in the middle of an operation first.
        for subject in sorted(known, key=lambda each: scene.random.random() - each.busy):
            for pid in find(scene.home / "sandboxes" / subject.sb.id):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                    scene.note(subject.name, kind)
                    if kind == KILLED_QEMU:  # Losing a watchdog is no excuse for anything.
                        subject.faults.append(kind)
                    return True
        return False

    async def _kill_owner(self):
        scene = self._scene
        with trio.move_on_after(10):  # Better in the middle of an operation.
            while not any(each.elsewhere and each.busy for each in scene.subjects):
                await trio.sleep(0.05)
            await trio.sleep(scene.random.uniform(0, 0.5))
        with scene.fault(KILLED_OWNER, lambda subject: subject.elsewhere):
            await scene.server.kill()
            await self.start_server()
        return any(subject.elsewhere for subject in scene.subjects)

    async def _lose_store(self, kind):
        scene = self._scene

        async def is_back():
            async with qsbx.connect(scene.server.urls[0]) as server:
                return not any([(await h.store_info()).problem for h in (scene.host, server)])

        with scene.outage(kind):
            scene.way.cut() if kind == CUT_STORE else scene.way.silence()
            try:
                await trio.sleep(scene.random.uniform(1, 25))
            finally:
                scene.way.mend()
            await processes.eventually(is_back, 120)
        return True

    async def _fill(self, kind, left):
        """Take the room away as another program's file would, but at once and with no memory."""
        disk = self._scene.home.parent
        size = shutil.disk_usage(disk).total
        with self._scene.fault(kind, lambda _: True):
            try:
                disks.leave_free(disk, left)
                await trio.sleep(self._scene.random.uniform(1, 5))
            finally:
                disks.resize(disk, size)
        return True
