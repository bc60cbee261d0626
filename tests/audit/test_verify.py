"""What verification finds, and what it accepts."""

import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from qsbx._audit import folder, lines, verify

from .logs import ID, SMALL, check, created, dialled, places, ran, rows, write

MAIN = "main-000001.jsonl"
histories = st.lists(st.booleans(), min_size=1, max_size=40)


def history(root, lanes):
    """Write a log that verifies, and return its segments."""
    events = (dialled(at=1.0) if guest else ran(n, at=1.0) for n, guest in enumerate(lanes))
    with mock.patch("time.time", lambda: 1.0):  # So that the same draw gives the same bytes.
        write(root, *events, rotation=SMALL)
    assert check(root).problems == ()
    return sorted((root / ID).glob("*.jsonl"))


def assert_detected_for_good(root):
    assert not check(root).ok
    write(root, ran(), dialled())
    assert not check(root).ok


@settings(max_examples=300)
@given(histories, st.data())
def test_any_change_to_one_byte_is_detected(lanes, data):
    with tempfile.TemporaryDirectory() as home:
        file = data.draw(st.sampled_from(history(root := Path(home), lanes)))
        old = file.read_bytes()
        at = data.draw(st.integers(0, len(old) - 1))
        new = old[:at] + data.draw(st.binary(max_size=2)) + old[at + 1 :]
        assume(not new.startswith(old))  # More at the very end is what a crash leaves.
        file.write_bytes(new)
        assert file.name in dict(places(check(root).problems))
        assert_detected_for_good(root)


@settings(max_examples=400)
@given(histories, st.sampled_from(["remove", "move", "copy", "add", "cut", "unlink"]), st.data())
def test_any_change_to_the_lines_or_segments_is_detected(lanes, change, data):
    with tempfile.TemporaryDirectory() as home:
        files = history(root := Path(home), lanes)
        before = {file: rows(file) for file in files}
        after = {file: list(content) for file, content in before.items()}
        source, target = data.draw(st.tuples(*[st.sampled_from(files)] * 2))
        row = data.draw(st.integers(0, len(after[source]) - 1))
        line = b"{}\n" if change == "add" else after[source][row]
        if change in ("remove", "move"):
            del after[source][row]
        if change in ("move", "copy", "add"):
            after[target].insert(data.draw(st.integers(0, len(after[target]))), line)
        if change == "cut":
            del after[source][row:]
        assume(after != before or change == "unlink")
        for file, content in after.items():
            file.write_bytes(b"".join(content))
        if change == "unlink":
            source.unlink()
        assert_detected_for_good(root)


def test_every_byte_of_the_head_counts(root):
    write(root, created(), dialled())
    whole = (root / ID / "head").read_bytes()
    for at in range(len(whole)):
        (root / ID / "head").write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert places(check(root).problems) == [("head", 0)]


def test_an_edit_is_reported_once_with_its_file_and_line(root):
    write(root, ran("one"), ran("two"), ran("three"))
    file = root / ID / MAIN
    file.write_bytes(file.read_bytes().replace(b"two", b"owt"))
    (problem,) = check(root).problems
    assert (problem.file, problem.line) == (f"audit/{ID}/{MAIN}", 2)


def test_rotation_is_a_note_and_deleting_the_oldest_segment_is_a_problem(root):
    oldest, *_ = history(root, [False] * 30)
    assert oldest.name != MAIN
    assert places(check(root).notes) == [(oldest.name, 0)]
    oldest.unlink()
    assert places(check(root).problems) == [(oldest.name, 0)]


def test_emptying_the_oldest_segment_is_a_problem(root):
    oldest, *_ = history(root, [False] * 30)
    oldest.write_bytes(b"")
    assert places(check(root).problems) == [(oldest.name, 1)]


def test_a_missing_head_is_not_forgotten_when_writing_goes_on(root):
    write(root, ran())
    (root / ID / "head").unlink()
    assert_detected_for_good(root)


def test_a_lane_cannot_be_removed_by_mending_the_head(root):
    write(root, ran(), dialled(), ran())
    head = folder.parse_head((root / ID / "head").read_bytes())
    (root / ID / "head").write_bytes(head.moved("guest", folder.Tip()).to_bytes())
    (root / ID / "guest-000001.jsonl").unlink()
    assert places(check(root).problems) == [(MAIN, 2)]


def test_a_torn_line_cannot_be_tidied_away(root):
    write(root, ran())
    with open(root / ID / MAIN, "ab") as file:
        file.write(b'{"v":1,')
    write(root, ran())
    first, _, *rest = rows(root / ID / MAIN)
    (root / ID / MAIN).write_bytes(b"".join([first, *rest]))
    assert places(check(root).problems) == [(MAIN, 2)]


def test_another_sandboxs_log_does_not_pass_for_this_one(root):
    write(root, ran(id="other"))
    (root / "other").rename(root / ID)
    assert "another chain" in check(root).problems[0].message


def test_a_rewritten_log_is_caught_only_by_a_head_from_elsewhere(root):
    write(root, ran("ls"), ran("steal"))
    witnessed = check(root).head
    assert check(root, witnessed).ok
    shutil.rmtree(root)
    write(root, ran("ls"))
    assert check(root).ok
    assert "no entry 2" in check(root, witnessed).problems[0].message
    write(root, ran("true"))
    assert places(check(root, witnessed).problems) == [(MAIN, 2)]


def test_the_newest_head_covers_commands_that_guest_traffic_has_rotated_past(root):
    write(root, ran("steal"), *[dialled()] * 50, rotation=SMALL)
    witnessed, file = check(root).head, root / ID / MAIN
    fields = lines.unseal(file.read_bytes())
    del fields["hash"]
    line, hash = lines.seal({**fields, "data": {}})
    file.write_bytes(line)
    head = folder.parse_head((root / ID / "head").read_bytes())
    (root / ID / "head").write_bytes(head.moved("main", folder.Tip(1, 1, hash)).to_bytes())
    (problem,) = check(root, witnessed).problems
    assert "main lane" in problem.message


@pytest.mark.parametrize("rubbish", [b"\n", b"\xff\x00\n", b"[]\n"])
def test_rubbish_gives_a_bounded_report(root, rubbish):
    write(root, ran())
    (root / ID / MAIN).write_bytes(rubbish * 1000)
    assert len(check(root).problems) == verify.MAX_FINDINGS
