"""The project's targets, and how a run's medians stand against them."""

import operator
from collections.abc import Iterable, Mapping

import attrs

from . import stats
from .settings import FEW_SLEEPERS, FORK_MEMORY, Settings
from .stats import Key, Row
from .steps import IMPORTS

MET, MISSED, NOT_MEASURED = "met", "missed", "not measured"
_P95 = ", p95"  # After a row's name, this stands for its 95th percentile.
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
    sides = tuple(
        _measurement(name, rows.get((target.scenario, name.removesuffix(_P95))))
        for name in target.rows
    )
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
    summary = stats.summary(row.values)
    figure = summary.p95 if name.endswith(_P95) else summary.median
    return Measurement(name=name, median=figure, unit=row.unit)


def table(settings: Settings) -> list[Target]:
    groups = (
        _latency(),
        _migration(settings),
        _memory(settings),
        _transfers(settings),
        _workspace(settings),
        _web(),
        _replication(),
        _footprint(settings),
    )
    return [target for group in (*groups, _crowds(settings)) for target in group]


def _shortfall(settings: Settings, name: str, least: int | None = None) -> str:
    """Say what a setting must be for a verdict, if it is less: `least`, or else its default."""
    least = least or getattr(Settings(), name)
    return f"needs --{name.replace('_', '-')} {least}" if getattr(settings, name) < least else ""


