"""Bringing a guest into line with its manifest.

A guest is its user's to change, so it may be unable to take a setting. It runs on: the
refusal is shown in the sandbox's `reason`, and the setting is offered again at each wake.
"""

import contextlib
import hashlib

import attrs
import trio

from .._model import codec
from .._model.errors import Error, InvalidOption, printable
from .._model.guest import Command, Configuration, Entry, GuestDefaults, GuestDisk
from .._model.image_config import ENTRYPOINT_JOB
from .._model.names import new_id
from .._model.records import Manifest
from .._model.results import ProcessInfo
from .._net.settings import guest_authorities, guest_defaults
from . import bridging
from .machine import Health, Transition

CONFIGURE_SECONDS = 30.0
ALL = "settings"  # Stands for every option, when the guest does not say which it cannot take.
_OPTIONS = ("user", "workdir", "disk", "ca_certs")
_MAX_WHY = 200


async def configure(t: Transition, manifest: Manifest) -> dict[str, str]:
    """Give the guest the manifest's settings, and return why, for each option that it refused."""
    wanted = Configuration(
        hostname=manifest.name,
        machine_id=hashlib.sha256(manifest.id.encode()).hexdigest()[:32],
        defaults=GuestDefaults.of(guest_defaults(manifest.network, manifest.defaults)),
        authorities=guest_authorities(manifest.network, t.machine.context.host_network),
        disks=tuple(
            GuestDisk(slot=disk.slot, size=disk.size, path=disk.path, read_only=disk.read_only)
            for disk in manifest.disks
        ),
    )
    refused = await t.vm.configure(wanted, manifest.disks)
    return {option: _brief(refused[option]) for option in _OPTIONS if option in refused}


async def set_up(t: Transition) -> None:
    """Configure a guest that is new or has just booted. Any error is raised."""
    refused = await configure(t, t.manifest)
    await bridging.plug(t.vm, t.manifest)
    await t.report(Health(refused=refused))


async def catch_up(t: Transition) -> None:
    """Configure a guest that is in use. Errors go into its `reason`, so that no work is lost."""
    refused = await _offer(t, t.manifest)
    try:
        async with t.vm.step("plug in its network card"):
            await bridging.plug(t.vm, t.manifest)
    except (Error, OSError) as error:
        refused["bridge"] = _why(error)
    await t.report(Health(refused=refused))
    await start_entrypoint(t)


async def start_entrypoint(t: Transition) -> None:
    """Start it, unless this boot has. If it cannot be, `reason` says why, and each wake tries."""
    machine, entrypoint = t.machine, t.manifest.defaults.entrypoint
    if entrypoint is None or machine.channel.agent.started:
        return
    spec = Command(
        id=new_id(),
        argv=tuple(word.encode() for word in entrypoint.argv),
        script=None if entrypoint.script is None else entrypoint.script.encode(),
        env={},
        cwd=None,
        user=None,
        login=False,
        merge_stderr=False,
        timeout=None,
        name=ENTRYPOINT_JOB,
    )
    try:
        async with t.vm.step("start its entrypoint", CONFIGURE_SECONDS):
            args = {"spec": codec.dump(spec)}
            job = await machine.channel.call("start_entrypoint", args, ProcessInfo, own=True)
    except (Error, OSError) as error:
        await t.report(Health(refused={**machine.health.refused, "entrypoint": _why(error)}))
    else:
        if job.id == spec.id:
            machine.clients.follow_command(spec.id, str(spec)[:200], job.exit)


async def check_update(t: Transition, wanted: Manifest) -> None:
    """Raise InvalidOption, having changed nothing, unless a running guest can take an update.

    It can refuse only a larger disk or new certificates, never a tighter limit.
    """
    before = t.manifest
    grows = wanted.disks != before.disks
    trusts = wanted.network.ca_certs not in ("", before.network.ca_certs) or (
        bool(wanted.network.secrets) and not before.network.secrets
    )
    if not (grows or trusts):
        return
    if grows and (why := await _why_root_is_unwritable(t)):
        raise _refusal(f"cannot grow the disk: {why}")
    # With the old size, since a filesystem that has grown cannot be shrunk again.
    refused = await _offer(t, attrs.evolve(wanted, disks=before.disks))
    if why := refused.get(ALL) or (refused.get("ca_certs", "") if trusts else ""):
        await catch_up(t)
        raise _refusal(why)


async def _offer(t: Transition, manifest: Manifest) -> dict[str, str]:
    try:
        async with t.vm.step("configure it", CONFIGURE_SECONDS):
            return await configure(t, manifest)
    except Error as error:
        return {ALL: _why(error)}


async def _why_root_is_unwritable(t: Transition) -> str:
    """Set the mode of / to what it is, which fails or waits wherever growing it would."""
    root, channel = {"path": b"/", "user": "root"}, t.machine.channel
    try:
        with trio.move_on_after(CONFIGURE_SECONDS), contextlib.suppress(Error):
            found = await channel.call("stat", {**root, "follow": True}, Entry, own=True)
            await channel.call("chmod", {**root, "mode": found.mode}, type(None), own=True)
            return ""
    except OSError as error:
        return _why(error)
    return "its root filesystem does not answer"


def _refusal(why: str) -> InvalidOption:
    return InvalidOption(f"the guest cannot take the update: {why}", hint="nothing was changed")


def _why(error: Error | OSError) -> str:
    return _brief(error.message if isinstance(error, Error) else error.strerror or str(error))


def _brief(text: str) -> str:
    return printable(" ".join(text[:_MAX_WHY].split()))
