"""The two ends, joined by a byte stream that is cut, dropped and replayed at random."""

import collections
import random

import msgpack
import pytest

from qsbx_agent import frames, wire


class Line:
    """One direction of the stream."""

    def __init__(self, outbox):
        self.outbox, self.flying, self.history = outbox, bytearray(), bytearray()

    def take(self, count):
        while self.outbox:
            self.flying += self.outbox.popleft()
        data = bytes(self.flying[:count])
        del self.flying[:count]
        self.history += data
        return data


class World:
    def __init__(self, seed=0):
        self.random = random.Random(seed)
        self.caller, self.responder = wire.Caller(), wire.Responder()
        self.down, self.up = Line(self.caller.outbox), Line(self.responder.outbox)
        self.bulk_down, self.bulk_up = bytearray(), bytearray()  # These outlast a session.
        self.epoch, self.sessions = "first", 0
        self.runs = collections.Counter()
        self.working, self.replies, self.asked = [], [], {}
        self.hello()

    def hello(self):
        self.sessions += 1
        self.caller.hello(f"session-{self.sessions}", self.epoch, None)

    def ask(self):
        id = f"request-{len(self.asked)}"
        small = [b"", frames.MARK, self.random.randbytes(40)]
        large = {"data": self.random.randbytes(self.random.randint(16_000, 40_000))}
        pair = {"chunks": [large, self.random.choice([None, {"data": large["data"][::-1]}])]}
        self.asked[id] = self.random.choice([*small, large, pair])
        self.caller.request(id, "echo", self.asked[id])

    def to_agent(self, data):
        for event in self.responder.receive(data):
            if isinstance(event, wire.Hello):
                self.responder.welcome(None)
            elif isinstance(event, wire.Request):
                self.runs[event.id] += 1
                self.working.append(event)

    def carry(self, count):
        """Move up to `count` bytes along each direction of the bulk port."""
        for end, sent, coming in (
            (self.caller, self.bulk_down, self.bulk_up),
            (self.responder, self.bulk_up, self.bulk_down),
        ):
            while end.lane.outbox and (end is self.caller or end.lane.is_open):
                sent += end.lane.outbox.popleft()
            room = count
            while (space := end.lane.space()) and (size := min(room, len(space), len(coming))):
                space[:size], coming[:size], room = coming[:size], b"", room - size
                end.lane.filled(size)
        self.replies += [(reply.id, reply.value) for reply in self.caller.completed()]
        for request in self.responder.completed():
            self.runs[request.id] += 1
            self.working.append(request)

    def to_host(self, data):
        for event in self.caller.receive(data):
            if isinstance(event, wire.OutOfStep):
                self.hello()
            elif isinstance(event, wire.Reply):
                self.replies.append((event.id, event.value))

    def finish_one(self):
        if self.working:
            request = self.working.pop(self.random.randrange(len(self.working)))
            self.responder.reply(request.id, True, request.args, remember=True)

    def replay(self, line, deliver):
        start = self.random.randint(0, len(line.history))
        deliver(bytes(line.history[start : start + self.random.randint(1, 400)]))

    def reconnect(self):
        self.down.take(self.random.randint(0, 1000))
        for flying in (self.bulk_down, self.bulk_up):
            del flying[self.random.randint(0, len(flying)) :]
        self.caller.disconnect()
        self.hello()

    def step(self):
        some = self.random.randint(1, 150)
        actions = {
            self.ask: 4,
            self.finish_one: 4,
            lambda: self.to_agent(self.down.take(some)): 14,
            lambda: self.to_host(self.up.take(some)): 14,
            lambda: self.down.take(some): 0.4,
            lambda: self.up.take(some): 0.4,
            lambda: self.replay(self.down, self.to_agent): 0.4,
            lambda: self.replay(self.up, self.to_host): 0.4,
            lambda: self.carry(some * 300): 14,
            self.reconnect: 0.4,
        }
        self.random.choices(list(actions), list(actions.values()))[0]()

    def settle(self):
        for _ in range(8):
            self.to_agent(self.down.take(1 << 30))
            self.carry(1 << 30)
            while self.working:
                self.finish_one()
            self.to_host(self.up.take(1 << 30))


