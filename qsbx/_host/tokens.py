"""The tokens of a home. Only a digest of each is stored.

When a sandbox migrates, each token that follows it gets a stand-in at the new host.

A token that was made for a move is retired when its sandbox has ended. It then reaches nothing and
is not listed, but its record stays for a time: the move's source may have yet to learn the outcome,
and a revocation may have to pass through here to a fork that has moved on.
"""

import collections
import hashlib
import hmac
import itertools
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Collection, Sequence

import attrs
import trio

from .._model.errors import (
    AlreadyExists,
    CapacityError,
    NotFound,
    PermissionDenied,
    SandboxGone,
    StorageError,
)
from .._model.names import check_name, new_id
from .._model.tokens import MAX_TOKENS, CreateToken, NewToken, Token, TokenInfo
from .._model.transport import Scope
from .._store.home import Home, blocking

PassOn = Callable[[str], Awaitable[None]]
"""Given a token's id, queues the revocation of its stand-ins at other hosts."""

RETIRED_SECONDS = 30 * 86400  # For the record of a retired token.
_ORPHAN_SECONDS = 30 * 86400
_SECRET = re.compile(r"qsbx_([0-9a-f]{16})_[0-9a-f]{48}")


async def create(home: Home, request: CreateToken, sandbox: str | None) -> NewToken:
    now = time.time()
    info = TokenInfo(
        id=new_id(),
        name=request.name,
        scopes=request.scopes,
        sandbox=sandbox,
        tenant=request.tenant,
        quota=request.quota,
        created_at=now,
        expires_at=request.ttl and now + request.ttl,
    )
    return await _add(home, info)


async def invite(home: Home, sandbox: str) -> NewToken:
    """Make the token with which another host can bring a sandbox here, and ask after it later."""
    id = new_id()
    info = TokenInfo(
        id=id,
        name=None,
        scopes=tuple(Scope),
        sandbox=sandbox,
        tenant=None,
        quota=None,
        created_at=time.time(),
        expires_at=None,
        migration=id,
    )
    return await _add(home, info)


def invitation(home: Home, move: str) -> TokenInfo:
    token = home.tokens.read(move)
    if token is None or token.info.migration != move:
        raise NotFound("the destination has no invitation for the move")
    return token.info


async def delegate(home: Home, invited: TokenInfo, holder: TokenInfo | None) -> NewToken:
    """Make a token for a sandbox that migrates here, for a client of its last host."""
    info = attrs.evolve(
        holder or invited,
        id=new_id(),
        name=None,
        sandbox=invited.sandbox,
        created_at=time.time(),
        migration=invited.id,
        stands_for=_origin(holder) if holder else None,
    )
    return await _add(home, info)


async def retire(home: Home, moves: Collection[str]) -> None:
    """Retire all the tokens of these moves."""

    def mark_all() -> None:
        found = [info for info in list_all(home) if info.migration in moves]
        # Invitations last, so that whoever finds one retired knows that its stand-ins are.
        for info in sorted(found, key=lambda info: info.id == info.migration):
            home.tokens.retire(info.id)

    if moves:
        async with home.lock("tokens"):
            await blocking(mark_all)


def is_retired(home: Home, info: TokenInfo) -> bool:
    return info.migration is not None and home.tokens.retired_at(info.id) is not None


def require_in_force(home: Home, info: TokenInfo) -> None:
    if is_retired(home, info):
        raise SandboxGone(f"the sandbox {info.sandbox} is gone from this host, or never came")


async def withdraw(home: Home, chosen: Callable[[TokenInfo], bool]) -> None:
    """Revoke the tokens that are `chosen`, retired or not."""
    async with home.lock("tokens"):
        if found := list(filter(chosen, await blocking(_unexpired, home))):
            await _remove(home, found)


async def withdraw_stand_ins(home: Home, origin: str, pass_on: PassOn) -> None:
    """Revoke the tokens that stand for one, and make no more."""
    async with home.lock("tokens"):
        found = [info for info in await blocking(_unexpired, home) if info.stands_for == origin]
        if found:  # With none here, no later host was given one by this.
            await _revoke(home, origin, found, [], pass_on)
        else:
            _mark_revoked(home, origin, found)
            await blocking(home.tokens.sync)


async def _revoke(
    home: Home, origin: str, copies: list[TokenInfo], derived: list[TokenInfo], pass_on: PassOn
) -> None:
    with trio.CancelScope(shield=True):
        try:
            # First, since after a crash a second try would find nothing left to pass on.
            await pass_on(origin)
            _mark_revoked(home, origin, copies)
        finally:  # Even on a full disk.
            await _remove(home, [*copies, *derived])


async def _remove(home: Home, infos: Sequence[TokenInfo]) -> None:
    for info in infos:
        await home.discard(home.tokens.folder(info.id))
    await blocking(home.tokens.sync)


def _origin(info: TokenInfo) -> str:
    return info.stands_for or info.id


def _mark_revoked(home: Home, origin: str, copies: Sequence[TokenInfo]) -> None:
    """Let no token stand for `origin`, whichever host asks, for as long as its `copies` last."""
    ends = [info.expires_at for info in copies if info.expires_at is not None]
    home.tokens.mark_revoked(origin, max(ends) if copies and len(ends) == len(copies) else None)


