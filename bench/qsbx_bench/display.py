"""Reports and comparisons, for a person to read."""

import itertools
import json
import math
import sys
from collections.abc import Container, Iterator, Sequence

import qsbx
from qsbx.cli.output import one_line, print_table

from . import stats
from .comparison import Comparison
from .report import Report
from .stats import Row
from .system import Setup
from .targets import Outcome

_BAR_WIDTH = 40


def number(value: float | None) -> str:
    """Return a figure with three significant digits, or all that are before the point."""
    if value is None:
        return "-"
    if value == 0:
        return "0"
    return f"{value:,.{min(4, max(0, 2 - math.floor(math.log10(abs(value)))))}f}"


def show_report(report: Report, *, histograms: bool) -> None:
    print(*map(one_line, _heading(report.setup)), sep="\n")
    if report.rows:
        headers = ("", "median", "p95", "p99", "unit", "samples", "histogram")
        _table(headers, list(_result_lines(report.rows)), right=(1, 2, 3, 5))
    for row in report.rows if histograms else ():
        print("", *histogram_lines(row), sep="\n")
    targets = [_target_line(outcome) for outcome in report.outcomes()]
    _table(("target", "figure", "wanted", "verdict", "from"), targets, right=(1,))
    remarks = [*report.notes, *(f"{name} failed: {why}" for name, why in report.failures.items())]
    if remarks:
        print("", *(one_line(remark.partition("\n")[0]) for remark in remarks), sep="\n")


def _heading(setup: Setup) -> Iterator[str]:
    accel = "KVM" if setup.accel == "kvm" else "TCG (emulated)"
    guest = f"{setup.image}, {setup.cpus} vCPU, {qsbx.format_size(setup.memory)}"
    yield f"qsbx {setup.qsbx}, {accel}; guest: {guest}"
    if setup.host_memory is None:
        yield "host: remote"
    else:
        cpu, memory = setup.host_cpu or setup.arch, qsbx.format_size(setup.host_memory)
        yield f"host: {setup.host_cpus} cores of {cpu}, {memory}, {setup.filesystem}"
        yield f"QEMU {setup.qemu}, Linux {setup.host_kernel}, Python {setup.python}"
    if setup.peer:
        yield f"peer: {setup.peer}"
    if setup.baseline:
        yield f"baseline: {setup.baseline}"


def _result_lines(rows: Sequence[Row]) -> Iterator[Sequence[str]]:
    for scenario, group in itertools.groupby(rows, lambda row: row.scenario):
        yield (scenario, *[""] * 6)
        for row in group:
            yield _result_line(f"  {row.name}", row.values, row.unit)
            for operation, phases in row.phases.items():
                for name, values in phases.items():
                    yield _result_line(f"      {operation}: {name}", values, "ms")


def _result_line(name: str, values: Sequence[float], unit: str) -> Sequence[str]:
    found = stats.summary(values)
    figures = map(number, (found.median, found.p95, found.p99))
    return (name, *figures, unit, str(found.samples), sparkline(values))


def _levels() -> str:
    return " ▁▂▃▄▅▆▇█" if sys.stdout.encoding.lower().startswith("utf") else " .:-=+*%#"


def sparkline(values: Sequence[float]) -> str:
    """Draw the histogram in one line, from the least value to the most. No sample is invisible."""
    if len(values) < stats.MIN_TO_COMPARE:
        return ""
    counts, levels = stats.histogram(values).counts, _levels()
    return "".join(levels[math.ceil(count / max(counts) * (len(levels) - 1))] for count in counts)


def histogram_lines(row: Row) -> Iterator[str]:
    found = stats.histogram(row.values)
    yield one_line(f"{row.scenario}: {row.name} ({row.unit})")
    for (low, high), count in zip(itertools.pairwise(found.edges), found.counts, strict=True):
        bar = _levels()[-1] * math.ceil(count / max(found.counts) * _BAR_WIDTH)
        yield f"{number(low):>9} to {number(high):>9} {count:>5} {bar}".rstrip()


def _target_line(outcome: Outcome) -> Sequence[str]:
    sides = (
        f"{number(side.median)} {side.unit}" if side.unit else "-" for side in outcome.measurements
    )
    return (
        outcome.name,
        number(outcome.figure),
        f"{outcome.relation} {outcome.limit:g} {outcome.unit}",
        outcome.verdict + (outcome.note and f" ({outcome.note})"),
        " / ".join(sides),
    )


def show_comparison(comparison: Comparison) -> None:
    if comparison.differences:
        print("The setups differ, which may itself explain a change.")
        lines = [(d.name, json.dumps(d.old), json.dumps(d.new)) for d in comparison.differences]
        _table(("setup", "old", "new"), lines, right=())
    else:
        print("The setups are the same.")
    changes = [
        (c.scenario, c.name, number(c.old), number(c.new), c.unit, number(c.ratio), c.verdict)
        for c in comparison.results
    ]
    _table(("scenario", "median of", "old", "new", "unit", "new/old", ""), changes, right=(2, 3, 5))
    targets = [
        (t.name, number(t.old), t.old_verdict, number(t.new), t.new_verdict)
        for t in comparison.targets
    ]
    if targets:
        _table(("target", "old", "", "new", ""), targets, right=(1, 3))


def _table(headers: Sequence[str], lines: Sequence[Sequence[str]], right: Container[int]) -> None:
    widths = [max(map(len, column)) for column in zip(headers, *lines, strict=True)]
    top, *rest = (
        [cell.rjust(widths[at]) if at in right else cell for at, cell in enumerate(line)]
        for line in (headers, *lines)
    )
    print()
    print_table(top, rest)
