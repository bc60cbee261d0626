"""Samples and their statistics. Nothing here assumes a distribution."""

import statistics
from collections.abc import Sequence

import attrs

Key = tuple[str, str]
BINS = 10
MIN_TO_COMPARE = 5  # The range of five samples holds the true median 94 times in 100.


@attrs.define(kw_only=True)
class Row:
    """Rows of one scenario are interleaved, so ratios are fair only within a scenario.

    Attributes:
        phases: Milliseconds, by operation and then by phase, as the host's `Timed` events gave.
    """

    scenario: str
    name: str
    unit: str
    values: list[float] = attrs.Factory(list)
    phases: dict[str, dict[str, list[float]]] = attrs.Factory(dict)

    @property
    def key(self) -> Key:
        return self.scenario, self.name

    @property
    def more_is_better(self) -> bool:
        return self.unit.endswith("/s")


@attrs.frozen(kw_only=True)
class Histogram:
    """`counts[n]` values are from `edges[n]` up to `edges[n + 1]`. The last bin has its end too."""

    edges: tuple[float, ...]
    counts: tuple[int, ...]


@attrs.frozen(kw_only=True)
class Summary:
    median: float
    p95: float
    p99: float
    samples: int


def percentile(values: Sequence[float], percent: int) -> float:
    """Return the smallest value that at least `percent` in 100 of the values do not exceed."""
    return sorted(values)[-(-percent * len(values) // 100) - 1]


def summary(values: Sequence[float]) -> Summary:
    return Summary(
        median=statistics.median(values),
        p95=percentile(values, 95),
        p99=percentile(values, 99),
        samples=len(values),
    )


def histogram(values: Sequence[float]) -> Histogram:
    """Count the values in bins of one width, or in a single bin if all are the same."""
    low, high = min(values), max(values)
    if low == high:
        return Histogram(edges=(low, high), counts=(len(values),))
    starts = [low + (high - low) * number / BINS for number in range(BINS)]
    counts = [0] * BINS
    for value in values:
        counts[sum(start <= value for start in starts) - 1] += 1
    return Histogram(edges=(*starts, high), counts=tuple(counts))


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return the samples that bound the true median with 95% confidence, or else the range."""
    ordered, count = sorted(values), len(values)
    # Of the 2**count ways to fall either side of the median, each tail may have one in 40.
    skipped, ways, spare = 0, count, 2**count // 40 - 1
    while (spare := spare - ways) >= 0:
        skipped += 1
        ways = ways * (count - skipped) // (skipped + 1)
    return ordered[skipped], ordered[-1 - skipped]


def differ(first: Sequence[float], second: Sequence[float]) -> bool | None:
    """Return whether two medians differ by more than the noise, or None for too few samples."""
    if min(len(first), len(second)) < MIN_TO_COMPARE:
        return None
    lower, upper = sorted([median_interval(first), median_interval(second)])
    return lower[1] < upper[0]
