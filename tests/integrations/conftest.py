"""Tests of the adapters. All are slow, need the frameworks, and run on asyncio."""

import asyncio
import contextlib
import functools
import importlib.util
import inspect
import os
import shutil

import pytest

import qsbx.sync
from tests.images.conftest import cached_data, data, own_images  # noqa: F401
from tests.support import homes, processes

os.environ.update(
    INSPECT_EVAL_CTL_SERVER="false",
    INSPECT_TELEMETRY="",
    LANGSMITH_TRACING="false",
    LANGSMITH_TRACING_V2="false",
    LANGCHAIN_TRACING_V2="false",
    LOGFIRE_SEND_TO_LOGFIRE="false",
    OTEL_SDK_DISABLED="true",
    PYDANTIC_AI_NO_BANNER="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
)

_NEEDED = ("mcp", "pydantic_ai", "inspect_ai", "deepagents", "langchain_tests")


def pytest_ignore_collect(collection_path, config):
    """Importing the frameworks only to deselect their tests would hold up `make test`."""
    return config.option.markexpr == "not slow" or None


def pytest_pycollect_makemodule(module_path, parent):
    """Without the frameworks each file is one test that fails, and other folders still collect."""
    if not all(map(importlib.util.find_spec, _NEEDED)):
        return _Uninstalled.from_parent(parent, path=module_path)
    return None


class _Uninstalled(pytest.File):
    def collect(self):
        yield _Failure.from_parent(self, name="frameworks_are_installed")


class _Failure(pytest.Item):
    obj = None  # pytest-trio looks at it.

    def runtest(self):
        pytest.fail("install the frameworks with `make setup-integrations`", pytrace=False)


def pytest_itemcollected(item):
    """This comes before pytest-trio claims every async test."""
    item.add_marker("slow")
    if inspect.iscoroutinefunction(test := getattr(item, "obj", None)):
        item.obj = functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@pytest.fixture(scope="module")
def shared_home(cached_home):
    """One home for a whole file, which must leave nothing in it. It is also $QSBX_HOME."""
    folder = homes.scratch()
    home = homes.stock(folder / "home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QSBX_HOME", str(home))
        patch.setenv("XDG_DATA_HOME", str(folder / "data"))
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        yield home
    left = homes.leftovers(home) + processes.vms_in(folder)
    shutil.rmtree(folder)
    assert left == []


@pytest.fixture(scope="module")
def embedded(shared_home):
    with qsbx.sync.open_host(shared_home) as host:
        yield host


@contextlib.contextmanager
def _server(home):
    with qsbx.sync.open_server(home, listen="ws://127.0.0.1:0") as server:
        yield server.urls[0], server.host.tokens.create().secret


@pytest.fixture(params=["embedded", "remote"])
def variables(request, shared_home, monkeypatch):
    """The variables that choose a host, which are also set. A server's clients have no home."""
    with contextlib.ExitStack() as stack:
        chosen = {"QSBX_HOME": str(shared_home)}
        if request.param == "remote":
            url, token = stack.enter_context(_server(shared_home))
            chosen = {"QSBX_HOST": url, "QSBX_TOKEN": token, "QSBX_HOME": os.devnull}
        for name, value in chosen.items():
            monkeypatch.setenv(name, value)
        yield chosen


@pytest.fixture
def any_host(variables):
    """A blocking host, in this process or across TCP."""
    url, token = variables.get("QSBX_HOST"), variables.get("QSBX_TOKEN")
    with qsbx.sync.connect(url, token) if url else qsbx.sync.open_host() as host:
        yield host
