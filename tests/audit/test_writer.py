"""What is written, and what happens when it cannot be."""

import errno
import fcntl
import hashlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

import qsbx
from qsbx._audit import fields, folder, lines, writer
from qsbx._audit.writer import GUEST_BURST, GUEST_PER_SECOND, Writer

from .logs import ID, SMALL, Odd, check, created, dialled, places, ran, rows, stored, write

MAIN = "main-000001.jsonl"


@pytest.fixture
def disk(monkeypatch):
    """Set `disk.full`, and a write that grows a file puts in ten bytes and then fails."""
    real = os.pwrite

    def pwrite(fd, data, offset):
        if pwrite.full and offset + len(data) > os.fstat(fd).st_size:
            real(fd, data[:10], offset)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(fd, data, offset)

    pwrite.full = False
    monkeypatch.setattr(os, "pwrite", pwrite)
    return pwrite


def test_the_format_can_be_checked_without_qsbx(root):
    write(root, ran("ls", at=5.0), dialled(), ran())
    first, second, third = stored(root)
    line = rows(root / ID / MAIN)[0]
    assert first == {
        "v": 1,
        "chain": ID,
        "seq": 1,
        "at": 5.0,
        "type": "Requested",
        "data": {"principal": "me", "operation": "run", "details": {"spec": "ls"}},
        "prev_main": "0" * 64,
        "prev_guest": "0" * 64,
        "hash": hashlib.sha256(line[: line.rindex(b',"hash":')]).hexdigest(),
    }
    assert (second["prev_main"], second["prev_guest"]) == (first["hash"], "0" * 64)
    assert (third["prev_guest"], third["prev_main"]) == (second["hash"], first["hash"])


def test_progress_and_lost_events_are_not_recorded(root):
    write(root, qsbx.Progress(task="build", step="1"), qsbx.EventsLost(count=1))
    assert not root.exists()


@pytest.mark.parametrize("sandbox", [None, "../outside", ""])
def test_an_event_of_no_sandbox_goes_to_the_owners_chain(root, sandbox):
    write(root, ran(id=sandbox))
    assert os.listdir(root.parent) == ["audit"]
    assert os.listdir(root) == ["host-owner"]


def test_the_log_is_private_whatever_the_umask(root):
    before = os.umask(0)
    try:
        write(root, ran(), dialled())
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o77 for path in (root, *root.rglob("*"))] == [0] * 5


def test_no_descriptor_is_held_between_entries(root):
    log, before = Writer(root, "owner"), set(os.listdir("/proc/self/fd"))
    for number in range(20):
        log.record(ran(id=f"sandbox{number}"))
    assert set(os.listdir("/proc/self/fd")) <= before


def test_a_later_owner_continues_the_chain_and_keeps_the_name(root):
    write(root, created("web"), dialled())
    write(root, ran())
    report = check(root)
    assert (report.ok, report.notes, report.entries, report.name) == (True, (), 3, "web")


def test_a_chain_that_was_forgotten_is_continued(root, monkeypatch):
    monkeypatch.setattr(writer, "_MAX_REMEMBERED", 1)
    write(root, ran(), ran(id="other"), ran())
    assert check(root).ok
    assert [entry["seq"] for entry in stored(root)] == [1, 2]


def test_processes_that_write_at_once_make_one_chain(root):
    code = (
        "import sys, pathlib; from tests.audit.logs import *; print(flush=True); sys.stdin.read();"
        "write(pathlib.Path(sys.argv[1]), *[ran(), dialled()] * 200)"
    )
    options = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "cwd": Path(__file__).parents[2],
    }
    command = [sys.executable, "-c", code, root]
    with subprocess.Popen(command, **options) as one, subprocess.Popen(command, **options) as two:
        one.stdout.readline(), two.stdout.readline()
        one.stdin.close(), two.stdin.close()
    report = check(root)
    assert (report.problems, report.notes, report.entries) == ((), (), 800)


@pytest.mark.parametrize("kept", [1, 40, -1])
@pytest.mark.parametrize("event", [ran(), dialled()], ids=["same lane", "other lane"])
def test_a_line_torn_by_a_crash_is_kept_and_told_of(root, kept, event):
    write(root, ran(1))
    head = (root / ID / "head").read_bytes()
    write(root, ran(2))
    first, second = rows(root / ID / MAIN)
    (root / ID / MAIN).write_bytes(first + second[:kept])
    (root / ID / "head").write_bytes(head)
    assert (check(root).problems, places(check(root).notes)) == ((), [(MAIN, 2)])
    write(root, event)
    assert (check(root).problems, places(check(root).notes)) == ((), [(MAIN, 2)])
    assert rows(root / ID / MAIN)[1] == second[:kept] + b" [torn]\n"
    assert [e["type"] for e in stored(root)] == ["Requested", "LogTorn", type(event).__name__]


class Crash(BaseException):
    pass


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_a_crash_at_any_write_leaves_a_chain_that_verifies(tmp_path, monkeypatch, share):
    real, events = os.pwrite, [ran(), dialled()] * 12

    def pwrite(fd, data, offset):
        nonlocal left
        if (left := left - 1) != -1:
            return real(fd, data, offset)
        is_head = os.readlink(f"/proc/self/fd/{fd}").endswith("head")  # One sector: all or nothing.
        real(fd, data[: len(data) * int(share) if is_head else int(len(data) * share)], offset)
        raise Crash

    monkeypatch.setattr(os, "pwrite", pwrite)
    for crash_at in range(2 * len(events)):
        root, left = tmp_path / str(crash_at), crash_at
        with pytest.raises(Crash):
            write(root, *events, rotation=SMALL)
        assert check(root).problems == (), crash_at
        for event in events:
            write(root, event, rotation=SMALL)
            assert check(root).problems == (), crash_at


