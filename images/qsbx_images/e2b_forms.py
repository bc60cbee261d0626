"""For a kernel that E2B's API starts: the extra forms of a result that its SDKs read."""

import json
import os
import re
import sys
from typing import Any

MAX_VALUES = 1_000_000  # A table or chart with more is given without its data.

Chart = dict[str, Any]


def _scale(axis: Any) -> str:
    kind = type(axis.get_converter()).__name__
    return (
        "categorical" if "Category" in kind else "datetime" if "Date" in kind else axis.get_scale()
    )


def _values(axis: Any, numbers: Any) -> list[Any]:
    """Undo what Matplotlib does to dates and names."""
    if (scale := _scale(axis)) == "datetime":
        return [each.isoformat() for each in sys.modules["matplotlib.dates"].num2date(numbers)]
    names = _tick_names(axis) if scale == "categorical" else {}
    return [names.get(each, float(each)) for each in numbers]


def _tick_names(axis: Any) -> dict[float, str]:
    labels = (each.get_text() for each in axis.get_ticklabels())
    return dict(zip(axis.get_ticklocs(), labels, strict=False))


def _name_near(axis: Any, at: float) -> str:
    if _scale(axis) == "datetime":
        return str(_values(axis, [at])[0])
    names = _tick_names(axis)
    is_named = _scale(axis) == "categorical" or "Fixed" in type(axis.get_major_locator()).__name__
    return names[min(names, key=lambda x: abs(x - at))] if names and is_named else f"{at:g}"


def _label(artist: Any, otherwise: str) -> str:
    return otherwise if (label := str(artist.get_label() or "_")).startswith("_") else label


def _points(axes: Any, kind: str, series: list[tuple[Any, Any]]) -> Chart:
    chart: Chart = {"type": kind, "elements": []}
    for number, (artist, points) in enumerate(series):
        pairs = zip(
            _values(axes.xaxis, points[:, 0]), _values(axes.yaxis, points[:, 1]), strict=True
        )
        chart["elements"].append({"label": _label(artist, f"Series {number}"), "points": [*pairs]})
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        chart[f"{name}_scale"] = _scale(axis)
        chart[f"{name}_ticks"] = _values(axis, axis.get_ticklocs())
        chart[f"{name}_tick_labels"] = [*_tick_names(axis).values()]
    return chart


def _bars(axes: Any, groups: list[Any]) -> Chart:
    elements = []
    for number, group in enumerate(groups):
        along = int(group.orientation == "horizontal")
        for bar, value in zip(group, group.datavalues, strict=True):
            label = _name_near((axes.xaxis, axes.yaxis)[along], bar.get_center()[along])
            name = _label(group, f"Group {number}")
            elements.append({"label": label, "group": name, "value": float(value)})
    return {"type": "bar", "elements": elements}


def _boxes(axes: Any) -> list[Chart]:
    """Each is drawn as its box, unless that is a patch; 2 whiskers, 2 caps, a median, outliers."""
    lines = [each.get_xydata() for each in axes.lines]
    step, found = 6 if axes.patches else 7, []
    for start in range(0, len(lines) if len(lines) % step == 0 else 0, step):
        low, high, *caps, median, outliers = lines[start + step - 6 : start + step]
        if any(len(each) != 2 for each in (low, high, *caps, median)):
            return []
        along = int(low[0, 0] != low[1, 0] or median[0, 1] != median[1, 1])
        if len({*low[:, along], *high[:, along]}) != 1:
            return []
        box = {
            "label": _name_near((axes.xaxis, axes.yaxis)[along], low[0, along]),
            "min": low[1, 1 - along],
            "first_quartile": low[0, 1 - along],
            "median": median[0, 1 - along],
            "third_quartile": high[0, 1 - along],
            "max": high[1, 1 - along],
            "outliers": outliers[:, 1 - along].tolist(),
        }
        found.append(box)
    return found


def _drawn(axes: Any) -> Chart:
    def of_type(name: str, artists: Any) -> list[Any]:
        return [each for each in artists if type(each).__name__ == name]

    lines = [(each, each.get_xydata()) for each in axes.lines]
    dots = [(each, each.get_offsets()) for each in of_type("PathCollection", axes.collections)]
    if axes.name == "rectilinear" and sum(len(x) for _, x in lines + dots) <= MAX_VALUES:
        if wedges := of_type("Wedge", axes.patches):
            slices = [
                {"label": x.get_label(), "angle": round(x.theta2 - x.theta1, 4), "radius": x.r}
                for x in wedges
            ]
            return {"type": "pie", "elements": slices}
        if groups := of_type("BarContainer", axes.containers):
            return _bars(axes, groups)
        if boxes := _boxes(axes):
            return {"type": "box_and_whisker", "elements": boxes}
        if lines and not (dots and all(len(points) == 0 for _, points in lines)):
            return _points(axes, "line", [each for each in lines if len(each[1])])
        if dots:
            return _points(axes, "scatter", dots)
    return {"type": "unknown", "elements": []}


def _chart(figure: Any) -> Chart | None:
    charts = []
    for axes in figure.axes:
        chart = {"title": axes.get_title() or None, **_drawn(axes)}
        for name, label in (("x", axes.get_xlabel()), ("y", axes.get_ylabel())):
            unit = re.search(r"[(\[]([^()\[\]]+)[)\]]\s*$", label)
            chart |= {f"{name}_label": label or None, f"{name}_unit": unit and unit[1]}
        charts.append(chart)
    if len(charts) > 1:
        return {"type": "superchart", "title": figure.get_suptitle() or None, "elements": charts}
    return charts[0] if charts else None


def _table(frame: Any) -> dict[str, Any] | None:
    if frame.size > MAX_VALUES:
        return None
    return {str(name): column.astype(object).tolist() for name, column in frame.items()}


def _plain(value: Any) -> Any:
    if hasattr(value, "isoformat"):
        return None if value != value else value.isoformat()
    if hasattr(value, "tolist") or type(value).__name__ == "NAType":
        return getattr(value, "tolist", lambda: None)()
    raise TypeError("it has no form in JSON")


def _as_json(make: Any) -> Any:
    """A form that cannot be made is left out, since the cell itself has not failed."""

    def formatter(value: Any) -> Any:
        try:
            text = json.dumps(make(value), default=_plain)
            return json.loads(text, parse_constant=lambda _: None) if len(text) < 8 << 20 else None
        except Exception:
            return None

    return formatter


def install(shell: Any) -> None:
    os.environ.pop("PYTHONSTARTUP", None)
    formatters = shell.display_formatter.formatters

    class Lasting(type(formatters["application/json"])):  # type: ignore[misc]
        def pop(self, kind: Any, default: Any = None) -> Any:
            """Matplotlib's backend takes its figures out of every formatter as it starts."""
            return default

    for kind in (dict, list):
        formatters["application/json"].for_type(kind, _as_json(lambda value: value))
    for name, module, kind_name, make in (
        ("e2b/chart", "matplotlib.figure", "Figure", _chart),
        ("e2b/data", "pandas.core.frame", "DataFrame", _table),
    ):
        formatter = Lasting(parent=shell.display_formatter)
        formatter.format_type, formatter.print_method = name, "_repr_e2b_"
        formatter.for_type_by_name(module, kind_name, _as_json(make))
        formatters[name] = formatter
