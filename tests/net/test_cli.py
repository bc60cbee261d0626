import json
import os
import shlex

import pytest

import qsbx as library
from qsbx.cli.run import Denials
from tests.support.cli import qsbx


@pytest.mark.slow
def test_run_ends_with_the_flags_that_would_admit_what_was_denied(home, web):
    command = f"curl -sf a.test:{web.port} a.test:{web.port}; getent ahostsv4 b.test >/dev/null"
    pins = (
        "--add-host",
        "a.test=127.0.0.1",
        "--add-host",
        "b.test:127.0.0.1",
        "--allow",
        "a.test:1",
    )
    denied = qsbx("run", *pins, command)
    assert denied.stderr.decode().splitlines()[-3:] == [
        f"qsbx: denied a.test:{web.port}: a.test is allowed, but not on port {web.port}",
        "qsbx: denied b.test: no rule allows b.test",
        f"qsbx: if you trust them, add: --allow a.test:{web.port} --allow b.test",
    ]
    flags = shlex.split(denied.stderr.decode().rpartition("add:")[2])
    allowed = qsbx("run", *pins, *flags, command)
    assert (allowed.stdout, b"denied" in allowed.stderr) == (b"hellohello", False)


def test_run_takes_a_rules_file_a_secret_and_an_authority(home, tmp_path, authority, secure):
    (tmp_path / "rules").write_bytes(b"# ours\r\nA.TEST\r\n")
    (tmp_path / "ca.pem").write_text(authority.pem)
    done = qsbx(
        *("run", "--allow-file", tmp_path / "rules", "--ca-cert", tmp_path / "ca.pem"),
        *("--add-host", "a.test=127.0.0.1", "--secret", "KEY@a.test"),
        f'curl -sS -H "X-Key: $KEY" https://a.test:{secure.port}/',
        env={**os.environ, "KEY": "the real key"},
    )
    assert (done.stdout, secure.requests[0].headers["X-Key"]) == (b"hello", "the real key")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--allow", "a.test/path"), b"has a path"),
        (("--allow-file", "/no/such/file"), b"cannot read /no/such/file"),
        (("--secret", "KEY=hunter2@a.test"), b"never give the value"),
    ],
)
def test_a_bad_flag_is_one_clear_error(home, flags, cause):
    done = qsbx("run", *flags, "true")
    assert done.returncode == 125 and cause in done.stderr and b"hunter2" not in done.stderr


def test_the_list_of_denials_is_bounded():
    denials = Denials()
    for number in range(1000):
        denials.note(library.Lookup(name=f"n{number}.test", allowed=False, reason="no"))
    assert len(lines := denials.lines()) == 21 and "more was denied" in lines[-1]


@pytest.mark.slow
def test_bench_reports_connect_latency_and_download_speed(home):
    done = qsbx("bench", "--json", "-n", 2, "--transfer-mib", 4, "connect", "download")
    rows = {row["name"]: row["unit"] for row in json.loads(done.stdout)["results"]}
    assert (rows["lookup + connect + reply"], rows["4 MiB download"]) == ("ms", "MiB/s")
