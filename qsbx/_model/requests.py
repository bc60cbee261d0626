"""Requests that the host itself answers. Those that go on to the guest are in `guest`."""

import attrs

from .events import Event
from .info import Checkpoint, Removal, SandboxInfo, VolumeInfo
from .options import MAX_SPARES, ForkOptions, Options, PoolOptions, UpdateOptions, check_range
from .states import State
from .transport import Done, R, Request, Scope, request, request_base
from .units import parse_duration

READ, MANAGE, ADMIN = Scope.READ, Scope.MANAGE, Scope.ADMIN


@request_base
class SandboxRequest(Request[R]):
    """A request that only the sandbox's owner can answer."""

    sandbox: str


@request("create", MANAGE, audit="options", repeatable=False)
class Create(Request[SandboxInfo]):
    options: Options


@request("keep_pool", ADMIN, audit="count options", stream=True)
class KeepPool(Request[Done]):
    """A stream that stays empty. The pool lasts for as long as it is open."""

    id: str = attrs.field(validator=attrs.validators.max_len(64))
    count: int
    options: Options

    def __attrs_post_init__(self) -> None:
        check_range("count", self.count or 0, 1, MAX_SPARES)
        self.options.require_only(PoolOptions.__annotations__)


@request("wait_for_pool", ADMIN)
class WaitForPool(Request[Done]):
    id: str


@request("find", READ)
class Find(Request[SandboxInfo]):
    key: str


@request("list_sandboxes", READ)
class ListSandboxes(Request[tuple[SandboxInfo, ...]]):
    labels: dict[str, str]
    state: State | None


@request("info", READ)
class Info(SandboxRequest[SandboxInfo]): ...


@request("pause", MANAGE, audit="")
class Pause(SandboxRequest[Done]): ...


@request("sleep", MANAGE, audit="")
class Sleep(SandboxRequest[Done]): ...


@request("wake", Scope.EXEC, audit="")
class Wake(SandboxRequest[Done]): ...


@request("stop", MANAGE, audit="")
class Stop(SandboxRequest[Done]): ...


@request("start", MANAGE, audit="")
class Start(SandboxRequest[Done]): ...


@request("reboot", MANAGE, audit="", repeatable=False)
class Reboot(SandboxRequest[Done]): ...


@request("destroy", MANAGE, audit="")
class Destroy(SandboxRequest[Removal]):
    why: str = attrs.field(default="it was destroyed", validator=attrs.validators.max_len(200))


@request("update", MANAGE, audit="options")
class Update(SandboxRequest[Done]):
    options: Options

    def __attrs_post_init__(self) -> None:
        self.options.require_only(UpdateOptions.__annotations__)


@request("checkpoint", MANAGE, audit="name", repeatable=False)
class TakeCheckpoint(SandboxRequest[Checkpoint]):
    name: str | None


@request("restore", MANAGE, audit="checkpoint", repeatable=False)
class Restore(SandboxRequest[Done]):
    checkpoint: str


@request("fork", MANAGE, audit="sandbox count options", repeatable=False)
class Fork(SandboxRequest[tuple[SandboxInfo, ...]]):
    count: int
    options: Options

    def __attrs_post_init__(self) -> None:
        self.options.require_only(ForkOptions.__annotations__)


@request("list_checkpoints", READ)
class ListCheckpoints(Request[tuple[Checkpoint, ...]]):
    sandbox: str | None


@request("remove_checkpoint", MANAGE, audit="key", repeatable=False)
class RemoveCheckpoint(Request[Done]):
    key: str


@request("create_volume", MANAGE, audit="name size", repeatable=False)
class CreateVolume(Request[VolumeInfo]):
    name: str
    size: int
    tenant: str | None = None


@request("list_volumes", READ)
class ListVolumes(Request[tuple[VolumeInfo, ...]]): ...


@request("remove_volume", MANAGE, audit="name", repeatable=False)
class RemoveVolume(Request[Done]):
    name: str


@request("export", MANAGE, audit="kind key", stream=True)
class Export(Request[bytes]):
    """A stream: the archive of an "image", "checkpoint" or "volume"."""

    kind: str
    key: str


@request("upload", ADMIN)
class Upload(Request[Done]):
    """Part of an archive, which the host holds under `id` for an import. No data discards it."""

    id: str
    offset: int
    data: bytes | None


@request("import_checkpoint", ADMIN, audit="name", repeatable=False)
class ImportCheckpoint(Request[Checkpoint]):
    upload: str
    name: str | None


@request("import_volume", ADMIN, audit="name", repeatable=False)
class ImportVolume(Request[VolumeInfo]):
    upload: str
    name: str | None


@request("gc", ADMIN, audit="audit_older_than")
class Collect(Request[Removal]):
    template_limit: int | None
    audit_older_than: float | None = None

    def __attrs_post_init__(self) -> None:
        if self.audit_older_than is not None:
            parse_duration(self.audit_older_than, "audit_older_than")


@request("events", READ, stream=True)
class Events(Request[Event]):
    """A stream: what happens from now on, in one sandbox or in all."""

    sandbox: str | None
