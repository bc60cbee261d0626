"""The project's targets, and how a run's medians stand against them."""

import operator
import statistics
from collections.abc import Iterable, Mapping

import attrs

from .settings import Settings
from .stats import Key, Row

MET, MISSED, NOT_MEASURED = "met", "missed", "not measured"
_RELATIONS = {"at most": operator.le, "at least": operator.ge, "under": operator.lt}


@attrs.frozen
class Target:
    """A limit on a row of `scenario`, or if there are two `rows` on the first over the second.

    Attributes:
        shortfall: Why this run's sizes are too small for a verdict, if they are.
    """

    name: str
    scenario: str
    rows: tuple[str, ...]
    relation: str
    limit: float
    unit: str = "times"
    shortfall: str = ""


@attrs.frozen(kw_only=True)
class Measurement:
    name: str
    median: float | None
    unit: str | None


@attrs.frozen(kw_only=True)
class Outcome:
    name: str
    scenario: str
    figure: float | None
    unit: str
    relation: str
    limit: float
    verdict: str
    note: str
    measurements: tuple[Measurement, ...]


def outcomes(rows: Iterable[Row], settings: Settings) -> list[Outcome]:
    by_key = {row.key: row for row in rows}
    return [_judge(target, by_key) for target in table(settings)]


def _judge(target: Target, rows: Mapping[Key, Row]) -> Outcome:
    sides = tuple(_measurement(name, rows.get((target.scenario, name))) for name in target.rows)
    medians = [side.median for side in sides if side.median is not None]
    figure, verdict, note = None, NOT_MEASURED, ""
    if len(medians) == len(sides) and 0 not in medians[1:]:
        figure = medians[0] / medians[1] if medians[1:] else medians[0]
        if not (note := target.shortfall):
            verdict = MET if _RELATIONS[target.relation](figure, target.limit) else MISSED
    return Outcome(
        name=target.name,
        scenario=target.scenario,
        figure=figure,
        unit=target.unit,
        relation=target.relation,
        limit=target.limit,
        verdict=verdict,
        note=note,
        measurements=sides,
    )


def _measurement(name: str, row: Row | None) -> Measurement:
    if row is None:
        return Measurement(name=name, median=None, unit=None)
    return Measurement(name=name, median=statistics.median(row.values), unit=row.unit)


def table(settings: Settings) -> list[Target]:
    return [*_latency(settings), *_transfers(settings), *_footprint(), *_scale(settings)]


def _latency(settings: Settings) -> list[Target]:
    create, warm, full = "create + first command", "warm command", Settings().heavy_mib
    shell = "warm command through a shell"
    return [
        Target(
            "create, speed-up on the peer", "create", (f"peer: {create}", create), "at least", 100
        ),
        Target("create from a pool, to a warm command", "pool", (create, warm), "at most", 2),
        Target("wake, to the floor", "wake", ("wake", "floor: wake"), "at most", 1.25),
        Target(
            "wake with 2 GiB in use, to idle",
            *("heavy", (f"wake, {settings.heavy_mib} MiB in use", "wake, idle"), "at most", 1.5),
            shortfall=f"needs --heavy-mib {full}" if settings.heavy_mib < full else "",
        ),
        Target(
            "wake + true, to the peer's revert",
            *("wake", ("wake + first command", "peer: revert + first command"), "at most", 0.6),
        ),
        Target(
            "resume + true, to a warm command",
            *("pause", ("resume + first command", warm), "at most", 1.5),
        ),
        Target(
            "true in a shell, to the peer's", "command", (shell, f"peer: {shell}"), "at most", 0.5
        ),
        Target(
            "checkpoint's pause, to the peer's",
            *("checkpoint", ("guest's pause", "peer: checkpoint"), "at most", 0.25),
        ),
        Target(
            "10 forks, to one (on 2 cores)",
            *("fork", ("10 forks + last command", "fork + first command"), "at most", 5),
        ),
    ]


def _transfers(settings: Settings) -> list[Target]:
    return [
        Target(
            f"{what}, to the raw channel",
            scenario,
            (f"{settings.transfer_mib} MiB {what}", f"floor: channel {direction}"),
            *("at least", 0.7),
        )
        for scenario, what, direction in (
            ("transfer", "file in", "in"),
            ("transfer", "file out", "out"),
            ("download", "download", "in"),
            ("upload", "upload", "out"),
        )
    ]


def _footprint() -> list[Target]:
    return [
        Target("idle clone's PSS", "idle", ("PSS of each further clone",), "at most", 80, "MB"),
        Target("idle clone's CPU", "idle", ("CPU of each clone",), "under", 1, "% of a core"),
        Target("asleep, processes", "asleep", ("processes in all",), "at most", 0, "processes"),
        Target("asleep, the host's memory", "asleep", ("host's heap for each",), "under", 50, "kB"),
    ]


def _scale(settings: Settings) -> list[Target]:
    (small, large), full = settings.crowds, Settings().scale
    return [
        Target(
            f"{what} at scale, to a tenth of it",
            *("scale", (f"{what}, {large}", f"{what}, {small}"), "at most", 1.5),
            shortfall=f"needs --scale {full}" if settings.scale < full else "",
        )
        for what in ("list per sandbox", "create", "wake")
    ]
