"""What the fleet does before it needs Ray, and what it asks of a connection."""

import math

import pytest
import trio
import trio.testing

import qsbx
from qsbx.fleet import open_fleet
from tests.support import serving


@pytest.mark.parametrize("address", ["auto", "local", "ray://a.test:10001", "a.test:x", ""])
async def test_only_the_address_of_a_running_cluster_is_taken(address):
    with pytest.raises(qsbx.InvalidOption, match="HOST:PORT"):
        async with open_fleet(address):
            pass


def test_options_are_checked_without_a_host():
    checked = qsbx.check_options(memory="1g", ttl=None, allow="A.test")
    assert checked == {"memory": 1 << 30, "ttl": math.inf, "allow": ("a.test",)}
    with pytest.raises(qsbx.InvalidOption, match="did you mean memory"):
        qsbx.check_options(memmory="1G")


async def test_calls_to_an_abandoned_server_fail_with_the_reason(scratch):
    async def fails():
        with pytest.raises(qsbx.SandboxGone, match="its rack is off"):
            await host.list()

    async with (
        qsbx.open_server(scratch / "home", listen="ws://127.0.0.1:0") as server,
        serving.link_to(server.urls[0]) as link,
        qsbx.connect(link.url, (await server.host.tokens.create()).secret) as host,
    ):
        await host.abandon("wss://other.test:1", "that is another")
        assert await host.list() == []
        link.deaf = True
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fails)
            await trio.testing.wait_all_tasks_blocked()
            await host.abandon(link.url, "its rack is off")
        await fails()
