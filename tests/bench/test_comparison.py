import json

import pytest

import qsbx
from qsbx_bench import comparison
from qsbx_bench.report import Report
from qsbx_bench.settings import Settings
from qsbx_bench.stats import Row
from qsbx_bench.system import Setup
from tests.support import cli

SETUP = {
    "confinement": "seccomp",
    "qsbx": "1",
    "remote": False,
    "accel": "tcg",
    "image": "base",
    "cpus": 1,
    "memory": 1 << 30,
    "disk": 10 << 30,
    "cpu_model": None,
    "nested": False,
}


def row(name, least, unit="ms", count=15):
    return Row(scenario="wake", name=name, unit=unit, values=[least + n for n in range(count)])


def results(*rows, **setup):
    report = Report(command=[], settings=Settings(), setup=Setup(**SETUP | setup), rows=list(rows))
    return report.as_json()


@pytest.fixture
def saved(tmp_path):
    def save(name, data):
        (tmp_path / name).write_bytes(data if type(data) is bytes else json.dumps(data).encode())
        return str(tmp_path / name)

    return save


def test_each_row_gets_a_verdict(saved):
    cases = {
        "better": (row("a", 200), row("a", 100)),
        "worse": (row("b", 200, "MiB/s"), row("b", 100, "MiB/s")),
        "within the noise": (row("c", 100), row("c", 104)),
        "too few samples to tell": (row("d", 100, count=4), row("d", 900)),
        "the old is in s": (row("e", 1, "s"), row("e", 1000)),
        "only in the old": (row("f", 1), None),
        "only in the new": (None, row("g", 1)),
    }
    old, new = (
        comparison.load(saved(str(side), results(*filter(None, (c[side] for c in cases.values())))))
        for side in (0, 1)
    )
    found = comparison.compare(old, new)
    assert [change.verdict for change in found.results] == list(cases)
    assert [change.ratio for change in found.results[:2]] == [107 / 207] * 2
    assert [change.ratio for change in found.results[4:]] == [None] * 3
    assert found.differences == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_reads_the_same(saved, encoding):
    data = results(row("wake", 100))
    edited = json.dumps(data, indent=1).replace("\n", "\r\n").encode(encoding)
    assert comparison.load(saved("edited", edited)) == comparison.load(saved("plain", data))


def with_values(values):
    data = results(row("wake", 100))
    data["results"][0]["values"] = values
    return data


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"wake  147 ms", "is not JSON"),
        (b"\xff\x00\x80binary", "is not JSON"),
        (b"[" * 100_000, "is not JSON"),
        ([1], "not a result of qsbx bench"),
        ({"format": 1, "results": []}, "not a result of qsbx bench"),
        (results() | {"format": 2}, "has format 2, and this qsbx reads format 1"),
        (results() | {"results": None}, "'results' has the wrong type"),
        (results() | {"results": [7]}, "it lacks 'scenario'"),
        (results() | {"targets": [{"name": "x"}]}, "it lacks 'figure'"),
        (with_values([]), "'wake' has 0 samples"),
        (with_values(["1"]), "'1' is not a measurement"),
        (with_values([float("nan")]), "nan is not a measurement"),
        (with_values([10**400]), "is not a measurement"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_refused_by_name(saved, data, cause):
    with pytest.raises(qsbx.InvalidOption, match=f"wrong.json .*{cause}"):
        comparison.load(saved("wrong.json", data))


def test_what_cannot_be_read_is_refused(tmp_path):
    causes = {tmp_path / "none": "No such file", tmp_path: "Is a dir", "/dev/zero": "is larger"}
    for path, cause in causes.items():
        with pytest.raises(qsbx.InvalidOption, match=cause):
            comparison.load(str(path))


def test_the_command_tells_of_setups_noise_and_targets_and_keeps_text_as_text(saved):
    odd = row("\x1b[31m[bold]odd", 0, count=1)
    old = saved("old", results(row("wake", 193), row("baseline: wake", 93), odd))
    new = saved("new", results(row("wake", 43), row("baseline: wake", 93), odd, accel="kvm"))
    text = cli.qsbx("bench", "--compare", old, new, check=True).stdout.decode()
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert lines[0].startswith("The setups differ") and 'accel "tcg" "kvm"' in lines
    assert "wake wake 200 50.0 ms 0.250 better" in lines
    assert "wake baseline: wake 100 100 ms 1.00 within the noise" in lines
    assert "wake, to the baseline's 2.00 missed 0.500 met" in lines
    assert "\x1b" not in text and "[bold]odd" in text
    found = json.loads(cli.qsbx("bench", "--json", "--compare", old, new, check=True).stdout)
    assert found["differences"] == [{"name": "accel", "old": "tcg", "new": "kvm"}]
