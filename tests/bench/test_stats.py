import hypothesis
import pytest
from hypothesis import strategies

from qsbx_bench import display, stats
from qsbx_bench.stats import Row

SAMPLES = strategies.lists(strategies.floats(-1e9, 1e9), min_size=1)


def test_a_summary_takes_percentiles_by_nearest_rank():
    assert stats.summary(range(100, 0, -1)) == stats.Summary(
        median=50.5, p95=95, p99=99, samples=100
    )
    assert stats.summary(range(1, 21)) == stats.Summary(median=10.5, p95=19, p99=20, samples=20)
    assert stats.summary([7]) == stats.Summary(median=7, p95=7, p99=7, samples=1)


def test_a_histogram_has_bins_of_one_width_and_keeps_its_end():
    found = stats.histogram([0, 1, 9.9, 10, 55, 100])
    assert found.edges == tuple(range(0, 101, 10))
    assert found.counts == (3, 1, 0, 0, 0, 1, 0, 0, 0, 1)
    assert stats.histogram([4, 4, 4]) == stats.Histogram(edges=(4, 4), counts=(3,))


@hypothesis.given(SAMPLES)
def test_a_histogram_counts_every_sample_once(values):
    found = stats.histogram(values)
    assert sum(found.counts) == len(values) and len(found.edges) == len(found.counts) + 1
    assert (found.edges[0], found.edges[-1]) == (min(values), max(values))


@pytest.mark.parametrize(
    ("count", "ranks"),
    [(1, (1, 1)), (5, (1, 5)), (8, (1, 8)), (9, (2, 8)), (15, (4, 12)), (100, (40, 61))],
)
def test_the_medians_interval_is_the_sign_tests(count, ranks):
    assert stats.median_interval(range(count, 0, -1)) == ranks


def test_the_medians_interval_survives_more_samples_than_a_float_has_exponents():
    assert stats.median_interval(range(1, 3001)) == (1446, 1555)


def test_medians_differ_only_when_their_intervals_are_apart():
    base = list(range(100, 115))
    assert stats.differ(base, [value + 8 for value in base]) is False
    assert stats.differ(base, [value + 9 for value in base]) is True
    assert stats.differ([value + 9 for value in base], base) is True
    assert stats.differ([*base[:-1], 1e6], base) is False
    assert stats.differ(base, [500] * 4) is None


def test_a_lone_outlier_shows_in_both_drawings(capsys):
    values = [1.0] * 999 + [11.0]
    assert display.sparkline(values) == "█        ▁"
    row = Row(scenario="wake", name="wake", unit="ms", values=values)
    title, first, *middle, last = display.histogram_lines(row)
    assert title == "wake: wake (ms)"
    assert first.split() == ["1.00", "to", "2.00", "999", "█" * 40]
    assert last.split() == ["10.0", "to", "11.0", "1", "█"]
    assert [line.split()[-1] for line in middle] == ["0"] * 8


@pytest.mark.parametrize(
    ("value", "text"),
    [(12345.6, "12,346"), (12.345, "12.3"), (0.04162, "0.0416"), (-3.21, "-3.21"), (0, "0")],
)
def test_figures_keep_three_digits(value, text):
    assert display.number(value) == text
