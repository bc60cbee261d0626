"""What commands and file operations give back."""

import base64
import contextlib
import os
from typing import Any

import attrs


@attrs.frozen(kw_only=True)
class Exit:
    """How a command ended.

    A missing program gives 127, and one that cannot be executed 126. One that itself exits with 124
    has not timed out.

    Attributes:
        exit_code: Its status, which is 128+N after signal N.
        signal: The signal that ended it, or None.
        timed_out: Whether its timeout ended it.
        oom_killed: Whether the guest killed it, or a process of it, for lack of memory.
        process_limit_hit: Whether it tried to have more processes than it may.
        duration: Seconds that it ran, not counting time asleep.
    """

    exit_code: int
    signal: int | None
    timed_out: bool
    oom_killed: bool
    process_limit_hit: bool
    duration: float

    @property
    def ok(self) -> bool:
        """Whether it exited with status 0 in time."""
        return self.exit_code == 0 and not self.timed_out

    def describe(self) -> str:
        """Return how it ended in words, such as "exited with status 1"."""
        if self.timed_out:
            return f"timed out after {self.duration:.1f} s"
        text = f"exited with status {self.exit_code}"
        if self.signal is not None:
            text = f"was killed by signal {self.signal}"
        if self.oom_killed:
            text += ", having run out of memory"
        if self.process_limit_hit:
            text += ", having reached the limit on processes"
        return text


def _brief(data: bytes) -> str:
    return repr(data) if len(data) <= 200 else f"<{len(data)} bytes>"


@attrs.frozen(kw_only=True)
class Result(Exit):
    """A finished command with its output.

    Attributes:
        truncated: Whether a stream passed `max_output`, so that its middle was left out.
        omitted: How many bytes were left out of stdout, and of stderr.
    """

    stdout_bytes: bytes = attrs.field(repr=_brief)
    stderr_bytes: bytes = attrs.field(repr=_brief)
    omitted: tuple[int, int] = (0, 0)

    @property
    def truncated(self) -> bool:
        return any(self.omitted)

    @property
    def stdout(self) -> str:
        """Standard output as UTF-8, with U+FFFD for what is not."""
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        """Standard error as UTF-8, with U+FFFD for what is not."""
        return self.stderr_bytes.decode(errors="replace")


@attrs.frozen(kw_only=True)
class Output:
    """A piece of a process's output.

    Attributes:
        offset: Where `data` starts in the stream.
        lost: How many bytes before `offset` were asked for but have been overwritten.
        eof: Whether the stream ends with `data`.
    """

    offset: int
    data: bytes
    eof: bool
    lost: int = 0

    @property
    def next_offset(self) -> int:
        """Where to read next."""
        return self.offset + len(self.data)


@attrs.frozen(kw_only=True)
class ProcessInfo:
    """A spawned process. `exit` is None while it runs; `pid` is None if it never ran."""

    id: str
    name: str | None
    pid: int | None
    command: str
    pty: bool
    started_at: float
    exit: Exit | None


@attrs.frozen(kw_only=True)
class HealthReport:
    """One run of an image's HEALTHCHECK.

    It is too early if the check has never passed, and the entrypoint is younger than the start
    period and all the retries.

    Attributes:
        status: "healthy", "unhealthy", or "starting" for a failure that is too early to count.
        output: The end of what the check printed.
    """

    status: str = attrs.field(validator=attrs.validators.in_(("healthy", "unhealthy", "starting")))
    exit: Exit
    output: str


@attrs.frozen(kw_only=True)
class FileInfo:
    """A file in the guest. Names that are not UTF-8 are spelled as `os.fsdecode` spells them.

    Attributes:
        kind: "file", "dir", "symlink", "fifo", "socket" or "device".
        mode: The permission bits.
        target: Where a symbolic link points, or None.
        attributes: Its extended attributes in the namespace `user`, named without that.
    """

    name: str
    kind: str
    size: int
    mode: int
    uid: int
    gid: int
    mtime: float
    target: str | None
    attributes: dict[str, str] = attrs.field(factory=dict, hash=False)

    @property
    def is_dir(self) -> bool:
        return self.kind == "dir"


@attrs.frozen(kw_only=True)
class Transfer:
    """How far an upload or download has come.

    Attributes:
        files: Regular files and links that are complete, whether they had to move or not.
        bytes: Bytes of file contents that have moved.
        skipped: The FIFOs, sockets and devices that were met, relative to the source.
        unchanged: How many of `files` were there already.
        deleted: The entries that were removed from the destination.
    """

    files: int = 0
    bytes: int = 0
    skipped: tuple[str, ...] = ()
    unchanged: int = 0
    deleted: int = 0


@attrs.frozen(kw_only=True)
class Display:
    """One thing that a cell showed, in each form that it has. A form that it lacks is None.

    Attributes:
        data: The forms by MIME type, as Jupyter has them: an image is in base64.
        is_value: Whether it is the value of the cell's last expression.
    """

    data: dict[str, Any] = attrs.field(repr=lambda data: f"<{', '.join(data)}>")
    is_value: bool = False

    @property
    def text(self) -> str | None:
        return self._text("text/plain")

    @property
    def html(self) -> str | None:
        return self._text("text/html")

    @property
    def svg(self) -> str | None:
        return self._text("image/svg+xml")

    @property
    def png(self) -> bytes | None:
        return self._bytes("image/png")

    @property
    def jpeg(self) -> bytes | None:
        return self._bytes("image/jpeg")

    @property
    def json(self) -> Any:
        return self.data.get("application/json")

    def _text(self, kind: str) -> str | None:
        return value if isinstance(value := self.data.get(kind), str) else None

    def _bytes(self, kind: str) -> bytes | None:
        with contextlib.suppress(ValueError):
            return base64.b64decode(self._text(kind) or "") or None
        return None


@attrs.frozen(kw_only=True)
class CellError:
    """An exception that ended a cell. `traceback` is plain text."""

    name: str
    value: str
    traceback: str


@attrs.frozen(kw_only=True)
class CellResult:
    """A finished cell.

    Attributes:
        results: What it displayed, and the value of its last expression, in order.
        number: Its kernel's count of cells, by which a traceback names it.
        timed_out: Whether its timeout interrupted it.
        truncated: Whether some output was left out, for being over a limit.
    """

    stdout: str = ""
    stderr: str = ""
    results: tuple[Display, ...] = ()
    error: CellError | None = None
    number: int | None = None
    timed_out: bool = False
    truncated: bool = False

    @property
    def ok(self) -> bool:
        """Whether it ran to its end in time."""
        return self.error is None and not self.timed_out

    @property
    def text(self) -> str | None:
        """The value of its last expression, or None if that has none."""
        return next((each.text for each in reversed(self.results) if each.is_value), None)


GuestPath = str | bytes | os.PathLike[str]
