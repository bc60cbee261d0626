"""`qsbx wait` and `qsbx health`: whether the server in a sandbox is ready."""

import argparse
import math

import trio

import qsbx

from .hosts import open_named
from .output import add_json_flag, print_json
from .parsing import Commands, add_command, add_sandbox, time_or_never

_CHECK_SECONDS = 1


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "wait",
        _wait,
        "Wait until a server listens on a port, or with no port until the image's HEALTHCHECK "
        "passes. If the server dies, say why.",
        ["wait db 5432", "wait db --timeout 5m"],
    )
    add_sandbox(parser)
    parser.add_argument("port", nargs="?", type=int, metavar="PORT")
    text = "or never; default: 60s"
    parser.add_argument("--timeout", type=time_or_never, default="60s", metavar="TIME", help=text)

    text = "Run the image's HEALTHCHECK, and print the verdict. The status is 0 if it is healthy."
    parser = add_command(commands, "health", _health, text, ["health db"])
    add_sandbox(parser)
    add_json_flag(parser)


async def _wait(args: argparse.Namespace) -> None:
    seconds = math.inf if args.timeout is None else qsbx.parse_duration(args.timeout, "--timeout")
    async with open_named(args, args.sandbox) as sb:
        if args.port is not None:
            await sb.wait_for_port(args.port, args.timeout)
            return
        deadline = trio.current_time() + seconds
        while (report := await _check(sb)).status == "starting" and trio.current_time() < deadline:
            await trio.sleep(_CHECK_SECONDS)
    if report.status != "healthy":
        message = f"{sb.name} is {report.status}: its check {report.exit.describe()}"
        raise qsbx.NotReady(message, stderr=report.output)


async def _health(args: argparse.Namespace) -> int:
    async with open_named(args, args.sandbox) as sb:
        report = await _check(sb)
    if args.json:
        print_json(report)
    else:
        print(f"{report.status}\n{qsbx.printable(report.output)}".rstrip())
    return int(report.status != "healthy")


async def _check(sb: qsbx.Sandbox) -> qsbx.HealthReport:
    if (report := await sb.health()) is None:
        raise qsbx.InvalidOption(
            f"the image of {sb.name} has no HEALTHCHECK", hint="`qsbx wait` also takes a port"
        )
    return report
