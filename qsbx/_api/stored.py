"""The handles on a host's images, checkpoints and volumes.

`docker`, `dockerfiles` and `importing` are imported on use, since they bring in much of the host.
"""

import builtins
import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from typing import IO, TypeVar, Unpack

from .._model import imaging, references, requests
from .._model.checks import check_flag, parse_whole_mib
from .._model.info import Checkpoint, ImageDetails, ImageInfo, VolumeInfo
from .._model.names import check_name
from .._model.options import DEFAULT_IMAGE, SandboxOptions, ShapeOptions, parse_options
from .._model.transport import Request, Transport
from . import local
from .local import LocalPath
from .options import read_options
from .running import OutputCallback
from .sandbox import Sandbox

T = TypeVar("T")
Archive = LocalPath | IO[bytes]


class Images:
    """A host's images. A tenant has its own, and can also use the operator's.

    Where a call takes `tenant`, that is for the operator to name a tenant's image.

    An image is found by its name, with or without "docker.io/", "library/" and ":latest"; by
    "NAME@sha256:..."; by 12 or more digits of its id; or, if only one fits, as "task-1.0" for
    "team/task:1.0". Only an export can replace `base` or `full`, and a tenant cannot import one.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def list(self) -> builtins.list[ImageInfo]:
        """List the images that have been built, imported or committed."""
        return list(await self._transport.call(imaging.ListImages()))

    async def inspect(self, name: str, *, tenant: str | None = None) -> ImageDetails:
        """Describe an image with its configuration: user, variables, ENTRYPOINT and the rest."""
        request = imaging.InspectImage(name=references.parse_image_name(name), tenant=tenant)
        return await self._transport.call(request)

    async def tag(self, source: str, name: str) -> ImageInfo:
        """Give an image another name, in place of any image that has it. Nothing is copied."""
        source, name = references.parse_image_name(source), references.parse_image_name(name)
        return await self._transport.call(imaging.TagImage(source=source, name=name))

    async def build(self, name: str = DEFAULT_IMAGE, *, force: bool = False) -> ImageInfo:
        """Build a built-in image unless it is up to date. `force` fetches today's packages."""
        return await self._transport.call(
            imaging.BuildImage(name=references.parse_image_name(name), force=force)
        )

    async def build_dockerfile(
        self,
        image_name: str,
        context: LocalPath,
        *,
        dockerfile: LocalPath | None = None,
        build_args: Mapping[str, str] | None = None,
        on_output: OutputCallback | None = None,
        cache: bool = True,
        **options: Unpack[SandboxOptions],
    ) -> ImageInfo:
        """Make an image by running `docker build` on a local folder, inside a `full` sandbox.

        FROM takes this host's image of that name if there is one, and otherwise a registry's.

        So do COPY --from and RUN --mount. NAME.dockerignore beside a Dockerfile called NAME holds,
        or else the folder's .dockerignore. The audit log has the names of build arguments, and not
        their values.

        Args:
            dockerfile: By default, `Dockerfile` in `context`.
            on_output: Given each piece of Docker's output as bytes. It may be async.
            cache: Whether to use the layers of earlier builds, and to keep this one's.
            options: Those of the sandbox that builds it, such as `allow` and `disk`.
        """
        checked = read_options(options, SandboxOptions.__annotations__)
        from . import dockerfiles

        return await dockerfiles.build(
            *(self._transport, references.parse_image_name(image_name), context, dockerfile),
            *(build_args or {}, on_output, checked),
            cache=check_flag("cache", cache),
        )

    async def load_into(self, sandbox: Sandbox, name: str) -> None:
        """Give the Docker in a sandbox an image under the same name, as one layer."""
        from . import docker

        image = await self.inspect(name)
        await docker.load(self._transport, sandbox, image, image.name)

    async def prepare(self, name: str = DEFAULT_IMAGE, **shape: Unpack[ShapeOptions]) -> None:
        """Boot the template for sandboxes of this image and shape, unless there is one."""
        options = parse_options({**shape, "image": name}, [*ShapeOptions.__annotations__, "image"])
        await self._transport.call(imaging.PrepareImage(options=options))

    async def remove(self, name: str, *, tenant: str | None = None) -> None:
        """Remove an image. Sandboxes, checkpoints and images made from it go on working."""
        request = imaging.RemoveImage(name=references.parse_image_name(name), tenant=tenant)
        await self._transport.call(request)

    async def export(self, name: str, destination: Archive, *, tenant: str | None = None) -> None:
        """Write an image, with its kernel and runtime, to a path or a binary file."""
        await _export(
            self._transport, "image", references.parse_image_name(name), destination, tenant
        )

    async def import_(
        self,
        source: Archive,
        *,
        name: str | None = None,
        credentials: tuple[str, str] | None = None,
        insecure: bool = False,
    ) -> ImageInfo:
        """Add an image, after checking its digests, in place of any that has its name.

        Of several platforms, the best that this host's guests can run is taken. An archive may be
        gzipped, and layers gzip or, with the program `zstd`, zstd. A registry needs skopeo 1.6 or
        later, on the caller's machine. An imported export is never rebuilt, and shares no OCI
        layers.

        Args:
            source: An export, a `docker save` or OCI archive, the folder of an OCI layout, or a
                string such as "docker://registry.example.com/team/app:1.2".
            name: By default the one that the source gives, such as "team/app:1.2".
            credentials: The registry's user and password. By default, those of `docker login`.
            insecure: Reach the registry without TLS, or without checking its certificate.
        """
        from . import importing

        return await importing.import_image(self._transport, source, name, credentials, insecure)


