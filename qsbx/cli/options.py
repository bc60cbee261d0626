"""The flags that describe a sandbox."""

import argparse
from pathlib import Path
from typing import Any

import qsbx

from .._model.options import TABLE, ShapeOptions, UpdateOptions
from . import command_flags, description, flags, network
from .parsing import completes

_SHAPE = ("image", *ShapeOptions.__annotations__)
_CHANGEABLE = [name for name in TABLE if name in UpdateOptions.__annotations__]


def add_shape_flags(parser: argparse.ArgumentParser, *, image: bool = True) -> None:
    flags.add(parser, _SHAPE if image else _SHAPE[1:])


def shape(args: argparse.Namespace) -> dict[str, Any]:
    return flags.read(args, _SHAPE)


def add_changeable_flags(parser: argparse.ArgumentParser, *, new: bool = True) -> None:
    """Add what `update` can change, apart from the disk."""
    add = parser.add_argument
    flags.add(parser, (name for name in _CHANGEABLE if name not in (*_SHAPE, *network.OPTIONS)))
    add("-l", "--label", action="append", default=[], metavar="KEY[=VALUE]", help="to list it by")
    add("--ssh-key", action="append", default=[], metavar="FILE", help="admit this public key too")
    network.add_flags(parser, private_network=new)


def add_sandbox_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-f", "--file", metavar="FILE", help="a TOML file of options, which flags add to")
    add_shape_flags(parser)
    others = (name for name in TABLE if name not in (*_SHAPE, *_CHANGEABLE, *network.OPTIONS))
    completes(flags.add(parser, others)["checkpoint"], "checkpoint")
    command_flags.add_setting(parser, "the image's")
    add("--user-data", type=Path, metavar="FILE", help="for cloud-init, in an image that has it")
    start = parser.add_mutually_exclusive_group().add_argument
    text = "run the image's ENTRYPOINT and CMD at each boot, as the job `entrypoint`"
    start("--entrypoint", action="store_true", default=None, help=text)
    start("--entrypoint-command", dest="entrypoint", metavar="COMMAND", help="run this instead")
    text = "attach a named volume"
    add("-v", "--volume", action="append", default=[], metavar="NAME:PATH[:ro]", help=text)
    add_changeable_flags(parser)


def sandbox_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options that were given, in the file or by whichever flags the command has."""
    given = dict(vars(args))
    if (called := given.get("called")) is not None:
        if args.name not in (None, called):
            raise qsbx.InvalidOption(f"there are two names: {called!r} and {args.name!r}")
        given["name"] = called
    from_flags = {
        **flags.read(argparse.Namespace(**given), TABLE),
        **{name: given.get(name) for name in ("user", "workdir", "user_data", "entrypoint")},
        "env": command_flags.variables(args) if "env" in given else None,
        "labels": labels(args.label),
        "volumes": dict(map(_volume, given.get("volume", ()))),
        "ssh_keys": [description.ssh_key(key, Path()) for key in args.ssh_key],
        **network.options(args),
    }
    options = description.read(given["file"]) if given.get("file") else {}
    for name, value in from_flags.items():
        if isinstance(value, list) and value:
            options[name] = [*options.get(name, ()), *value]
        elif isinstance(value, dict) and value:
            options[name] = {**options.get(name, {}), **value}
        elif value not in (None, [], {}):
            options[name] = value
    for name, row in TABLE.items():
        if row.is_time and str(options.get(name, "")).strip().lower() == "never":
            options[name] = None
    return options


def labels(texts: list[str]) -> dict[str, str]:
    return {key: value for key, _, value in (text.partition("=") for text in texts)}


def _volume(text: str) -> tuple[str, qsbx.Mount]:
    name, _, path = text.partition(":")
    if not path or name.startswith(("/", ".", "~")):
        raise qsbx.InvalidOption(
            f"--volume {text!r} is not NAME:PATH or NAME:PATH:ro",
            hint="a sandbox takes named volumes, never a folder of the host",
        )
    return path.removesuffix(":ro").removesuffix(":rw"), qsbx.Mount(
        name, read_only=path.endswith(":ro")
    )
