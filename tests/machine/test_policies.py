"""The decisions of a host that need no VM."""

import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

import qsbx
from qsbx._machine import layers
from qsbx._machine.capacity import Capacity


@given(st.lists(st.integers(1, 1 << 34), min_size=layers.LONG_CHAIN, max_size=64))
def test_a_merge_always_leaves_a_short_chain_and_the_shared_base(sizes):
    assert 1 <= layers.layers_to_keep(sizes) < layers.LONG_CHAIN // 2


def test_a_merge_leaves_a_large_old_layer_alone():
    assert layers.layers_to_keep([500, 2000] + [1] * 10) == 2


async def test_room_is_given_in_order_and_a_cancelled_caller_holds_up_nobody():
    room, served, scopes = Capacity(None, 4), [], {}
    (first,) = await room.take(1, 3)

    async def ask(name, memory):
        with trio.CancelScope() as scopes[name]:
            await room.take(1, memory)
            served.append(name)

    async with trio.open_nursery() as nursery:
        for name, memory in [("large", 4), ("small", 1), ("medium", 2)]:
            nursery.start_soon(ask, name, memory)
            await trio.testing.wait_all_tasks_blocked()
        assert served == []
        scopes["large"].cancel()
        await trio.testing.wait_all_tasks_blocked()
        assert served == ["small"]
        first.give_back()
    assert served == ["small", "medium"]


@pytest.mark.parametrize(
    ("count", "memory", "limit"), [(3, 1, "max_running"), (1, 9, "max_memory")]
)
async def test_what_can_never_fit_is_refused_at_once(count, memory, limit):
    with pytest.raises(qsbx.CapacityError, match=limit):
        await Capacity(2, 8).take(count, memory)
