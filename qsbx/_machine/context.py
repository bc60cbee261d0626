"""What all the machines of one host share."""

import attrs

from .._audit.writer import Writer
from .._gateway.gateway import Gateway
from .._model.events import Emit
from .._net.host_network import HostNetwork
from .capacity import Capacity
from .standbys import Standbys
from .vm import VmContext


@attrs.frozen(kw_only=True)
class Context(VmContext):
    emit: Emit
    audit: Writer
    capacity: Capacity
    host_network: HostNetwork
    gateway: Gateway
    standbys: Standbys = attrs.field(default=attrs.Factory(Standbys, takes_self=True))
