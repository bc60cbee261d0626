"""`qsbx doctor`: whether this host can run sandboxes, and how to mend it."""

import argparse

from rich.text import Text

import qsbx

from .output import add_json_flag, print_json, print_table
from .parsing import Commands, add_command

_STYLES = {"ok": "green", "warning": "yellow", "error": "bold red"}


def register(commands: Commands) -> None:
    text = "Check this machine, and give the fix for each fault. Exits with 1 on an error."
    parser = add_command(commands, "doctor", _doctor, text, ["doctor"])
    add_json_flag(parser)
    parser.set_defaults(is_local=True)


async def _doctor(args: argparse.Namespace) -> int:
    checks = await qsbx.diagnose(args.home)
    if args.json:
        print_json(checks)
    else:
        rows: list[tuple[str | Text, ...]] = []
        for check in checks:
            rows.append((check.name, Text(check.status, _STYLES[check.status]), check.detail))
            if check.fix:
                rows.append(("", "", f"fix: {check.fix}"))
        print_table(("CHECK", "STATUS", "DETAIL"), rows)
    return int(any(check.status == "error" for check in checks))
