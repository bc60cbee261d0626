"""Requests about the replicated store, and what it holds."""

import attrs

from .events import Persisted
from .info import SandboxInfo
from .requests import SandboxRequest
from .transport import Access, Key, Request, Scope, refers_to, request


@attrs.frozen(kw_only=True)
class StoredItem:
    """A "sandbox", "checkpoint", "volume" or "image" in the store.

    Attributes:
        host: The id of the home that wrote it last.
        place: "here"; or for a sandbox "elsewhere" while its host lives; or else "store".
    """

    kind: str
    name: str
    id: str | None
    tenant: str | None
    stored_at: float
    host: str
    place: str
    cpus: int = 0
    memory: int = 0
    private_network: str | None = None

    @property
    def full_name(self) -> str:
        """Its name as the operator gives it: `TENANT/NAME` if it is a tenant's."""
        return self.name if self.tenant is None else f"{self.tenant}/{self.name}"


@attrs.frozen(kw_only=True)
class StoreInfo:
    """A host's replicated store. A tenant sees its own `items`, and whether there is a `problem`.

    Attributes:
        host: The id of this home there.
        problem: Why it cannot be used at present, or "". Then there are no `items`.
        unstored: Why each of this host's things that could not be stored was not.
    """

    url: str
    host: str
    problem: str
    unstored: dict[str, str]
    items: tuple[StoredItem, ...]


@attrs.frozen
class StoreReply:
    info: StoreInfo | None


@request("persist", Scope.MANAGE, audit="", access=Access.ANY)
class Persist(SandboxRequest[Persisted]): ...


@request("recover", Scope.MANAGE, audit="key force boot", access=Access.TENANT)
class Recover(Request[SandboxInfo]):
    key: str
    force: bool
    boot: bool
    tenant: str | None = refers_to(Key.TENANT, default=None)


@request("inspect_store", Scope.READ, access=Access.TENANT)
class InspectStore(Request[StoreReply]):
    tenant: str | None = refers_to(Key.TENANT, default=None)
