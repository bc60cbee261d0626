"""`qsbx forward` and `qsbx expose`: ways to a sandbox's ports."""

import argparse
import contextlib
import re

import trio

from .hosts import open_named
from .output import add_list_flags, for_each, print_list, when
from .parsing import Commands, add_command, add_group, add_sandbox, time_or_never

_CHECK_SECONDS = 2


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "forward",
        _forward,
        "Listen on this machine's loopback for ports of a sandbox, until interrupted. "
        "The sandbox may sleep meanwhile, and a connection wakes it.",
        ["forward web 8000", "forward web 8080:80 :5432    # :PORT takes any free local port"],
    )
    add_sandbox(parser)
    parser.add_argument("ports", nargs="+", type=_ports, metavar="[LOCAL:]PORT")
    parser.add_argument("--any-user", action="store_true", help="admit this machine's other users")
    parser.set_defaults(runs_until_stopped=True)

    verbs = add_group(
        commands,
        "expose",
        "Manage authenticated URLs for the HTTP servers in a sandbox. `create` may be omitted.",
        ["expose web 8000 --ttl 1h", "expose ls web"],
        first_is_default=True,
    )
    text = "Print a URL for a port. Whoever has it can wake the sandbox and use the port."
    verb = add_command(verbs, "create", _expose, text, ["expose create web 8000 --ttl 1h"])
    add_sandbox(verb)
    verb.add_argument("port", type=int, metavar="PORT")
    verb.add_argument("--ttl", type=time_or_never, metavar="TIME", help="how long the URL works")
    text = "let this origin show it in a frame"
    verb.add_argument("--embed", action="append", default=[], metavar="ORIGIN", help=text)

    text = "List a sandbox's URLs, without their credentials."
    verb = add_command(verbs, "ls", _list, text, ["expose ls web"], aliases=["list"])
    add_sandbox(verb)
    add_list_flags(verb)

    example = "expose rm web $(qsbx expose ls -q web)"
    verb = add_command(verbs, "rm", _unexpose, "Revoke URLs.", [example])
    add_sandbox(verb)
    verb.add_argument("exposures", nargs="+", metavar="ID", help="an id, or the URL")


def _ports(text: str) -> tuple[int, int]:
    """Return the guest's port, then the local one."""
    if (match := re.fullmatch(r"(?:([0-9]{0,5}):)?([0-9]{1,5})", text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not PORT, LOCAL:PORT or :PORT")
    return int(match[2]), int(match[2] if match[1] is None else match[1] or 0)


async def _forward(args: argparse.Namespace) -> None:
    async with open_named(args, args.sandbox) as sb, contextlib.AsyncExitStack() as stack:
        forwards = (sb.forward(*ports, any_user=args.any_user) for ports in args.ports)
        bound = [await stack.enter_async_context(each) for each in forwards]
        for (address, local), (port, _) in zip(bound, args.ports, strict=True):
            print(f"{address}:{local} -> {sb.name}:{port}", flush=True)
        while True:
            await trio.sleep(_CHECK_SECONDS)
            await sb.info()  # Raises once it is gone.


async def _expose(args: argparse.Namespace) -> None:
    async with open_named(args, args.sandbox) as sb:
        print(await sb.expose(args.port, ttl=args.ttl, embed=args.embed))


async def _list(args: argparse.Namespace) -> None:
    async with open_named(args, args.sandbox) as sb:
        exposures = await sb.exposures()
    rows = ((each.id, str(each.port), each.origin, when(each.expires_at)) for each in exposures)
    print_list(args, exposures, ("ID", "PORT", "ORIGIN", "EXPIRES"), rows)


async def _unexpose(args: argparse.Namespace) -> int:
    async with open_named(args, args.sandbox) as sb:
        return await for_each(args.exposures, sb.unexpose)
