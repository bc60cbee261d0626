"""Fixtures. A test that takes `home`, `host` or `sb` runs real VMs, and must leave none behind."""

import os
import shutil
import signal

import hypothesis
import pytest
import trio

import qsbx
from qsbx._machine.standbys import Standbys
from qsbx._qemu import probe
from tests.support import homes, processes, serving

hypothesis.settings.register_profile("qsbx", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("qsbx")

for variable in ("QSBX_SYSLOG", "QSBX_HOST", "QSBX_TOKEN", "QSBX_STORE"):
    os.environ.pop(variable, None)

# A shell's background job ignores it, and so would every program that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Likewise under nohup.

_QUICK_WHEN_REMOTE = ("test_run", "test_spawn", "test_files", "test_trees", "test_watch")
_FAILED = pytest.StashKey[bool]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    item.stash[_FAILED] = item.stash.get(_FAILED, False) or report.failed
    return report


@pytest.fixture(scope="session", autouse=True)
def _required_accel():
    """Make a sandbox that names no accelerator take $QSBX_TEST_ACCEL, with no falling back."""
    choose, required = probe.choose_accel, os.environ.get("QSBX_TEST_ACCEL", "auto")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probe, "choose_accel", lambda a: choose(required if a == "auto" else a))
        yield


@pytest.fixture(scope="session")
def cached_home():
    """Build the image and boot the default template, unless an earlier run did."""

    async def prepare():
        async with qsbx.open_sandbox(home=homes.CACHED_HOME):
            pass

    trio.run(prepare)
    return homes.CACHED_HOME


@pytest.fixture
def scratch():
    """An empty folder. No VM or watchdog may be running in it when the test ends."""
    folder = homes.scratch()
    yield folder
    leaked = processes.all_in(folder)
    for pid in leaked:
        os.kill(pid, signal.SIGKILL)
    shutil.rmtree(folder)
    assert not leaked


@pytest.fixture
def home(cached_home, scratch, monkeypatch, request):
    """A new home that has the image and the templates. It is also $QSBX_HOME."""
    path = homes.stock(scratch / "home")
    monkeypatch.setenv("QSBX_HOME", str(path))
    yield path
    if not request.node.stash.get(_FAILED, False):
        homes.keep_templates(path)


@pytest.fixture
def no_standbys(monkeypatch):
    """For counting descriptors, which a QEMU that is started ahead takes at a time of its own."""
    monkeypatch.setattr(Standbys, "prepare", lambda *_, **__: None)


@pytest.fixture(params=["embedded", "remote"])
async def host(home, request):
    """An open host, in this process or across TCP. In most files, the latter is `slow`.

    Its guests' consoles are printed at the end, which a failure's report shows.
    """
    opening = qsbx.open_host(home) if request.param == "embedded" else serving.remote_host(home)
    async with opening as opened:
        try:
            yield opened
        finally:
            for log in home.glob("sandboxes/*/*.log"):
                os.write(2, f"{log}:\n".encode() + log.read_bytes()[-4000:])
        for info in await opened.list():
            await (await opened.get(info.id)).destroy()
    assert homes.leftovers(home) == []


@pytest.fixture
async def sb(host):
    """A new sandbox with the default options."""
    return await host.create()


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        is_remote = hasattr(item, "callspec") and item.callspec.params.get("host") == "remote"
        if is_remote and item.path.stem not in _QUICK_WHEN_REMOTE:
            item.add_marker(pytest.mark.slow)
    # The soak lasts as long however much else is running, so it starts first.
    items.sort(key=lambda item: item.path.parent.name != "soak")
