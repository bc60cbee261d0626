"""The flags that open a sandbox's network, and the list of what it was denied."""

import argparse
import contextlib
import os
import shlex
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import trio

import qsbx

_MAX_LISTED = 20  # A guest can ask for any number of names.
_LAST_EVENT_SECONDS = 5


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
        group.add_argument("--private-network", metavar="NAME", help="reach its sandboxes by name")
        group.add_argument(
            "--bridge",
            metavar="NAME[,address=IP/N,gateway=IP,nameserver=IP]",
            help="an unfiltered network card on this bridge of the host's; by default with DHCP",
        )
    group.add_argument("--max-connections", type=int, metavar="N", help="default: 128")
    group.add_argument("--max-lookups", type=int, metavar="N", help="each second; default: 100")
    group.add_argument("--bandwidth", metavar="SIZE", help="each second, such as 5M")


def options(args: argparse.Namespace) -> dict[str, Any]:
    plain = ("private_network", "max_connections", "max_lookups", "bandwidth")
    return {
        "allow": [*args.allow, *map(Path, args.allow_file)],
        "extra_hosts": dict(map(_pin, args.add_host)),
        "secrets": dict(map(_secret, args.secret)),
        "ca_certs": [*map(Path, args.ca_cert)],
        "bridge": bridge(args.bridge) if getattr(args, "bridge", None) else None,
        **{name: getattr(args, name, None) for name in plain},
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


class Denials:
    """What was denied, each once, with the reason and the rule that would admit it."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[str, str]] = {}
        self._connected: set[str] = set()
        self._more = False

    def note(self, event: qsbx.Event) -> None:
        if isinstance(event, qsbx.ConnectionDenied):
            host = f"[{event.host}]" if ":" in event.host else event.host
            self._found.pop(event.host, None)  # The connection says more than its lookup did.
            if self._add(f"{host}:{event.port}", event.reason, event.rule):
                self._connected.add(event.host)
        elif isinstance(event, qsbx.Lookup) and not event.allowed:
            if event.name not in self._connected:
                self._add(event.name, event.reason, event.rule)
        elif isinstance(event, qsbx.EventsLost):
            self._more = True

    def lines(self) -> list[str]:
        lines = [f"denied {what}: {reason}" for what, (reason, _) in self._found.items()]
        if lines and self._more:
            lines.append("more was denied than is listed here")
        if rules := dict.fromkeys(rule for _, rule in self._found.values() if rule):
            flags = " ".join(f"--allow{'=' if r[0] == '-' else ' '}{shlex.quote(r)}" for r in rules)
            lines.append(f"if you trust {'them' if len(rules) > 1 else 'it'}, add: {flags}")
        return lines

    def _add(self, what: str, reason: str, rule: str) -> bool:
        if fits := what in self._found or len(self._found) < _MAX_LISTED:
            self._found[what] = (reason, rule)
        self._more |= not fits
        return fits


@contextlib.asynccontextmanager
async def listing_denials(host: qsbx.Host, sb: qsbx.Sandbox) -> AsyncIterator[None]:
    """After the block, destroy the sandbox and list what it was denied."""
    denials = Denials()

    async def follow(task_status: trio.TaskStatus[None]) -> None:
        async with contextlib.AsyncExitStack() as stack:
            try:
                events = await stack.enter_async_context(host.events(sandbox=sb.id))
            except qsbx.PermissionDenied:  # A token may run commands that it may not watch.
                task_status.started()
                return
            task_status.started()
            async for event in events:
                denials.note(event)
                if isinstance(event, qsbx.StateChanged) and event.state == "destroyed":
                    return

    async with trio.open_nursery() as nursery:
        await nursery.start(follow)
        yield
        await sb.destroy()
        nursery.cancel_scope.relative_deadline = _LAST_EVENT_SECONDS
    for line in denials.lines():
        print(f"qsbx: {qsbx.printable(line)}", file=sys.stderr)
