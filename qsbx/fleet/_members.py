"""A client's view of the nodes, and its connections to them. Ray calls a client a driver."""

import contextlib
import functools
import logging
import math
from collections.abc import Awaitable, Callable, Iterable
from typing import Literal, TypeVar

import attrs
import trio

import qsbx
from qsbx import _tasks

from . import _ray

T = TypeVar("T")

_POLL_SECONDS = 1.0
_ANSWER_SECONDS = 10.0  # So that one silent node does not hold up a question to all.

_log = logging.getLogger("qsbx")


@attrs.frozen(kw_only=True)
class NodeInfo:
    """A node of the fleet. `cpus` and `memory`, in bytes, are all that Ray has there.

    Attributes:
        state: Only an "open" one gets new sandboxes. One that has "left" has no `join` running.
        reason: Why it is "dead", in Ray's words.
    """

    url: str
    state: Literal["open", "draining", "left", "dead"]
    reason: str
    cpus: int
    memory: int


@attrs.define(eq=False)
class Member:
    """A node. `refusal` is why its server last refused a sandbox. It gets none until `retry_at`."""

    record: _ray.NodeRecord
    info: NodeInfo
    host: qsbx.Host | None = None
    connecting: trio.Lock = attrs.Factory(trio.Lock)
    silent: bool = False
    refusal: str = ""
    retry_at: float = -math.inf

    @property
    def url(self) -> str:
        return self.record.url

    @property
    def death_message(self) -> str:
        return f"the node {self.url} has died: {self.info.reason}"


def _read_nodes() -> list[tuple[_ray.NodeRecord, NodeInfo]]:
    records, machines, draining = _ray.records(), _ray.machines(), _ray.keys("draining/")
    forgotten = _ray.Machine(ip="", cpus=0, memory=0, death="Ray no longer lists it")
    found = []
    for record in records:
        machine = machines.get(record.node, forgotten)
        info = NodeInfo(
            url=record.url, state="open", reason="", cpus=machine.cpus, memory=machine.memory
        )
        if machine.death is not None:
            info = attrs.evolve(info, state="dead", reason=machine.death)
        elif record.url in draining:
            info = attrs.evolve(info, state="draining")
        elif _ray.group_status(record.presence).node is None:
            info = attrs.evolve(info, state="left")
        found.append((record, info))
    return sorted(found, key=lambda pair: pair[0].url)


def _drop_claims(node: str) -> None:
    """Release a dead node's reservations, which Ray would otherwise move to another node."""
    for claim in _ray.claims(node):
        _ray.drop(claim)


class Members:
    """A connection stays open to the end, since the handles that it made follow their sandboxes.

    Attributes:
        find_recovered: Says where a dead node's sandbox has been recovered, if anywhere.
    """

    def __init__(self, spawn: _tasks.Spawn) -> None:
        self.all: dict[str, Member] = {}
        self.find_recovered: Callable[[str], Awaitable[qsbx.Host | None]] | None = None
        self._spawn = spawn
        self._hosts: list[qsbx.Host] = []
        self._refreshing = trio.Lock()

    def living(self) -> list[Member]:
        return [member for member in self.all.values() if member.info.state != "dead"]

    def open(self) -> list[Member]:
        return [member for member in self.all.values() if member.info.state == "open"]

    async def search(self, key: str) -> dict[Member, qsbx.Sandbox]:
        async def look(host: qsbx.Host) -> qsbx.Sandbox | None:
            with contextlib.suppress(qsbx.NotFound, qsbx.SandboxGone):
                return await host.get(key)
            return None

        answers = await self.ask(self.living(), look)
        return {member: sb for member, sb in answers.items() if sb is not None}

    async def store_info(self) -> qsbx.StoreInfo | None:
        """Ask the nodes that have a store, until one can use it."""
        store = None
        for member in sorted(self.living(), key=lambda each: each.silent):
            if member.record.home and (store is None or store.problem):
                store = (await self.ask([member], qsbx.Host.store_info)).get(member) or store
        return store

    async def refresh(self) -> None:
        async with self._refreshing:
            now, died = {}, []
            for record, info in await _ray.call(_read_nodes):
                old = self.all.get(record.url)
                member = now[record.url] = old or Member(record, info)
                was_alive = old is not None and old.info.state != "dead"
                if was_alive and member.record.node != record.node:  # It is back already.
                    gone = attrs.evolve(info, reason="Ray was started anew there")
                    died.append(Member(member.record, gone))
                elif was_alive and info.state == "dead":
                    died.append(member)
                if (member.record.node, member.record.token) != (record.node, record.token):
                    member.host = None
                member.record, member.info = record, info
            self.all = now
            for member in died:
                for host in self._hosts:
                    await host.abandon(member.url, member.death_message)
            for member in died:
                await _ray.call(_drop_claims, member.record.node)

    async def watch(self) -> None:
        while True:
            await trio.sleep(_POLL_SECONDS)
            try:
                await self.refresh()
            except qsbx.HostUnreachable as error:
                _log.warning("%s", error.message)

    async def find(self, url: str) -> Member:
        if url not in self.all:
            await self.refresh()
        if url not in self.all:
            raise qsbx.NotFound(f"the fleet has no node {url!r}", hint="see `qsbx fleet nodes`")
        return self.all[url]

    async def host(self, member: Member) -> qsbx.Host:
        async with member.connecting:
            if member.info.state == "dead":
                raise qsbx.HostUnreachable(member.death_message)
            if member.host is None:
                send, receive = trio.open_memory_channel[qsbx.Host | qsbx.Error](1)
                self._spawn(functools.partial(self._stay_connected, member.record, send))
                with receive:
                    if isinstance(outcome := await receive.receive(), qsbx.Error):
                        raise outcome
                member.host = outcome
            return member.host

    async def _stay_connected(
        self, record: _ray.NodeRecord, send: trio.MemorySendChannel[qsbx.Host | qsbx.Error]
    ) -> None:
        with contextlib.suppress(trio.BrokenResourceError):  # The caller was cancelled.
            async with contextlib.AsyncExitStack() as stack:
                try:
                    opening = qsbx.connect(record.url, record.token, ca_certs=record.ca_certs)
                    host = await stack.enter_async_context(opening)
                except qsbx.Error as error:
                    send.send_nowait(error)
                    return
                if self.find_recovered is not None:
                    host._follow_recoveries(self.find_recovered)
                send.send_nowait(host)
                self._hosts.append(host)
                await trio.sleep_forever()

    async def ask(
        self, members: Iterable[Member], question: Callable[[qsbx.Host], Awaitable[T]]
    ) -> dict[Member, T]:
        """Ask all concurrently. One that does not answer is left out, marked and logged once."""
        answers: dict[Member, T] = {}

        async def ask(member: Member) -> None:
            why = "it does not answer"
            with trio.move_on_after(_ANSWER_SECONDS):
                try:
                    answers[member] = await question(await self.host(member))
                except qsbx.InvalidOption:
                    raise
                except qsbx.Error as error:
                    why = error.message
            if member not in answers and not member.silent:
                _log.warning("the node %s is left out: %s", member.url, qsbx.printable(why))
            member.silent = member not in answers

        await _tasks.gather(functools.partial(ask, member) for member in members)
        return answers
