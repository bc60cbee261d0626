"""One real store for each test process, and a new prefix in it for each test."""

import contextlib
import shutil
import uuid

import pytest

from qsbx._bucket import hosts
from qsbx._bucket.client import Bucket
from tests.support import homes, stores


@pytest.fixture(scope="session")
def minio():
    folder = homes.scratch("store-")
    with stores.trial(folder) as started:
        yield started
    shutil.rmtree(folder)


class Store:
    """`way` is the one that hosts take by default. `bucket` has its own, which is never cut."""

    def __init__(self, stack, place, url, patch):
        self._stack, self._place, self._patch, self.url = stack, place, patch, url
        self.new_way()
        self.bucket = Bucket(url)
        self.way = self.new_way()

    def new_way(self):
        """Return the way that hosts which are opened from now on take."""
        way = self._stack.enter_context(contextlib.closing(stores.Way(self._place)))
        self._patch.setenv("AWS_ENDPOINT_URL", way.url)
        return way

    def size(self, prefix=""):
        return sum(each.size for each in self.bucket.list(prefix).values())


@pytest.fixture
def store(minio, monkeypatch):
    """It is also $QSBX_STORE."""
    place, variables = minio
    url = f"{variables['QSBX_STORE']}/{uuid.uuid4().hex}"
    for name, value in (variables | {"QSBX_STORE": url}).items():
        monkeypatch.setenv(name, value)
    with contextlib.ExitStack() as stack:
        yield (made := Store(stack, place, url, monkeypatch))
        made.bucket.delete(list(made.bucket.list("")))


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(hosts, "RENEW_SECONDS", 1.0)
    monkeypatch.setattr(hosts, "LEASE_SECONDS", 6.0)


@pytest.fixture
def other(home, scratch):
    """A second home, which has the image."""
    return homes.stock(scratch / "other")
