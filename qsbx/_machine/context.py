"""What all the machines of one host share."""

import attrs

from .._audit.writer import Writer
from .._gateway.gateway import Gateway
from .._model.errors import StorageError
from .._model.events import Emit
from .._model.records import Manifest
from .._net.host_network import HostNetwork
from .._store.folders import Folder
from .capacity import Capacity
from .standbys import Standbys
from .vm import VmContext


class Replicas:
    """What machines need of a replicated store. This stands for there being none."""

    def problem_of(self, manifest: Manifest) -> str:
        return ""

    def note_change(self, sandbox: str) -> None:
        """Have a sandbox stored again."""

    async def make_room(self, size: int) -> None:
        """Evict sleepers, if the disk lacks that much room."""

    async def fetch(self, manifest: Manifest, into: Folder) -> None:
        """Give an evicted sandbox's folder the files that it lacks."""
        raise StorageError(
            f"the files of {manifest.name} are in a store, and this host was opened with none",
            hint="set QSBX_STORE, or give `store`",
        )


@attrs.define
class ReplicasSlot:
    """The store needs the host's machines, so it is put here once they exist."""

    current: Replicas = attrs.Factory(Replicas)


@attrs.frozen(kw_only=True)
class Context(VmContext):
    emit: Emit
    audit: Writer
    capacity: Capacity
    host_network: HostNetwork
    gateway: Gateway
    replicas: ReplicasSlot = attrs.Factory(ReplicasSlot)
    standbys: Standbys = attrs.field(default=attrs.Factory(Standbys, takes_self=True))
