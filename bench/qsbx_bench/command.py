"""The `qsbx bench` command. A scenario that fails does not cost the others their results."""

import argparse
import contextlib
import inspect
import json
import os
import sys
import textwrap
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
from .baseline import Baseline, open_baseline
from .bench import Bench, MiB, Unavailable
from .peer import Peer, open_peer
from .report import Report
from .scenarios import DEFAULT, LARGE, SCENARIOS
from .settings import Settings

_SIZES = {
    "transfer_mib": "the size of each transfer",
    "tree_files": "the small files of `tree`",
    "heavy_mib": "what the heavy guest has in use",
    "clones": "how many sandboxes idle or sleep",
    "forks": "how many run in `density`",
    "sleepers": "how many sleep in `sleepers`",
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
    text = f"default: {', '.join(DEFAULT)}; `all` adds {', '.join(LARGE)}"
    add("scenarios", nargs="*", metavar="SCENARIO", help=text)
    add("-n", "--samples", type=int, metavar="N", help=f"default: {defaults.samples}")
    for name, text in _SIZES.items():
        text = f"{text}; default: {getattr(defaults, name)}"
        add("--" + name.replace("_", "-"), type=int, metavar="N", help=text)
    text = f"the steps of the sweep; default: {','.join(map(str, defaults.concurrency))}"
    add("--concurrency", type=_steps, metavar="N,N", help=text)
    add("--peer", metavar="PYTHON", help="measure quicksand too, in this Python's environment")
    text = "measure the qsbx in this Python's environment too"
    add("--baseline", metavar="PYTHON", help=text)
    options.add_shape_flags(parser)
    add_json_flag(parser)
    add("-o", "--output", metavar="FILE", help="also write the JSON to this file")
    add("--list", action="store_true", help="describe each scenario's method instead")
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
    others = [flag for flag in ("peer", "baseline") if getattr(args, flag) is not None]
    if args.list:
        for name in _chosen(args.scenarios or ["all"]):
            print(
                name, textwrap.indent(inspect.getdoc(SCENARIOS[name]) or "", "    "), "", sep="\n"
            )
        return 0
    if args.compare:
        if args.scenarios or given or shape or others or args.output or args.histograms:
            raise qsbx.InvalidOption("--compare measures nothing, and takes no flag but --json")
        found = comparison.compare(*map(comparison.load, args.compare))
        (print_json if args.json else display.show_comparison)(found)
        return 0
    names, settings = _chosen(args.scenarios), Settings(**given)
    if others and args.host:
        raise qsbx.InvalidOption(
            f"--{others[0]} needs a local home, so that both run on one machine"
        )
    if args.output is not None:
        _require_writable(args.output)
    store = os.environ.pop("QSBX_STORE", "")  # Only the scenario for it may fill it.
    async with contextlib.AsyncExitStack() as stack:
        enter, peer, baseline = stack.enter_async_context, None, None
        if args.peer is not None:
            peer = await enter(open_peer(args.peer))
        if args.baseline is not None:
            baseline = await enter(open_baseline(args.baseline, args.home))
        host = await enter(open_host(args))
        run = Run(
            host=host, url=args.host or None, shape=shape, peer=peer, baseline=baseline, store=store
        )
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
    baseline: Baseline | None = None
    store: str = ""

    async def begin(self, command: list[str], settings: Settings) -> Report:
        """Return an empty report. Any build and template boot happen here."""
        local = self.url is None
        async with await self.host.create(**self.shape) as sb:
            setup = await system.describe(sb, local=local)
            qemu = await system.qemu_command(sb) if local else None
            if self.baseline is not None:
                self.baseline.prepare(await system.home_of(sb), self._shape_in_full(setup))
                setup = attrs.evolve(setup, baseline=self.baseline.name)
        if self.peer is not None:
            self.peer.shape = {"cpus": setup.cpus, "memory": setup.memory, "accel": setup.accel}
            setup = attrs.evolve(setup, peer=self.peer.name)
        return Report(command=command, settings=settings, setup=setup, qemu_command=qemu)

    def _shape_in_full(self, setup: system.Setup) -> dict[str, Any]:
        """Another version may have other defaults."""
        sizes = {"memory": f"{setup.memory // MiB}M", "disk": f"{setup.disk // MiB}M"}
        return self.shape | sizes | {"image": setup.image, "cpus": setup.cpus, "accel": setup.accel}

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
            if self.baseline is not None:
                await self.baseline.close()
            for what, other in (("peer", self.peer), ("baseline", self.baseline)):
                if other and other.failure and what not in report.failures:
                    _fail(report, what, other.failure)

    async def _one(self, name: str, report: Report) -> None:
        bench = Bench(
            scenario=name,
            host=self.host,
            shape=self.shape,
            settings=report.settings,
            setup=report.setup,
            on_this_machine=self.url is None or self.url.startswith("unix://"),
            peer=self.peer,
            baseline=self.baseline,
            store=self.store,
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
