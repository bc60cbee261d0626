"""The host's channel, on a socket whose other end is a scripted agent."""

import contextlib
import socket

import pytest
import trio
import trio.testing

import qsbx
from qsbx import _tasks
from qsbx._channel import channel, waste
from qsbx._model.guest import FileChunk
from qsbx_agent import wire

ROOM = wire.MAX_PENDING - channel._OWNER_RESERVE


class Agent:
    def __init__(self, sock):
        self.responder = wire.Responder()
        self.bulk = None
        self._stream = trio.SocketStream(trio.socket.from_stdlib_socket(sock))

    async def receive(self):
        """Return the requests in the next bytes to come, having answered any hello."""
        events = list(self.responder.receive(await self._stream.receive_some()))
        if any(isinstance(event, wire.Hello) for event in events):
            self.responder.welcome({"configured": "", "disk_sizes": {}})
        return [event for event in events if isinstance(event, wire.Request)]

    async def dial(self):
        ours, theirs = socket.socketpair()
        self.hang_up()
        self.bulk = trio.socket.from_stdlib_socket(theirs)
        return ours

    def hang_up(self):
        if self.bulk is not None:
            self.bulk.close()

    async def flush(self, more=b""):
        data = b"".join(self.responder.outbox) + more
        self.responder.outbox.clear()
        await self._stream.send_all(data)
        while self.responder.lane.outbox:
            await trio.testing.wait_all_tasks_blocked()
            await trio.SocketStream(self.bulk).send_all(self.responder.lane.outbox.popleft())

    async def serve_until(self, op):
        """Answer everything, and return the operations up to `op`."""
        ops = []
        while op not in ops:
            for request in await self.receive():
                ops.append(request.op)
                self.responder.reply(request.id, True, None, remember=False)
            await self.flush()
        return ops


@contextlib.asynccontextmanager
async def attached(after_welcome=b""):
    ours, theirs = socket.socketpair()
    async with _tasks.open_nursery() as nursery:
        host, agent = channel.Channel(nursery.start_soon, "owner", pytest.fail), Agent(theirs)

        async def greet():
            await agent.receive()
            await agent.flush(after_welcome)
            await agent.serve_until("begin")

        async with agent._stream:
            async with _tasks.open_nursery() as greeting:
                greeting.start_soon(greet)
                await host.attach(ours, "epoch", agent.dial)
                await host.call("begin", {}, type(None))
            yield host, agent
            host.detach()
            agent.hang_up()


async def cancelled_call(host):
    with trio.CancelScope() as scope:
        scope.cancel()
        await host.call("unwanted", {}, type(None))


async def test_a_loss_straight_after_the_welcome_only_delays_attaching():
    async with attached(after_welcome=bytes(100)) as (host, _):
        assert host.unanswered() == []


async def test_cancelled_calls_do_not_pile_up_for_a_guest_that_does_not_read():
    async with attached() as (host, agent):
        host.post("wanted", {})
        for _ in range(4 * channel._MAX_UNSENT):
            await cancelled_call(host)
            assert len(host._caller.outbox) <= channel._MAX_UNSENT
        assert (await agent.serve_until("set_clock")).count("wanted") >= 1


async def test_cancelled_data_does_not_pile_up_for_a_guest_that_does_not_read_the_bulk_port():
    async with attached() as (host, agent), _tasks.open_nursery() as nursery:
        nursery.start_soon(agent.serve_until, "never")
        for _ in range(4 * channel._MAX_ABANDONED >> 20):
            async with trio.open_nursery() as call:
                call.start_soon(host.call, "write", {"data": bytes(1 << 20)}, type(None))
                await trio.testing.wait_all_tasks_blocked()
                call.cancel_scope.cancel()
            assert sum(map(len, host._caller.lane.outbox)) <= channel._MAX_ABANDONED + (1 << 20)
        nursery.cancel_scope.cancel()


async def test_nor_does_data_that_it_answers_without_reading():
    async with attached() as (host, agent), _tasks.open_nursery() as nursery:
        agent.responder._announced = lambda body: []
        nursery.start_soon(agent.serve_until, "never")
        for _ in range(4 * channel._MAX_ABANDONED >> 20):
            await host.call("write", {"data": bytes(1 << 20)}, type(None))
            assert sum(map(len, host._caller.lane.outbox)) <= channel._MAX_ABANDONED + (1 << 20)
        nursery.cancel_scope.cancel()


async def test_a_post_to_a_full_channel_is_delivered_once_there_is_room(caplog):
    async with attached() as (host, agent):
        for _ in range(ROOM):
            host.post("early", {})
        host.post("late", {})
        with pytest.raises(qsbx.CapacityError):
            await host.call("refused", {}, type(None))
        assert host.unanswered()[-1][1] == "late"
        assert await agent.serve_until("late") == ["early"] * ROOM + ["late"]
    assert not caplog.records


async def test_posts_beyond_all_room_are_dropped_with_one_warning(caplog):
    async with attached() as (host, _):
        for _ in range(3 * wire.MAX_PENDING):
            host.post("forget", {})
        assert len(host.unanswered()) == ROOM + channel._MAX_DEFERRED
    assert ["forget" in record.message for record in caplog.records] == [True]


async def test_replies_to_cancelled_calls_are_not_held_against_the_guest():
    chunk = {"data": bytes(1 << 20), "size": 0}
    async with attached() as (host, agent):
        for _ in range(2 * waste.MAX_WASTE >> 20):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(host.call, "read_file", {}, FileChunk)
                while not (requests := await agent.receive()):
                    pass
                nursery.cancel_scope.cancel()
            agent.responder.reply(requests[0].id, True, chunk, remember=False)
            await agent.flush()
        assert host._caller.waste < waste.MAX_WASTE // 16


def test_waste_is_forgiven_at_a_steady_rate_and_never_in_advance():
    limit, rate = waste.WasteLimit(0, 0), waste.MAX_WASTE_PER_SECOND
    for second in range(10_000):
        limit.check(second * rate, second)
    with pytest.raises(wire.Violation):
        limit.check(10_000 * rate + waste.MAX_WASTE, 1e9)
