"""The handle on a warm pool."""

from .._model import requests
from .._model.transport import Transport


class Pool:
    """Spare VMs that `Host.create` takes while this is open. See `Host.pool`."""

    def __init__(self, transport: Transport, id: str) -> None:
        self._transport = transport
        self._id = id

    async def wait_full(self) -> None:
        """Wait until every spare is ready. Raise what keeps the host from starting one."""
        await self._transport.call(requests.WaitForPool(id=self._id))
