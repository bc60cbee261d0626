"""Requests that look at a host or a sandbox, and neither wake it nor keep it awake."""

import attrs

from .info import HostInfo
from .requests import SandboxRequest
from .states import State
from .transport import Request, Scope, request


@attrs.frozen(kw_only=True)
class OpenConnection:
    """A connection from the guest, which has `sent` and `received` so many bytes over it."""

    host: str
    port: int
    sent: int
    received: int


@attrs.frozen(kw_only=True)
class Stats:
    """What a sandbox uses, at the time `at`. Counts start again when it changes owner.

    Attributes:
        cpu_seconds: The guest's CPU time since it was created, forked, restored or booted, or None
            unless it runs and answers.
        memory_used: What the guest's programs and kernel hold, or None likewise.
        disk_used: What its root filesystem holds, or None likewise.
        stored: What its top disk layers, and saved memory that nothing else shares, take of the
            host's disk.
        sent: The bytes that it has sent over the connections that it made.
        woke_at: When it last woke from sleep or was created, if that was in this owner.
        wake_seconds: How long that took.
        kept_awake_by: What keeps it from counting as idle. Show it through `printable`.
    """

    at: float
    state: State
    cpu_seconds: float | None
    memory_used: int | None
    disk_used: int | None
    stored: int
    sent: int
    received: int
    connections: tuple[OpenConnection, ...]
    woke_at: float | None
    wake_seconds: float | None
    kept_awake_by: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class GuestProcess:
    """A process as `ps` would show it. `memory` is its resident size."""

    pid: int
    user: str
    cpu_seconds: float
    memory: int
    command: str


@attrs.frozen(kw_only=True)
class RunningCommand:
    """A command of `run` or `spawn`, with the last 2 KiB of each of its streams."""

    id: str
    name: str | None
    pid: int
    command: str
    started_at: float
    stdout: bytes
    stderr: bytes


@attrs.frozen(kw_only=True)
class Peek:
    """The guest's 256 largest processes and its 32 newest running commands.

    The guest chose all the text here: show it through `printable`.
    """

    processes: tuple[GuestProcess, ...]
    commands: tuple[RunningCommand, ...]


@request("inspect_host", Scope.READ)
class InspectHost(Request[HostInfo]): ...


@request("stats", Scope.READ)
class ReadStats(SandboxRequest[Stats]): ...


@request("peek", Scope.EXEC)
class TakePeek(SandboxRequest[Peek | None]): ...


@request("console", Scope.EXEC)
class ReadConsole(SandboxRequest[str]): ...
