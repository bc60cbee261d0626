"""Building an image from a Dockerfile, with the Docker of a sandbox."""

import os
from collections.abc import Mapping
from pathlib import Path

import attrs

from .._model import imaging, requests
from .._model.errors import BuildError, InvalidOption
from .._model.info import ImageInfo
from .._model.names import check_name
from .._model.options import Options, as_dict, check_env
from .._model.seam import Transport
from . import importing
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
    await transport.call(imaging.PlanImage(name=check_name(name, "image"), diff_ids=()))
    if options.image is None and options.checkpoint is None:
        options = attrs.evolve(options, image="full")
    command = ["docker", "build", "--progress=plain", f"--tag={_TAG}", "--file=Dockerfile"]
    command += [f"--build-arg={key}={value}" for key, value in build_args.items()]
    with importing.scratch() as folder:
        async with Sandbox(transport, await transport.call(requests.Create(options=options))) as sb:
            await sb.files.upload(Path(context).resolve(), f"{_WORK}/context", user="root")
            await sb.files.upload(Path(dockerfile).resolve(), f"{_WORK}/Dockerfile", user="root")
            await _docker(sb, [*command, "context"], on_output)
            await _docker(sb, ["docker", "save", "--output=image.tar", _TAG], on_output)
            size = f"{(await sb.info()).disk}B"
            await sb.files.download(
                f"{_WORK}/image.tar", folder / "image", max_size=size, user="root"
            )
        return await importing.from_bundle(transport, folder / "image", "the built image", name)


async def _docker(sb: Sandbox, argv: list[str], on_output: OutputCallback | None) -> None:
    result = await sb.run(argv, cwd=_WORK, user="root", merge_stderr=True, on_stdout=on_output)
    if not result.ok:
        raise BuildError(
            f"docker {argv[1]} {result.describe()}",
            stderr=result.stdout[-4000:],
            hint="a build reaches only what `allow` names, the registries of its FROM lines too",
        )