class Checkpoints:
    """A host's checkpoints.

    A key is tried as an id and then as a name, so no name may have the form of an id.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def list(self, *, sandbox: str | None = None) -> builtins.list[Checkpoint]:
        """List the checkpoints, or those of one sandbox by its name or id, oldest first."""
        return list(await self._transport.call(requests.ListCheckpoints(sandbox=sandbox)))

    async def remove(self, checkpoint: Checkpoint | str) -> None:
        """Remove a checkpoint. Sandboxes that were made from it go on working."""
        await self._transport.call(requests.RemoveCheckpoint(key=_key(checkpoint)))

    async def export(self, checkpoint: Checkpoint | str, destination: Archive) -> None:
        """Write a checkpoint, with all that it needs to run, to a path or a binary file."""
        await _export(self._transport, "checkpoint", _key(checkpoint), destination)

    async def import_(self, source: Archive, *, name: str | None = None) -> Checkpoint:
        """Add a checkpoint from an export, after checking its digests."""
        return await _import(self._transport, requests.ImportCheckpoint, "checkpoint", source, name)


class Volumes:
    """A host's named volumes."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def create(self, name: str, *, size: str = "10 GiB") -> VolumeInfo:
        """Make an empty volume. It takes room on the host only as it is filled."""
        request = requests.CreateVolume(name=name, size=parse_whole_mib(size, "size"))
        return await self._transport.call(request)

    async def list(self) -> builtins.list[VolumeInfo]:
        """List the volumes by name."""
        return list(await self._transport.call(requests.ListVolumes()))

    async def remove(self, name: str) -> None:
        """Remove a volume. Raise InUse while a sandbox can write to it."""
        await self._transport.call(requests.RemoveVolume(name=name))

    async def export(self, name: str, destination: Archive) -> None:
        """Write a volume to a path or a binary file. Raise InUse while it has a writer."""
        await _export(self._transport, "volume", name, destination)

    async def import_(self, source: Archive, *, name: str | None = None) -> VolumeInfo:
        """Add a volume from an export, after checking its digests."""
        return await _import(self._transport, requests.ImportVolume, "volume", source, name)


def _key(checkpoint: Checkpoint | str) -> str:
    return checkpoint.id if isinstance(checkpoint, Checkpoint) else checkpoint


async def _export(
    transport: Transport, kind: str, key: str, destination: Archive, tenant: str | None = None
) -> None:
    async with contextlib.AsyncExitStack() as stack:
        request = requests.Export(kind=kind, key=key, tenant=tenant)
        chunks = await stack.enter_async_context(transport.open_stream(request))
        if isinstance(destination, str | os.PathLike):
            parent, name = stack.enter_context(local.parent_of(destination))
            file = stack.enter_context(local.replacing(parent, name, 0o600, destination))
            finish = functools.partial(os.fsync, file.fileno())
        else:
            file, finish = destination, functools.partial(destination.flush)
        async for chunk in chunks:
            await local.on_thread(destination, local.write_all, file, chunk)
        await local.on_thread(destination, finish)


async def _import(
    transport: Transport,
    request: Callable[..., Request[T]],
    kind: str,
    source: Archive,
    name: str | None,
) -> T:
    from . import importing

    if name is not None:
        check_name(name, kind)
    with contextlib.ExitStack() as stack:
        file = source
        if isinstance(file, str | os.PathLike):
            file = stack.enter_context(local.open_to_read(file))
        async with importing.uploaded(transport, local.pieces(file, source)) as id:
            return await transport.call(request(upload=id, name=name))
