"""Guests here reach only loopback, as in the network's tests."""

import pytest
import trio

import qsbx
from tests.net.conftest import authority, outside, secure, seen, web  # noqa: F401


@pytest.fixture(scope="session")
def full(cached_home):
    """Cache the full image and its template. Being wider in scope, this precedes `home`."""

    async def prepare():
        async with qsbx.open_host(cached_home) as host:
            await host.images.prepare("full")

    trio.run(prepare)


@pytest.fixture
def own_images(home):
    """Remove a test's images afterwards, so that their templates do not fill the cache."""

    async def remove():
        async with qsbx.open_host(home) as host:
            for image in await host.images.list():
                if image.name not in ("base", "full"):
                    await host.images.remove(image.name)

    yield
    trio.run(remove)
