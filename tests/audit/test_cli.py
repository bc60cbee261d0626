"""`qsbx audit`."""

import json
import signal
import subprocess
import sys

import pytest

from qsbx.cli import main

from .logs import ID, check, created, dialled, ran, stored, write


@pytest.fixture
def audit(root, capsys):
    """Run the command on a small log, and return its status, stdout and stderr."""
    write(root, created("web"), ran("ls -l"), dialled(), dialled(host="evil.test", allowed=False))
    return lambda *args: (main(["--home", str(root.parent), "audit", *args]), *capsys.readouterr())


def test_each_entry_is_one_line(audit):
    status, out, _ = audit("web")
    assert status == 0
    assert [line.split(" ", 2)[2] for line in out.splitlines()] == [
        "web StateChanged state=creating name=web",
        'web Requested principal=me operation=run spec="ls -l"',
        "web Dialled host=example.test allowed=true",
        "web Dialled host=evil.test allowed=false",
    ]


@pytest.mark.parametrize(
    ("args", "wanted"),
    [
        ([], [0, 1, 2, 3]),
        (["--denied"], [3]),
        (["--type", "run", "--type", "statechanged"], [0, 1]),
        (["--since", "1h", "-n", "2"], [2, 3]),
        (["--since", "2999-01-01T00:00"], []),
    ],
)
def test_json_is_the_stored_lines_that_pass_the_filters(root, audit, args, wanted):
    out = audit("--json", *args)[1]
    assert list(map(json.loads, out.splitlines())) == [stored(root)[n] for n in wanted]


@pytest.mark.parametrize("args", [[], ["--json"]])
def test_guest_text_stays_text(root, audit, args):
    write(root, dialled(host='\x1b[2J\x9b\x7f\u202e\u2028\udc80\r\n" allowed=true', allowed=False))
    out = audit("-n", "1", *args)[1]
    assert out.removesuffix("\n").isprintable()
    assert r"\u001b[2J" in out
    assert r"\" allowed=true" in out


def test_verify_passes_and_shows_the_head(root, audit):
    head = check(root).head
    assert audit("--verify") == (0, f"{ID} (web): ok, entries: 4, head: {head}\n", "")
    assert audit("web", "--verify", "--head", head)[0] == 0
    assert audit("web", "--verify", "--head", "4:" + "0" * 64)[0] == 1


def test_verify_fails_and_names_the_file_and_line(root, audit):
    file = root / ID / "guest-000001.jsonl"
    file.write_bytes(file.read_bytes().replace(b"evil", b"good"))
    status, out, _ = audit("web", "--verify")
    assert status == 1
    assert f"problem: audit/{ID}/guest-000001.jsonl:2: this line was changed" in out
    status, out, _ = audit("--verify", "--json")
    (report,) = json.loads(out)
    assert (status, report["ok"], report["problems"][0]["line"]) == (1, False, 2)


@pytest.mark.parametrize(
    "args",
    ["nobody", "--verify nobody", "--verify -f", "--verify --head x", "--head x", "--since soon"],
)
def test_a_mistake_gets_one_error_with_a_hint(audit, args):
    status, out, err = audit(*args.split())
    assert (status, out) == (2, "")
    assert [line.partition(":")[0] for line in err.splitlines()] == ["qsbx", "hint"]


def test_follow_shows_new_entries_until_interrupted(root):
    write(root, ran("first"))
    command = [sys.executable, "-m", "qsbx", "--home", root.parent, "audit", "--follow"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert "first" in process.stdout.readline()
            write(root, ran("second"))
            assert "second" in process.stdout.readline()
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 130
