"""`qsbx fleet`: the nodes of a fleet on Ray."""

import argparse
import functools
import logging
from pathlib import Path

import trio

import qsbx
import qsbx.fleet

from .hosts import fleet_address, keep_signals_from_ray, open_fleet
from .migrate import add_timeout_flag, add_wait_flag, report_drain
from .output import add_json_flag, add_list_flags, one_line, print_list
from .parsing import Commands, add_command, add_group
from .progress import working
from .texts import read_token

_FLEET = "-H fleet://10.0.0.1:6379"
_JOIN = "-H wss://a.example.com:7463 --token-file a.token fleet join 10.0.0.1:6379"
_NODES = f"{_FLEET} fleet nodes"
_DRAIN = f"{_FLEET} fleet drain wss://a.example.com:7463"


def register(commands: Commands) -> None:
    verbs = add_group(commands, "fleet", "Manage a fleet on Ray.", [_JOIN, _NODES, _DRAIN])
    parser = add_command(
        verbs,
        "join",
        _join,
        "Offer this machine's server to a fleet, until stopped. All who can use the Ray cluster "
        "can read its token.",
        [_JOIN],
    )
    parser.add_argument("address", metavar="HOST:PORT", help="the head of the Ray cluster")
    parser.set_defaults(runs_until_stopped=True)

    add_list_flags(add_command(verbs, "nodes", _nodes, "List the nodes.", [_NODES]))

    parser = add_command(
        verbs,
        "drain",
        _drain,
        "Move a node's sandboxes to nodes with room, and give it no new one.",
        [_DRAIN, f"{_DRAIN} --undo"],
    )
    add = parser.add_argument
    add("url", metavar="URL", help="as `qsbx fleet nodes` shows it")
    add("--undo", action="store_true", help="take new sandboxes again")
    add_timeout_flag(parser)
    add_wait_flag(parser)
    add_json_flag(parser)


async def _join(args: argparse.Namespace) -> None:
    token = read_token(args.token_file, "QSBX_TOKEN")
    if not (token and args.host and args.host.lower().startswith(("ws://", "wss://"))):
        raise qsbx.InvalidOption(
            "a node joins with its server's wss:// URL and a token", hint=f"qsbx {_JOIN}"
        )
    keep_signals_from_ray()
    logging.basicConfig(format="qsbx: %(levelname)s: %(message)s")
    address = fleet_address(args.address) or args.address
    ca_certs = args.ca_certs and Path(args.ca_certs)
    join = functools.partial(qsbx.fleet.join, address, args.host, token, ca_certs=ca_certs)
    async with trio.open_nursery() as nursery:
        await nursery.start(join)
        print(one_line(f"{args.host} is in the fleet at {address}"), flush=True)


async def _nodes(args: argparse.Namespace) -> None:
    async with open_fleet(args) as fleet:
        nodes = await fleet.nodes()
    rows = ((n.url, n.state, str(n.cpus), qsbx.format_size(n.memory), n.reason) for n in nodes)
    print_list(args, nodes, ("URL", "STATE", "CPUS", "MEMORY", "REASON"), rows)


async def _drain(args: argparse.Namespace) -> int:
    async with open_fleet(args) as fleet:
        if args.undo:
            await fleet.undrain(args.url)
            return 0
        async with working("Draining"):
            drained = await fleet.drain(args.url, timeout=args.timeout, wait=args.wait)
    return report_drain(drained, as_json=args.json)
