"""Answering the requests about migration."""

import contextlib

from .._machine import capacity
from .._machine.context import Context
from .._machine.machine import Machine
from .._migration import arrival
from .._migration.arrival import Arrivals
from .._migration.departure import Departures
from .._migration.forwarding import Forwarding
from .._model import migration as m
from .._model.address import Endpoint
from .._model.errors import Error, InvalidOption, NotFound, PermissionDenied, SandboxGone
from .._model.names import check_name
from .._model.records import Route
from .._model.tokens import TokenInfo
from .._store.home import blocking
from . import tokens
from .registry import Registry
from .retirement import Retirement


class Moves:
    def __init__(self, context: Context, registry: Registry) -> None:
        self._home, self._spawn, self._registry = context.home, context.spawn, registry
        self.forwarding = Forwarding(context)
        self.arrivals = Arrivals(context, registry)
        self.departures = Departures(registry, self.forwarding)
        self.retirement = Retirement(context)

    def start(self) -> None:
        """Start the tasks that clear up after moves, including those of earlier owners."""
        self._spawn(self.forwarding.outbox.keep_sending)
        self._spawn(self.retirement.watch_ends)
        self._spawn(self.retirement.keep_reviewing)

    async def list_tokens(self) -> tuple[TokenInfo, ...]:
        """List the tokens, without those whose sandbox turns out to have ended."""
        with contextlib.suppress(OSError):  # The list is wanted even on a full disk.
            await self.retirement.review()
        return tuple(await blocking(tokens.list_all, self._home))

    async def invite(self, sandbox: str) -> m.Invitation:
        home = self._home
        capacity.require_not_draining(home)
        token = await tokens.invite(home, check_name(sandbox, "sandbox"))
        url = str(Endpoint("unix", str(home.owners.socket(home.owner))))
        return m.Invitation(move=token.id, token=token.secret, url=url)

    async def locate(self, request: m.Locate) -> Route:
        with contextlib.suppress(SandboxGone):  # While it has an owner, ask that.
            await self._registry.machine(request.id)
        try:
            route = await self.forwarding.locate(request)
        except SandboxGone:
            if await self.retirement.has_ended(request.id):
                # The client then repeats its call here, and is answered as for any destroyed one.
                raise NotFound(f"the sandbox {request.id} has been destroyed") from None
            raise
        if request.holder is not None:
            # A revocation that began before the route was on record has not gone along it.
            async with self._home.lock("tokens"):
                tokens.require_valid(self._home, request.holder)
        return route

    async def offer(self, request: m.Offer) -> tuple[str, ...]:
        invited = tokens.invitation(self._home, request.move)
        if request.manifest.id != invited.sandbox:
            raise PermissionDenied("the invitation is for another sandbox")
        tokens.require_in_force(self._home, invited)
        return await self.arrivals.offer(request)

    async def take_over(self, request: m.TakeOver) -> None:
        sandbox = self._invited(request.move)
        await self.arrivals.take_over(request)
        self._spawn(lambda: self._drop_unused(sandbox))

    async def delegate(self, request: m.Delegate) -> str:
        invitation = tokens.invitation(self._home, request.move)
        return (await tokens.delegate(self._home, invitation, request.holder)).secret

    async def withdraw(self, request: m.Withdraw) -> None:
        if request.holder is not None:
            await tokens.withdraw_stand_ins(self._home, request.holder, self.forwarding.withdraw)
        elif await self.settle(request.move):
            raise InvalidOption("the move has been made, and cannot be called off")
        else:
            await tokens.withdraw(self._home, lambda info: info.migration == request.move)

    async def _drop_unused(self, sandbox: str) -> None:
        """Revoke the tokens of earlier moves of a sandbox that failed, now that it is here."""

        def is_unused(info: TokenInfo) -> bool:
            move = info.migration if info.sandbox == sandbox else None
            return move is not None and move not in self._home.receipts

        with contextlib.suppress(Error, OSError):
            await tokens.withdraw(self._home, is_unused)

    def _invited(self, move: str) -> str:
        return tokens.invitation(self._home, move).sandbox or ""

    async def settle(self, move: str) -> bool:
        return await self.arrivals.settle(move, self._invited(move))

    async def before_adopting(self, machine: Machine) -> None:
        await arrival.complete(self._home, machine.manifest)
        if machine.manifest.leaving is not None:
            machine.context.spawn(lambda: self.departures.keep_asking(machine))
