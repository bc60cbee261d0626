"""Copies to syslog, received by sockets that the tests make."""

import json
import re
import socket

import pytest

import qsbx
from qsbx._audit.syslog import MAX_MESSAGE, open_syslog
from qsbx._audit.writer import Writer

from .logs import ID, check, ran, write


def listen(family, address):
    daemon = socket.socket(family, socket.SOCK_DGRAM)
    daemon.bind(address)
    daemon.settimeout(10)
    return daemon


@pytest.fixture
def daemon(tmp_path_factory):
    with listen(socket.AF_UNIX, str(tmp_path_factory.mktemp("s") / "log")) as listening:
        yield listening


async def test_a_message_carries_a_head_that_verifies(tmp_path, daemon):
    async with qsbx.open_host(tmp_path, syslog=daemon.getsockname()) as host:
        await host.gc()
        pattern = r"<86>qsbx\[\d+\]: chain=(\S+) (head=\S+) dropped=0 (.*)"
        chain, head, line = re.fullmatch(pattern, daemon.recv(9000).decode()).groups()
        assert [entry.line for entry in await host.audit.read(chain)] == [line]
        assert (await host.audit.verify(chain, head=head))[0].ok


async def test_the_variable_names_a_udp_receiver_and_an_empty_option_overrides_it(
    tmp_path, monkeypatch
):
    with listen(socket.AF_INET, ("127.0.0.1", 0)) as daemon:
        monkeypatch.setenv("QSBX_SYSLOG", f"udp://127.0.0.1:{daemon.getsockname()[1]}")
        assert await open_syslog("") is None
        async with qsbx.open_host(tmp_path) as host:
            await host.gc()
        assert re.match(rb"<86>1 \S+ \S+ qsbx \d+ - - chain=host-\w+ head=1:", daemon.recv(9000))


async def test_a_long_entry_is_cut_and_keeps_its_head(root, daemon):
    write(root, ran("x" * 10_000), syslog=await open_syslog(daemon.getsockname()))
    message = daemon.recv(20_000).decode()
    assert len(message) == MAX_MESSAGE
    assert f"head={check(root).head} " in message


async def test_a_daemon_that_does_not_read_holds_nothing_up_and_learns_what_it_missed(root, daemon):
    log, received = Writer(root, "owner", await open_syslog(daemon.getsockname())), 0
    for _ in range(3000):
        log.record(ran())
    daemon.setblocking(False)
    with pytest.raises(BlockingIOError):
        while daemon.recv(9000):
            received += 1
    log.record(ran())
    log.close()
    assert received < 3000
    assert f" dropped={3000 - received} ".encode() in daemon.recv(9000)


async def test_a_restarted_daemon_is_found_again(root, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "log"
    with listen(socket.AF_UNIX, str(path)):
        log = Writer(root, "owner", await open_syslog(path))
    path.unlink()
    log.record(ran())
    with listen(socket.AF_UNIX, str(path)) as daemon:
        log.record(ran())
        log.close()
        assert re.search(rb"head=2:\w+ dropped=1 ", daemon.recv(9000))


async def test_an_entry_that_cannot_be_stored_still_reaches_syslog(root, daemon):
    root.touch()
    write(root, ran("ls"), syslog=await open_syslog(daemon.getsockname()))
    start, _, text = daemon.recv(9000).decode().partition(" dropped=0 ")
    assert f"chain={ID}" in start
    assert (json.loads(text)["unwritten"], json.loads(text)["type"]) == (True, "Requested")


@pytest.mark.parametrize(
    "target",
    ["log", "tcp://127.0.0.1:1", "udp://", "udp://127.0.0.1:99999", "udp://[::1", "{}/no", "{}", 5],
)
async def test_a_target_that_cannot_be_used_is_refused_at_once(tmp_path, target):
    target = target.format(tmp_path) if isinstance(target, str) else target
    with pytest.raises(qsbx.InvalidOption, match=r"syslog=.* cannot be used") as caught:
        async with qsbx.open_host(tmp_path, syslog=target):
            pass
    assert "udp://host:port" in caught.value.hint
