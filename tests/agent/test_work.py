"""Which waiting processes a sleep would hold up. No VM runs here."""

import math

import pytest

from qsbx_agent.waits import Wait
from qsbx_agent.work import Process, at_work

TTY, LISTENER, CLIENT = (frozenset([name]) for name in ("tty", "listener", "client"))
ACCEPTS = Wait("epoll", 0.5, LISTENER)


def process(*waits, pid=1, **more):
    return Process(pid, "it", list(waits), stdin=TTY, **more)


def server(*waits, **more):
    return process(*waits, listeners=LISTENER, **more)


CASES = {
    "a sleep": ([process(Wait("sleep", 30))], False, True),
    "a sleep without end": ([process(Wait("sleep", math.inf))], False, False),
    "a prompt": ([process(Wait("read", files=TTY))], False, False),
    "a prompt that polls": ([process(Wait("select", 0.1, TTY))], False, False),
    "a prompt with a timer": ([process(Wait("epoll", 60, TTY))], False, True),
    "a prompt with a thread": ([process(Wait("read", files=TTY), Wait("sleep", 1))], False, True),
    "a server's housekeeping": ([server(ACCEPTS, Wait("sleep", 5))], False, False),
    "a handler's sleep": ([server(ACCEPTS, Wait("sleep", 5), connections=CLIENT)], True, True),
    "a quiet client": (
        [server(ACCEPTS, Wait("read", files=CLIENT), connections=CLIENT)],
        True,
        False,
    ),
    "an event loop's timer": (
        [server(Wait("epoll", 20, LISTENER | CLIENT), connections=CLIENT)],
        True,
        True,
    ),
    "a server's worker": (
        [server(ACCEPTS), process(Wait("sleep", 1), pid=2, forked_from=1)],
        False,
        False,
    ),
    "a server's command": ([server(ACCEPTS), process(Wait("sleep", 9), pid=2)], False, True),
    "a service's timer": ([process(Wait("sleep", 60), is_service=True)], True, False),
}


@pytest.mark.parametrize("case", CASES)
def test_only_a_timer_that_is_not_housekeeping_counts(case):
    processes, has_clients, counts = CASES[case]
    assert bool(at_work(processes, has_clients)) == counts
