"""Real runs, at tiny sizes. None asserts a speed."""

import contextlib
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import qsbx
from qsbx_bench import command, comparison, system
from qsbx_bench.bench import require
from qsbx_bench.scenarios import SCENARIOS
from qsbx_bench.settings import Settings
from tests.images.conftest import cached_data, data, own_images  # noqa: F401
from tests.replication.conftest import minio, store  # noqa: F401
from tests.support import cli, homes, processes, serving

TINY = ["-n", 1, "--transfer-mib", 2, "--heavy-mib", 16, "--clones", 2, "--scale", 2]
TINY += ["--concurrency", "1,2", "--forks", 2, "--sleepers", 12, "--tree-files", 60]


def names(report):
    return {row["name"] for row in report["results"]}


def test_each_scenario_has_its_method_listed():
    listed = subprocess.check_output([sys.executable, "-m", "qsbx", "bench", "--list"], text=True)
    assert re.findall(r"(?m)^(\w+)\n    \S", listed) == list(SCENARIOS)


def test_a_run_prints_its_tables_and_writes_its_json(home, tmp_path):
    output = tmp_path / "out.json"
    done = cli.qsbx("bench", "-n", 2, "-o", output, "--histograms", "create", "pause", check=True)
    report, text = json.loads(output.read_text()), done.stdout.decode()
    assert (report["format"], report["command"][-2:]) == (1, ["create", "pause"])
    setup = report["setup"]
    assert setup["accel"] in ("kvm", "tcg") and setup["qemu"][0].isdigit() and setup["filesystem"]
    assert "-machine" in report["qemu_command"]
    assert {"create", "create + first command", "pause", "warm command"} <= names(report)
    for row in report["results"]:
        assert row["samples"] == len(row["values"]) == sum(row["histogram"]["counts"]) == 2
        assert 0 < row["median"] <= row["p95"] <= row["p99"] == max(row["values"])
        assert f"{row['scenario']}: {row['name']} (ms)" in text
    phases = report["results"][0]["phases"]
    values = {each["name"]: each["values"] for each in [*report["results"], *phases]}
    parts = (values[name] for name in ("create: host's share", "greet the agent", "configure"))
    assert values["create"] == pytest.approx(list(map(sum, zip(*parts, strict=True))), abs=0.01)
    assert {phase["operation"] for phase in phases} == {"create", "wake"}
    assert all(f"{phase['operation']}: {phase['name']}" in text for phase in phases)
    (judged,) = (target for target in report["targets"] if target["verdict"] != "not measured")
    assert judged["scenario"] == "pause"
    assert all(target["name"] in text for target in report["targets"])
    assert comparison.load(str(output)).setup["samples"] == 2
    assert homes.leftovers(home) == []


@pytest.mark.slow
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_scenario_measures_its_targets_and_leaves_nothing(home, scenario, request):
    if scenario == "cell":
        request.getfixturevalue("data")
    if scenario == "replicate":
        request.getfixturevalue("store")
    done = cli.qsbx("bench", "--json", *TINY, "--baseline", sys.executable, scenario)
    report = json.loads(done.stdout)
    assert (done.returncode, report["failures"]) == (0, {})
    if scenario == "cold" and report["setup"]["filesystem"] == "tmpfs":
        assert report["notes"] == ["cold is left out: tmpfs keeps a sandbox's files in memory"]
        return
    assert report["notes"] == [] and {row["scenario"] for row in report["results"]} == {scenario}
    for target in report["targets"]:
        if target["scenario"] == scenario:
            lacking = [side["name"] for side in target["measurements"] if side["median"] is None]
            assert all(name.startswith("peer: ") for name in lacking)
    assert homes.leftovers(home) == [] and list(home.glob("checkpoints/*")) == []


@pytest.mark.slow
async def test_a_scenario_that_fails_costs_only_its_own_rows(home, monkeypatch):
    async def broken(bench):
        await bench.fork(await bench.timed("create", bench.create), 1)
        require(False, "on purpose")

    monkeypatch.setitem(SCENARIOS, "broken", broken)
    async with qsbx.open_host(home) as host:
        runner = command.Run(host=host, url=None, shape={}, peer=None)
        report = await runner.begin([], Settings(samples=1))
        await runner.measure(["create", "broken", "pause"], report)
        assert await host.list() == []
    assert {row.scenario for row in report.rows} == {"create", "pause"}
    assert report.failures == {"broken": "the benchmark got a wrong result: on purpose"}


@pytest.mark.slow
async def test_a_remote_host_has_no_floor_and_says_so(home):
    async with serving.remote_host(home) as host:
        runner = command.Run(host=host, url="ws://127.0.0.1", shape={}, peer=None)
        report = await runner.begin([], Settings(samples=1))
        await runner.measure(["wake", "pool", "idle", "download"], report)
        assert await host.list() == []
    rows = {row.name: row for row in report.rows}
    assert rows["wake"].phases and "floor: wake" not in rows and report.failures == {}
    left_out = [note.partition(" is left out")[0] for note in report.notes]
    assert left_out == ["the floor", "idle", "download"]
    assert report.setup.remote and report.setup.host_cpus is None


