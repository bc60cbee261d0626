"""Moving images between a host and the Docker daemon in one of its sandboxes."""

import contextlib
import hashlib
import io
import json
import posixpath
import tarfile
from collections.abc import AsyncIterable, AsyncIterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import trio

from qsbx_agent.wire import CHUNK

from .. import _tasks
from .._images import oci_config
from .._images.oci_config import Description
from .._model import imaging, references, requests
from .._model.errors import BuildError, InvalidOption, NotFound
from .._model.info import ImageDetails, ImageInfo
from .._model.options import Options
from .._model.results import Result
from .._model.transport import Items, Transport
from . import importing
from .sandbox import Sandbox

_BUSYBOX = "/dev/.qsbx/runtime/usr/bin/busybox"  # The agent's, since the image may have no tar.
# Through a bind mount, which leaves out all that is mounted on the root.
_PRINT_ROOT = '$0 mkdir "$1"; $0 mount -o bind / "$1"; exec $0 tar -cf - -C "$1" .'
_DOCKERS_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_BUILT = "the built image"


class Loaded(NamedTuple):
    """An image of the host's, which Docker has under `tag` as the one layer `diff_id`."""

    image: ImageDetails
    tag: str
    diff_id: str


async def run(sb: Sandbox, command: str | Sequence[str], what: str, **options: Any) -> Result:
    """Run a command as root, or raise BuildError."""
    result = await sb.run(command, **{"user": "root", "cwd": "/", **options})
    if not result.ok:
        printed = (result.stderr or result.stdout)[-4000:]
        raise BuildError(f"{what} {result.describe()}", stderr=printed)
    return result


async def find(transport: Transport, written: str) -> ImageDetails | None:
    """Return the host's image of exactly this name or digest, as Docker would match it."""
    with contextlib.suppress(NotFound, InvalidOption):
        wanted = references.parse(written)
        image = await transport.call(imaging.InspectImage(name=str(wanted)))
        if image.name == str(wanted) or wanted.digest is not None:
            return image
    return None


async def load(transport: Transport, sb: Sandbox, image: ImageDetails, name: str) -> Loaded:
    """Give Docker an image, under `name` too unless that has a digest. Its files go only once."""
    files = f"qsbx-files:{image.digest}"
    inspect = ["docker", "image", "inspect", files]
    if not (found := await sb.run(inspect, user="root", cwd="/")).ok:
        await _copy_files(transport, image, sb, files)
        found = await run(sb, inspect, "docker image inspect")
    diff_id = "".join(oci_config.parse_inspected(found.stdout_bytes, image.name).diff_ids)
    config = oci_config.dump(image, diff_id)
    tag = f"qsbx-image:{hashlib.sha256(config).hexdigest()}"
    named = references.parse(name)
    tags = [tag, *([] if named.digest else [f"{named.repository}:{named.tag}"])]
    manifest = [{"Config": "config", "RepoTags": tags, "Layers": ["layer"]}]
    # Docker does not read a layer that it has.
    archive = _tar({"config": config, "layer": b"", "manifest.json": json.dumps(manifest).encode()})
    await run(sb, ["docker", "load"], "docker load", stdin=archive)
    return Loaded(image, tag, diff_id)


async def _copy_files(transport: Transport, image: ImageDetails, sb: Sandbox, tag: str) -> None:
    """Only a guest may read an image's filesystem, so a sandbox of it makes the archive."""
    options = Options(image=image.name, user="root")
    sending, receiving = trio.open_memory_channel[bytes](4)

    async def send(source: Sandbox) -> None:
        argv = [_BUSYBOX, "sh", "-ec", _PRINT_ROOT, _BUSYBOX, "/dev/.qsbx/root"]
        await run(source, argv, f"reading {image.name}", on_stdout=sending.send, max_output="8K")
        await sending.aclose()

    async with (
        Sandbox(transport, await transport.call(requests.Create(options=options))) as source,
        _tasks.open_nursery() as nursery,
    ):
        if (await transport.call(imaging.InspectImage(name=image.name))).digest != image.digest:
            raise NotFound(f"the image {image.name} has just been replaced")
        nursery.start_soon(send, source)
        await run(sb, ["docker", "import", "-", tag], "docker import", stdin=receiving)


def _tar(files: Mapping[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            (entry := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


async def save(
    transport: Transport, sb: Sandbox, tag: str, name: str, loaded: Sequence[Loaded], folder: str
) -> ImageInfo:
    """Make Docker's image `tag` the host's `name`. `folder` is the guest's, for its layers."""
    inspected = await run(sb, ["docker", "image", "inspect", tag], "docker image inspect")
    built = oci_config.parse_inspected(inspected.stdout_bytes, _BUILT)
    parent = next((each for each in loaded if built.diff_ids[:1] == (each.diff_id,)), None)
    image = built if parent is None else _on_top_of(parent.image, built)
    plan = await transport.call(imaging.PlanImage(name=name, diff_ids=image.diff_ids))
    if parent is not None and not plan.present:  # It has been removed, or its chain is too long.
        image = attrs.evolve(image, diff_ids=built.diff_ids)
        plan = await transport.call(imaging.PlanImage(name=name, diff_ids=image.diff_ids))
    paths: list[str] = []
    if needed := built.diff_ids[plan.present :]:
        skipped = set(built.diff_ids) - set(needed)
        paths = await _extract(sb, tag, folder, skipped, len(built.diff_ids))
    most = (await sb.info()).disk

    @contextlib.asynccontextmanager
    async def open_layer(index: int) -> AsyncIterator[AsyncIterable[bytes]]:
        async with sb.files.read_stream(paths[index], length=most, user="root") as stream:

            async def read() -> bytes:
                if not (data := await stream.receive_some(CHUNK)):
                    raise StopAsyncIteration
                return data

            yield Items(read)

    return await importing.assemble(transport, name, image, plan.present, open_layer)


def _on_top_of(parent: ImageDetails, built: Description) -> Description:
    """Put the parent itself in the place of Docker's copy, and keep its kind of environment."""
    defaults = built.defaults
    if not parent.config.as_docker and defaults.config is not None:
        env = {n: v for n, v in defaults.env.items() if (n, v) != ("PATH", _DOCKERS_PATH)}
        config = attrs.evolve(defaults.config, as_docker=False)
        defaults = attrs.evolve(defaults, env=env, config=config)
    diff_ids = (f"sha256:{parent.digest}", *built.diff_ids[1:])
    return attrs.evolve(built, defaults=defaults, diff_ids=diff_ids)


async def _extract(sb: Sandbox, tag: str, folder: str, skipped: set[str], count: int) -> list[str]:
    """Write an image's layers into a folder of the guest's, and return their paths."""
    excluded = [f"--exclude=blobs/{id.replace(':', '/')}" for id in skipped]
    script = 'mkdir -p "$1"; docker save "$0" | tar -xC "$@"'
    await run(sb, ["bash", "-eo", "pipefail", "-c", script, tag, folder, *excluded], "docker save")
    manifest = await sb.files.read_bytes(f"{folder}/manifest.json", max_size="4M", user="root")
    with oci_config.checking(_BUILT):
        paths = [posixpath.join(folder, path) for path in json.loads(manifest)[0]["Layers"]]
    if len(paths) != count:
        raise oci_config.unusable(
            _BUILT, "its manifest and its configuration list different layers"
        )
    return paths
