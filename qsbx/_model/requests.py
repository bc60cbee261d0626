"""Requests that the host itself answers. Those that go on to the guest are in `guest`."""

from collections.abc import Mapping

import attrs

from . import usage
from .checks import check_range
from .events import Event
from .info import Checkpoint, DiskUse, Removal, SandboxInfo, VolumeInfo
from .options import MAX_FORKS, MAX_SPARES, ForkOptions, Options, PoolOptions, UpdateOptions
from .states import State
from .transport import Access, Done, Key, R, Request, Scope, refers_to, request, request_base
from .units import parse_duration
from .usage import Usage

READ, MANAGE, ADMIN = Scope.READ, Scope.MANAGE, Scope.ADMIN
ANY, TENANT = Access.ANY, Access.TENANT


@request_base
class SandboxRequest(Request[R]):
    """A request that only the sandbox's owner can answer."""

    is_about_a_sandbox = True
    sandbox: str


@request("create", MANAGE, audit="options", repeatable=False, access=TENANT)
class Create(Request[SandboxInfo]):
    options: Options = refers_to(Key.OPTIONS)

    def cost(self, sandbox: SandboxInfo | None, checkpoint: Checkpoint | None) -> Usage:
        return usage.of_new(self.options, checkpoint)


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


@request("find", READ, access=ANY)
class Find(Request[SandboxInfo]):
    key: str = refers_to(Key.SANDBOX)


@request("list_sandboxes", READ, access=ANY)
class ListSandboxes(Request[tuple[SandboxInfo, ...]]):
    labels: dict[str, str]
    state: State | None


@request("info", READ)
class Info(SandboxRequest[SandboxInfo]): ...


@request("pause", MANAGE, audit="", access=ANY)
class Pause(SandboxRequest[Done]): ...


@request("sleep", MANAGE, audit="", access=ANY)
class Sleep(SandboxRequest[Done]): ...


@request("wake", Scope.EXEC, audit="")
class Wake(SandboxRequest[Done]): ...


@request("stop", MANAGE, audit="", access=ANY)
class Stop(SandboxRequest[Done]): ...


@request("start", MANAGE, audit="", access=ANY)
class Start(SandboxRequest[Done]): ...


@request("reboot", MANAGE, audit="", repeatable=False, access=ANY)
class Reboot(SandboxRequest[Done]): ...


@request("destroy", MANAGE, audit="", access=ANY)
class Destroy(SandboxRequest[Removal]):
    why: str = attrs.field(default="it was destroyed", validator=attrs.validators.max_len(200))


@request("update", MANAGE, audit="options", access=ANY)
class Update(SandboxRequest[Done]):
    options: Options = refers_to(Key.OPTIONS)

    def __attrs_post_init__(self) -> None:
        self.options.require_only(UpdateOptions.__annotations__)

    def cost(self, sandbox: SandboxInfo | None, checkpoint: Checkpoint | None) -> Usage:
        assert sandbox is not None
        return usage.of_growth(sandbox, self.options)


@request("checkpoint", MANAGE, audit="name", repeatable=False, access=ANY)
class TakeCheckpoint(SandboxRequest[Checkpoint]):
    name: str | None

    def cost(self, sandbox: SandboxInfo | None, checkpoint: Checkpoint | None) -> Usage:
        assert sandbox is not None
        return Usage(disk=usage.of_copy(sandbox).disk + sandbox.memory)


@request("restore", MANAGE, audit="checkpoint", repeatable=False, access=ANY)
class Restore(SandboxRequest[Done]):
    checkpoint: str = refers_to(Key.CHECKPOINT)

    def cost(self, sandbox: SandboxInfo | None, checkpoint: Checkpoint | None) -> Usage:
        assert sandbox is not None
        return usage.of_new(Options(), checkpoint) + usage.of_copy(sandbox) * -1


@request("fork", MANAGE, audit="sandbox count options", repeatable=False, access=ANY)
class Fork(SandboxRequest[tuple[SandboxInfo, ...]]):
    count: int
    options: Options = refers_to(Key.OPTIONS)

    def __attrs_post_init__(self) -> None:
        self.options.require_only(ForkOptions.__annotations__)

    def cost(self, sandbox: SandboxInfo | None, checkpoint: Checkpoint | None) -> Usage:
        assert sandbox is not None
        check_range("count", self.count, 1, MAX_FORKS)
        return (usage.of_copy(sandbox) + usage.of_growth(sandbox, self.options)) * self.count


@request("list_checkpoints", READ, access=ANY)
class ListCheckpoints(Request[tuple[Checkpoint, ...]]):
    sandbox: str | None = refers_to(Key.ONLY_SANDBOX)


@request("remove_checkpoint", MANAGE, audit="key", repeatable=False, access=ANY)
class RemoveCheckpoint(Request[Done]):
    key: str = refers_to(Key.CHECKPOINT)


@request("create_volume", MANAGE, audit="name size", repeatable=False, access=TENANT)
class CreateVolume(Request[VolumeInfo]):
    name: str
    size: int
    tenant: str | None = refers_to(Key.TENANT, default=None)

    def cost(self, sandbox: SandboxInfo | None, checkpoint: Checkpoint | None) -> Usage:
        return Usage(disk=self.size)


@request("list_volumes", READ, access=ANY)
class ListVolumes(Request[tuple[VolumeInfo, ...]]): ...


@request("remove_volume", MANAGE, audit="name", repeatable=False, access=TENANT)
class RemoveVolume(Request[Done]):
    name: str = refers_to(Key.VOLUME)


@request("export", MANAGE, audit="kind key", stream=True, access=ANY)
class Export(Request[bytes]):
    """A stream: the archive of an "image", "checkpoint" or "volume"."""

    kind: str
    key: str
    tenant: str | None = None

    def keys(self) -> Mapping[str, Key]:
        own = {"checkpoint": Key.CHECKPOINT, "volume": Key.VOLUME}
        return {"key": own[self.kind]} if self.kind in own else {"tenant": Key.TENANT}


@request("upload", ADMIN, access=TENANT)
class Upload(Request[Done]):
    """Part of an archive, which the host holds under `id` for an import. No data discards it."""

    id: str = refers_to(Key.UPLOAD)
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


@request("disk_usage", READ, audit="", access=TENANT)
class MeasureDisk(Request[tuple[DiskUse, ...]]): ...


@request("gc", ADMIN, audit="audit_older_than")
class Collect(Request[Removal]):
    template_limit: int | None
    audit_older_than: float | None = None

    def __attrs_post_init__(self) -> None:
        if self.audit_older_than is not None:
            parse_duration(self.audit_older_than, "audit_older_than")


@request("events", READ, stream=True, access=ANY)
class Events(Request[Event]):
    """A stream: what happens from now on, in one sandbox or in all."""

    sandbox: str | None = refers_to(Key.ONLY_SANDBOX)
