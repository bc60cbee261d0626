"""`qsbx create`, `fork` and `update`: making persistent sandboxes, and changing their settings."""

import argparse
from typing import Any

import qsbx

from .. import _notices
from . import command_flags, options, tilde
from .hosts import open_host, open_named
from .output import add_json_flag, print_json
from .parsing import Commands, add_command, add_sandbox
from .progress import working

_CLEARABLE: dict[str, tuple[str, object]] = {
    "allow": ("allow", []),
    "label": ("labels", {}),
    "add-host": ("extra_hosts", {}),
    "secret": ("secrets", {}),
    "ca-cert": ("ca_certs", []),
    "ssh-key": ("ssh_keys", []),
}


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "create",
        _create,
        "Make a sandbox that stays until it is removed, and print its name. It sleeps when idle, "
        "and any use wakes it.",
        [
            "create web",
            "create build -m 4G --cpus 2 --allow example.com --ttl 8h",
            "create -f sandbox.toml",
        ],
        usage="qsbx create [options] [NAME]",
    )
    parser.add_argument("called", nargs="?", metavar="NAME", help="the same as --name")
    options.add_sandbox_flags(parser)
    add_json_flag(parser)

    parser = add_command(
        commands,
        "fork",
        _fork,
        "Copy a sandbox with its running processes, and print each copy's name. The copies stay "
        "until they are removed, and have its settings except for those given here.",
        ["fork web web-copy", "fork -n 3 web try    # try-1, try-2 and try-3"],
        usage="qsbx fork [options] SANDBOX [NAME]",
    )
    add_sandbox(parser)
    parser.add_argument("called", nargs="?", metavar="NAME", help="the same as --name")
    parser.add_argument("--name", help="the copy's name; several get -1, -2 and so on")
    parser.add_argument("-n", "--count", type=int, default=1, metavar="N", help="default: 1")
    command_flags.add_setting(parser, "the sandbox's")
    _add_changes(parser, new=True)
    add_json_flag(parser)

    parser = add_command(
        commands,
        "update",
        _update,
        "Change a sandbox's settings, without waking it. A flag that can be repeated replaces "
        "its whole list.",
        ["update web --ttl 2h --disk 20G", "update web --allow example.com --clear secret"],
        usage="qsbx update [options] SANDBOX",
    )
    add_sandbox(parser)
    _add_changes(parser, new=False)


def _add_changes(parser: argparse.ArgumentParser, *, new: bool) -> None:
    parser.add_argument("--disk", metavar="SIZE", help="grow the disk to this")
    parser.add_argument(
        "--clear",
        action="append",
        default=[],
        choices=_CLEARABLE,
        metavar="FLAG",
        help=f"empty the list of {', '.join(_CLEARABLE)}",
    )
    options.add_changeable_flags(parser, new=new)


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    cleared = dict(_CLEARABLE[flag] for flag in getattr(args, "clear", ()))
    return {**cleared, **options.sandbox_options(args)}


async def _create(args: argparse.Namespace) -> None:
    settings = _settings(args)
    async with open_host(args, server=True) as host:
        settings = await tilde.for_create(host, settings)
        sb = await host.create(**{**settings, "persistent": True})
        info = await sb.info()
    if info.accel == "tcg" and settings.get("accel") != "tcg":
        # Shown only if the host has not warned already, as with a checkpoint or an older server.
        text = f"{sb.name} is emulated, which is slow and no security boundary"
        _notices.warn(qsbx.EmulationWarning(text))
    if args.json:
        print_json(info)
    else:
        print(sb.name)


async def _fork(args: argparse.Namespace) -> None:
    settings = _settings(args)
    async with open_named(args, args.sandbox) as sb:
        if "workdir" in settings:
            identity = {name: settings.get(name) for name in ("user", "env")}
            settings["workdir"] = await tilde.expand(sb, settings["workdir"], **identity)
        async with working(f"forking {sb.name}"):
            made = await sb.fork(args.count, **{**settings, "persistent": True})
        if args.json:
            print_json([await each.info() for each in made])
        else:
            print(*(each.name for each in made), sep="\n")


async def _update(args: argparse.Namespace) -> None:
    if not (settings := _settings(args)):
        raise qsbx.InvalidOption("there is nothing to change", hint="see `qsbx update --help`")
    async with open_named(args, args.sandbox) as sb:
        await sb.update(**settings)
    print(sb.name)
