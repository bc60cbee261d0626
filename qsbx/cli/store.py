"""`qsbx persist`, `recover` and `store`: the replicated store."""

import argparse

import qsbx

from .hosts import open_host
from .output import add_json_flag, complain, for_each, note, print_json, print_table, when
from .parsing import Commands, add_command, add_sandbox


def register(commands: Commands) -> None:
    text = "Return once the memory and disks of sandboxes, as of now, are in the replicated store."
    add_sandbox(add_command(commands, "persist", _persist, text, ["persist web"]), nargs="+")

    parser = add_command(
        commands,
        "recover",
        _recover,
        "Take sandboxes from the replicated store, once the lease of their last host has run out.",
        ["recover web", "recover web --force", "recover web --boot"],
    )
    add = parser.add_argument
    add("stored", nargs="+", metavar="SANDBOX", help="its name or id, as `qsbx store` shows it")
    add("--force", action="store_true", help="do not wait for the lease")
    add("--boot", action="store_true", help="give up its memory, and boot it from its disk")

    text = "List what the replicated store holds. Exit with 1 if it is down, or lacks something."
    add_json_flag(add_command(commands, "store", _list, text, ["store"]))


async def _persist(args: argparse.Namespace) -> int:
    async def persist(name: str) -> None:
        note(f"sent {qsbx.format_size((await (await host.get(name)).persist()).sent)}")

    async with open_host(args, server=True) as host:
        return await for_each(args.sandbox, persist)


async def _recover(args: argparse.Namespace) -> int:
    async def recover(name: str) -> None:
        info = await (await host.recover(name, force=args.force, boot=args.boot)).info()
        note(f"{info.name} is {info.state}, as it was stored {when(info.stored_at)}")

    async with open_host(args, server=True) as host:
        return await for_each(args.stored, recover)


async def _list(args: argparse.Namespace) -> int:
    async with open_host(args, server=True, progress=False) as host:
        store = await host.store_info()
    if store is None:
        hint = "set QSBX_STORE before its server starts"
        raise qsbx.InvalidOption("this host has no replicated store", hint=hint)
    if args.json:
        print_json(store)
    elif not store.problem:
        rows = ((x.kind, x.full_name, x.id or "-", when(x.stored_at), x.place) for x in store.items)
        print_table(("KIND", "NAME", "ID", "STORED", "PLACE"), rows)
    if store.problem:
        complain("error", store.problem)
    for what, why in store.unstored.items():
        complain("error", f"the {what} is not stored: {why}")
    return int(bool(store.problem or store.unstored))
