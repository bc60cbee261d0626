"""Real programs in a guest, against the servers of tests/support/world.py."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import homes, oci, world

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

NODE = """
require("http").get(process.argv[1], (reply) => reply.pipe(process.stdout))
    .on("error", (error) => console.log(error.code))
"""
PYTHON = """
import sys, urllib.request
try:
    print(urllib.request.urlopen(sys.argv[1]).read().decode())
except OSError as error:
    print(repr(error.reason))
"""
GO = """
package main

import ("fmt"; "io"; "net/http"; "os")

func main() {
    reply, err := http.Get(os.Args[1])
    if err != nil {
        fmt.Println(err)
        return
    }
    io.Copy(os.Stdout, reply.Body)
}
"""
# Each one's command, and what it says of an allowed server, a denied name and a closed port.
TOOLS = {
    "curl -sS http://{}:{}/": ("hello", "Could not resolve", "(7)"),
    "python3 fetch.py http://{}:{}/": ("hello", "gaierror(-2", "ConnectionRefusedError"),
    'node -e "$NODE" http://{}:{}/': ("hello", "ENOTFOUND", "ECONNREFUSED"),
    "tools/fetch http://{}:{}/": ("hello", "no such host", "connection refused"),
    "docker run --rm busybox wget -qO- http://{}:{}/": ("hello", "bad address", "refused"),
    "tools/loader --library-path tools tools/pg_isready -t 60 -h {} -p {}": (
        "accepting connections",
        *["no response"] * 2,
    ),
}


def gather_tools(folder):
    """Build the Go program, and take the host's `pg_isready` with all that it loads."""
    folder.mkdir()
    (folder / "fetch.go").write_text(GO)
    env = {**os.environ, "CGO_ENABLED": "0", "GOCACHE": str(homes.CACHE / "go"), "GOPROXY": "off"}
    subprocess.run(["go", "build", "fetch.go"], cwd=folder, env=env, check=True)
    shutil.copy(program := max(Path("/usr/lib/postgresql").glob("*/bin/pg_isready")), folder)
    for library in re.findall(r"(/\S+) \(", subprocess.check_output(["ldd", program], text=True)):
        shutil.copy(library, folder / "loader" if "/ld-" in library else folder)


@pytest.mark.usefixtures("full")
async def test_tools_tell_an_allowed_a_denied_and_a_closed_destination_apart(home, tmp_path):
    gather_tools(tmp_path / "tools")
    rules = ["four.test:80", "four.test:5432", "four.test:1"]
    async with (
        world.host_in_it(home, tmp_path) as (host, _),
        await host.create(image="full", allow=rules, env={"NODE": NODE}) as sb,
    ):
        await sb.files.upload(tmp_path / "tools", "tools")
        await sb.files.write("fetch.py", PYTHON)
        image = oci.docker_archive([oci.busybox_layer()], "busybox:latest")
        await sb.run(["docker", "load"], stdin=image, check=True)
        for command, (allowed, denied, closed) in TOOLS.items():
            port = 5432 if "pg_isready" in command else 80
            for where, expected in {
                ("four.test", port): allowed,
                ("a.test", port): denied,  # It has the same address.
                ("four.test", 1): closed,
                ("four.test", 7001): closed,  # It is open, and no rule allows it.
            }.items():
                result = await sb.run(command.format(*where), merge_stderr=True)
                assert expected in result.stdout, (command, where)
        burst = "for i in $(seq 30); do wget -qO- http://four.test:1/; done"
        result = await sb.run(["docker", "run", "--rm", "busybox", "sh", "-c", burst])
        assert result.stderr.count("refused") == 30
        logged = await host.audit.read(sb.id, denied=True)
    assert {entry.data["rule"] for entry in logged} == {"a.test", "four.test:7001"}
