"""Reading two result files, and telling what changed between them."""

import json
import statistics
from typing import Any

import attrs

import qsbx

from . import stats
from .report import FORMAT, KIND
from .stats import Key, Row

MAX_BYTES = 64 << 20  # Several times what the most samples of every scenario take.
_MAX_SAMPLES = 100_000  # More than the widest step of the longest sweep gives.
_MAX_VALUE = 1e15
_HINT = "`qsbx bench --json` writes such a file"


@attrs.frozen(kw_only=True)
class Results:
    """What a comparison needs of one file. `targets` has each one's figure and verdict."""

    setup: dict[str, Any]
    rows: dict[Key, Row]
    targets: dict[str, tuple[float | None, str]]


@attrs.frozen(kw_only=True)
class Difference:
    name: str
    old: Any
    new: Any


@attrs.frozen(kw_only=True)
class Change:
    """Two medians, and the new one over the old."""

    scenario: str
    name: str
    unit: str
    old: float | None
    new: float | None
    ratio: float | None
    verdict: str


@attrs.frozen(kw_only=True)
class TargetChange:
    name: str
    old: float | None
    old_verdict: str
    new: float | None
    new_verdict: str


@attrs.frozen(kw_only=True)
class Comparison:
    differences: list[Difference]
    results: list[Change]
    targets: list[TargetChange]


def load(path: str) -> Results:
    """Read a result file, or raise an InvalidOption that says what is wrong with it."""
    data = _read(path)
    if not isinstance(data, dict) or data.get("kind") != KIND:
        raise qsbx.InvalidOption(f"{path} is not a result of qsbx bench", hint=_HINT)
    if data.get("format") != FORMAT:
        raise qsbx.InvalidOption(
            f"{path} has format {data.get('format')!r}, and this qsbx reads format {FORMAT}",
            hint="compare it with the qsbx that wrote it",
        )
    try:
        return _parse(data)
    except KeyError as error:
        raise qsbx.InvalidOption(f"{path} is damaged: it lacks {error}", hint=_HINT) from None
    except ValueError as error:
        raise qsbx.InvalidOption(f"{path} is damaged: {error}", hint=_HINT) from None


def _read(path: str) -> object:
    try:
        with open(path, "rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise qsbx.InvalidOption(f"cannot read {path}: {error.strerror}") from None
    if len(text) > MAX_BYTES:
        raise qsbx.InvalidOption(f"{path} is larger than {qsbx.format_size(MAX_BYTES)}", hint=_HINT)
    try:
        return json.loads(text)  # Given bytes, it takes any Unicode encoding and a BOM.
    except (ValueError, RecursionError) as error:
        why = f"is not JSON: {error}" if text.strip() else "is empty"
        raise qsbx.InvalidOption(f"{path} {why}", hint=_HINT) from None


def _parse(data: dict[str, Any]) -> Results:
    rows = [_row(entry) for entry in _field(data, "results", list)]
    targets = {
        _field(entry, "name", str): (
            None if entry["figure"] is None else _number(entry["figure"]),
            _field(entry, "verdict", str),
        )
        for entry in _field(data, "targets", list)
    }
    setup = _field(data, "setup", dict) | _field(data, "settings", dict)
    return Results(setup=setup, rows={row.key: row for row in rows}, targets=targets)


def _row(entry: object) -> Row:
    scenario, name, unit = (_field(entry, key, str) for key in ("scenario", "name", "unit"))
    if not 0 < len(values := _field(entry, "values", list)) <= _MAX_SAMPLES:
        raise ValueError(f"{name!r} has {len(values)} samples")
    return Row(scenario=scenario, name=name, unit=unit, values=list(map(_number, values)))


def _field(entry: object, name: str, kind: type) -> Any:
    if not isinstance(entry, dict):
        raise KeyError(name)
    if not isinstance(entry[name], kind):
        raise ValueError(f"{name!r} has the wrong type")
    return entry[name]


def _number(value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < _MAX_VALUE:
        raise ValueError(f"{value!r:.40} is not a measurement")
    return float(value)


def compare(old: Results, new: Results) -> Comparison:
    return Comparison(
        differences=[
            Difference(name=name, old=old.setup.get(name), new=new.setup.get(name))
            for name in old.setup | new.setup
            if old.setup.get(name) != new.setup.get(name)
        ],
        results=[_change(old.rows.get(key), new.rows.get(key)) for key in old.rows | new.rows],
        targets=[
            TargetChange(name=name, old=was[0], old_verdict=was[1], new=now[0], new_verdict=now[1])
            for name, was in old.targets.items()
            if (now := new.targets.get(name)) and (was[0], now[0]) != (None, None)
        ],
    )


def _change(old: Row | None, new: Row | None) -> Change:
    row = new or old
    assert row is not None
    before, after = (
        None if each is None else statistics.median(each.values) for each in (old, new)
    )
    comparable = old is not None and old.unit == row.unit
    return Change(
        scenario=row.scenario,
        name=row.name,
        unit=row.unit,
        old=before,
        new=after,
        ratio=after / before if comparable and before and after is not None else None,
        verdict=_verdict(old, new),
    )


def _verdict(old: Row | None, new: Row | None) -> str:
    if old is None or new is None:
        return "only in the new" if old is None else "only in the old"
    if old.unit != new.unit:
        return f"the old is in {old.unit}"
    if (differ := stats.differ(old.values, new.values)) is None:
        return "too few samples to tell"
    if not differ:
        return "within the noise"
    grew = statistics.median(new.values) > statistics.median(old.values)
    return "better" if grew == new.more_is_better else "worse"
