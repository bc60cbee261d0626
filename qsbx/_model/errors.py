"""Every error that qsbx raises, split by what the caller does next."""

from typing import ClassVar

from .results import CellResult, Exit, Result

_MAX_QUOTED = 300


class Error(Exception):
    """The base of all qsbx errors.

    Attributes:
        message: What went wrong, in one line.
        hint: What to do about it, or "".
        stderr: The last output of the host program that failed, or "".
        console: The last output on the guest's console, or "".
        retryable: Whether the same call, unchanged, is safe to repeat and may then succeed.
    """

    retryable: ClassVar[bool] = False

    def __init__(self, message: str, *, hint: str = "", stderr: str = "", console: str = ""):
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.stderr = printable(stderr)
        self.console = printable(console)

    def __str__(self) -> str:
        parts = [printable(self.message)]
        for title, text in (("stderr", self.stderr), ("console", self.console)):
            if text.strip():
                parts.append(f"{title}:\n  " + "\n  ".join(text.strip().splitlines()))
        if self.hint:
            parts.append(f"hint: {printable(self.hint)}")
        return "\n".join(parts)


class InvalidOption(Error, ValueError):
    """An argument is malformed, or names something that cannot be used."""


class NotFound(Error):
    """No sandbox, image, checkpoint, volume or process has that name."""


class AlreadyExists(Error):
    """The name is taken."""


class PermissionDenied(Error):
    """The caller's token is not valid, or does not cover the request."""


class InUse(Error):
    """A sandbox holds the volume, or another host the sandbox."""

    retryable = True


class CapacityError(Error):
    """The host or the guest has no room for this now."""

    retryable = True


class ConnectionRefused(Error):
    """Nothing in the guest listens on the port."""

    retryable = True


class NotReady(Error):
    """No server has opened the port: its job has died, or the time is up.

    `exit` is how that job ended, or None after a timeout. `stderr` has the job's last output.
    """

    exit: Exit | None = None


class HostUnreachable(Error):
    """The server cannot be reached, and the call was never sent."""

    retryable = True


class StorageError(Error):
    """The home cannot be used, or something stored in it is damaged or too new."""


class StoreUnavailable(StorageError):
    """The replicated store does not answer, or refuses this host."""

    retryable = True


class BuildError(Error):
    """An image could not be built."""


class BootError(Error):
    """A VM could not be started or woken."""


class NotRunning(Error):
    """The sandbox has stopped or failed. Its disk is kept, and `start` boots from it."""


class SandboxGone(Error):
    """The sandbox was destroyed or has expired, or its host closed."""


class MigrationFailed(Error):
    """A move was given up before the handover. The sandbox is where it was."""

    retryable = True


class StaleHandle(Error):
    """The process, shell or transfer dates from before a restore, reboot or stop."""


class OutcomeUnknown(Error):
    """Contact was lost during the call, which may or may not have taken effect."""


class ProtocolError(Error):
    """The guest or a peer sent something that the protocol does not allow."""


class LimitExceeded(Error):
    """The guest has more data than the call's size limit allows."""


class OutputLost(Error):
    """Output that nobody was reading has been overwritten. The next read continues after it."""


class CommandFailed(Error):
    """A command run with `check=True` failed or timed out. `result` has the details."""

    result: Result


class KernelDied(Error):
    """An interpreter's process has ended, and its state is lost. The next cell starts a new one.

    `exit` is how it ended, and `result` has what the cell had shown until then.
    """

    exit: Exit
    result: CellResult


class EmulationWarning(UserWarning):
    """KVM is not available, so guests are emulated, which is slow and no security boundary."""

    once: ClassVar[bool] = True  # In each process.


class UnflushedVolumeWarning(UserWarning):
    """A volume is being attached whose last writer ended without writing out its caches."""


def quoted(value: object) -> str:
    """Return the start of `value`'s repr, for the message about a value that may be anything."""
    try:
        text = repr(value[:_MAX_QUOTED] if isinstance(value, str | bytes) else value)
    except (ValueError, RecursionError):  # Thousands of digits, or of levels.
        return f"a huge {type(value).__name__}"
    return text if len(text) <= _MAX_QUOTED else f"{text[:_MAX_QUOTED]}..."


def printable(text: str) -> str:
    """Return `text` with everything that a terminal would act on spelled as an escape."""
    return "".join(
        char if char.isprintable() or char in "\n\t" else char.encode("unicode_escape").decode()
        for char in text.replace("\r\n", "\n")
    )