@pytest.mark.parametrize("block", range(10))
def test_every_request_runs_once_and_is_answered_once(block):
    for seed in range(block * 30, block * 30 + 30):
        world = World(seed)
        for _ in range(500):
            world.step()
        world.reconnect()
        world.settle()
        assert world.runs == dict.fromkeys(world.asked, 1), seed
        assert sorted(world.replies) == sorted(world.asked.items()), seed


@pytest.mark.parametrize("direction", ["down", "up"])
def test_a_loss_at_any_byte_is_mended_by_the_next_message_without_a_reconnect(direction):
    for lost_from in range(60):
        world = World(lost_from)
        world.settle()
        world.ask()
        if direction == "up":
            world.to_agent(world.down.take(1 << 30))
            world.carry(1 << 30)
            world.finish_one()
        line, deliver = (
            (world.up, world.to_host) if direction == "up" else (world.down, world.to_agent)
        )
        deliver(line.take(lost_from))
        line.take(1 << 30)
        world.ask()
        world.settle()
        assert list(world.runs.values()) == [1, 1]
        assert sorted(world.replies) == sorted(world.asked.items())


def test_a_clone_never_answers_its_parents_requests():
    world = World()
    world.ask()
    world.settle()
    world.ask()
    world.to_agent(world.down.take(1 << 30))
    world.carry(1 << 30)
    (inherited,) = world.working

    clones_host = wire.Caller()
    clones_host.hello("the clone's session", "second", None)
    (hello,) = world.responder.receive(clones_host.outbox.popleft())
    world.responder.welcome(None)
    world.responder.reply(inherited.id, True, b"late", remember=True)

    assert hello.new_epoch
    assert len(world.responder.outbox) == 1


def test_a_cancelled_request_is_not_repeated():
    world = World()
    world.ask()
    world.caller.cancel("request-0")
    world.reconnect()
    world.settle()
    assert not world.runs


def test_a_cancelled_request_whose_data_is_late_is_never_run_after_a_later_one():
    world = World()
    world.settle()
    world.caller.request("first", "write", {"data": bytes(100_000)})
    world.caller.cancel("first")
    world.caller.request("second", "write", {"data": b"small"})
    world.caller.request("third", "write", {"data": b"3" * 100_000})
    world.settle()
    assert world.replies == [("second", {"data": b"small"}), ("third", {"data": b"3" * 100_000})]
    assert "first" not in world.runs


def test_large_data_holds_up_no_other_message():
    world = World()
    world.settle()
    world.caller.request("large", "write", {"data": bytes(wire.CHUNK)})
    world.caller.request("small", "run", {})
    assert sum(map(len, world.caller.outbox)) < 200
    world.to_agent(world.down.take(200))
    assert list(world.runs) == ["small"]


def test_a_hello_that_is_said_twice_loses_no_reply():
    world = World()
    for id in "ab":
        world.caller.request(id, "echo", id)
    for _ in range(2):
        world.to_agent(world.down.take(1000))
        world.to_host(world.up.take(1000))
    world.reconnect()
    hello = world.down.take(1000)
    for _ in range(2):  # Each time, the guest finishes something before it reads on.
        world.to_agent(hello)
        world.finish_one()
        world.to_host(world.up.take(1000))
    assert sorted(world.replies) == [("a", "a"), ("b", "b")]


def test_an_older_agent_gets_its_data_in_the_message():
    caller = wire.Caller()
    caller.hello("s", "epoch", None)
    caller.request("id", "write", {"data": bytes(100_000)})
    caller.receive(frames.encode(msgpack.packb([wire.WELCOME, "s", 2, None])))
    assert len(caller.outbox[-1]) > 100_000 and not caller.lane.is_used


def test_the_welcome_carries_the_agents_version():
    world = World()
    world.to_agent(world.down.take(1000))
    assert world.caller.receive(world.up.take(1000)) == [wire.Welcome(wire.VERSION, None)]


@pytest.mark.parametrize(
    "payload",
    [
        b"\x91\xc1",
        msgpack.packb([99]),
        msgpack.packb({"a": 1}),
        b"\x91" * 5000,
        b"\x91\x81\x90\x00",
    ],
    ids=["not-msgpack", "unknown-kind", "not-a-list", "deeply-nested", "list-as-key"],
)
def test_an_intact_frame_of_nonsense_is_a_violation(payload):
    with pytest.raises(wire.Violation):
        wire.Caller().receive(frames.encode(payload))
