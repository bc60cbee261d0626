"""Starting a command on this process's standard streams, and following it while that is simple."""

import contextlib
import os
import select
import signal
import socket
from collections.abc import Collection, Iterator
from typing import Any

from qsbx_agent.wire import STDIN_CHUNK

from .._model.address import Endpoint, parse_endpoint
from .._model.checks import check_env, check_text
from .._model.errors import Error
from .._model.names import new_id
from .._model.units import parse_duration
from .connection import FAILURES, Connection, Unusual

_MAX_COMMAND = 64 << 10  # Far below what is refused, so that this need not know the limit.


class Started:
    """A command that has been sent, and how far it has got.

    Attributes:
        run: The arguments of its `run` call.
        calls: The number of the session's last call.
        epoch: None if the last call is the `run`, and its reply has not been taken.
        offsets: How much of stdout and stderr is written. The guest still has all that follows.
        blocked: Signals that are held back until something can kill the command on their behalf.
    """

    def __init__(self, url: str, token: str, client: str, run: dict[str, Any]) -> None:
        self.url, self.token, self.client, self.run = url, token, client, run
        self.calls = 0
        self.epoch: str | None = None
        self.offsets = [0, 0]
        self.blocked: Collection[int] = ()


def run(
    url: str,
    token: str,
    name: str,
    command: str | list[str],
    *,
    stdin: bool,
    signals: Collection[int],
    env: dict[str, str],
    cwd: str | None,
    user: str | None,
    timeout: str | None,
) -> int | Started | None:
    """Run a command in the sandbox `name`, and return its exit status.

    Or return Started, which the caller must give to `takeover.finish`. Or None, if nothing was
    done, so that the caller can start afresh and learn what is wrong.

    Args:
        stdin: Whether to pass it on.
        signals: Those that are to kill the command.
    """
    try:
        endpoint, spec = parse_endpoint(url, "url"), _spec(command, env, cwd, user, timeout)
    except (Error, UnicodeError, Unusual):
        return None
    if endpoint.encrypted or not (token.isascii() and token.isprintable() and " " not in token):
        return None
    client = new_id()
    arguments = {"call_id": new_id(), "spec": spec, "reader": f"{client}-{new_id()}", "eager": True}
    started = Started(url, token, client, arguments)
    with _socket_for(endpoint) as sock, _catching(signals) as (alarm, caught):
        connection = Connection(sock, [alarm])
        if not _find(connection, endpoint, started, name):
            return 128 + caught[0] if caught else None
        try:
            status = _follow(connection, started, stdin)
        except FAILURES:
            started.calls, started.blocked = connection.calls, signals
            signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        else:
            with contextlib.suppress(*FAILURES):
                connection.post("forget", _key(started))
                connection.leave()
            return status
    for number in caught:
        signal.raise_signal(number)
    return started


def _spec(
    command: str | list[str],
    env: dict[str, str],
    cwd: str | None,
    user: str | None,
    timeout: str | None,
) -> dict[str, Any]:
    """Return the fields of a `guest.Command`, checked as `Sandbox.run` checks them."""
    words = [_encode(word) for word in ([command] if isinstance(command, str) else command)]
    if sum(len(word) + 1 for word in words) > _MAX_COMMAND:
        raise Unusual
    check_env(env)
    return {
        "id": new_id(),
        "argv": [] if isinstance(command, str) else words,
        "script": words[0] if isinstance(command, str) else None,
        "env": env,
        "cwd": None if cwd is None else _encode(cwd),
        "user": None if user is None else check_text("user", user),
        "login": False,
        "merge_stderr": False,
        "timeout": None if timeout is None else parse_duration(timeout, "timeout"),
    }


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _socket_for(endpoint: Endpoint) -> socket.socket:
    if endpoint.scheme == "unix":
        return socket.socket(socket.AF_UNIX)
    return socket.socket(socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET)


@contextlib.contextmanager
def _catching(signals: Collection[int]) -> Iterator[tuple[int, list[int]]]:
    """Yield a descriptor that is readable after one of these, and a list of those that came."""
    alarm, caught = os.eventfd(0), list[int]()

    def catch(number: int, _: object) -> None:
        caught.append(number)
        os.eventfd_write(alarm, 1)

    before = {number: signal.signal(number, catch) for number in signals}
    try:
        yield alarm, caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        os.close(alarm)


def _find(connection: Connection, endpoint: Endpoint, started: Started, name: str) -> bool:
    with contextlib.suppress(*FAILURES):
        connection.open(endpoint, started.token, started.client)
        match connection.call("find", {"key": name}):
            case {"id": str(id)}:
                started.run["sandbox"] = id
                return True
    with contextlib.suppress(*FAILURES):
        connection.leave()
    return False


def _follow(connection: Connection, started: Started, stdin: bool) -> int:
    data, is_open = _ready_input() if stdin else (b"", False)
    started.run["spec"].update(stdin=data, stdin_open=is_open)
    if is_open:
        connection.alarms.append(0)
    reply = connection.call("run", started.run)
    while (status := _take(connection, started, reply)) is None:
        poll = {"reader": started.run["reader"], "offsets": started.offsets, "wait": True}
        reply = connection.call("poll", {**_key(started), **poll, "eager": True})
    return status


def _ready_input() -> tuple[bytes, bool]:
    """Return what stdin has for now, and whether there may be more."""
    data = b""
    with contextlib.suppress(OSError):
        while len(data) < STDIN_CHUNK and select.select([0], [], [], 0)[0]:
            if not (more := os.read(0, STDIN_CHUNK - len(data))):
                return data, False
            data += more
    return data, True


def _take(connection: Connection, started: Started, reply: Any) -> int | None:
    """Write a reply's output, and return the exit status if that was the last."""
    match reply:
        case {"epoch": str(epoch), "chunks": [stdout, stderr], "exit": exit}:
            started.epoch = started.epoch or epoch
            ended = [_write(connection, started, *each) for each in enumerate((stdout, stderr))]
        case _:
            raise Unusual
    if exit is None or not all(ended):
        return None
    match exit:
        case {
            "exit_code": int(status),
            "timed_out": False,
            "oom_killed": False,
            "process_limit_hit": False,
        }:
            return status
    raise Unusual


def _write(connection: Connection, started: Started, index: int, chunk: Any) -> bool:
    """Write a chunk in pieces that a pipe takes without blocking, and return whether it is last."""
    match chunk:
        case {"offset": at, "data": bytes(data), "eof": bool(eof)} if at == started.offsets[index]:
            while rest := memoryview(data)[started.offsets[index] - at :]:
                connection.wait(index + 1, select.POLLOUT)
                started.offsets[index] += os.write(index + 1, rest[: select.PIPE_BUF])
            return eof
    raise Unusual


def _key(started: Started) -> dict[str, Any]:
    run = started.run
    return {"sandbox": run["sandbox"], "epoch": started.epoch, "id": run["spec"]["id"]}