def test_entries_lost_to_a_full_disk_are_counted_before_the_next(root, disk, caplog):
    log = Writer(root, "owner")
    log.record(ran(1))
    disk.full = True
    for number in (2, 3, 4):
        log.record(ran(number))
    disk.full = False
    log.record(ran(5))
    _, gap, last = stored(root)
    assert (gap["type"], gap["data"]) == ("Unwritten", {"count": 3, "error": os.strerror(28)})
    assert last["data"]["details"] == {"spec": "5"}
    assert (check(root).problems, places(check(root).notes)) == ((), [(MAIN, 2)])
    assert len(caplog.records) == 1


def test_a_disk_that_fills_at_any_entry_loses_no_count(tmp_path, disk):
    for full_at in range(7):
        log = Writer(root := tmp_path / str(full_at), "owner", rotation=SMALL)

        for number in range(8):
            disk.full = number == full_at
            log.record(ran())
        entries = stored(root)
        assert [e["data"]["count"] for e in entries if e["type"] == "Unwritten"] == [1]
        assert [e["type"] for e in entries].count("Requested") == 7
        assert check(root).problems == ()


def test_closing_with_a_full_disk_warns_of_the_loss(root, disk, caplog):
    disk.full = True
    write(root, ran(), ran())
    assert "lacks 2 entries" in caplog.text


def test_a_stuck_lock_delays_one_entry_only(root, monkeypatch):
    log, naps = Writer(root, "owner"), []
    log.record(ran())
    monkeypatch.setattr(folder, "LOCK_SECONDS", 0.05)
    with open(root / ID / "head") as head:
        fcntl.flock(head, fcntl.LOCK_SH)
        log.record(ran())
        monkeypatch.setattr(time, "sleep", naps.append)
        log.record(ran())
    log.close()
    assert naps == []
    assert stored(root)[-1]["data"]["count"] == 2


def test_a_log_in_a_newer_format_is_left_alone(root, monkeypatch, caplog):
    with monkeypatch.context() as newer:
        newer.setattr(lines, "VERSION", 2)
        write(root, ran())
    before = {path: path.read_bytes() for path in (root / ID).iterdir()}
    write(root, ran())
    assert {path: path.read_bytes() for path in (root / ID).iterdir()} == before
    assert "newer qsbx" in caplog.text
    assert "newer qsbx" in check(root).problems[0].message


def test_a_flood_is_counted_and_hides_neither_denials_nor_commands(root):
    now = 0
    log = Writer(root, "owner", clock=lambda: now)
    for _ in range(GUEST_BURST + 500):
        log.record(dialled())
    log.record(dialled(host="denied.test", allowed=False))
    log.record(ran())
    now += 1
    for _ in range(GUEST_PER_SECOND + 7):
        log.record(dialled())
    log.close()
    entries = stored(root)
    assert len(entries) == GUEST_BURST + 2 + GUEST_PER_SECOND + 1
    assert entries[GUEST_BURST]["data"]["host"] == "denied.test"
    assert entries[-1]["data"] == {"count": 507, "denied": 0, "types": {"Dialled": 507}}
    assert len(rows(root / ID / MAIN)) == 1


async def test_counts_are_written_though_no_event_follows(root, disk, autojump_clock, nursery):
    log = Writer(root, "owner", clock=lambda: 0)
    nursery.start_soon(log.keep_settled)
    for _ in range(GUEST_BURST + 3):
        log.record(dialled(allowed=False))
    disk.full = True
    await trio.sleep(5)
    assert stored(root)[-1]["type"] == "Dialled"
    disk.full = False
    await trio.sleep(2)
    assert stored(root)[-1]["data"] == {"count": 3, "denied": 3, "types": {"Dialled": 3}}


def test_a_guest_cannot_rotate_commands_out(root):
    write(root, ran("rm -rf /"), *[dialled()] * 300, ran("ls"), rotation=SMALL)
    commands = [e["data"]["details"]["spec"] for e in stored(root) if e["type"] == "Requested"]
    assert commands == ["rm -rf /", "ls"]
    assert len(list((root / ID).glob("guest-*"))) == SMALL.segments
    assert check(root).ok


def test_text_that_is_cut_says_how_much_and_gives_a_digest(root):
    write(root, dialled(host="a" * 1000))
    digest = hashlib.sha256(b"a" * 1000).hexdigest()
    assert stored(root)[0]["data"]["host"] == "a" * 256 + f"[744 more; sha256 {digest}]"


def test_a_field_that_cannot_be_dumped_shows_its_type_only(root):
    write(root, Odd(sandbox=ID, value={"secret"}))
    assert stored(root)[0]["data"] == {"value": "[a set]"}


_TEXT = st.builds(lambda text, n: text * n, st.text(st.characters()), st.sampled_from([1, 300]))
_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(min_value=1 << 70)
    | st.floats()
    | _TEXT,
    lambda inner: (
        st.lists(inner).map(lambda items: items * 5)
        | st.dictionaries(_TEXT | st.binary() | st.integers(), inner | st.binary())
    ),
    max_leaves=10,
)


@given(_VALUES, st.sampled_from([fields.GUEST, fields.CALLER]))
def test_any_value_becomes_bounded_printable_json(value, bounds):
    data = fields.of_event(Odd(value=value), bounds)
    text = json.dumps(data, allow_nan=False, separators=(",", ":"))
    assert len(text) <= bounds.total
    assert lines.unseal(lines.seal({"data": data})[0])["data"] == json.loads(text)
