"""Guests here reach only loopback, as in the network's tests."""

import os
import shutil

import pytest
import trio

import qsbx
from tests.net.conftest import authority, outside, secure, seen, web  # noqa: F401
from tests.support import homes


@pytest.fixture
def own_images(home):
    """Remove all images but base afterwards, so that their templates stay out of the cache."""

    async def remove():
        async with qsbx.open_host(home) as host:
            for image in await host.images.list():
                if image.name != "base":
                    await host.images.remove(image.name, tenant=image.tenant)

    yield
    trio.run(remove)


def _prepared(image):
    """Return a home of its own for an image and its template, which no other test should find."""

    async def prepare():
        async with qsbx.open_host(homes.CACHE / image) as host:
            await host.images.prepare(image)
            await host.gc()

    trio.run(prepare)
    return homes.CACHE / image


def _lend(cached, home):
    """Give a home an image, with the runtime that its template was booted on."""
    shutil.rmtree(home / "runtimes")
    for part in ("images", "runtimes", "templates"):
        for folder in (cached / part).iterdir():
            if not (target := home / part / folder.name).exists():  # As a blank's may.
                shutil.copytree(folder, target, copy_function=os.link)


@pytest.fixture(scope="session")
def cached_full():
    return _prepared("full")


@pytest.fixture
def full(cached_full, home, own_images):
    _lend(cached_full, home)


@pytest.fixture(scope="session")
def cached_data():
    return _prepared("data")


@pytest.fixture
def data(cached_data, home, own_images):
    _lend(cached_data, home)
