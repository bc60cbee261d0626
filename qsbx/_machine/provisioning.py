"""Having a guest's cloud-init apply user data."""

from collections.abc import Callable

import attrs

import qsbx_images

from .._model import guest
from .._model.errors import BootError, InvalidOption
from .._model.events import Progress
from .._model.results import Exit
from . import lifecycle
from .machine import Machine
from .scripts import own_command

_SECONDS = 2 * 3600
_LOG_BYTES = 8 << 10
_NO_CLOUD_INIT = 127
_STAGE, _FAILED = "qsbx: stage: ", "qsbx: failed: "
_SIGNS_OF_DENIAL = ("no rule allows", "not resolve", "failure resolving")
_SHOWN = (_STAGE, "Unpacking ", "Setting up ")  # Any other line might quote a secret.


async def provision(machine: Machine, user_data: str) -> None:
    """Return when all of cloud-init's stages have run, or raise BootError with their output."""
    manifest, emit = machine.manifest, machine.context.emit
    task = f"Provisioning {manifest.name}"

    def show(line: str) -> None:
        if line.startswith(_SHOWN):
            emit(Progress(sandbox=manifest.id, task=task, step=line.removeprefix(_STAGE)[:200]))

    try:
        async with lifecycle.in_use(machine):
            ended, log = await _run(machine, user_data, show)
    finally:
        emit(Progress(sandbox=manifest.id, task=task, step="", done=True))
    if ended.exit_code == _NO_CLOUD_INIT and _STAGE not in log:
        raise InvalidOption(
            f"user_data needs cloud-init, which the image {manifest.image} lacks",
            hint='use image="full", or --image full',
        )
    if not ended.ok:
        last = log.rstrip().rpartition("\n")[2]
        why = last.removeprefix(_FAILED) if last.startswith(_FAILED) else f"it {ended.describe()}"
        denied = any(sign in log for sign in _SIGNS_OF_DENIAL)
        raise BootError(
            f"provisioning failed: {why[:200]}",
            console="\n".join(line for line in log.split("\n") if not line.startswith("ci-info:")),
            hint="the sandbox reaches only the hosts in `allow`" if denied else "",
        )


async def _run(machine: Machine, user_data: str, show: Callable[[str], None]) -> tuple[Exit, str]:
    spec = own_command(qsbx_images.read("provision.sh").encode(), "root", _SECONDS)
    sandbox, id, spec = machine.id, spec.id, attrs.evolve(spec, stdin=user_data.encode())
    request: guest.Run | guest.Poll = guest.Run(sandbox=sandbox, spec=spec, reader=id, eager=True)
    log = rest = b""
    while True:
        polled = await lifecycle.send(machine, request)
        chunk = polled.chunks[0]
        data = chunk.data if chunk else b""
        log = (log + data)[-_LOG_BYTES:]
        *lines, rest = (rest[-_LOG_BYTES:] + data).split(b"\n")
        for line in lines:
            show(line.decode(errors="replace").strip())
        if polled.exit is not None and (chunk is None or chunk.eof):
            await lifecycle.send(machine, guest.Forget(sandbox=sandbox, id=id))
            return polled.exit, log.decode(errors="replace")
        offsets = (chunk.next_offset if chunk else 0, 0)
        request = guest.Poll(
            sandbox=sandbox, id=id, reader=id, offsets=offsets, wait=True, eager=True
        )
