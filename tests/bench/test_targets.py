import pytest

import qsbx
from qsbx_bench import targets
from qsbx_bench.scenarios import DEFAULT, SCENARIOS, crowds
from qsbx_bench.settings import Crowd, Settings
from qsbx_bench.stats import Row

MiB, GiB = 1 << 20, 1 << 30


def judge(name, scenario, medians, **settings):
    rows = [
        Row(scenario=scenario, name=row, unit="ms", values=[0, median, 1e6])
        for row, median in medians.items()
    ]
    (found,) = (o for o in targets.outcomes(rows, Settings(**settings)) if o.name.startswith(name))
    return found


def test_with_no_samples_every_target_is_listed_as_not_measured():
    found = targets.outcomes([], Settings())
    assert len({outcome.name for outcome in found}) == len(found) == 59
    assert {(outcome.figure, outcome.verdict) for outcome in found} == {(None, "not measured")}
    assert {outcome.scenario for outcome in found} <= set(SCENARIOS)


@pytest.mark.parametrize(("wake", "verdict"), [(60, "met"), (60.01, "missed")])
def test_a_ratio_is_of_medians_and_is_judged_before_rounding(wake, verdict):
    found = judge("wake, to the baseline", "wake", {"wake": wake, "baseline: wake": 100})
    assert (found.figure, found.verdict) == (wake / 100, verdict)
    assert [side.median for side in found.measurements] == [wake, 100]


@pytest.mark.parametrize(("speed", "verdict"), [(70, "met"), (69, "missed")])
def test_a_transfer_must_reach_its_share_of_the_floor_in_its_own_direction(speed, verdict):
    medians = {"128 MiB file out": speed, "floor: dd out": 100, "floor: dd in": 1}
    assert judge("file out, to dd", "transfer", medians).verdict == verdict


@pytest.mark.parametrize(("outliers", "verdict"), [(2, "met"), (3, "missed")])
def test_a_silence_is_judged_by_its_95th_percentile(outliers, verdict):
    values = [100] * (50 - outliers) + [900] * outliers
    row = Row(scenario="migrate", name="migration's longest silence", unit="ms", values=values)
    (found,) = (o for o in targets.outcomes([row], Settings(samples=50)) if o.figure)
    assert found.verdict == verdict


@pytest.mark.parametrize(("share", "verdict"), [(0.99, "met"), (1, "missed")])
def test_under_leaves_out_the_limit(share, verdict):
    assert judge("idle clone's CPU", "idle", {"CPU of each clone": share}).verdict == verdict


def test_a_ratio_needs_both_sides_from_its_own_scenario():
    half = judge("wake, to the baseline", "wake", {"wake": 100})
    assert (half.figure, half.verdict) == (None, "not measured")
    assert [side.median for side in half.measurements] == [100, None]
    medians = {"resume + first command": 1, "warm command": 1}
    assert judge("resume", "pause", medians).verdict == "met"
    assert judge("resume", "command", medians).verdict == "not measured"
    assert judge("resume", "pause", {**medians, "warm command": 0}).verdict == "not measured"


def test_a_smaller_size_gives_a_figure_but_no_verdict():
    medians = {"wake, 64 MiB in use": 100, "wake, idle": 100}
    found = judge("wake with 2 GiB", "heavy", medians, heavy_mib=64)
    assert (found.figure, found.verdict, found.note) == (
        1,
        "not measured",
        "needs --heavy-mib 2048",
    )
    medians = {"wake, 200 asleep": 3, "wake, 10 asleep": 2}
    found = judge("wake with 10,000", "sleepers", medians, sleepers=200)
    assert (found.figure, found.verdict) == (1.5, "not measured")
    assert found.note == "needs --sleepers 10000"
    found = judge("PSS", "density", {"PSS of each of 5 forks of 512M": 1}, forks=5)
    assert (found.figure, found.verdict, found.note) == (1, "not measured", "needs --forks 100")
    medians = {"clone, 600 MiB in use": 1, "clone": 1}
    assert judge("clone", "checkpoint", medians, heavy_mib=600).verdict == "met"


@pytest.mark.parametrize(
    ("name", "scenario", "row", "other", "limit"),
    [
        ("host's share of a wake", "share", "wake: host's share", "floor: start and load", 0.4),
        ("host's share of a cre", "share", "create: host's share", "floor: start and load", 0.4),
        ("clone", "checkpoint", "clone, 600 MiB in use", "clone", 1.3),
        ("restore", "checkpoint", "restore, 600 MiB in use", "restore", 1.3),
        ("later checkpoint", "checkpoint", "checkpoint, 600 MiB in use", "checkpoint", 1.5),
        ("wake with 2 GiB", "heavy", "wake, 2048 MiB in use", "wake, idle", 1.5),
        ("sleep with", "heavy", "sleep, 2048 MiB changed", "plain write of 2048 MiB", 1.5),
        ("PSS", "density", "PSS of each of 100 forks of 512M", None, 60),
        ("sleeping clone", "checkpoint", "disk of a sleeping clone", None, 15),
        ("create with", "sleepers", "create, 10,000 asleep", "create, 10 asleep", 1.5),
        ("get one", "sleepers", "get one, 10,000 asleep", "get one, 10 asleep", 1.5),
        ("list one", "sleepers", "list one, 10,000 asleep", "list one, 10 asleep", 1.5),
        ("wake with 10,000", "sleepers", "wake, 10,000 asleep", "wake, 10 asleep", 1.5),
        ("rewrite", "writeback", "rewrite 256 MiB, while the host syncs", "rewrite 256 MiB", 1.1),
    ],
)
def test_a_target_of_memory_is_met_up_to_its_limit(name, scenario, row, other, limit):
    for median, verdict in ((limit, "met"), (limit * 1.01, "missed")):
        medians = {row: median} | ({other: 1} if other else {})
        assert judge(name, scenario, medians).verdict == verdict


def test_only_the_large_scenarios_are_left_out_by_default():
    assert set(SCENARIOS) - set(DEFAULT) == {"density", "sleepers", "scale"}


def test_the_disk_must_also_hold_the_memory_of_each_running_guest():
    sizes = {"disk": (MiB, 64 * GiB), "memory": (MiB, 64 * GiB)}
    crowds.check_room(Crowd(100, 1000), **sizes, reserved=512 * MiB)
    with pytest.raises(qsbx.CapacityError, match="of disk"):
        crowds.check_room(Crowd(100, 1000), **sizes, reserved=GiB)


@pytest.mark.parametrize(
    ("disk", "memory", "cause", "hint"),
    [
        (64 * GiB, 100 * GiB, "of disk", "--scale 49 would fit"),
        (64 * GiB, 2 * GiB, "of memory", "--scale 17 would fit"),
        (0, 100 * GiB, "of disk", "free some disk"),
    ],
)
def test_a_scale_that_does_not_fit_is_refused_with_one_that_does(disk, memory, cause, hint):
    with pytest.raises(qsbx.CapacityError, match=cause) as caught:
        crowds.check_room(Crowd(100, 1000), disk=(100 * MiB, disk), memory=(100 * MiB, memory))
    assert caught.value.hint == hint
    crowds.check_room(Crowd(17, 170), disk=(100 * MiB, 64 * GiB), memory=(100 * MiB, 2 * GiB))
