"""The fleet on a real Ray cluster. What a driver checks is in drivers.py."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fleet.cluster import ROOT, A, B, open_cluster
from tests.support import cli

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


async def test_sandboxes_go_where_their_needs_and_room_are(home):
    async with open_cluster(home) as cluster:
        example = ROOT / "examples/fleet_rollouts.py"
        assert example.read_text().partition("\n\n")[2] in (ROOT / "docs/fleet.md").read_text()
        lines = sorted(cluster.run(sys.executable, example, "10.99.0.1:6379").splitlines())
        assert [line.split()[3] for line in lines] == ["1,", "4,", "9,", "16,", "25,"]
        assert {line.split()[-1] for line in lines} == {A, B}
        assert cluster.scenario("waiting").wait() == 0
        assert cluster.scenario("placement").wait() == 0
        assert cluster.qsbx("ls", "-q") == ""


async def test_a_sandbox_outlives_its_driver_a_drain_and_the_death_of_its_old_node(home):
    async with open_cluster(home) as cluster:
        assert cluster.scenario("leave_one_behind").wait() == 0
        driver = cluster.scenario("drain_and_death")
        number = {A: 2, B: 3}[driver.stdout.readline().strip()]
        await cluster.power_off(number)
        driver.communicate("\n")
        assert driver.returncode == 0

        await cluster.power_on(number)
        assert cluster.qsbx("fleet", "nodes").count(" open ") == 2


async def test_a_dead_nodes_sandboxes_answer_from_another(home):
    async with open_cluster(home, has_store=True) as cluster:
        assert cluster.scenario("sharing").wait() == 0
        driver = cluster.scenario("recovery")
        number = {A: 2, B: 3}[driver.stdout.readline().strip()]
        await cluster.power_off(number)
        driver.communicate("\n")
        assert driver.returncode == 0
        assert cluster.qsbx("store").split()[-1] == "here"

        cluster.places[1].run(f"ip link set port{number} up")
        await cluster.sites[number].start()
        async with cluster.sites[number].connect() as host:
            (copy,) = await host.list()
            assert copy.name.startswith("kept-superseded-")
        assert cluster.scenario("other_callers").wait() == 0


async def test_a_recovery_that_found_no_room_does_not_spoil_the_next(home):
    async with open_cluster(home, has_store=True) as cluster:
        driver = cluster.scenario("two_deaths")
        for switch in (cluster.power_off, cluster.power_on, cluster.power_off):
            await switch(number := {A: 2, B: 3}[driver.stdout.readline().strip()])
            print(file=driver.stdin, flush=True)
        assert (driver.stdout.read(), driver.wait()) == ("", 0)  # Ray's own news is kept off it.
        await cluster.power_on(number)
        cluster.qsbx("rm", *cluster.qsbx("ls", "-q").split())


async def test_the_commands_see_the_whole_fleet(home):
    async with open_cluster(home) as cluster:

        def nodes():
            return {each["name"]: each["node"] for each in json.loads(cluster.qsbx("ls", "--json"))}

        assert "can be switched off" in cluster.qsbx("fleet", "drain", A)
        cluster.qsbx("create", "on-b", "--memory", "256M")
        cluster.qsbx("fleet", "drain", A, "--undo")
        cluster.joins[3].terminate()
        assert cluster.joins[3].wait() == 0
        listed = json.loads(cluster.qsbx("fleet", "nodes", "--json"))
        assert [node["state"] for node in listed] == ["open", "left"]
        cluster.qsbx("create", "on-a", "--memory", "256M")
        assert nodes() == {"on-a": A, "on-b": B}
        assert cluster.qsbx("ls").splitlines()[1].endswith(B)
        rows = json.loads(cluster.qsbx("top", "--json"))
        assert {row["name"] for row in rows if row["stats"]} == {"on-a", "on-b"}
        assert cluster.qsbx("exec", "on-b", "hostname") == "on-b\n"
        assert cluster.qsbx("run", "--memory", "256M", "--", "echo", "hello") == "hello\n"

        assert "each node does" in cluster.qsbx("volume", "ls", status=1)
        assert "no node 'wss://c.test'" in cluster.qsbx("fleet", "drain", "wss://c.test", status=1)
        assert "cannot reach Ray" in cluster.qsbx("-H", "fleet://10.99.0.1:1", "ls", status=1)
        assert "HOST:PORT" in cluster.qsbx("-H", "fleet://local", "ls", status=1)
        again = cluster.start(2, *cluster.join_command(2), stderr=subprocess.PIPE)
        assert "in the fleet already" in again.communicate()[1]

        terminal = cli.Terminal(*(ends := pty.openpty()))
        terminal.resize(40, 120)
        argv = ["env", "TERM=xterm", "setsid", "--ctty", *cli.QSBX, "top"]
        top = cluster.start(1, *argv, stdin=ends[1], stdout=ends[1])
        terminal.expect("on-b")
        terminal.type("4")
        terminal.expect("creating")
        terminal.type("q")
        assert top.wait() == 0
        for end in ends:
            os.close(end)

        await cluster.sites[3].server.stop()
        assert nodes() == {"on-a": A}
        assert f"no answer from {B}" in cluster.qsbx("rm", "on-a", "on-b", status=1)
        assert nodes() == {}


async def test_a_driver_under_uv_run_uploads_nothing(home):
    uv = [Path(sys.executable).with_name("uv"), "run", "--offline", "--no-project", "--no-cache"]
    driver = [sys.executable, "-m", "tests.fleet.drivers", "uploading_nothing"]
    async with open_cluster(home) as cluster:
        cluster.run(*uv, f"--python={sys.executable}", *driver)
