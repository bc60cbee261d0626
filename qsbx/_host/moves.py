"""Answering the requests about migration."""

import contextlib
from typing import Any

from .._machine import capacity
from .._machine.context import Context
from .._machine.machine import Machine
from .._migration import arrival
from .._migration.arrivals import Arrivals
from .._migration.departure import Departures
from .._migration.forwarding import Forwarding
from .._model import migration as m
from .._model.address import Endpoint
from .._model.errors import Error, InvalidOption, NotFound, PermissionDenied, SandboxGone
from .._model.names import check_name
from .._model.records import Route
from .._model.tokens import TokenInfo
from .._model.transport import Request
from .._store import files
from .._store.home import blocking
from . import tokens
from .registry import SOCKET, Registry
from .retirement import Retirement


class Moves:
    def __init__(self, context: Context, registry: Registry) -> None:
        self._home, self._spawn, self._registry = context.home, context.spawn, registry
        self.forwarding = Forwarding(context)
        self.arrivals = Arrivals(context, registry)
        self.departures = Departures(registry, self.forwarding)
        self.retirement = Retirement(context)
        registry.before_adopting = self._before_adopting

    def start(self) -> None:
        """Start the clearing up after moves, also after those of the home's earlier owners."""
        self._spawn(self.forwarding.outbox.keep_sending)
        self._spawn(self.retirement.watch_ends)
        self._spawn(self.retirement.keep_reviewing)

    async def list_tokens(self) -> tuple[TokenInfo, ...]:
        """List the tokens, without those whose sandbox turns out to have ended."""
        with contextlib.suppress(OSError):  # The list is wanted even on a full disk.
            await self.retirement.review()
        return tuple(await blocking(tokens.list_all, self._home))

    async def call(self, request: Request[Any]) -> object:
        home = self._home
        match request:
            case m.Invite():
                capacity.require_not_draining(home)
                token = await tokens.invite(home, check_name(request.id, "sandbox"))
                url = str(Endpoint("unix", str(home.scratch / SOCKET)))
                return m.Invitation(move=token.id, token=token.secret, url=url)
            case m.Locate():
                return await self._locate(request)
            case m.CountRelays():
                return self.forwarding.duties()
            case m.SetDraining():
                if request.draining:
                    home.draining.touch(0o600)
                else:
                    home.draining.unlink(missing_ok=True)
                await blocking(files.sync, home.path)
                return None
            case m.MoveRequest():
                return await self._of_source(request)
        raise InvalidOption(f"{request.op} is not a call")

    async def _locate(self, request: m.Locate) -> Route:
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

    async def _of_source(self, request: m.MoveRequest[Any]) -> object:
        match request:
            case m.Offer():
                if request.manifest.id != self._invited(request.move):
                    raise PermissionDenied("the invitation is for another sandbox")
                tokens.require_in_force(self._home, tokens.invitation(self._home, request.move))
                return await self.arrivals.offer(request)
            case m.Put():
                await self.arrivals.put(request)
            case m.PrepareArrival():
                await self.arrivals.prepare(request.move)
            case m.SumMemory():
                return await self.arrivals.sum_memory(request.move)
            case m.TakeOver():
                sandbox = self._invited(request.move)
                await self.arrivals.take_over(request)
                self._spawn(lambda: self._drop_unused(sandbox))
            case m.Settle():
                return await self._settle(request.move)
            case m.IsAlive():
                return await self.retirement.is_alive(request)
            case m.Delegate():
                invitation = tokens.invitation(self._home, request.move)
                return (await tokens.delegate(self._home, invitation, request.holder)).secret
            case m.Withdraw(holder=str(holder)):
                await tokens.withdraw_stand_ins(self._home, holder, self.forwarding.withdraw)
            case m.Withdraw():
                if await self._settle(request.move):
                    raise InvalidOption("the move has been made, and cannot be called off")
                await tokens.withdraw(self._home, lambda info: info.migration == request.move)
        return None

    async def _drop_unused(self, sandbox: str) -> None:
        """Revoke the tokens of earlier moves of a sandbox that failed, now that it is here."""

        def is_unused(info: TokenInfo) -> bool:
            move = info.migration if info.sandbox == sandbox else None
            return move is not None and not arrival.receipt(self._home, move).exists()

        with contextlib.suppress(Error, OSError):
            await tokens.withdraw(self._home, is_unused)

    def _invited(self, move: str) -> str:
        return tokens.invitation(self._home, move).sandbox or ""

    async def _settle(self, move: str) -> bool:
        return await self.arrivals.settle(move, self._invited(move))

    async def _before_adopting(self, machine: Machine) -> None:
        await blocking(arrival.complete, self._home, machine.manifest)
        if machine.manifest.leaving is not None:
            machine.context.spawn(lambda: self.departures.keep_asking(machine))