async def _add(home: Home, info: TokenInfo) -> NewToken:
    secret = f"qsbx_{info.id}_{secrets.token_hex(24)}"
    async with home.lock("tokens"), home.staging() as staging:
        # Under the lock, so that a revocation either finds this token or is found by it.
        if info.stands_for is not None and home.tokens.is_revoked(info.stands_for):
            raise PermissionDenied("the token has been revoked")
        if info.migration is not None and info.migration != info.id:
            require_in_force(home, invitation(home, info.migration))
        if info.name is not None or len(home.tokens.list_keys()) >= MAX_TOKENS:
            await discard_spent(home)
            if len(others := await blocking(list_all, home)) >= MAX_TOKENS:
                raise CapacityError(f"a home takes {MAX_TOKENS} tokens", hint="revoke some")
            taken = {*home.tokens.list_keys(), *(other.name for other in others)}
            if info.name is not None and info.name in taken:
                raise AlreadyExists(f"there is a token named {info.name!r} already")
        record = Token(info=info, digest=_digest(secret))
        await blocking(staging.publish, record, home.tokens.folder(info.id))
    return NewToken(**attrs.asdict(info, recurse=False), secret=secret)


def list_all(home: Home) -> list[TokenInfo]:
    """Return the tokens that work, oldest first. This blocks."""
    return [info for info in _unexpired(home) if not is_retired(home, info)]


def _unexpired(home: Home) -> list[TokenInfo]:
    found = (token.info for token in home.tokens.all())
    return sorted((info for info in found if not _expired(info)), key=lambda i: i.created_at)


async def revoke(home: Home, key: str, pass_on: PassOn) -> None:
    """Revoke a token with all that derive from it. A `key` that is an id is not tried as a name."""
    check_name(key, "token")
    async with home.lock("tokens"):
        stored, is_id = await blocking(_unexpired, home), key in home.tokens
        token = next((info for info in stored if key == (info.id if is_id else info.name)), None)
        if token is None or is_retired(home, token):
            raise NotFound(f"there is no token with the name or id {key!r}")
        origin = _origin(token)
        copies = [info for info in stored if _origin(info) == origin]
        derived = [info for info in stored if info.migration == token.id]
        await _revoke(home, origin, copies, derived, pass_on)


async def discard_spent(home: Home) -> None:
    """Remove the tokens and marks that have expired, and old tokens of sandboxes that have gone."""
    await blocking(home.tokens.remove_spent_marks)
    for folder, token in await blocking(lambda: list(home.tokens.items())):
        if _is_spent(home, token.info):
            await home.discard(folder)


def _is_spent(home: Home, info: TokenInfo) -> bool:
    if _expired(info):
        return True
    if info.migration is not None:
        if (retired_at := home.tokens.retired_at(info.id)) is not None:
            return time.time() - retired_at > RETIRED_SECONDS
    elif info.sandbox is not None and time.time() - info.created_at > _ORPHAN_SECONDS:
        return not home.knows(info.sandbox)
    return False


def secret_for(home: Home, info: TokenInfo, subject: str) -> str:
    """Return a secret that `verify` takes for this token only with `subject`. None is stored."""
    if (token := home.tokens.read(info.id)) is None:
        raise PermissionDenied("the token has been revoked")
    return _derived(token, subject)


def secrets_for(home: Home, sandboxes: list[tuple[str, str | None]], limit: int) -> dict[str, str]:
    """Take ids with their tenants, and return the first by their secrets. This blocks."""
    by_tenant = collections.defaultdict[str | None, list[Token]](list)
    for token in home.tokens.all():
        by_tenant[token.info.tenant].append(token)
    pairs = (
        (_derived(token, id), id)
        for id, tenant in sandboxes
        for owner in {tenant, None}
        for token in by_tenant[owner]
        if token.info.sandbox in (None, id)
    )
    return dict(itertools.islice(pairs, limit))


def _derived(token: Token, subject: str) -> str:
    signature = hmac.digest(token.digest.encode(), subject.encode(), "sha256")
    return f"qsbx_{token.info.id}_{signature[:24].hex()}"


def verify(home: Home, secret: str, subject: str | None = None) -> TokenInfo:
    """Return the token that has this secret, even if retired, or raise PermissionDenied."""
    match, token = _SECRET.fullmatch(secret), None
    if match is not None:
        try:
            token = home.tokens.read(match[1])
        except StorageError:
            raise PermissionDenied("the token's record cannot be read") from None
    wanted = token and (token.digest if subject is None else _digest(_derived(token, subject)))
    if token is None or not hmac.compare_digest(wanted or "", _digest(secret)):
        raise PermissionDenied("the token is not valid here: it may have been revoked or expired")
    require_valid(home, token.info)
    return token.info


def require_valid(home: Home, info: TokenInfo) -> None:
    if _expired(info):
        raise PermissionDenied("the token has expired")
    if info.id not in home.tokens:
        raise PermissionDenied("the token has been revoked")


def _expired(info: TokenInfo) -> bool:
    return info.expires_at is not None and time.time() >= info.expires_at


def _digest(secret: str) -> str:
    # A secret is 192 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()
