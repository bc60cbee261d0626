"""The flags that open a sandbox's network."""

import argparse
import os
from pathlib import Path
from typing import Any

import qsbx

from . import flags

OPTIONS = ("private_network", "max_connections", "max_lookups", "bandwidth")


def add_flags(parser: argparse.ArgumentParser, *, private_network: bool = True) -> None:
    group = parser.add_argument_group("network", "Nothing leaves the sandbox unless it is allowed.")
    repeated = {
        "--allow": (
            "RULE",
            "example.com, *.example.com:443, 10.0.0.0/8, or * for all that is public",
        ),
        "--allow-file": ("FILE", "rules, one to a line; # starts a comment"),
        "--add-host": ("NAME=ADDRESS", "pin a name to an address, which may be a private one"),
        "--secret": ("NAME@HOST[,HOST]", "use this shell's variable NAME for these hosts, unseen"),
        "--ca-cert": ("FILE", "also trust the authorities in this PEM file"),
    }
    for flag, (metavar, text) in repeated.items():
        group.add_argument(flag, action="append", default=[], metavar=metavar, help=text)
    if private_network:
        flags.add(group, OPTIONS[:1])
        group.add_argument(
            "--bridge",
            metavar="NAME[,address=IP/N,gateway=IP,nameserver=IP]",
            help="an unfiltered network card on this bridge of the host's; by default with DHCP",
        )
    flags.add(group, OPTIONS[1:])


def options(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "allow": [*args.allow, *map(Path, args.allow_file)],
        "extra_hosts": dict(map(_pin, args.add_host)),
        "secrets": dict(map(_secret, args.secret)),
        "ca_certs": [*map(Path, args.ca_cert)],
        "bridge": bridge(args.bridge) if getattr(args, "bridge", None) else None,
        **flags.read(args, OPTIONS),
    }


def bridge(text: str) -> qsbx.Bridge:
    name, *settings = text.split(",")
    found: dict[str, list[str]] = {"address": [], "gateway": [], "nameserver": []}
    for key, _, value in (setting.partition("=") for setting in settings):
        key = key.strip().lower()
        if key not in found or (found[key] and key != "nameserver"):
            hint = "write br0,address=10.0.0.5/24,gateway=10.0.0.1,nameserver=10.0.0.1"
            raise qsbx.InvalidOption(f"a bridge takes no {key!r} there", hint=hint)
        found[key].append(value)
    address, gateway = (next(iter(found[key]), None) for key in ("address", "gateway"))
    return qsbx.Bridge(name, address=address, gateway=gateway, nameservers=found["nameserver"])


def _pin(text: str) -> tuple[str, str]:
    name, separator, address = text.partition("=" if "=" in text else ":")
    if not separator:
        raise qsbx.InvalidOption(f"--add-host {text!r} is not NAME=ADDRESS")
    return name, address


def _secret(text: str) -> tuple[str, qsbx.Secret]:
    """No error quotes `text`, in which someone may have put the value."""
    name, _, hosts = text.partition("@")
    if not hosts or name not in os.environ:
        raise qsbx.InvalidOption(
            "--secret takes NAME@HOST, where NAME is a variable that this shell exports",
            hint="such as --secret API_KEY@api.example.com; never give the value itself",
        )
    return name, qsbx.Secret(os.environ[name], hosts=hosts)
