"""The buffer of a process's recent output."""

import random

import pytest

from qsbx_agent.replay import MAX_CAPACITY, MIN_CAPACITY, Budget, Replay

STREAM = random.Random(0).randbytes(8 << 20)


def grow(buffer, size):
    buffer.append(STREAM[buffer.end : buffer.end + size])


@pytest.mark.parametrize("seed", range(20))
def test_attached_readers_miss_nothing_and_memory_stays_bounded(seed):
    rng, budget = random.Random(seed), Budget(8 * MIN_CAPACITY)
    buffers = [Replay(budget) for _ in range(rng.randint(1, 12))]
    for _ in range(1500):
        buffer, reader, action = rng.choice(buffers), rng.choice("ab"), rng.random()
        if action < 0.5:
            if buffer.room > 0:
                grow(buffer, rng.randint(1, MIN_CAPACITY // 2))
        elif action < 0.9:
            asked = buffer.readers.get(reader, rng.randint(0, buffer.end))
            start, data = buffer.read(asked, limit := rng.randint(1, MIN_CAPACITY))
            assert start == (asked if reader in buffer.readers else max(asked, buffer.start))
            assert data == STREAM[start : min(start + limit, buffer.end)]
            buffer.acknowledge(reader, start + len(data))
        elif action < 0.99:
            buffer.readers.pop(reader, None)
            buffer.trim()
        else:
            buffer.clear()
        for each in buffers:
            unread = each.end - min(each.readers.values(), default=each.end)
            assert unread <= each.end - each.start <= max(unread, budget.capacity)
            assert unread < 8.5 * MIN_CAPACITY


def test_without_a_reader_there_is_always_room_and_the_newest_bytes_are_kept():
    buffer = Replay(Budget(1 << 30))
    for _ in range(7):
        grow(buffer, 1 << 20)
        assert buffer.room == MAX_CAPACITY
    start = (7 << 20) - MAX_CAPACITY
    assert buffer.read(0, 10) == (start, STREAM[start : start + 10])


def test_buffers_share_the_budget_and_give_it_back():
    budget = Budget(1 << 20)
    first, second = Replay(budget), Replay(budget)
    grow(first, 2 << 20)
    grow(second, 2 << 20)
    assert first.end - first.start == second.end - second.start == 1 << 19
    second.clear()
    assert first.room == 1 << 20


def test_the_slowest_reader_sets_the_room():
    buffer = Replay(Budget(0))
    buffer.acknowledge("slow", 0)
    grow(buffer, MIN_CAPACITY)
    buffer.acknowledge("fast", MIN_CAPACITY)
    assert buffer.room == 0
    buffer.acknowledge("slow", 5)
    assert buffer.room == 5
