"""What each sandbox should contain."""

import copy
import hashlib

import attrs

import qsbx

DISK, MEMORY = "/workspace/soak-", "/dev/shm/soak-"
SURVEY = f"shopt -s nullglob; md5sum /dev/null {DISK}* {MEMORY}*"


def digest(data):
    return None if data is None else hashlib.md5(data).hexdigest()


@attrs.define
class Contents:
    """The soak's files in one guest.

    Attributes:
        certain: The digest that each path must have, or None for a file that was removed.
        doubtful: The digests that each may have, after a change whose outcome is unknown. That may
            yet take effect, so the path is not used again.
        unsynced: Paths whose last change was not promised to be on the disk.
        spoiled: Those of them that a crash has caught, which may hold anything.
    """

    certain: dict[str, str | None] = attrs.Factory(dict)
    doubtful: dict[str, set[str | None]] = attrs.Factory(dict)
    unsynced: set[str] = attrs.Factory(set)
    spoiled: set[str] = attrs.Factory(set)

    def copy(self):
        return copy.deepcopy(self)

    def on_disk(self):
        return [path for path, held in self.certain.items() if held and path.startswith(DISK)]

    def attempt(self, path, data):
        self.doubtful[path] = {self.certain.pop(path, None), digest(data)}

    def acknowledge(self, path, data, *, synced):
        del self.doubtful[path]
        self.certain[path] = digest(data)
        (self.unsynced.discard if synced else self.unsynced.add)(path)

    def halt(self):
        """The guest wrote out its caches, and its memory is gone."""
        for path in self.unsynced:
            if path.startswith(MEMORY):
                self.certain.pop(path, None)
                self.doubtful.pop(path, None)
        self.unsynced.clear()

    def crash(self):
        """The guest may have lost its memory without warning."""
        for path in self.unsynced:
            self.certain.pop(path, None)
            self.doubtful.pop(path, None)
        self.spoiled |= self.unsynced
        self.unsynced.clear()

    def differences(self, survey):
        """Return, for each path that is wrong in SURVEY's output, what it has and may have."""
        found = {path: held for held, path in map(str.split, survey.splitlines()[1:])}
        paths = {*found, *self.certain, *self.doubtful} - self.spoiled
        allowed = {path: self.doubtful.get(path, {self.certain.get(path)}) for path in paths}
        return {p: (found.get(p), allowed[p]) for p in paths if found.get(p) not in allowed[p]}


@attrs.define(eq=False)
class Subject:
    """A sandbox under test.

    Attributes:
        sb: Its handle, once it is known to exist.
        alternative: What it contains instead, if a restore that failed took effect.
        doomed: Whether an attempt to destroy it has begun.
        elsewhere: Whether the process that gets killed owns it.
        checkpoint: Its checkpoint, with the contents at that time.
        faults: Those that have reached it since it was last found whole.
        busy: Whether a worker has it.
    """

    name: str
    contents: Contents = attrs.Factory(Contents)
    sb: qsbx.Sandbox | None = None
    alternative: Contents | None = None
    doomed: bool = False
    elsewhere: bool = False
    persistent: bool = False
    stopped: bool = False
    checkpoint: tuple[qsbx.Checkpoint, Contents] | None = None
    faults: list[str] = attrs.Factory(list)
    busy: bool = False
