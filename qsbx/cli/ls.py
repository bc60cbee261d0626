"""`qsbx ls` and `qsbx inspect`, which wake nothing."""

import argparse

import attrs

import qsbx

from . import options
from .hosts import fleet_address, open_fleet, open_host
from .output import add_list_flags, complain, namer, print_json, print_list, when
from .parsing import Commands, add_command, add_sandbox


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "ls",
        _list,
        "List the sandboxes, with those that other programs run, oldest first.",
        ["ls", "ls --state asleep -l task=42", "rm $(qsbx ls -q)"],
        aliases=["list", "ps"],
    )
    add = parser.add_argument
    add("-a", "--all", action="store_true", help="as in `docker ps`; always on")
    add("-l", "--label", action="append", default=[], metavar="KEY[=VALUE]", help="only with this")
    add("--state", type=str.lower, help="only in this state, such as running or asleep")
    add_list_flags(parser)

    parser = add_command(
        commands,
        "inspect",
        _inspect,
        "Print a JSON list that describes sandboxes. Sizes are bytes, and times are Unix times.",
        ["inspect web", "inspect --stats web | jq '.[0].stats.memory_used'"],
    )
    add_sandbox(parser, nargs="+")
    parser.add_argument("--stats", action="store_true", help="add what each one uses")
    parser.add_argument("--json", action="store_true", help="always on")


async def _list(args: argparse.Namespace) -> None:
    valued = options.labels([text for text in args.label if "=" in text])
    present = {text for text in args.label if "=" not in text}
    nodes: dict[str, str] = {}
    if in_fleet := fleet_address(args.host) is not None:
        async with open_fleet(args) as fleet:
            lists = await fleet.list_by_node(labels=valued, state=args.state)
        nodes = {info.id: url for url, each in lists.items() for info in each}
        by_id = {info.id: info for each in lists.values() for info in each}
        listed = everything = sorted(by_id.values(), key=lambda info: info.created_at)
    else:
        async with open_host(args, progress=False) as host:
            listed = await host.list(labels=valued, state=args.state)
            is_partial = (valued or args.state) and any(info.tenant for info in listed)
            everything = await host.list() if is_partial else listed
    name_of = namer(everything)
    infos = [info for info in listed if present <= info.labels.keys()]
    rows = (
        (
            *(name_of(info), str(info.state), info.image, str(info.cpus)),
            *(qsbx.format_size(info.memory), when(info.created_at), when(info.expires_at)),
            *([nodes[info.id]] if in_fleet else []),
        )
        for info in infos
    )
    headers = ("NAME", "STATE", "IMAGE", "CPUS", "MEMORY", "CREATED", "EXPIRES")
    if in_fleet:
        placed = [{**attrs.asdict(info), "node": nodes[info.id]} for info in infos]
        print_list(args, placed, (*headers, "NODE"), rows)
    else:
        print_list(args, infos, headers, rows)


async def _inspect(args: argparse.Namespace) -> int:
    found = []
    async with open_host(args, server=True, progress=False) as host:
        for name in args.sandbox:
            try:
                sb = await host.get(name)
                stats = await sb.stats()
                more = {"kept_awake_by": stats.kept_awake_by} | (
                    {"stats": stats} if args.stats else {}
                )
                found.append({**attrs.asdict(await sb.info()), **more})
            except qsbx.Error as error:
                complain("error", str(error))
    print_json(found)
    return int(len(found) < len(args.sandbox))
