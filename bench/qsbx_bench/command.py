"""The `qsbx bench` command. A scenario that fails does not cost the others their results."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

import qsbx
from qsbx._tasks import first_error
from qsbx.cli import options
from qsbx.cli.hosts import open_host
from qsbx.cli.output import add_json_flag, complain, note, print_json
from qsbx.cli.parsing import Commands, add_command

from . import comparison, display, system
from .bench import Bench, Unavailable
from .peer import Peer, open_peer
from .report import Report
from .scenarios import DEFAULT, SCENARIOS
from .settings import Settings

_SIZES = {
    "transfer_mib": "the size of each transfer",
    "heavy_mib": "what the heavy guest has in use",
    "clones": "how many sandboxes idle or sleep",
    "scale": "how many run in `scale`, with ten times as many asleep",
}


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "bench",
        _bench,
        "Measure latency and throughput. Run it with nothing else running.",
        ["bench", "bench -n 100 -o new.json create wake", "bench --compare old.json new.json"],
    )
    add, defaults = parser.add_argument, Settings()
    text = f"default: {', '.join(DEFAULT)}; `all` adds {', '.join(SCENARIOS.keys() - DEFAULT)}"
    add("scenarios", nargs="*", metavar="SCENARIO", help=text)
    add("-n", "--samples", type=int, metavar="N", help=f"default: {defaults.samples}")
    for name, text in _SIZES.items():
        text = f"{text}; default: {getattr(defaults, name)}"
        add("--" + name.replace("_", "-"), type=int, metavar="N", help=text)
    text = f"the steps of the sweep; default: {','.join(map(str, defaults.concurrency))}"
    add("--concurrency", type=_steps, metavar="N,N", help=text)
    add("--peer", metavar="PYTHON", help="measure quicksand too, in this Python's environment")
    options.add_shape_flags(parser)
    add_json_flag(parser)
    add("-o", "--output", metavar="FILE", help="also write the JSON to this file")
    add("--histograms", action="store_true", help="draw each histogram in full")
    add("--compare", nargs=2, metavar=("OLD", "NEW"), help="compare two JSON files instead")


def _steps(text: str) -> tuple[int, ...]:
    try:
        return tuple(sorted({int(word) for word in text.split(",")}))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 1,2,4") from None


async def _bench(args: argparse.Namespace) -> int:
    given = {name: getattr(args, name) for name in attrs.fields_dict(Settings)}
    given = {name: value for name, value in given.items() if value is not None}
    shape = {name: value for name, value in options.shape(args).items() if value is not None}
    if args.compare:
        if args.scenarios or given or shape or args.peer or args.output or args.histograms:
            raise qsbx.InvalidOption("--compare measures nothing, and takes no flag but --json")
        found = comparison.compare(*map(comparison.load, args.compare))
        (print_json if args.json else display.show_comparison)(found)
        return 0
    names, settings = _chosen(args.scenarios), Settings(**given)
    if args.peer is not None and args.host:
        raise qsbx.InvalidOption("--peer needs a local home, so that both run on one machine")
    if args.output is not None:
        _require_writable(args.output)
    peering = contextlib.nullcontext() if args.peer is None else open_peer(args.peer)
    async with peering as peer, open_host(args) as host:
        run = Run(host=host, url=args.host or None, shape=shape, peer=peer)
        report = await run.begin(["qsbx", *sys.argv[1:]], settings)
        try:
            await run.measure(names, report)
        finally:
            _publish(report, args)
    return 1 if report.failures else 0


def _chosen(words: list[str]) -> list[str]:
    if unknown := [word for word in words if word not in (*SCENARIOS, "all")]:
        hint = f"scenarios: {', '.join(SCENARIOS)}"
        raise qsbx.InvalidOption(f"there is no scenario named {unknown[0]!r}", hint=hint)
    return list(SCENARIOS if "all" in words else dict.fromkeys(words or DEFAULT))


def _require_writable(path: str) -> None:
    """Fail now rather than after the run, and leave an older result as it is until then."""
    existed = os.path.lexists(path)
    try:
        open(path, "a").close()
    except OSError as error:
        raise qsbx.InvalidOption(f"cannot write {path}: {error.strerror}") from None
    if not existed:
        os.unlink(path)


def _publish(report: Report, args: argparse.Namespace) -> None:
    text = json.dumps(report.as_json(), indent=1)
    try:
        if args.output is not None:
            Path(args.output).write_text(text + "\n")
    finally:
        if args.json:
            print(text)
        else:
            display.show_report(report, histograms=args.histograms)


@attrs.frozen(kw_only=True)
class Run:
    """`url` is the host's, or None for a local home."""

    host: qsbx.Host
    url: str | None
    shape: dict[str, Any]
    peer: Peer | None

    async def begin(self, command: list[str], settings: Settings) -> Report:
        """Return an empty report. Any build and template boot happen here."""
        local = self.url is None
        async with await self.host.create(**self.shape) as sb:
            setup = await system.describe(sb, local=local)
            qemu = await system.qemu_command(sb) if local else None
        if self.peer is not None:
            self.peer.shape = {"cpus": setup.cpus, "memory": setup.memory, "accel": setup.accel}
            setup = attrs.evolve(setup, peer=self.peer.name)
        return Report(command=command, settings=settings, setup=setup, qemu_command=qemu)

    async def measure(self, names: Iterable[str], report: Report) -> None:
        """Add each scenario to the report as it ends. One that does not end well adds no rows."""
        for name in names:
            note(f"measuring {name}")
            try:
                await self._one(name, report)
            except Unavailable as error:
                _add_note(report, f"{name} is left out: {error}")
            except Exception as error:
                _fail(report, name, error)
            except BaseException:
                report.failures[name] = "it was interrupted"
                raise
            if self.peer and self.peer.failure and "peer" not in report.failures:
                _fail(report, "peer", self.peer.failure)

    async def _one(self, name: str, report: Report) -> None:
        bench = Bench(
            scenario=name,
            host=self.host,
            shape=self.shape,
            settings=report.settings,
            setup=report.setup,
            on_this_machine=self.url is None or self.url.startswith("unix://"),
            peer=self.peer,
        )
        async with contextlib.aclosing(bench):
            await SCENARIOS[name](bench)
        report.rows += bench.rows.values()
        for text in bench.notes:
            _add_note(report, text)


def _add_note(report: Report, text: str) -> None:
    if text not in report.notes:
        report.notes.append(text)
        note(text)


def _fail(report: Report, name: str, error: BaseException) -> None:
    error = first_error(error) if isinstance(error, BaseExceptionGroup) else error
    report.failures[name] = str(error) if isinstance(error, qsbx.Error) else repr(error)
    complain("error", f"{name} failed: {report.failures[name]}")
