"""Building an image from a Dockerfile, with the Docker of a sandbox."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

import attrs

from .. import _dockerfile
from .._model import imaging, references, requests
from .._model.checks import as_dict, check_env
from .._model.errors import BuildError, CapacityError, InvalidOption
from .._model.info import ImageInfo
from .._model.names import new_id
from .._model.options import Options
from .._model.transport import Transport
from . import build_cache, docker, local, trees
from .dockerignore import Ignored
from .local import LocalPath
from .running import OutputCallback
from .sandbox import Sandbox
from .sources import check_callback

_WORK = "/var/tmp/qsbx-build"
_TAG = "qsbx-build"


async def build(
    transport: Transport,
    name: str,
    context: LocalPath,
    dockerfile: LocalPath | None,
    build_args: Mapping[str, str],
    on_output: OutputCallback | None,
    options: Options,
    *,
    cache: bool,
) -> ImageInfo:
    check_callback("on_output", on_output)
    check_env(build_args := as_dict(build_args, "build_args"))
    if not os.path.isdir(context):
        raise InvalidOption(f"the build context {os.fspath(context)!r} is not a folder")
    if not os.path.isfile(dockerfile := dockerfile or Path(context, "Dockerfile")):
        raise InvalidOption(f"there is no file {os.fspath(dockerfile)!r}")
    if references.parse(name).digest is not None:
        raise InvalidOption(f"the name {name!r} has a digest, which a build cannot know")
    text = await local.on_thread(dockerfile, Path(dockerfile).read_bytes)
    rules = await _read_ignore_file(context, dockerfile)
    job = _Build(
        transport,
        name,
        Path(context),
        text,
        rules,
        Ignored(os.fsdecode(rules)),
        build_args,
        on_output,
    )
    tenant = (await transport.call(imaging.PlanImage(name=name))).tenant
    if options.image is None and options.checkpoint is None:
        options = attrs.evolve(options, image="full")
    kept = await build_cache.open_cache(transport, options, tenant) if cache else None
    if kept is not None:
        try:
            if (resumed := await kept.resume()) is not None:
                return await job.run(resumed, kept)
        except (BuildError, CapacityError, OSError) as error:
            if not _is_full(error):
                raise
            await kept.clear()  # It may be what has filled the builder's disk, or the quota.
    fresh = Sandbox(transport, await transport.call(requests.Create(options=options)))
    return await job.run(fresh, kept)


def _is_full(error: Exception) -> bool:
    return any(sign in str(error).lower() for sign in ("no space left on device", "max_disk"))


@attrs.frozen
class _Build:
    _transport: Transport
    _name: str
    _context: Path
    _dockerfile: bytes
    _rules: bytes
    _ignored: Ignored
    _build_args: Mapping[str, str]
    _on_output: OutputCallback | None

    async def run(self, sb: Sandbox, cache: build_cache.BuildCache | None) -> ImageInfo:
        """Build in a sandbox, and destroy it. The steps before one that fails are cached too."""

        text = self._dockerfile.decode("utf-8-sig", errors="replace")
        named = _dockerfile.images_named(text, self._build_args)

        async def keep() -> None:
            if cache is not None:  # A later build must look for each name anew.
                tags = shlex.join([_TAG, *(name for name in named if "@" not in name)])
                await sb.run(f"rm -rf {_WORK}; docker rmi -- {tags}", user="root", cwd="/")
                await cache.keep(sb)

        async with sb:
            try:
                image = await self._build(sb, named)
            except BuildError as error:
                if not _is_full(error):
                    await keep()
                raise
            await keep()
            return image

    async def _build(self, sb: Sandbox, named: list[str]) -> ImageInfo:
        loaded = {}
        for written in named:
            if (image := await docker.find(self._transport, written)) is not None:
                loaded[written] = await docker.load(self._transport, sb, image, written)
        # Docker would take a file of the same path, size and time for one of an earlier build.
        folder = f"context-{new_id()}"
        paths = bytes(self._context.resolve()), f"{_WORK}/{folder}".encode()
        await trees.upload(sb._link, *paths, user="root", exclude=self._ignored.leaves_out)
        await sb.files.write(f"{_WORK}/Dockerfile.dockerignore", self._rules, user="root")
        await sb.files.write(f"{_WORK}/Dockerfile", self._dockerfile, user="root")
        flags, env = _build_arguments(self._build_args)
        flags += (
            shlex.quote(f"--build-context={written}=docker-image://{each.tag}")
            for written, each in loaded.items()
            if "@" in written  # Which no tag can stand for.
        )
        flags += ["--progress=plain", f"--tag={_TAG}", "--file=Dockerfile"]
        script = " ".join(["docker build", *flags, folder])
        result = await sb.run(
            script, env=env, cwd=_WORK, user="root", merge_stderr=True, on_stdout=self._on_output
        )
        if not result.ok:
            raise BuildError(
                f"docker build {result.describe()}",
                stderr=result.stdout[-4000:],
                hint="a build reaches only what `allow` names, its FROM lines' registries too",
            )
        return await docker.save(
            self._transport, sb, _TAG, self._name, [*loaded.values()], f"{_WORK}/saved"
        )


async def _read_ignore_file(context: LocalPath, dockerfile: LocalPath) -> bytes:
    """Return the Dockerfile's own ignore file, even if it is empty, or else the context's."""
    for path in (Path(f"{os.fspath(dockerfile)}.dockerignore"), Path(context, ".dockerignore")):
        if os.path.isfile(path):
            return await local.on_thread(path, path.read_bytes)
    return b""


def _build_arguments(build_args: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Return arguments for a shell, and variables that keep the values out of the audit log.

    Under its own name, a build argument such as HOME would also change what the client does.
    """
    names = {f"QSBX_BUILD_ARG_{n}": name for n, name in enumerate(build_args)}
    flags = [f'--build-arg={shlex.quote(names[each])}="${each}"' for each in names]
    return flags, {each: build_args[names[each]] for each in names}
