"""The moves into a host: admitting them, ending those that stall, and saying how each came out."""

import contextlib
import functools
from collections.abc import AsyncIterator

import trio

from .._machine import capacity
from .._machine.context import Context
from .._model import migration as m
from .._model.errors import AlreadyExists, NotFound, SandboxGone
from .._model.names import check_name
from .._store.home import blocking
from . import arrival
from .arrival import Arrival
from .registry import Registry

SILENCE_SECONDS = 20.0  # The source speaks every second.


class Arrivals:
    def __init__(self, context: Context, registry: Registry) -> None:
        self._context = context
        self._home = context.home
        self._registry = registry
        self._open: dict[str, Arrival] = {}

    async def offer(self, offer: m.Offer) -> tuple[str, ...]:
        capacity.require_not_draining(self._home)
        move, sandbox = check_name(offer.move, "move"), offer.manifest.id
        for stale in [move for move, each in self._open.items() if each.sandbox == sandbox]:
            await self._end(stale)  # A sandbox has one source, which makes one move at a time.
        if move in self._open or move in self._home.receipts:
            raise AlreadyExists("an invitation is for one move")
        self._open[move] = opened = Arrival(self._context, self._registry, offer)
        self._context.spawn(functools.partial(self._watch, move, opened))
        async with self._step(move) as step:
            return await step.begin()

    async def put(self, request: m.Put) -> None:
        self._find(request.move).note_heard()
        if request.pieces:
            async with self._step(request.move) as step:
                await step.put(request.pieces, audit=request.audit)

    async def prepare(self, move: str) -> None:
        async with self._step(move) as step:
            await step.prepare()

    async def sum_memory(self, move: str) -> bytes:
        async with self._step(move) as step:
            return await step.sum_memory()

    async def take_over(self, request: m.TakeOver) -> None:
        async with self._step(request.move) as step:
            await step.take_over(request)
        await self._end(request.move)

    async def settle(self, move: str, sandbox: str) -> bool:
        """Return whether the handover happened. If it has not, it now never will."""
        await self._end(move)
        # An owner that died just after the handover may have left no receipt. Adopting the sandbox
        # writes one. If it is not persistent it is swept instead, and its guest never ran here.
        manifest = self._home.sandboxes.read(sandbox)
        is_here = manifest is not None and manifest.arrived_by == move
        if is_here and move not in self._home.receipts:
            with contextlib.suppress(SandboxGone):
                machine = await self._registry.machine(sandbox)
                await blocking(arrival.complete, self._home, machine.manifest)
        return move in self._home.receipts

    def connect(self, move: str, name: str) -> trio.SocketStream:
        """Return a stream to one of the sockets of an arriving guest's QEMU."""
        plain = self._find(move).connect(name)
        return trio.SocketStream(trio.socket.from_stdlib_socket(plain))

    async def close(self) -> None:
        for move in list(self._open):
            await self._end(move)

    def _find(self, move: str) -> Arrival:
        if move not in self._open or self._open[move].is_over:
            raise NotFound("the destination has given up the move")
        return self._open[move]

    @contextlib.asynccontextmanager
    async def _step(self, move: str) -> AsyncIterator[Arrival]:
        opened = self._find(move)
        try:
            async with opened.turn:
                self._find(move)
                yield opened
        except BaseException:
            await self._end(move)
            raise
        opened.note_heard()

    async def _end(self, move: str) -> None:
        if (opened := self._open.get(move)) is not None:
            opened.interrupt()
            with trio.CancelScope(shield=True):
                async with opened.turn:
                    await opened.discard()
            self._open.pop(move, None)

    async def _watch(self, move: str, opened: Arrival) -> None:
        while not opened.is_over:
            await trio.sleep(SILENCE_SECONDS / 20)
            if not opened.turn.locked() and trio.current_time() - opened.heard_at > SILENCE_SECONDS:
                await self._end(move)