def _latency() -> list[Target]:
    create, warm, shell = "create + first command", "warm command", "warm command through a shell"
    connect = "lookup + connect + reply"
    return [
        *(
            Target(
                f"host's share of a {what}, to a bare QEMU",
                *("share", (f"{what}: host's share", "floor: start and load"), "at most", 0.4),
            )
            for what in ("create", "wake")
        ),
        Target(
            "create, speed-up on the peer", "create", (f"peer: {create}", create), "at least", 100
        ),
        Target("create from a pool, to a warm command", "pool", (create, warm), "at most", 2),
        Target("wake, to the baseline's", "wake", ("wake", "baseline: wake"), "at most", 0.6),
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
        Target("true, to the peer's", "command", (warm, f"peer: {shell}"), "at most", 0.5),
        Target(
            "qsbx exec, to the baseline's",
            "cli",
            ("qsbx exec", "baseline: qsbx exec"),
            "at most",
            0.35,
        ),
        Target(
            "new connection, to the baseline's",
            *("connect", (connect, f"baseline: {connect}"), "at most", 1.5),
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


def _migration(settings: Settings) -> list[Target]:
    silence = "migration's longest silence"
    return [
        Target(
            "migration's silence, p95 to the median",
            *("migrate", (silence + _P95, silence), "at most", 2),
            shortfall=_shortfall(settings, "samples", 50),
        )
    ]


def _memory(settings: Settings) -> list[Target]:
    full, heavy = Settings(), settings.heavy_mib
    in_use, rewrite = f"{settings.checkpoint_mib} MiB in use", f"rewrite {settings.rewrite_mib} MiB"
    return [
        *(
            Target(
                f"{name} with {full.checkpoint_mib} MiB in use, to idle",
                *("checkpoint", (f"{row}, {in_use}", row), "at most", limit),
                shortfall=_shortfall(settings, "heavy_mib", full.checkpoint_mib),
            )
            for name, row, limit in (
                ("clone", "clone", 1.3),
                ("restore", "restore", 1.3),
                ("later checkpoint", "checkpoint", 1.5),
            )
        ),
        Target(
            "wake with 2 GiB in use, to idle",
            *("heavy", (f"wake, {heavy} MiB in use", "wake, idle"), "at most", 1.5),
            shortfall=_shortfall(settings, "heavy_mib"),
        ),
        Target(
            "sleep with 2 GiB changed, to a plain write",
            "heavy",
            *((f"sleep, {heavy} MiB changed", f"plain write of {heavy} MiB"), "at most", 1.5),
            shortfall=_shortfall(settings, "heavy_mib"),
        ),
        Target(
            "rewrite while the host syncs, to without",
            *("writeback", (f"{rewrite}, while the host syncs", rewrite), "at most", 1.1),
            shortfall=_shortfall(settings, "heavy_mib", full.rewrite_mib),
        ),
    ]


def _transfers(settings: Settings) -> list[Target]:
    mib, few_files = f"{settings.transfer_mib} MiB", _shortfall(settings, "tree_files")
    targets = []
    for scenario, what, direction in (
        ("transfer", "file in", "in"),
        ("transfer", "file out", "out"),
        ("download", "download", "in"),
    ):
        row = f"{mib} {what}"
        targets += [
            Target(
                f"{what}, to the baseline's", scenario, (row, f"baseline: {row}"), "at least", 4
            ),
            Target(f"{what}, to dd", scenario, (row, f"floor: dd {direction}"), "at least", 0.7),
        ]
    for way in ("in", "out"):
        row, warm = f"tree {way}", "warm command"
        targets += [
            Target(name, "tree", rows, relation, limit, shortfall=few_files)
            for name, rows, relation, limit in (
                (f"{row}, speed to the baseline's", (f"baseline: {row}", row), "at least", 4),
                (f"{row}, speed to tar", (f"floor: tar {way}", row), "at least", 0.7),
                (f"{row} again, to the first time", (f"{row} again", row), "at most", 0.1),
            )
        ]
        busy = (f"{warm}, while a file goes {way}", warm)
        targets.append(
            Target(f"true while a file goes {way}, to without", "busy", busy, "at most", 2)
        )
    for row in IMPORTS:
        rows, name = (row, f"baseline: {row}"), f"{row}, to the baseline's"
        targets.append(Target(name, "imports", rows, "at most", 0.5, shortfall=few_files))
    return targets


def _workspace(settings: Settings) -> list[Target]:
    warm = "warm command"
    return [
        Target(
            "synced edit, to a warm command",
            *("sync", ("edit", warm), "at most", 3),
            shortfall=_shortfall(settings, "tree_files"),
        ),
        *(
            Target(f"{row}, to a warm command", "cell", (row, warm), "at most", 2)
            for row in ("Python cell", "JavaScript cell")
        ),
    ]


def _replication() -> list[Target]:
    plain, busy = "to a plain S3 client's", "command during an upload"
    return [
        Target("sent after a 10 MiB change", "replicate", ("sent for 10 MiB",), "under", 30, "MiB"),
        Target(
            f"first upload, {plain}",
            "replicate",
            ("first upload", "floor: upload"),
            "at least",
            0.7,
        ),
        Target(f"recovery, {plain}", "replicate", ("recovery", "floor: download"), "at least", 0.7),
        Target(f"a {busy}, to one alone", "replicate", (busy, "command"), "at most", 1.5),
    ]


def _web() -> list[Target]:
    return [
        Target(
            f"{way}: {row}, to the native client's",
            *("web", (f"{way}: {row}", f"native: {row}"), "at most", 1.5),
        )
        for way in ("/v1", "E2B")
        for row in ("command", "file in", "file out")
    ]


def _footprint(settings: Settings) -> list[Target]:
    pss, disk = (
        f"PSS of each of {settings.forks} forks of {FORK_MEMORY}",
        "disk of a sleeping clone",
    )
    return [
        Target(
            f"PSS of each of {Settings().forks} forks ({FORK_MEMORY} guests)",
            *("density", (pss,), "at most", 60, "MB"),
            shortfall=_shortfall(settings, "forks"),
        ),
        Target("sleeping clone's disk", "checkpoint", (disk,), "at most", 15, "MB"),
        Target("idle clone's CPU", "idle", ("CPU of each clone",), "under", 1, "% of a core"),
        Target(
            "asleep, processes besides standbys",
            *("asleep", ("processes of the sleepers",), "at most", 0, "processes"),
        ),
        Target("asleep, the host's memory", "asleep", ("host's heap for each",), "under", 50, "kB"),
    ]


def _crowds(settings: Settings) -> list[Target]:
    many, few = f"{settings.sleepers:,} asleep", f"{FEW_SLEEPERS} asleep"
    small, large = (f"list per sandbox, {crowd}" for crowd in settings.crowds)
    return [
        *(
            Target(
                f"{what} with {Settings().sleepers:,} sleepers, to {FEW_SLEEPERS}",
                *("sleepers", (f"{what}, {many}", f"{what}, {few}"), "at most", 1.5),
                shortfall=_shortfall(settings, "sleepers"),
            )
            for what in ("create", "get one", "list one", "wake")
        ),
        Target(
            "list per sandbox at scale, to a tenth of it",
            *("scale", (large, small), "at most", 1.5),
            shortfall=_shortfall(settings, "scale"),
        ),
    ]
