"""Requests that the owner passes on to the agent, and the agent's replies.

A request's `op` and fields are the agent's handler and its arguments. The agent remembers
`call_id`, so each of these can be sent again without taking effect twice.
"""

from typing import Self

import attrs

from qsbx_agent.wire import MAX_ATTRIBUTES

from . import codec
from .image_config import Healthcheck, ImageConfig
from .names import new_id
from .records import Defaults
from .requests import SandboxRequest
from .results import Exit, HealthReport, Output, ProcessInfo
from .transport import Done, R, Scope, Use, request, request_base

EXEC = Scope.EXEC


@request_base
class GuestRequest(SandboxRequest[R]):
    """With `epoch`, it is refused if the guest has since been restored or booted.

    `resumed` says that it was waiting at another host, and so is no reason to wake the guest.
    """

    call_id: str = attrs.field(factory=new_id)
    epoch: str | None = None
    resumed: bool = False

    def arguments(self) -> dict[str, object]:
        """Return the fields that are for the agent's handler."""
        return {key: value for key, value in codec.dump(self).items() if key not in _ENVELOPE}


_ENVELOPE = ("sandbox", "call_id", "epoch", "resumed")


@attrs.frozen(kw_only=True)
class Command:
    """A command: `argv`, or else a `script` for a shell. `pty` is rows and columns."""

    id: str
    argv: tuple[bytes, ...]
    script: bytes | None
    env: dict[str, str]
    cwd: bytes | None
    user: str | None
    login: bool
    merge_stderr: bool
    timeout: float | None
    stdin: bytes = b""
    stdin_open: bool = False
    pty: tuple[int, ...] | None = None
    name: str | None = None
    keep_awake: bool = False
    shell: str | None = None

    def __str__(self) -> str:
        return (self.script or b" ".join(self.argv))[:4096].decode(errors="replace")


@attrs.frozen(kw_only=True)
class Polled:
    """Data for each of stdout and stderr that was asked for."""

    epoch: str
    chunks: tuple[Output | None, ...] = attrs.field(
        validator=[attrs.validators.min_len(2), attrs.validators.max_len(2)]
    )
    exit: Exit | None


@attrs.frozen(kw_only=True)
class Spawned(ProcessInfo):
    epoch: str


@attrs.frozen(kw_only=True)
class Processes:
    epoch: str
    processes: tuple[ProcessInfo, ...]


@attrs.frozen(kw_only=True)
class Opened:
    epoch: str


@attrs.frozen(kw_only=True)
class Written:
    """`room` is how large the stream's next write may be, if that is more than usual."""

    broken: bool
    room: int = 0


@request("run", EXEC, audit="spec")
class Run(GuestRequest[Polled]):
    """Start a command and poll it, which for a short one is the only round trip."""

    spec: Command
    reader: str
    eager: bool


@request("spawn", EXEC, audit="spec")
class Spawn(GuestRequest[Spawned]):
    spec: Command


@request("poll", EXEC)
class Poll(GuestRequest[Polled]):
    """Read from `offsets`. Unless `eager`, wait for a full chunk or the end."""

    id: str
    reader: str | None
    offsets: tuple[int | None, ...]
    wait: bool
    eager: bool


@request("listen", EXEC, use=Use.PASSIVE)
class Listen(GuestRequest[Polled]):
    """A `Poll` of a spawned process, whose silence lets the sandbox sleep."""

    id: str
    reader: str | None
    offsets: tuple[int | None, ...]
    wait: bool


@request("wait", EXEC)
class Wait(GuestRequest[Exit]):
    id: str


@request("write", EXEC)
class Write(GuestRequest[Written]):
    id: str
    data: bytes


@request("close_stdin", EXEC, use=Use.POSTED)
class CloseStdin(GuestRequest[Done]):
    id: str


@request("signal", EXEC, audit="id number")
class Signal(GuestRequest[Done]):
    id: str
    number: int


@request("resize", EXEC)
class Resize(GuestRequest[Done]):
    id: str
    rows: int
    columns: int


@request("kill", EXEC, audit="id")
class Kill(GuestRequest[Done]):
    id: str
    forget: bool


@request("abandon", EXEC, use=Use.POSTED)
class Abandon(GuestRequest[Done]):
    """Kill and forget a command, when the guest cannot be waited for."""

    id: str


@request("forget", EXEC, use=Use.POSTED)
class Forget(GuestRequest[Done]):
    id: str


@request("release", EXEC, use=Use.POSTED)
class Release(GuestRequest[Done]):
    """Let go of the readers, shells and transfers whose ids start with `prefix`."""

    prefix: str


@request("processes", EXEC)
class ListProcesses(GuestRequest[Processes]):
    key: str | None


@attrs.frozen(kw_only=True)
class PortWait:
    """`job` is the one that has died, or else the likeliest to say why the port is not open."""

    is_open: bool
    has_died: bool
    job: ProcessInfo | None
    output: bytes


@request("wait_for_port", EXEC, audit="port")
class WaitForPort(GuestRequest[PortWait]):
    port: int
    seconds: float


@attrs.frozen(kw_only=True)
class HealthChecked:
    report: HealthReport | None


@request("check_health", EXEC, audit="")
class CheckHealth(GuestRequest[HealthChecked]):
    """The agent fills in `spec`'s words and timeout, from the image's HEALTHCHECK."""

    spec: Command


@request("open_shell", EXEC, audit="user")
class OpenShell(GuestRequest[Opened]):
    id: str
    env: dict[str, str]
    cwd: bytes | None
    user: str | None
    login: bool


@request_base
class FileRequest(GuestRequest[R]):
    """Its failures in the guest are raised as OSError."""

    path: bytes
    user: str | None


