"""The handle on a host."""

import builtins
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Unpack

from .._model import requests
from .._model.address import parse_endpoint
from .._model.checks import as_dict, check_flag, check_text
from .._model.errors import InvalidOption
from .._model.events import Event
from .._model.info import DiskUse, HostInfo, Removal, SandboxInfo
from .._model.migration import Drained, SetDraining
from .._model.names import new_id
from .._model.options import PoolOptions, SandboxOptions
from .._model.records import Route
from .._model.states import State
from .._model.storing import InspectStore, Recover, StoreInfo
from .._model.tokens import MakeConsoleLink
from .._model.units import Duration, parse_duration, parse_size
from .._model.watching import InspectHost
from . import migrating
from .audit import Audit
from .options import read_options
from .pool import Pool
from .sandbox import Sandbox
from .stored import Checkpoints, Images, Volumes
from .tokens import Tokens


class Host:
    """A place where sandboxes run, with their images, checkpoints and volumes."""

    def __init__(self, transport: migrating.HostTransport) -> None:
        self._transport = transport
        self.images: Images = Images(transport)
        self.checkpoints: Checkpoints = Checkpoints(transport)
        self.volumes: Volumes = Volumes(transport)
        self.audit: Audit = Audit(transport)
        self.tokens: Tokens = Tokens(transport)

    async def create(self, **options: Unpack[SandboxOptions]) -> Sandbox:
        """Make a running sandbox. If this fails or is cancelled, nothing is left.

        The first call builds the image, and the first for each size boots a template.
        """
        request = requests.Create(options=read_options(options, SandboxOptions.__annotations__))
        return Sandbox(self._transport, await self._transport.call(request))

    @contextlib.asynccontextmanager
    async def pool(self, count: int, **options: Unpack[PoolOptions]) -> AsyncIterator[Pool]:
        """Keep `count` VMs started ahead of need, during the block.

        Any create in this host that agrees with `options`, and has no volumes, bridge or
        checkpoint, takes one if one is ready. Spares give way when the host runs out of room.

        A spare is in no list, has run none of your commands, and serves one sandbox. On a server a
        pool serves every client, and closes at a restart.
        """
        checked = read_options(options, PoolOptions.__annotations__)
        request = requests.KeepPool(id=new_id(), count=count, options=checked)
        async with self._transport.open_stream(request):
            yield Pool(self._transport, request.id)

    async def get(self, name_or_id: str) -> Sandbox:
        """Return any sandbox of the home, without waking it. One with no live owner is adopted."""
        return Sandbox(self._transport, await self._transport.call(requests.Find(key=name_or_id)))

    async def list(
        self, *, labels: Mapping[str, str] | None = None, state: str | None = None
    ) -> builtins.list[SandboxInfo]:
        """Describe the sandboxes that have all of `labels` and are in `state`, waking none."""
        if state is not None and state not in tuple(State):
            raise InvalidOption(f"{state!r} is not a state", hint=f"states: {', '.join(State)}")
        request = requests.ListSandboxes(
            labels=as_dict(labels or {}, "labels"), state=None if state is None else State(state)
        )
        return list(await self._transport.call(request))

    async def recover(self, name_or_id: str, *, force: bool = False, boot: bool = False) -> Sandbox:
        """Take a sandbox from the replicated store, as it was last stored. One that ran runs on.

        This waits for the lease of its last host to run out, and raises InUse if that host lives.

        Args:
            force: Take it at once. That host stops its own copy as soon as it learns of this.
            boot: Give up its memory, and boot it from its disk.
        """
        request = Recover(
            key=check_text("name_or_id", name_or_id),
            force=check_flag("force", force),
            boot=check_flag("boot", boot),
        )
        return Sandbox(self._transport, await self._transport.call(request))

    async def store_info(self) -> StoreInfo | None:
        """Describe the replicated store and what it holds, or return None if there is none."""
        return (await self._transport.call(InspectStore())).info

    async def info(self) -> HostInfo:
        """Describe the host's machine and limits. A tenant may not."""
        return await self._transport.call(InspectHost())

    async def console_link(self) -> str:
        """Return a link that signs in to a server's web console, once, with this caller's rights.

        For its own user, a server that has no HTTP address opens one on loopback.
        """
        return await self._transport.call(MakeConsoleLink())

    async def disk_usage(self) -> builtins.list[DiskUse]:
        """Measure what each thing takes of the host's disk. A tenant sees only its own."""
        return list(await self._transport.call(requests.MeasureDisk()))

    async def gc(
        self, *, template_limit: str | None = None, audit_older_than: Duration | None = None
    ) -> Removal:
        """Remove what nothing refers to, and the least used templates beyond a size (2 GiB).

        Args:
            audit_older_than: Also remove the audit logs of sandboxes and processes that have gone,
                if nothing was added to them for this long. By default every log is kept.
        """
        age = audit_older_than
        if isinstance(age, str) and not age.strip()[-1:].isalpha():  # "90" might mean days.
            raise InvalidOption(f"audit_older_than={age!r} has no unit", hint='such as "90d"')
        seconds = None if age is None else parse_duration(age, "audit_older_than")
        limit = None if template_limit is None else parse_size(template_limit, "template_limit")
        return await self._transport.call(
            requests.Collect(template_limit=limit, audit_older_than=seconds)
        )

    async def drain(
        self,
        *targets: "Host",
        timeout: Duration = migrating.DEFAULT_TIMEOUT,
        wait: Duration | None = "10m",
    ) -> Drained:
        """Refuse new sandboxes until `undrain`, and spread all that are here over `targets`.

        The result lists what could not move, and what is still stored here. Connections that
        another program relays, for a sandbox that it embedded in this home, are not counted.

        Args:
            timeout: For each move, as in `Sandbox.migrate`.
            wait: How long to wait afterwards for the connections that this host relays to end.
        """
        others = [migrating.transport_of(target, "a target") for target in targets]
        return await migrating.drain(self._transport, others, timeout, wait)

    async def undrain(self) -> None:
        """Take new sandboxes again."""
        await self._transport.call(SetDraining(draining=False))

    async def abandon(self, url: str, reason: str) -> None:
        """Stop waiting for a server that is known to be dead: this, or one that sandboxes moved to.

        Calls to it, now and later, raise SandboxGone with `reason`. Other servers' go on.
        """
        self._transport.abandon(str(parse_endpoint(url, "url")), reason)

    def _follow_recoveries(self, find: Callable[[str], Awaitable["Host | None"]]) -> None:
        """For a fleet: after `abandon`, ask `find` which server has recovered a sandbox."""

        async def route_of(id: str) -> Route | None:
            return found._transport.route if (found := await find(id)) else None

        self._transport.find_recovered = route_of

    @contextlib.asynccontextmanager
    async def events(self, *, sandbox: str | None = None) -> AsyncIterator[AsyncIterator[Event]]:
        """Follow what happens in this host from now on, or in one sandbox, by name or id."""
        async with self._transport.open_stream(requests.Events(sandbox=sandbox)) as events:
            yield events
