"""`qsbx pause`, `sleep`, `wake`, `stop`, `start`, `reboot` and `rm`."""

import argparse
import functools

import qsbx

from .hosts import open_host
from .output import for_each, namer, note
from .parsing import Commands, add_command, add_sandbox
from .progress import working

_CHANGES = {
    "pause": ("pausing", "Stop the CPUs of sandboxes. Any use resumes them.", []),
    "sleep": ("saving", "Save sandboxes and end their processes. Any use wakes them.", []),
    "wake": ("waking", "Make paused or sleeping sandboxes run now.", ["unpause"]),
    "stop": ("stopping", "End every command in sandboxes, and keep only their disks.", []),
    "start": ("starting", "Boot stopped or failed sandboxes from their disks, or wake them.", []),
    "reboot": ("rebooting", "Stop sandboxes, and boot them from their disks.", ["restart"]),
}


def register(commands: Commands) -> None:
    for verb, (_, description, aliases) in _CHANGES.items():
        command, examples = functools.partial(_change, verb), [f"{verb} web", f"{verb} web db"]
        parser = add_command(commands, verb, command, description, examples, aliases=aliases)
        add_sandbox(parser, nargs="+")

    parser = add_command(
        commands,
        "rm",
        _remove,
        "Destroy sandboxes, whatever their state. Named checkpoints and volumes are kept.",
        ["rm web", "rm --all", "rm -f $(qsbx ls -q -l task=42)"],
        aliases=["destroy"],
    )
    add_sandbox(parser, nargs="*")
    parser.add_argument("-f", "--force", action="store_true", help="ignore what does not exist")
    parser.add_argument("-a", "--all", action="store_true", help="all that `qsbx ls` lists")


async def _change(verb: str, args: argparse.Namespace) -> int:
    async def change(name: str) -> None:
        sb = await host.get(name)
        async with working(f"{_CHANGES[verb][0]} {sb.name}"):
            await getattr(sb, verb)()

    async with open_host(args, server=True, progress=False) as host:
        return await for_each(args.sandbox, change)


async def _remove(args: argparse.Namespace) -> int:
    if args.sandbox and args.all:
        args.usage_error("--all takes no names")
    if not (args.sandbox or args.force or args.all):
        args.usage_error("name the sandboxes to destroy, or give --all")
    ids: dict[str, str] = {}

    async def remove(name: str) -> None:
        try:
            removal = await (await host.get(ids.get(name, name))).destroy()
        except qsbx.NotFound:
            if not (args.force or args.all):
                raise
        else:
            if removal.kept:
                note(f"kept {', '.join(removal.kept)}")

    async with open_host(args, server=True, progress=False) as host:
        if args.all:
            name_of = namer(listed := await host.list())
            ids = {name_of(info): info.id for info in listed}
        return await for_each(args.sandbox or ids, remove)
