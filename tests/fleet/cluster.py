"""A real Ray cluster: a head and two nodes, each in a network namespace with no route out.

Ray can probe cloud metadata addresses and report usage, so every process that uses it, drivers
too, starts through `Cluster.start`. The test's own process never imports it.
"""

import contextlib
import http.server
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

from tests.support import cli, homes, namespaces, processes, sites, stores

ROOT = Path(__file__).parents[2]
RAY = Path(sys.executable).with_name("ray")
ADDRESS = f"{namespaces.address(1)}:6379"
A, B = (f"wss://{namespaces.address(number)}:{sites.PORT}" for number in (2, 3))
_REPORT_PORT = 9999
_SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{_REPORT_PORT}/",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "4000",
    "RAY_health_check_failure_threshold": "3",
}


def kill_tree(pid):
    """Kill a process that the test started, and all that descend from it."""
    with contextlib.suppress(ProcessLookupError, FileNotFoundError):
        os.kill(pid, signal.SIGSTOP)
        for child in processes.children(pid):
            kill_tree(child)
        os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def _usage_mock(reports):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            reports.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", _REPORT_PORT), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield
        finally:
            server.shutdown()


class Cluster:
    """Places and sites go by the last number of their address. The head is 1."""

    def __init__(self, stack, folder, hub, a, b):
        self._stack, self._folder = stack, folder
        self.places, self.sites = {1: hub, 2: a.place, 3: b.place}, {2: a, 3: b}
        self.rays, self.joins, self.reports = {}, {}, []
        (folder / "private").mkdir()
        (folder / "private/ray_bootstrap_config.yaml").write_text("{}")
        self._temporary = stack.enter_context(tempfile.TemporaryDirectory())  # A short path.
        for number, place in self.places.items():
            routes = subprocess.check_output([*place.prefix, "ip", "route"], text=True)
            assert [line.split()[0] for line in routes.splitlines()] == ["10.99.0.0/24"], number
            with place.entered():
                stack.enter_context(_usage_mock(self.reports))

    def start(self, number, *argv, **options):
        env = {
            **_SETTINGS,
            "PATH": os.environ["PATH"],
            "HOME": str(self._folder / "private"),
            "RAY_TMPDIR": self._temporary,
            "QSBX_NODE_IP": namespaces.address(number),
            "QSBX_HOST": f"fleet://{ADDRESS}",
        }
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, **options}
        argv = [*self.places[number].prefix, *map(str, argv)]
        process = self._stack.enter_context(subprocess.Popen(argv, env=env, cwd=ROOT, **options))
        self._stack.callback(lambda: process.poll() is None and kill_tree(process.pid))
        return process

    def run(self, *argv, status=0):
        """Run a driver on the head. Return its output, or its complaint if it is to fail."""
        process = self.start(1, *argv, stderr=subprocess.PIPE)
        out, err = process.communicate()
        assert process.returncode == status, out + err
        return err if status else out

    def qsbx(self, *args, status=0):
        return self.run(*cli.QSBX, *args, status=status)

    def start_ray(self, number):
        head = ["--head", "--port=6379", "--include-dashboard=false", "--num-cpus=0"]
        node = [f"--address={ADDRESS}", "--num-cpus=2", f"--memory={512 << 20}"]
        log = self._folder / f"ray-{number}.log"
        with open(log, "w") as file:
            self.rays[number] = process = self.start(
                number,
                *(sys.executable, "-u", RAY, "start", "--block", "--disable-usage-stats"),
                *(head if number == 1 else node),
                f"--node-ip-address={namespaces.address(number)}",
                f"--object-store-memory={80 << 20}",
                stdout=file,
                stderr=file,
            )
        cli.until(lambda: "block forever" in log.read_text() or process.poll() is not None, 180)
        assert process.poll() is None, log.read_text()

    def join_command(self, number):
        site, token = self.sites[number], self._folder / f"{number}.token"
        token.write_text(site.token)
        flags = ["-H", site.url, "--token-file", token, "--ca-certs", self._folder / "ca.pem"]
        return [*cli.QSBX, *flags, "fleet", "join", ADDRESS]

    def join(self, number):
        self.joins[number] = process = self.start(number, *self.join_command(number))
        assert "is in the fleet" in process.stdout.readline()

    def scenario(self, name):
        return self.start(1, sys.executable, "-u", "-m", "tests.fleet.drivers", name)

    async def power_off(self, number):
        """End a node without a word to anyone, as a power cut would."""
        self.places[1].run(f"ip link set port{number} down")
        for process in (self.joins[number], self.rays[number]):
            kill_tree(process.pid)
        await self.sites[number].server.kill()

    async def power_on(self, number):
        self.places[1].run(f"ip link set port{number} up")
        await self.sites[number].start()
        self.start_ray(number)
        self.join(number)


@contextlib.asynccontextmanager
async def open_cluster(home, *, has_store=False):
    assert RAY.exists(), "`make test-slow` installs Ray"
    folder = home.parent
    async with sites.pair(home, homes.stock(folder / "other"), folder) as (hub, a, b):
        with contextlib.ExitStack() as stack:
            if has_store:
                variables = stores.variables(
                    stack.enter_context(stores.started(hub, folder / "store"))
                )
                way = stack.enter_context(
                    contextlib.closing(stores.Way(hub, namespaces.address(1)))
                )
                stack.enter_context(
                    mock.patch.dict(os.environ, variables, AWS_ENDPOINT_URL=way.url)
                )
            await a.start()
            await b.start()
            cluster = Cluster(stack, folder, hub, a, b)
            cluster.run(RAY, "get-auth-token", "--generate")
            for number in (1, 2, 3):
                cluster.start_ray(number)
            for number in (2, 3):
                cluster.join(number)
            yield cluster
            # With usage statistics off, the head still reports that they are off.
            told = {key for each in cluster.reports for key in each if each[key] is not None}
            assert told <= {"schema_version", "source", "collect_timestamp_ms"}
    await processes.eventually(lambda: not processes.vms_in(folder))
