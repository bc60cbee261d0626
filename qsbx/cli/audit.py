"""`qsbx audit`: showing, following and verifying the audit log."""

import argparse
import json
import re
from datetime import datetime

import attrs

import qsbx

from .hosts import open_host
from .output import print_json
from .parsing import Commands, add_command

BROKEN = 1
UNCHECKED = 2  # So that a script can tell a log that is broken from one that it could not check.

_PLAIN = re.compile(r"[A-Za-z0-9_./:@*+-]+")


def register(commands: Commands) -> None:
    text = "Show what was asked of sandboxes and what they did, even after they are gone."
    examples = ["audit web --denied --since 1h", "audit --verify"]
    parser = add_command(commands, "audit", _audit, text, examples)
    add = parser.add_argument
    add("sandbox", nargs="?", metavar="SANDBOX", help="a name or id (default: the whole home)")
    add("--type", action="append", default=[], help="such as StateChanged or run; repeatable")
    add("--since", metavar="WHEN", help="an age such as 10m, or a time such as 2030-01-31T14:00")
    add("--denied", action="store_true", help="only what was refused")
    add("-n", "--last", type=int, metavar="N", help="only the newest N entries")
    add("-f", "--follow", action="store_true", help="go on to show new entries")
    add("--verify", action="store_true", help="check the hash chains; exit with 1 if one is broken")
    add("--head", metavar="SEQ:HASH", help="with --verify: a head from syslog that must be there")
    add("--json", action="store_true", help="print JSON: the stored lines, or the reports")
    parser.set_defaults(failure=UNCHECKED)


async def _audit(args: argparse.Namespace) -> int:
    if args.verify:
        return await _verify(args)
    if args.head is not None:
        raise qsbx.InvalidOption("--head is for verifying", hint="add --verify")
    filters = {"types": args.type, "since": args.since, "denied": args.denied, "last": args.last}
    async with open_host(args) as host:
        if args.follow:
            async with host.audit.follow(args.sandbox, **filters) as entries:
                async for entry in entries:
                    print(entry.line if args.json else _describe(entry), flush=True)
        else:
            for entry in await host.audit.read(args.sandbox, **filters):
                print(entry.line if args.json else _describe(entry))
    return 0


async def _verify(args: argparse.Namespace) -> int:
    if args.type or args.denied or args.follow or (args.since, args.last) != (None, None):
        raise qsbx.InvalidOption(
            "--verify checks whole chains, once",
            hint="leave out --type, --since, --denied, --last and --follow",
        )
    async with open_host(args) as host:
        reports = await host.audit.verify(args.sandbox, head=args.head)
    if args.json:
        print_json([{**attrs.asdict(report), "ok": report.ok} for report in reports])
    elif not reports:
        print("this home has no audit log")
    else:
        for report in reports:
            _print_report(report)
    return 0 if all(report.ok for report in reports) else BROKEN


def _print_report(report: qsbx.AuditReport) -> None:
    title = _quoted(report.chain) + (f" ({_quoted(report.name)})" if report.name else "")
    verdict = "ok" if report.ok else "BROKEN"
    print(f"{title}: {verdict}, entries: {report.entries}, head: {report.head or 'none'}")
    for label, findings in (("problem", report.problems), ("note", report.notes)):
        for finding in findings:
            place = f"{finding.file}:{finding.line}" if finding.line else finding.file
            print(qsbx.printable(f"  {label}: {place}: {finding.message}").replace("\n", r"\n"))


def _describe(entry: qsbx.AuditEntry) -> str:
    data = entry.data
    pairs = list(data.items())
    if entry.type == "Requested" and isinstance(details := data.get("details"), dict):
        pairs = [*((k, v) for k, v in pairs if k != "details"), *details.items()]
    fields = (f" {_quoted(k)}={_quoted(v)}" for k, v in pairs if v not in ("", None))
    at = f"{datetime.fromtimestamp(entry.at):%Y-%m-%d %H:%M:%S}"
    return f"{at} {_quoted(entry.name or entry.chain)} {_quoted(entry.type)}{''.join(fields)}"


def _quoted(value: object) -> str:
    """Quote a value unless it is plain, so that it cannot pass for another field or line."""
    if isinstance(value, str) and _PLAIN.fullmatch(value):
        return value
    return qsbx.printable(json.dumps(value, ensure_ascii=False, separators=(",", ":")))
