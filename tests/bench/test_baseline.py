"""The driver and its script. The baseline here is this same qsbx."""

import contextlib
import json
import subprocess
import sys
import venv
from unittest import mock

import pytest

import qsbx
from qsbx_bench import baseline_script
from qsbx_bench.baseline import open_baseline
from tests.support import cli, homes, processes


async def test_a_python_without_qsbx_is_refused(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    causes = {tmp_path / "env/bin/python": "No module named", "/bin/echo": "cannot run the base"}
    for program, cause in causes.items():
        with pytest.raises(qsbx.InvalidOption, match=cause):
            async with open_baseline(str(program), str(tmp_path / "home")):
                pass
    assert not (tmp_path / "home").exists()


async def test_a_baseline_that_fails_gives_its_reason_and_no_sample(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "runtimes").mkdir()
    async with open_baseline(sys.executable, str(tmp_path)) as baseline:
        baseline.prepare(tmp_path, {"no_such_option": 1})
        await baseline.open()
        assert await baseline.take("wake") == {} and "no_such_option" in str(baseline.failure)
        await baseline.close()
    assert homes.leftovers(tmp_path) == []


async def test_images_that_a_baseline_cannot_read_are_given_up(tmp_path, monkeypatch):
    for lent in ("images/base", "runtimes/key"):
        (tmp_path / lent).mkdir(parents=True)
    host = mock.AsyncMock()
    host.create.side_effect = [qsbx.StorageError("it has a newer format"), mock.AsyncMock()]
    monkeypatch.setattr(qsbx, "open_host", lambda home: contextlib.nullcontext(host))
    async with contextlib.AsyncExitStack() as stack:
        await baseline_script.Steps(stack).open(str(tmp_path), {})
    assert host.create.await_count == 2 and list(tmp_path.glob("*/*")) == []


@pytest.mark.slow
def test_a_baseline_is_sampled_as_often_and_leaves_nothing(home):
    flags = ["--json", "-n", 2, "--baseline", sys.executable]
    report = json.loads(cli.qsbx("bench", *flags, "create", check=True).stdout)
    rows = {row["name"]: row for row in report["results"]}
    for name in ("create", "create + first command", "destroy"):
        assert rows[f"baseline: {name}"]["samples"] == rows[name]["samples"] == 2
    assert report["setup"]["baseline"] == f"qsbx {qsbx.__version__} under {sys.executable}"
    assert homes.leftovers(home) == []


@pytest.mark.slow
def test_the_baseline_and_its_home_end_with_a_run_that_is_killed(home):
    argv = [*cli.QSBX, "bench", "--baseline", sys.executable, "create"]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as process:
        try:
            cli.until(lambda: any(map(processes.vms_in, home.glob("owners/*/*/sandboxes"))), 200)
        finally:
            process.kill()
    cli.until(lambda: not processes.vms_in(home) + processes.watchdogs_in(home))
    cli.qsbx("gc", check=True)
    assert homes.leftovers(home) == []
