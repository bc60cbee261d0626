"""What must stay flat while the soak runs: this process's memory and descriptors, and the disks."""

import itertools
import os
import statistics

import trio

from qsbx._qemu import probe
from tests.support import processes

_EVERY_SECONDS, _COLLECT_SECONDS = 20, 60
MiB = 1 << 20

# By how much each may be larger in the last third than in the second: a factor, and then an amount.
# The sandboxes of the moment decide all but memory, so those vary more.
ALLOWED = {
    "memory, MiB": (1.1, 16),
    "descriptors": (1.25, 16),
    "home, MiB": (1.5, 0),
    "store, MiB": (1.5, 0),
}


def _allocated(home):
    """Leave out the audit log, which is meant to grow."""
    sizes = {}
    for folder, _, names in os.walk(home):
        for name in names if not folder.startswith(str(home / "audit")) else ():
            try:
                found = os.lstat(os.path.join(folder, name))
            except FileNotFoundError:
                continue
            sizes[found.st_ino] = found.st_blocks * 512
    return sum(sizes.values())


class Gauges:
    def __init__(self, scene, store):
        self._scene, self._store = scene, store
        self._readings = {name: [] for name in ALLOWED}

    def _read(self):
        home, store = _allocated(self._scene.home), self._store.size()
        memory = probe.owned_memory(os.getpid())
        return memory / MiB, processes.descriptors(), home / MiB, store / MiB

    async def watch_until(self, deadline):
        while trio.current_time() < deadline:
            values = await trio.to_thread.run_sync(self._read)
            for readings, value in zip(self._readings.values(), values, strict=True):
                readings.append(value)
            await trio.sleep(_EVERY_SECONDS)

    async def collect_until(self, deadline):
        """Hosts do this by themselves only every few hours."""
        while trio.current_time() + _COLLECT_SECONDS < deadline:
            await trio.sleep(_COLLECT_SECONDS)
            done = await self._scene.other.gc()
            self._scene.counts["collections put off" if done.kept else "collections"] += 1

    def thirds(self):
        """Return each gauge's median in each third of the soak."""

        def medians(values):
            edges = [len(values) * n // 3 for n in range(4)]
            return [
                round(statistics.median(values[a:b] or [0])) for a, b in itertools.pairwise(edges)
            ]

        return {name: medians(values) for name, values in self._readings.items()}

    def grown(self):
        return {
            name: thirds
            for name, thirds in self.thirds().items()
            if thirds[2] > thirds[1] * ALLOWED[name][0] + ALLOWED[name][1]
        }
