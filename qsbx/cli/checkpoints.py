"""`qsbx checkpoint` and `qsbx restore`."""

import argparse

import qsbx

from . import archives
from .hosts import open_host, open_named
from .output import add_list_flags, for_each, namer, print_list, when
from .parsing import Commands, add_command, add_group, add_key, add_sandbox
from .progress import working


def register(commands: Commands) -> None:
    verbs = add_group(
        commands,
        "checkpoint",
        "Manage checkpoints: a sandbox's memory and disks at one instant. `create` may be omitted.",
        ["checkpoint web ready", "checkpoint ls", "create --checkpoint ready"],
        first_is_default=True,
    )
    text = "Take a checkpoint, and print its name or id. One with no name goes with its sandbox."
    verb = add_command(verbs, "create", _create, text, ["checkpoint create web ready"])
    add_sandbox(verb)
    verb.add_argument("called", nargs="?", metavar="NAME", help="keep it until it is removed")
    verb.add_argument("--name", help="the same")

    text = "List the checkpoints, or those of one sandbox."
    verb = add_command(verbs, "ls", _list, text, ["checkpoint ls web"], aliases=["list"])
    add_sandbox(verb, nargs="?")
    add_list_flags(verb)

    text = "Remove checkpoints. What was made from them goes on working."
    verb = add_command(verbs, "rm", _remove, text, ["checkpoint rm ready"])
    add_key(verb, "checkpoint", nargs="+")

    archives.add_verbs(verbs, "checkpoint", "ready", lambda host: host.checkpoints)

    text = "Roll a sandbox back, with its writable volumes. All that it did since is lost."
    parser = add_command(commands, "restore", _restore, text, ["restore web ready"])
    add_sandbox(parser)
    add_key(parser, "checkpoint")


async def _create(args: argparse.Namespace) -> None:
    if args.called and args.name not in (None, args.called):
        raise qsbx.InvalidOption(f"there are two names: {args.called!r} and {args.name!r}")
    async with open_named(args, args.sandbox) as sb, working(f"saving {sb.name}"):
        checkpoint = await sb.checkpoint(args.name if args.called is None else args.called)
    print(checkpoint.name or checkpoint.id)


async def _list(args: argparse.Namespace) -> None:
    async with open_host(args, progress=False) as host:
        sandboxes = await host.list()
        everything = checkpoints = await host.checkpoints.list()
        if args.sandbox is not None:
            if not any(args.sandbox in (i.id, i.name, i.full_name) for i in sandboxes):
                raise qsbx.NotFound(f"there is no sandbox with the name or id {args.sandbox!r}")
            checkpoints = await host.checkpoints.list(sandbox=args.sandbox)
    names, name_of = {info.id: info.name for info in sandboxes}, namer(everything)
    rows = (
        (
            *(name_of(each), names.get(each.sandbox or "", "-"), each.image),
            *(qsbx.format_size(each.memory), when(each.created_at)),
        )
        for each in checkpoints
    )
    print_list(args, checkpoints, ("CHECKPOINT", "SANDBOX", "IMAGE", "MEMORY", "TAKEN"), rows)


async def _remove(args: argparse.Namespace) -> int:
    async with open_host(args, progress=False) as host:
        return await for_each(args.checkpoint, host.checkpoints.remove)


async def _restore(args: argparse.Namespace) -> None:
    async with open_named(args, args.sandbox) as sb, working(f"restoring {sb.name}"):
        await sb.restore(args.checkpoint)
    print(sb.name)
