"""Threads that see the image's files, for all that may block.

Each has joined PID 1's mount namespace, so it must never import a module: it would find the
image's.
"""

import functools
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

from . import linux
from .loop import Loop

Done = Callable[[Any, Exception | None], object]

_MAX_THREADS = 16  # More work than this waits its turn.


class Workers:
    def __init__(self, loop: Loop, max_threads: int = _MAX_THREADS) -> None:
        self._max_threads = max_threads
        self._loop = loop
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], Done]] = queue.SimpleQueue()
        self._namespace = os.open("/proc/1/ns/mnt", os.O_RDONLY)
        self._threads = self._unfinished = 0

    def submit(self, job: Callable[[], object], done: Done) -> None:
        """Run `job` on a worker, then `done(result, error)` on the loop's thread."""
        self._unfinished += 1
        self._jobs.put((job, done))
        if self._threads < min(self._unfinished, self._max_threads):
            threading.Thread(target=self._work, daemon=True).start()
            self._threads += 1

    def _work(self) -> None:
        linux.unshare(linux.CLONE_FS)
        linux.join_namespace(self._namespace)
        while True:
            self._run(*self._jobs.get())

    def _run(self, job: Callable[[], object], done: Done) -> None:
        try:
            self._loop.post(functools.partial(self._finish, done, job(), None))
        except Exception as error:
            self._loop.post(functools.partial(self._finish, done, None, error))

    def _finish(self, done: Done, result: object, error: Exception | None) -> None:
        self._unfinished -= 1
        done(result, error)