@contextlib.contextmanager
def run_in_the_floor(home):
    argv = [*cli.QSBX, "bench", "--json", "-n", "1", "pause", "wake"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as process:
        try:
            cli.until(lambda: any(map(processes.vms_in, home.glob("sandboxes/*/floor"))), 200)
            yield process
        finally:
            process.terminate()


@pytest.mark.slow
def test_an_interrupted_run_keeps_what_it_has_and_leaves_nothing(home):
    with run_in_the_floor(home) as process:
        process.send_signal(signal.SIGINT)
        report = json.loads(process.communicate()[0])
    assert (process.returncode, report["failures"]) == (130, {"wake": "it was interrupted"})
    assert {row["scenario"] for row in report["results"]} == {"pause"}
    assert homes.leftovers(home) == [] and processes.vms_in(home) == []


@pytest.mark.slow
def test_the_floor_ends_with_a_run_that_is_killed(home):
    with run_in_the_floor(home) as process:
        process.kill()
    cli.until(lambda: not processes.vms_in(home) + processes.watchdogs_in(home))
    cli.qsbx("gc", check=True)
    assert list(home.rglob("floor")) == []


@pytest.mark.slow
async def test_a_running_sandboxs_processes_are_found_and_cost_something(home):
    async with qsbx.open_sandbox(home=home) as sb:
        pids, folder = await system.processes_of([sb]), await system.folder_of(sb)
        (qemu,), (watchdog,) = processes.vms_in(home), processes.watchdogs_in(home)
        others = [Path(f"/proc/{pid}/comm").read_text() for pid in pids ^ {qemu, watchdog}]
        assert others == ["bwrap\n"]
        assert watchdog in system.processes_using({folder})  # It lasts as long as its QEMU does.
        before = system.cpu_seconds(pids)
        await sb.run(["true"], check=True)
        assert system.cpu_seconds(pids) > before and system.pss(pids) > 1 << 20


def test_a_standby_is_a_process_group_in_a_folder_of_an_owner(scratch):
    places = ["owners/a/standby", "owners/a", "sandboxes/b"]
    with contextlib.ExitStack() as stack:
        pids = []
        for place in places:
            (scratch / place).mkdir(parents=True, exist_ok=True)
            process = subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, cwd=scratch / place, process_group=0
            )
            pids.append(stack.enter_context(process).pid)
        member = subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=pids[0])
        stack.enter_context(member)
        assert system.standbys(scratch) == {pids[0]}
        assert system.members_of({pids[0]}) == {pids[0], member.pid}


def test_a_sandbox_adds_the_files_that_nothing_else_keeps(scratch):
    links = {
        "own": None,
        "twice": "sandboxes/a/again",
        "mapped": "owners/o/standby/mapped",
        "reserved": "reserved/memory",
        "template's": "templates/t/memory",
        "checkpoint's": "sandboxes/b/checkpoints/c/memory",
    }
    (folder := scratch / "sandboxes/a").mkdir(parents=True)
    for name, link in links.items():
        (folder / name).write_bytes(b"x" * (1 << 16))
        if link is not None:
            (scratch / link).parent.mkdir(parents=True, exist_ok=True)
            (scratch / link).hardlink_to(folder / name)
    added = [folder, *(folder / name for name in ("own", "twice", "mapped", "reserved"))]
    assert system.disk_added(folder) == sum(map(system.allocated, added))


def test_eviction_spares_the_files_that_other_folders_share(scratch):
    (folder := scratch / "sandbox").mkdir()
    for name in ("own", "shared"):
        (folder / name).write_bytes(b"x" * (1 << 20))
    (scratch / "link").hardlink_to(folder / "shared")
    system.evict(folder)
    kept = 1 << 20 if system.filesystem(folder) == "tmpfs" else 0
    assert (system.cached(folder / "own"), system.cached(folder / "shared")) == (kept, 1 << 20)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["bench", "everything"], "no scenario named 'everything'"),
        (["bench", "-n", 0], "--samples must be from 1 to 1000, not 0"),
        (["bench", "--concurrency", "2,0"], "--concurrency must be from 1"),
        (["bench", "--concurrency", "many"], "is not a list such as"),
        (["bench", "-o", "/no/such/folder/out"], "cannot write /no/such/folder/out"),
        (["bench", "--compare", "a", "b", "wake"], "--compare measures nothing"),
        (["--host", "unix:///none", "bench", "--peer", "python"], "--peer needs a local home"),
        (["--host", "unix:///none", "bench", "--baseline", "python"], "--baseline needs a local"),
        (["bench", "--baseline", "/no/such/python"], "cannot run /no/such/python"),
        (["bench", "--sleepers", 10], "--sleepers must be from 11"),
    ],
)
def test_bad_flags_are_refused_before_anything_starts(tmp_path, monkeypatch, args, cause):
    monkeypatch.setenv("QSBX_HOME", str(tmp_path / "home"))
    done = cli.qsbx(*args)
    assert done.returncode and cause in done.stderr.decode()
    assert not (tmp_path / "home").exists()
