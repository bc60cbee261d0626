"""Having the ordinary client finish a command that the quick one has started."""

import contextlib
import signal
from typing import Any

from .. import _tasks
from .._api.link import Link
from .._api.running import OutputCallback, Running
from .._api.sources import Source
from .._model import codec, guest
from .._model.records import Route
from .._model.results import Exit, Output
from .._model.transport import Request, Transport
from .._remote.remote import Remote
from .._remote.router import Router
from .._remote.wire import Dialler
from .client import Started

_RECONNECT_SECONDS = 60  # As in `connect`.


class _StartedLink(Link):
    """Gives `Running` the command that has been started, where it would start one."""

    def __init__(self, transport: Transport, started: Started, run: guest.Run) -> None:
        super().__init__(transport, run.sandbox)
        self._started, self._run = started, run
        self.call = self._call

    def new_resource_id(self) -> str:
        return self._run.reader

    async def _call(self, request: Request[Any]) -> Any:
        if not isinstance(request, guest.Run):
            return await self.transport.call(request)
        if self._started.epoch is None:
            return await self.transport.call(self._run)
        chunks = tuple(Output(offset=at, data=b"", eof=False) for at in self._started.offsets)
        return guest.Polled(epoch=self._started.epoch, chunks=chunks, exit=None)


async def finish(
    started: Started, stdin: Source, on_stdout: OutputCallback, on_stderr: OutputCallback
) -> Exit:
    """Go on as `Sandbox.run` would from there. `stdin` is the rest of the input, if it has more."""
    run = codec.load(guest.Run, started.run)
    route = Route(url=started.url, token=started.token, ca_certs="")
    remote = Remote(Dialler.of(route), started.client, _RECONNECT_SECONDS)
    remote.take_over(started.calls, run if started.epoch is None else None)
    async with (
        _tasks.open_services() as spawn,
        contextlib.aclosing(Router(remote, spawn, route)) as router,
    ):
        remote.start(spawn)
        router.follow_migrations(_RECONNECT_SECONDS, run.sandbox)
        running = Running(_StartedLink(router, started, run), run.spec, "0B", on_stdout, on_stderr)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, started.blocked)
        return await running.to_end(stdin if run.spec.stdin_open else None, check=False)
