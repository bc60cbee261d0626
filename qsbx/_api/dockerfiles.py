"""Building an image from a Dockerfile, with the Docker of a sandbox."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

import attrs

from .._model import imaging, requests
from .._model.checks import as_dict, check_env
from .._model.errors import BuildError, InvalidOption
from .._model.info import ImageInfo
from .._model.names import check_name
from .._model.options import Options
from .._model.transport import Transport
from . import importing, local, trees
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
) -> ImageInfo:
    check_callback("on_output", on_output)
    check_env(build_args := as_dict(build_args, "build_args"))
    if not os.path.isdir(context):
        raise InvalidOption(f"the build context {os.fspath(context)!r} is not a folder")
    if not os.path.isfile(dockerfile := dockerfile or Path(context, "Dockerfile")):
        raise InvalidOption(f"there is no file {os.fspath(dockerfile)!r}")
    rules = await _read_ignore_file(context, dockerfile)
    ignored = Ignored(os.fsdecode(rules))
    await transport.call(imaging.PlanImage(name=check_name(name, "image"), diff_ids=()))
    if options.image is None and options.checkpoint is None:
        options = attrs.evolve(options, image="full")
    with importing.scratch() as folder:
        async with Sandbox(transport, await transport.call(requests.Create(options=options))) as sb:
            paths = bytes(Path(context).resolve()), f"{_WORK}/context".encode()
            await trees.upload(sb._link, *paths, user="root", exclude=ignored.leaves_out)
            await sb.files.write(f"{_WORK}/Dockerfile.dockerignore", rules, user="root")
            await sb.files.upload(Path(dockerfile).resolve(), f"{_WORK}/Dockerfile", user="root")
            await _docker(sb, "build", *_build_arguments(build_args), on_output)
            await _docker(sb, "save", f"--output=image.tar {_TAG}", {}, on_output)
            size = f"{(await sb.info()).disk}B"
            await sb.files.download(
                f"{_WORK}/image.tar", folder / "image", max_size=size, user="root"
            )
        return await importing.from_bundle(transport, folder / "image", "the built image", name)


async def _read_ignore_file(context: LocalPath, dockerfile: LocalPath) -> bytes:
    """Return the Dockerfile's own ignore file, even if it is empty, or else the context's."""
    for path in (Path(f"{os.fspath(dockerfile)}.dockerignore"), Path(context, ".dockerignore")):
        if os.path.isfile(path):
            return await local.on_thread(path, path.read_bytes)
    return b""


def _build_arguments(build_args: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """Return arguments for a shell, and variables that keep the values out of the audit log.

    Under its own name, a build argument such as HOME would also change what the client does.
    """
    names = {f"QSBX_BUILD_ARG_{n}": name for n, name in enumerate(build_args)}
    flags = " ".join(f'--build-arg={shlex.quote(names[each])}="${each}"' for each in names)
    values = {each: build_args[names[each]] for each in names}
    return f"--progress=plain --tag={_TAG} --file=Dockerfile {flags} context", values


async def _docker(
    sb: Sandbox, verb: str, words: str, env: dict[str, str], on_output: OutputCallback | None
) -> None:
    script = f"docker {verb} {words}"
    result = await sb.run(
        script, env=env, cwd=_WORK, user="root", merge_stderr=True, on_stdout=on_output
    )
    if not result.ok:
        raise BuildError(
            f"docker {verb} {result.describe()}",
            stderr=result.stdout[-4000:],
            hint="a build reaches only what `allow` names, the registries of its FROM lines too",
        )
