"""The flags that describe a sandbox."""

import argparse
import os
from typing import Any

import qsbx

from . import network


def add_shape_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--image", help="default: base")
    parser.add_argument("--cpus", type=int, metavar="N", help="default: 1")
    parser.add_argument("-m", "--memory", metavar="SIZE", help="such as 512M; default: 1G")
    parser.add_argument("--disk", metavar="SIZE", help="default: 10G")
    parser.add_argument("--accel", choices=("auto", "kvm", "tcg"), help="default: auto")


def shape(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("image", "cpus", "memory", "disk", "accel")}


def add_sandbox_flags(parser: argparse.ArgumentParser) -> None:
    add_shape_flags(parser)
    parser.add_argument("--name", help="the sandbox's name, and its hostname")
    parser.add_argument("--checkpoint", metavar="NAME", help="start from this checkpoint")
    parser.add_argument("-u", "--user", help="default: the image's")
    parser.add_argument("-w", "--workdir", metavar="PATH", help="default: the image's")
    parser.add_argument(
        *("-e", "--env"),
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="set a variable; without a value, to this shell's",
    )
    parser.add_argument(
        *("-v", "--volume"),
        action="append",
        default=[],
        metavar="NAME:PATH[:ro]",
        help="attach a named volume",
    )
    network.add_flags(parser)


def sandbox_options(args: argparse.Namespace) -> dict[str, Any]:
    return {
        **shape(args),
        **{name: getattr(args, name) for name in ("name", "checkpoint", "user", "workdir")},
        "env": dict(map(_variable, args.env)),
        "volumes": dict(map(_volume, args.volume)),
        **network.options(args),
    }


def _variable(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not has_value and name not in os.environ:
        raise qsbx.InvalidOption(
            f"{name} is not set in this shell", hint=f"give --env {name}=VALUE"
        )
    return name, value if has_value else os.environ[name]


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
