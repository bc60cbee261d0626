"""What the workers and the faults of one soak share."""

import collections
import contextlib
import itertools
import json
import os
import random
import time

import trio

from .model import Subject

POPULATION = 20
MAX_RUNNING = 5  # For each of the two owners.
OWNER_OPTIONS = {"max_running": MAX_RUNNING, "store_interval": "20s"}
SERVER_OPTIONS = {**OWNER_OPTIONS, "http": "http://127.0.0.1:0"}
_OVERDUE_SECONDS = 60


class Scene:
    """Two owners of one home: `host`, in this process, and `server`, which gets killed.

    Attributes:
        way: Theirs to the store.
        other: A host of another home, whose way to the store is never broken.
        store_changes: How often the store has gone or come back.
        local: A folder outside the home's disk.
        echo_port: Of a server on loopback that guests may reach.
        token: For the server's HTTP API.
    """

    def __init__(self, home, host, seed, *, way, other, local, echo_port, token):
        self.home, self.host, self.server = home, host, None
        self.way, self.other, self.store_changes = way, other, 0
        self.local, self.echo_port, self.token = local, echo_port, token
        (self.owner,) = (folder.name for folder in (home / "owners").iterdir())
        self.random = random.Random(seed)
        self.subjects = []
        self.held_since = {}  # By the name of each subject that a worker has.
        self.counts = collections.Counter()
        self.journal = collections.deque(maxlen=2000)
        self._numbers = itertools.count()
        self._began = time.time()
        self._ongoing = None
        self._calm = trio.Event()
        self._calm.set()

    @property
    def ongoing(self):
        """The kind of fault that is going on, or None."""
        return self._ongoing and self._ongoing[0]

    @property
    def overdue(self):
        """Whether a worker has had one subject for long."""
        now = trio.current_time()
        return any(now - since > _OVERDUE_SECONDS for since in self.held_since.values())

    def fresh(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def note(self, name, text):
        self.journal.append((time.time(), name, text))

    def evidence(self, subject):
        """Return what was last done to a subject, its changes of state, its files and its logs."""
        story = [(at, text) for at, name, text in self.journal if name in ("*", subject.name)]
        id = subject.sb.id if subject.sb else "none"
        for segment in self.home.glob(f"audit/{id}/*.jsonl"):
            for line in segment.read_text().splitlines():
                with contextlib.suppress(ValueError):  # Torn by a fault.
                    if (entry := json.loads(line))["type"] == "StateChanged":
                        story.append((entry["at"], "  -> {state} {reason}".format(**entry["data"])))
        lines = [f"{at - self._began:7.2f} {text}" for at, text in sorted(story)[-50:]]
        logs = [
            log.read_text(errors="replace")[-8000:]
            for log in self.home.glob(f"sandboxes/{id}/*.log")
        ]
        stored = [
            text
            for record in self.home.glob(f"sandboxes/{id}/record.json")
            for text in (record.read_text(), " ".join(sorted(os.listdir(record.parent))))
        ]
        return "\n".join([subject.name, *lines, *stored, *logs])

    def add(self, **fields):
        """Return a new subject, which is busy."""
        self.subjects.append(subject := Subject(self.fresh("s"), busy=True, **fields))
        self.expose(subject)
        return subject

    def expose(self, subject):
        """Mark a subject with the fault that is going on, if that reaches it."""
        if self._ongoing is not None and self._ongoing[1](subject):
            subject.faults.append(self._ongoing[0])

    @contextlib.contextmanager
    def fault(self, kind, reaches):
        """During the block, calls may fail for the subjects of which `reaches` is true."""
        self._ongoing, self._calm = (kind, reaches), trio.Event()
        self.note("*", kind)
        for subject in self.subjects:
            self.expose(subject)
        try:
            yield
        finally:
            self._ongoing = None
            self._calm.set()
            self.note("*", f"{kind} is over")

    @contextlib.contextmanager
    def outage(self, kind):
        """Local work must go on, so this excuses only a call that says that it needs the store."""
        with self.fault(kind, lambda _: False):
            self.store_changes += 1
            yield
            self.store_changes += 1

    def had_outage(self, changes_before):
        """Whether the store has been gone at any time since `store_changes` was read."""
        is_gone = self.store_changes % 2 == 1  # Its going and its coming back each count.
        return is_gone or self.store_changes != changes_before

    async def wait_calm(self):
        while self._ongoing is not None:
            await self._calm.wait()
