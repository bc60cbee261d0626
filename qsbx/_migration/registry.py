"""What a move needs of the host's registry."""

from typing import Protocol

from .._machine.machine import Machine


class Registry(Protocol):
    owned: dict[str, Machine]

    def resolve_for(self, tenant: str | None, key: str) -> str | None: ...

    async def machine(self, id: str) -> Machine: ...

    async def destroy(self, machine: Machine, why: str) -> object: ...

    def forget(self, machine: Machine) -> None:
        """Stop owning a sandbox whose folder has gone."""
