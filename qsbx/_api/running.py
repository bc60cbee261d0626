"""Running a command to its end: feeding it, collecting its output, and ending it if cancelled."""

import contextlib
from collections.abc import Callable, Mapping, Sequence

import attrs
import trio

from qsbx_agent.wire import STDIN_CHUNK

from .. import _tasks
from .._model import guest
from .._model.checks import as_dict, check_env, check_text
from .._model.errors import CommandFailed, Error, InvalidOption, ProtocolError
from .._model.names import new_id
from .._model.results import GuestPath, Result
from .._model.units import Duration, MiB, format_size, parse_duration, parse_size
from .link import Link, ProcessKey, guest_bytes
from .sources import Chunks, Source, check_callback, deliver
from .streams import next_stdin_size

CommandLine = str | Sequence[GuestPath]
OutputCallback = Callable[[bytes], object]

DEFAULT_MAX_OUTPUT = "16 MiB"
MAX_COMMAND = 3 * MiB // 2  # With its variables and first input, it must fit in one frame.
_WORD_OVERHEAD = 3  # What a frame adds to each.
_KILL_SECONDS = 15


def checked_env(env: Mapping[str, str] | None) -> dict[str, str]:
    check_env(variables := as_dict({} if env is None else env, "env"))
    return variables


def checked_user(user: str | None) -> str | None:
    return None if user is None else check_text("user", user)


def checked_cwd(cwd: GuestPath | None) -> bytes | None:
    return None if cwd is None else guest_bytes(cwd, "cwd")


def make_command(
    command: CommandLine,
    *,
    env: Mapping[str, str] | None = None,
    cwd: GuestPath | None = None,
    user: str | None = None,
    timeout: Duration | None = None,
    login: bool = False,
    merge_stderr: bool = False,
) -> guest.Command:
    """Check a command's arguments, and give it an id."""
    script: bytes | None = None
    argv: tuple[bytes, ...] = ()
    if isinstance(command, str):
        script = guest_bytes(command, "the command")
    elif isinstance(command, Sequence) and not isinstance(command, bytes) and command:
        argv = tuple(guest_bytes(word, "an argument") for word in command)
    else:
        raise InvalidOption(f"a command is a string or a non-empty list, not {command!r}")
    if len(script or b"") + sum(len(word) + _WORD_OVERHEAD for word in argv) > MAX_COMMAND:
        raise InvalidOption(
            f"the command is longer than {format_size(MAX_COMMAND)}",
            hint="pass large data through stdin or `files.write`",
        )
    return guest.Command(
        id=new_id(),
        argv=argv,
        script=script,
        env=checked_env(env),
        cwd=checked_cwd(cwd),
        user=checked_user(user),
        login=bool(login),
        merge_stderr=bool(merge_stderr),
        timeout=None if timeout is None else parse_duration(timeout, "timeout"),
    )


class Capture:
    """Keeps the first and the last half of `limit` bytes of a stream."""

    def __init__(self, limit: int) -> None:
        self._head_size, self._tail_size = limit - limit // 2, limit // 2
        self._head, self._tail = bytearray(), bytearray()
        self.omitted = 0

    def add(self, data: bytes) -> None:
        room = self._head_size - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        if (excess := len(self._tail) - self._tail_size) > 0:
            del self._tail[:excess]
            self.omitted += excess

    def value(self) -> bytes:
        return b"".join((self._head, self._tail))


async def kill(link: Link, key: ProcessKey, cause: BaseException) -> None:
    """End a command that its caller has given up on, now or as soon as the guest runs again."""
    if not isinstance(cause, Error):
        with trio.move_on_after(_KILL_SECONDS, shield=True), contextlib.suppress(Error):
            await link.call(guest.Kill(**key, forget=True))
            return
    await link.post(guest.Abandon(**key))


class Running:
    """One command's run, with the caller's options for its output and its result."""

    def __init__(
        self,
        link: Link,
        spec: guest.Command,
        max_output: str,
        on_stdout: OutputCallback | None,
        on_stderr: OutputCallback | None,
    ) -> None:
        check_callback("on_stdout", on_stdout)
        check_callback("on_stderr", on_stderr)
        limit = parse_size(max_output, "max_output")
        self._link = link
        self._spec = spec
        self._key = ProcessKey(sandbox=link.sandbox, epoch=None, id=spec.id)
        self._callbacks = (on_stdout, on_stderr)
        self._eager = on_stdout is not None or on_stderr is not None
        self._reader = link.new_resource_id()
        self._captures = [Capture(limit), Capture(limit)]
        self._offsets = [0, 0]

    async def to_end(
        self, stdin: Source | None, *, check: bool, epoch: str | None = None
    ) -> Result:
        source = Chunks(b"" if stdin is None else stdin)
        try:
            result = await self._run(source, epoch)
        except BaseException as error:
            await kill(self._link, self._key, error)
            raise
        await self._link.post(guest.Forget(**self._key))
        if check and not result.ok:
            message = f"{str(self._spec)[:200]!r} {result.describe()}"
            evidence = result.stdout if self._spec.merge_stderr else result.stderr
            failed = CommandFailed(message, stderr=evidence[-2000:])
            failed.result = result
            raise failed
        return result

    async def _run(self, source: Chunks, epoch: str | None) -> Result:
        link, reader, eager = self._link, self._reader, self._eager
        ready = source.take_ready(STDIN_CHUNK)
        spec = attrs.evolve(self._spec, stdin=ready, stdin_open=not source.exhausted)
        first = await link.call(
            guest.Run(sandbox=link.sandbox, epoch=epoch, spec=spec, reader=reader, eager=eager)
        )
        self._key["epoch"] = first.epoch
        if not spec.stdin_open:
            return await self._collect(first)
        async with _tasks.open_nursery() as nursery:
            nursery.start_soon(self._feed, source)
            result = await self._collect(first)
            nursery.cancel_scope.cancel()
        return result

    async def _collect(self, polled: guest.Polled) -> Result:
        while not await self._take(polled) or polled.exit is None:
            reader, offsets = self._reader, tuple(self._offsets)
            polled = await self._link.call(
                guest.Poll(
                    **self._key, reader=reader, offsets=offsets, wait=True, eager=self._eager
                )
            )
        stdout, stderr = self._captures
        return Result(
            **attrs.asdict(polled.exit),
            stdout_bytes=stdout.value(),
            stderr_bytes=stderr.value(),
            omitted=(stdout.omitted, stderr.omitted),
        )

    async def _take(self, polled: guest.Polled) -> bool:
        """Deliver a reply's output, and return whether both streams have ended."""
        for index, chunk in enumerate(polled.chunks):
            if chunk is None or chunk.offset < self._offsets[index]:
                raise ProtocolError("the agent sent output that was not asked for")
            self._captures[index].omitted += chunk.offset - self._offsets[index]
            self._captures[index].add(chunk.data)
            self._offsets[index] = chunk.next_offset
            if chunk.data:
                await deliver(self._callbacks[index], chunk.data)
        return all(chunk and chunk.eof for chunk in polled.chunks)

    async def _feed(self, source: Chunks) -> None:
        size = STDIN_CHUNK
        while data := await source.some(size):
            if (written := await self._link.call(guest.Write(**self._key, data=data))).broken:
                return
            size = next_stdin_size(written)
        await self._link.call(guest.CloseStdin(**self._key))
