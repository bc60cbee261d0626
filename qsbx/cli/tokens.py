"""`qsbx token`: making, listing and revoking the tokens that a server takes."""

import argparse
from pathlib import Path

from .hosts import open_host
from .output import add_json_flag, add_list_flags, for_each, note, print_json, print_list, when
from .parsing import Commands, add_command, add_group, completes, time_or_never

_QUOTAS = ("max_sandboxes", "max_cpus", "max_memory", "max_disk", "max_ttl")


def register(commands: Commands) -> None:
    verbs = add_group(
        commands,
        "token",
        "Manage the tokens that the home's server, or that of --host, takes over TCP.",
        ["token create laptop > laptop.token", "token revoke laptop"],
    )
    verb = add_command(
        verbs,
        "create",
        _create,
        "Make a token, and print it. Only its hash is stored, so it cannot be shown again.",
        [
            "token create laptop > laptop.token",
            "token create --sandbox web --scope exec --ttl 1h",
            "token create ci --tenant ci --max-sandboxes 5 --max-memory 8G --allow example.com",
        ],
    )
    add = verb.add_argument
    add("name", nargs="?", metavar="NAME", help="to list and revoke it by")
    add("--e2b", action="store_true", help="print it in the form that E2B_API_KEY takes")
    add(
        "--scope",
        action="append",
        help="read, exec, manage or admin; default: manage, or with --sandbox exec",
    )
    completes(add("--sandbox", help="the only sandbox that it reaches"), "sandbox")
    add("--tenant", help="see only what this tenant made")
    text = "when it expires, or never; default: 30d"
    add("--ttl", type=time_or_never, default="30d", metavar="TIME", help=text)
    add_json_flag(verb)
    add = verb.add_argument_group("a tenant's quotas").add_argument
    add("--max-sandboxes", type=int, metavar="N")
    add("--max-cpus", type=int, metavar="N", help="in all")
    add("--max-memory", metavar="SIZE", help="in all")
    add("--max-disk", metavar="SIZE", help="in all")
    add("--max-ttl", type=time_or_never, metavar="TIME", help="of each sandbox")
    add("--allow", action="append", default=[], metavar="RULE", help="what it may let them reach")
    add("--allow-file", action="append", default=[], metavar="FILE", help="the same, one to a line")

    verb = add_command(verbs, "ls", _list, "List the tokens.", ["token ls"], aliases=["list"])
    add_list_flags(verb)

    text = "Revoke tokens."
    verb = add_command(verbs, "revoke", _revoke, text, ["token revoke laptop"], aliases=["rm"])
    verb.add_argument("tokens", nargs="+", metavar="TOKEN", help="a name or id")


async def _create(args: argparse.Namespace) -> None:
    settings = {name: getattr(args, name) for name in ("sandbox", "tenant", *_QUOTAS)}
    settings["allow"] = [*args.allow, *map(Path, args.allow_file)]
    async with open_host(args, server=True, progress=False) as host:
        token = await host.tokens.create(args.name, scopes=args.scope, ttl=args.ttl, **settings)
    if args.json:
        print_json(token)
    else:
        digits = token.secret.removeprefix("qsbx_").replace("_", "")
        print(f"e2b_{digits}" if args.e2b else token.secret)
        scopes = ", ".join(token.scopes)
        note(f"made {token.name or token.id}; scopes: {scopes}; expires: {when(token.expires_at)}")


async def _list(args: argparse.Namespace) -> None:
    async with open_host(args, progress=False) as host:
        tokens = await host.tokens.list()
    rows = (
        (
            *(token.id, token.name or "-", ",".join(token.scopes)),
            *(token.sandbox or "-", token.tenant or "-", when(token.expires_at)),
        )
        for token in tokens
    )
    print_list(args, tokens, ("ID", "NAME", "SCOPES", "SANDBOX", "TENANT", "EXPIRES"), rows)


async def _revoke(args: argparse.Namespace) -> int:
    async with open_host(args, server=True, progress=False) as host:
        return await for_each(args.tokens, host.tokens.revoke)
