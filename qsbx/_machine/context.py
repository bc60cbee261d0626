"""What all the machines of one host share."""

import attrs

from .._audit.writer import Writer
from .._gateway.gateway import Gateway
from .._model.events import Emit
from .._net.host_network import HostNetwork
from .._qemu.confinement import Confiner
from .._qemu.qmp import AsyncioThread
from .._store.home import Home
from .._tasks import Spawn
from .capacity import Capacity


@attrs.frozen(kw_only=True)
class Context:
    """`spawn` starts a task in the host's nursery. `lifeline` closes when this process dies."""

    home: Home
    spawn: Spawn
    emit: Emit
    audit: Writer
    qmp_thread: AsyncioThread
    confiner: Confiner
    capacity: Capacity
    lifeline: int
    host_network: HostNetwork
    gateway: Gateway
