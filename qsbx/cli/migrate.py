"""`qsbx migrate` and `qsbx drain`."""

import argparse
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

import attrs

import qsbx

from .hosts import open_host
from .output import add_json_flag, note, one_line, print_json
from .parsing import Commands, add_command, add_sandbox, time_or_never
from .progress import working
from .texts import read_token


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "migrate",
        _migrate,
        "Move a sandbox to another server. Its commands and connections go on.",
        [
            "migrate build wss://b.example.com:7463 --to-token-file b.token",
            "migrate build --reclaim",
        ],
    )
    add_sandbox(parser)
    parser.add_argument("url", nargs="?", metavar="URL", help="the destination's --listen URL")
    parser.add_argument(
        "--reclaim",
        action="store_true",
        help="let a sandbox that is held still run here, since its destination is gone for good",
    )
    _add_shared_flags(parser)

    parser = add_command(
        commands,
        "drain",
        _drain,
        "Refuse new sandboxes, move all to other servers, and say when this one can be off.",
        ["drain --to wss://b.example.com:7463 wss://c.example.com:7463", "drain --undo"],
    )
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--to", nargs="+", action="extend", metavar="URL", help="where to")
    which.add_argument("--undo", action="store_true", help="take new sandboxes again")
    add_wait_flag(parser)
    _add_shared_flags(parser)


def add_timeout_flag(parser: argparse.ArgumentParser) -> None:
    text = "when to give up a move; default: 10m"
    parser.add_argument("--timeout", default="10m", metavar="TIME", help=text)


def add_wait_flag(parser: argparse.ArgumentParser) -> None:
    text = (
        "when to stop waiting for the connections that it relays: 0, a time or never; default: 10m"
    )
    parser.add_argument("--wait", type=_wait, default="10m", metavar="TIME", help=text)


def _wait(text: str) -> str | int | None:
    return 0 if text.strip() in ("0", "0s") else time_or_never(text)


def _add_shared_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--to-token-file",
        action="append",
        default=[],
        metavar="FILE",
        help="an admin token for each destination, in order; default: $QSBX_TO_TOKEN",
    )
    parser.add_argument(
        "--to-ca-certs", metavar="FILE", help="the destinations' authority; default: --ca-certs"
    )
    add_timeout_flag(parser)
    add_json_flag(parser)


@contextlib.asynccontextmanager
async def _open_destinations(
    args: argparse.Namespace, urls: list[str]
) -> AsyncIterator[list[qsbx.Host]]:
    if len(files := args.to_token_file or [None] * len(urls)) != len(urls):
        args.usage_error("give one --to-token-file for each URL")
    tokens = [read_token(file, "QSBX_TO_TOKEN") for file in files]
    ca_file, hosts = args.to_ca_certs or args.ca_certs, []
    async with contextlib.AsyncExitStack() as stack:
        for url, token in zip(urls, tokens, strict=True):
            try:
                opening = qsbx.connect(url, token, ca_certs=ca_file and Path(ca_file))
                hosts.append(await stack.enter_async_context(opening))
            except qsbx.PermissionDenied as denied:
                hint = "give an admin token of that server's with --to-token-file"
                raise qsbx.PermissionDenied(f"{url}: {denied.message}", hint=hint) from None
        yield hosts


async def _migrate(args: argparse.Namespace) -> None:
    if (args.url is None) != args.reclaim:
        args.usage_error("give the destination's URL, or else --reclaim")
    async with open_host(args, server=True) as host:
        sb = await host.get(args.sandbox)
        if args.reclaim:
            return await sb.reclaim()
        async with _open_destinations(args, [args.url]) as (target,):
            moved = await sb.migrate(target, timeout=args.timeout)
    return print_json(moved) if args.json else print(_describe(moved))


async def _drain(args: argparse.Namespace) -> int:
    async with open_host(args, server=True) as host:
        if args.undo:
            await host.undrain()
            return 0
        async with _open_destinations(args, args.to) as targets, working("Draining"):
            drained = await host.drain(*targets, timeout=args.timeout, wait=args.wait)
    return report_drain(drained, as_json=args.json)


def report_drain(drained: qsbx.Drained, *, as_json: bool) -> int:
    """Say how a drain ended, and return the exit status."""
    if as_json:
        print_json({**attrs.asdict(drained), "safe_to_stop": drained.safe_to_stop})
    else:
        _report(drained)
    return 0 if drained.safe_to_stop else 1


def _report(drained: qsbx.Drained) -> None:
    for moved in drained.moved:
        print(_describe(moved))
    for reason in drained.failed.values():
        note(reason)
    if drained.kept:
        note(f"still stored on the host: {', '.join(drained.kept)}")
    if drained.safe_to_stop:
        print("The host can be switched off. `--undo` puts it back in use.")
    else:
        left = f"{len(drained.failed)} sandboxes and {drained.relayed} relayed connections"
        print(f"Do not switch the host off yet: it still has {left}. Run this again.")


def _describe(moved: qsbx.Migration) -> str:
    how = f"still for {moved.downtime * 1000:.0f} ms" if moved.live else "not woken"
    sent = qsbx.format_size(moved.sent)
    return one_line(f"{moved.name} is on {moved.url}: {sent} in {moved.duration:.1f} s, {how}")
