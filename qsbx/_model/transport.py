"""The one way in which handles reach a host: `call` and `open_stream`, each taking a request.

A request is plain data, with no host path, callback or live object in it, so an embedded host and
one across a socket can be given the same thing.
"""

import enum
import typing
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar, dataclass_transform

import attrs

from .errors import Error, SandboxGone

R = TypeVar("R")
C = TypeVar("C", bound=type)


class Scope(enum.StrEnum):
    """What a token must have, to make a request."""

    READ = "read"  # Look at the host's records.
    EXEC = "exec"  # Commands and files in a sandbox.
    MANAGE = "manage"  # Make, change and remove sandboxes, checkpoints and volumes.
    ADMIN = "admin"  # What concerns the whole home.


class Access(enum.Enum):
    """Which of the tokens that see only one tenant, or only one sandbox, may make a request."""

    NONE = enum.auto()
    TENANT = enum.auto()  # A tenant's. Where others need admin, it needs manage, for its own.
    ANY = enum.auto()  # Either kind, within what it sees.
    INVITATION = enum.auto()  # Only the one that was made for the request's move.


class Key(enum.Enum):
    """What a field of a request refers to. For such a token, it is looked up among its own."""

    SANDBOX = enum.auto()  # The name or id of one that is here.
    SANDBOX_ID = enum.auto()  # The id of one that is here or has left.
    ONLY_SANDBOX = enum.auto()  # The name or id of the one to report on, or None for all.
    LOG = enum.auto()  # The name or id of the sandbox whose audit log is wanted.
    CHECKPOINT = enum.auto()
    VOLUME = enum.auto()
    OPTIONS = enum.auto()  # Which may name those two, and must keep to the token's limits.
    TENANT = enum.auto()  # Whose the thing is, or is to be.
    UPLOAD = enum.auto()  # The id of an upload, or several.
    ROOM = enum.auto()  # The most disk that the new thing may take, or None. The server fills it.


class Use(enum.Enum):
    """How a request to the guest bears on the sandbox's sleep."""

    ACTIVE = enum.auto()  # Wakes it, and keeps it awake until answered.
    PASSIVE = enum.auto()  # Wakes it, but it may sleep again while this waits.
    POSTED = enum.auto()  # Never wakes it, and returns at once: delivered when it next runs.


@attrs.frozen(eq=False)
class Principal:
    """Who is asking, in one session. `client` is the `Transport.client` that it asks through.

    A client chooses that id, and uses it in several sessions, so only the object tells them apart.
    """

    name: str
    client: str


@attrs.frozen
class Done:
    """The reply to a request that returns nothing."""


class Request(Generic[R]):
    """A request whose reply, or each item of whose stream, is an `R`."""

    op: ClassVar[str]
    scope: ClassVar[Scope]
    reply: ClassVar[Any]
    audited: ClassVar[tuple[str, ...] | None]
    repeatable: ClassVar[bool]
    use: ClassVar[Use]
    stream: ClassVar[bool]
    access: ClassVar[Access]
    is_about_a_sandbox: ClassVar[bool] = False

    def keys(self) -> Mapping[str, Key]:
        """Return the fields that refer to something stored, as `refers_to` declares them."""
        fields = attrs.fields(typing.cast(Any, type(self)))
        return {field.name: field.metadata[Key] for field in fields if Key in field.metadata}

    def but(self, **changes: Any) -> Self:
        return typing.cast(Self, attrs.evolve(typing.cast(Any, self), **changes))


REQUESTS: dict[str, type[Request[Any]]] = {}


def refers_to(kind: Key, *, default: Any = attrs.NOTHING) -> Any:
    """Declare a field that refers to something stored, so that a tenant gets only its own."""
    return attrs.field(default=default, metadata={Key: kind})


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(attrs.field,))
def request_base(plain: C) -> C:
    """Declare fields that several requests share."""
    return attrs.frozen(plain, kw_only=True, slots=False)


@dataclass_transform(
    frozen_default=True, kw_only_default=True, field_specifiers=(attrs.field, refers_to)
)
def request(
    op: str,
    scope: Scope,
    *,
    audit: str | None = None,
    repeatable: bool = True,
    use: Use = Use.ACTIVE,
    stream: bool = False,
    access: Access | None = None,
) -> Callable[[C], C]:
    """Declare a frozen request class.

    Args:
        audit: The fields to put in its `Requested` event, separated by spaces; None for no event.
        repeatable: Whether it can be sent again when its reply was lost.
        stream: Whether it is for `open_stream`.
        access: By default NONE, but ANY for one that only reads or uses a sandbox. One that takes
            up a tenant's quota also has the method `cost` of `usage.Metered`.
    """

    def declare(plain: Any) -> Any:
        kind = request_base(plain)
        (kind.reply,) = typing.get_args(kind.__orig_bases__[0])
        kind.op, kind.scope, kind.repeatable, kind.use = op, scope, repeatable, use
        kind.stream = stream
        is_use = kind.is_about_a_sandbox and scope in (Scope.READ, Scope.EXEC)
        kind.access = access or (Access.ANY if is_use else Access.NONE)
        kind.audited = None if audit is None else tuple(audit.split())
        REQUESTS[op] = kind
        return kind

    return declare


class Moved(Error):
    """Another process owns the sandbox. The message is the path of that owner's socket."""


class Migrated(SandboxGone):
    """The sandbox is on another host now, and the request has had no effect here."""


class MigratedMeanwhile(Migrated):
    """It moved while its guest had the request, which is answered if it is sent there again."""


@attrs.frozen
class Items(Generic[R]):
    """A stream's items, each from a call of `next`. Unlike a generator, it survives a cancel."""

    next: Callable[[], Awaitable[R]]

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[R]:
        return self.next()


class Transport(Protocol):
    """A way to a host. `client` starts the id of all that the caller holds open in a guest."""

    client: str

    async def call(self, request: Request[R]) -> R: ...

    def open_stream(self, request: Request[R]) -> AbstractAsyncContextManager[AsyncIterator[R]]: ...
