"""The layer cache of Dockerfile builds: a checkpoint of the last sandbox that built.

Builds that run at once each start from it, and the last to end replaces it.
"""

import contextlib
import hashlib

import attrs

from .._model import imaging, requests
from .._model.errors import BootError, CapacityError, NotFound, StorageError
from .._model.info import Checkpoint
from .._model.names import new_id
from .._model.options import Options
from .._model.transport import Transport
from .sandbox import Sandbox

PREFIX = "build-cache-"
MAX_CACHES = 3  # One for each kind of builder. The least recently made go.
# What a checkpoint fixes, or Docker reads only at its start.
_KIND = (
    *("cpus", "memory", "disk", "accel", "cpu_model", "nested", "bridge"),
    *("ca_certs", "env", "user_data"),
)


@attrs.frozen
class BuildCache:
    """The cache for builders with these `options`, whose checkpoints' names start with `prefix`."""

    _transport: Transport
    _options: Options
    _tenant: str | None
    _prefix: str

    async def resume(self) -> Sandbox | None:
        """Return a new sandbox that has the cache, if there is one that can be used."""
        options = attrs.evolve(self._options, image=None, disk=None, user_data=None)
        while found := await self._list(self._prefix):
            request = requests.Create(options=attrs.evolve(options, checkpoint=found[-1].id))
            try:
                return Sandbox(self._transport, await self._transport.call(request))
            except (NotFound, BootError, StorageError):  # Replaced just now, or of another CPU.
                await self._remove(found[-1:])
        return None

    async def keep(self, builder: Sandbox) -> None:
        """Make it the cache, unless the disk or a quota has no room."""
        name = self._prefix + new_id()[:8]
        try:
            await builder.checkpoint(name)
        except CapacityError:
            await self.clear()
            with contextlib.suppress(CapacityError):
                await builder.checkpoint(name)
        await self._remove((await self._list(self._prefix))[:-1])
        await self._remove((await self._list(PREFIX))[:-MAX_CACHES])

    async def clear(self) -> None:
        """Remove the caches of all kinds of builder."""
        await self._remove(await self._list(PREFIX))

    async def _list(self, prefix: str) -> list[Checkpoint]:
        """Return them oldest first. Names that qsbx did not make have another length."""
        listed = await self._transport.call(requests.ListCheckpoints(sandbox=None))
        named = (each for each in listed if len(each.name or "") == len(self._prefix) + 8)
        return [x for x in named if x.tenant == self._tenant and str(x.name).startswith(prefix)]

    async def _remove(self, checkpoints: list[Checkpoint]) -> None:
        for checkpoint in checkpoints:
            with contextlib.suppress(NotFound):
                await self._transport.call(requests.RemoveCheckpoint(key=checkpoint.id))


async def open_cache(
    transport: Transport, options: Options, tenant: str | None
) -> BuildCache | None:
    """A builder that has volumes, or is made from a checkpoint, has none."""
    if options.image is None or options.volumes:
        return None
    image = await transport.call(imaging.InspectImage(name=options.image))
    kind = (image.digest, bool(options.secrets), *(getattr(options, name) for name in _KIND))
    key = hashlib.sha256(repr(kind).encode()).hexdigest()[:12]
    return BuildCache(transport, options, tenant, f"{PREFIX}{key}-")
