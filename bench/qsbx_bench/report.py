"""All that a run found, and its JSON. docs/benchmark.md describes the format."""

import time
from collections.abc import Sequence
from typing import Any

import attrs

from . import stats, targets
from .settings import Settings
from .stats import Row
from .system import Setup

KIND, FORMAT = "qsbx bench", 1


@attrs.define(kw_only=True)
class Report:
    """It grows as the run goes on, and is whole after every scenario.

    Attributes:
        notes: What was left out, and why.
        failures: What went wrong, by scenario.
    """

    command: list[str]
    settings: Settings
    setup: Setup
    qemu_command: list[str] | None = None
    started_at: float = attrs.Factory(time.time)
    rows: list[Row] = attrs.Factory(list)
    notes: list[str] = attrs.Factory(list)
    failures: dict[str, str] = attrs.Factory(dict)

    def outcomes(self) -> list[targets.Outcome]:
        return targets.outcomes(self.rows, self.settings)

    def as_json(self) -> dict[str, Any]:
        return {
            "kind": KIND,
            "format": FORMAT,
            "command": self.command,
            "started_at": round(self.started_at),
            "seconds": round(time.time() - self.started_at),
            "setup": attrs.asdict(self.setup),
            "settings": attrs.asdict(self.settings),
            "qemu_command": self.qemu_command,
            "targets": [attrs.asdict(outcome) for outcome in self.outcomes()],
            "notes": self.notes,
            "failures": self.failures,
            "results": [_row(row) for row in self.rows],
        }


def _row(row: Row) -> dict[str, Any]:
    return {
        "scenario": row.scenario,
        "name": row.name,
        "unit": row.unit,
        **_samples(row.values),
        "histogram": attrs.asdict(stats.histogram(row.values)),
        "phases": [
            {"operation": operation, "name": name, **_samples(values)}
            for operation, phases in row.phases.items()
            for name, values in phases.items()
        ],
    }


def _samples(values: Sequence[float]) -> dict[str, Any]:
    return {**attrs.asdict(stats.summary(values)), "values": list(values)}