@attrs.frozen(kw_only=True)
class FileChunk:
    """`size` is the file's. A first chunk also says how large a `chunk` may be, if that is more."""

    data: bytes
    size: int
    chunk: int = 0


@attrs.frozen(kw_only=True)
class Entry:
    """A listing holds very many, so nothing in one may be longer than Linux allows a path."""

    name: bytes
    kind: str = attrs.field(validator=attrs.validators.max_len(16))
    size: int
    mode: int
    uid: int
    gid: int
    mtime: float
    target: bytes | None = attrs.field(
        validator=attrs.validators.optional(attrs.validators.max_len(4096))
    )
    attributes: dict[bytes, bytes] = attrs.field(factory=dict)

    @attributes.validator
    def _is_bounded(self, _: object, found: dict[bytes, bytes]) -> None:
        if sum(len(name) + len(value) for name, value in found.items()) > MAX_ATTRIBUTES:
            raise ValueError("a file has too many attributes")


@attrs.frozen(kw_only=True)
class Entries:
    entries: tuple[Entry, ...]
    next: bytes | None


@request("open_file", EXEC, audit="path user")
class OpenFile(FileRequest[FileChunk]):
    """Read a first chunk. If it is a full one, the file stays open as `id`."""

    id: str
    offset: int
    length: int


@request("read_file", EXEC)
class ReadFile(FileRequest[FileChunk]):
    id: str
    offset: int
    length: int


@request("create_file", EXEC, audit="path user")
class CreateFile(FileRequest[Done]):
    """Begin a file's new contents. Unless `last`, the file stays open as `id`."""

    id: str
    data: bytes
    mode: int | None
    last: bool
    sync: bool
    replace: bool = False  # Take the place of a link, or of the user's own read-only file.


@request("write_file", EXEC)
class WriteFile(FileRequest[Done]):
    """Go on with a file's new contents. `last` puts them in place."""

    id: str
    offset: int
    data: bytes
    last: bool
    sync: bool


@request("stat", EXEC, audit="path user")
class Stat(FileRequest[Entry]):
    follow: bool


@request("list", EXEC, audit="path user")
class ListFolder(FileRequest[Entries]):
    after: bytes


@request("mkdir", EXEC, audit="path user")
class MakeFolder(FileRequest[Done]):
    mode: int | None
    parents: bool
    exist_ok: bool


@request("remove", EXEC, audit="path user")
class Remove(FileRequest[Done]):
    recursive: bool
    missing_ok: bool


@request("move", EXEC, audit="path destination user")
class Move(FileRequest[Done]):
    destination: bytes


@request("copy", EXEC, audit="path destination user")
class Copy(FileRequest[Done]):
    destination: bytes


@request("chmod", EXEC, audit="path mode user")
class Chmod(FileRequest[Done]):
    mode: int


@request("set_attributes", EXEC, audit="path user")
class SetAttributes(FileRequest[Done]):
    attributes: dict[bytes, bytes | None]


@request("symlink", EXEC, audit="path target user")
class Symlink(FileRequest[Done]):
    target: bytes
    replace: bool


@request("sync", EXEC)
class Sync(GuestRequest[Done]): ...


@attrs.frozen(kw_only=True)
class Greeting:
    """The agent's answer to a hello: how it was last configured, and whether systemd runs.

    `started` is whether the entrypoint has been started in this boot.
    """

    configured: str
    disk_sizes: dict[str, int]
    init: bool = False
    version: int = 1
    started: bool = False


@attrs.frozen(kw_only=True)
class Status:
    """`memory_used` leaves out what the kernel can reclaim. `disk_used` is of the root disk.

    `output` counts the bytes that commands have printed.
    """

    cpu_seconds: float
    keep_awake: bool
    memory_used: int = 0
    disk_used: int = 0
    output: int = 0


@attrs.frozen(kw_only=True)
class Work:
    """The work that a sleep would delay, as the guest describes it."""

    reasons: tuple[str, ...]


@attrs.frozen(kw_only=True)
class GuestDisk:
    slot: int
    size: int
    path: str
    read_only: bool


@attrs.frozen(kw_only=True)
class GuestImage:
    """What the agent needs of an image's configuration."""

    as_docker: bool
    volumes: tuple[str, ...]
    healthcheck: Healthcheck | None
    stop_signal: int


@attrs.frozen(kw_only=True)
class GuestDefaults:
    """An agent ignores a field of this that it does not know, but not one of `Configuration`."""

    user: str
    workdir: str
    env: dict[str, str]
    image: GuestImage

    @classmethod
    def of(cls, defaults: Defaults) -> Self:
        config = defaults.config or ImageConfig()
        image = GuestImage(
            as_docker=config.as_docker,
            volumes=config.volumes,
            healthcheck=config.healthcheck,
            stop_signal=config.stop_number(),
        )
        return cls(user=defaults.user, workdir=defaults.workdir, env=defaults.env, image=image)


@attrs.frozen(kw_only=True)
class Configuration:
    """The settings that a guest is given before anyone may use it."""

    hostname: str
    machine_id: str
    defaults: GuestDefaults
    disks: tuple[GuestDisk, ...]
    authorities: str = ""


@attrs.frozen(kw_only=True)
class Configured:
    """`starting` is whether the image's init was waiting for this, and now starts.

    `refused` says why, for each option that could not be applied.
    """

    needs_ssh_key: bool
    starting: bool = False
    refused: dict[str, str] = attrs.Factory(dict)


@attrs.frozen(kw_only=True)
class Unpacked:
    """The size of a filesystem that image layers were unpacked into."""

    size: int


@attrs.frozen(kw_only=True)
class Failure:
    """Why the agent could not do something. With `kind` "os", it is an OSError."""

    kind: str
    message: str
    errno: int = 0
    filename: bytes | None = None
