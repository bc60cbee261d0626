import asyncio

import qsbx.aio
import qsbx.sync


def test_a_handle_of_one_kind_becomes_the_other(scratch):
    with qsbx.sync.open_host(scratch / "home") as blocking:
        awaitable = qsbx.aio.Host(blocking)
        asyncio.run(awaitable.tokens.create("made-by-asyncio"))
        (token,) = qsbx.sync.Host(awaitable).tokens.list()
        assert token.name == "made-by-asyncio"
