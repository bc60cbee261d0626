"""What replication needs of the host's registry of sandboxes."""

from typing import Protocol

from .._machine.machine import Machine
from .._model.info import SandboxInfo


class Registry(Protocol):
    owned: dict[str, Machine]

    def resolve_for(self, tenant: str | None, key: str) -> str | None: ...

    def forget(self, machine: Machine) -> None: ...

    async def machine(self, id: str) -> Machine: ...

    async def find(self, key: str) -> SandboxInfo: ...
