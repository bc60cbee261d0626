"""What a pass does to two folders, also while they change."""

import os
import random
import shutil
import subprocess
from unittest import mock

import pytest

from qsbx._api.syncing.folders import LocalFolder
from qsbx_agent import scanning, syncing
from tests.support.folders import Tokens, describe, fill, random_change, texts
from tests.support.processes import eventually


def copy_of(pair, path):
    (copy,) = (each.copy for each in pair.conflicts.all() if each.path == path)
    return copy


@pytest.mark.parametrize("seed", range(25))
async def test_changes_between_any_two_steps_of_a_pass_lose_nothing(
    ours, theirs, paired, tmp_path, monkeypatch, seed
):
    chance, tokens, numbers = random.Random(seed), Tokens(), iter(range(10_000))
    pair, is_racing = await paired(), True

    def change():
        script = ["sh", "-c", random_change(chance, f"t{next(numbers)}"), "sh", tmp_path]
        done = subprocess.run(script, cwd=chance.choice([ours, theirs]), capture_output=True)
        tokens.note(done.stdout.decode())

    def racing(step):
        async def after_a_change(*args):
            if is_racing and chance.random() < 0.15:
                change()
            return await step(*args)

        return after_a_change

    for name in ("scan", "digests", "read", "swap"):
        monkeypatch.setattr(LocalFolder, name, racing(getattr(LocalFolder, name)))
    for _ in range(8):
        for _ in range(chance.randint(1, 5)):
            change()
        await pair.merge()
        assert not tokens.lost_from(ours, theirs)
    is_racing = False
    await pair.merge()
    assert describe(ours) == describe(theirs)
    assert not tokens.lost_from(ours) and tokens.checked


async def test_both_versions_are_kept_until_the_copy_is_removed(ours, theirs, paired):
    fill(ours, {"a": "old", "b": "old", "c": "old", "same": "old"})
    pair = await paired()
    fill(ours, {"a": "ours", "b": "ours", "same": "new"})
    fill(theirs, {"a": "them", "c": "them", "same": "new"})
    (theirs / "b").unlink()
    (ours / "c").unlink()
    await pair.merge()
    kept = {"a": "ours", copy_of(pair, "a"): "them", "b": "ours", "c": "them", "same": "new"}
    assert texts(ours) == texts(theirs) == kept
    assert set(pair.reasons()) == {"a", "b", "c"}
    (ours / copy_of(pair, "a")).unlink()
    fill(ours, {"b": "again"})
    await pair.merge()
    assert set(pair.reasons()) == {"c"}


async def test_without_write_back_the_guests_changes_stay_there(ours, theirs, paired):
    before = texts(fill(ours, {"edited": "old", "deleted": "old", "later": "old"}))
    pair = await paired(write_back=False)
    fill(theirs, {"edited": "them", "later": "them", "build/out": "them"})
    (theirs / "deleted").unlink()
    await pair.merge()
    assert texts(ours) == before and pair.reasons() == {}
    fill(ours, {"later": "ours"})
    pair.ledger.doubt(marks_too=True)  # As at a reboot.
    await pair.merge()
    assert texts(theirs) == {
        "edited": "them",
        "deleted": "old",
        "build/out": "them",
        "later": "ours",
        copy_of(pair, "later"): "them",
    }


async def test_an_earlier_state_of_the_guest_changes_nothing_at_home(
    ours, theirs, paired, tmp_path
):
    fill(ours, {"edited": "1", "theirs": "1", "gone/x": "1", "emptied": "1"})
    pair = await paired()
    shutil.copytree(theirs, tmp_path / "checkpoint")
    fill(ours, {"edited": "2", "new/x": "2"})
    fill(theirs, {"theirs": "2", "made": "2"})
    shutil.rmtree(ours / "gone")
    await pair.merge()
    before = describe(ours)
    subprocess.run("rm -r *; cp -r ../checkpoint/* .; : >emptied", shell=True, cwd=theirs)
    pair.ledger.doubt(marks_too=False)
    await pair.merge()
    assert describe(ours) == describe(theirs) == before | {copy_of(pair, "emptied"): ""}


async def test_a_folder_with_ignored_files_stays_only_where_they_are(ours, theirs, paired):
    fill(ours, {".gitignore": "*.pyc", "pkg/a.py": ""})
    pair = await paired()
    fill(theirs, {"pkg/a.pyc": ""})
    shutil.rmtree(ours / "pkg")
    for _ in range(2):
        await pair.merge()
        assert set(describe(ours)) == {".gitignore"}
        assert set(texts(theirs)) == {".gitignore", "pkg/a.pyc"}


async def test_what_is_written_to_an_open_file_after_it_was_replaced_is_kept(ours, theirs, paired):
    fill(ours, {"log": "1"})
    pair = await paired()
    with open(ours / "log", "a") as file:
        fill(theirs, {"log": "them"})
        await pair.merge()
        file.write("2")
    await pair.merge()
    assert texts(ours) == texts(theirs) == {"log": "them", copy_of(pair, "log"): "12"}


@pytest.mark.parametrize("has_flags", [True, False])
async def test_large_files_links_modes_and_times_travel_both_ways(
    ours, theirs, paired, monkeypatch, has_flags
):
    if not has_flags:  # As on NFS.
        monkeypatch.setattr(syncing, "_rename_with", lambda *_: False)
    fill(ours, {"large": "x" * (3 << 20), "private": "1", "touched": "1"})
    (ours / "private").chmod(0o640)
    (ours / "outward").symlink_to("/etc/passwd")
    os.mkfifo(ours / "fifo")
    pair = await paired()
    assert texts(theirs) == texts(ours) and not (theirs / "fifo").exists()
    fill(theirs, {"large": "y" * (3 << 20), "private": "2", "new": ""})
    for name in ("private", "new"):
        (theirs / name).chmod(0o6777)
    os.utime(ours / "touched", (5, 5))
    await pair.merge()
    assert texts(ours) == texts(theirs) and texts(ours)["large"][0] == "y"
    modes = [(ours / name).stat().st_mode & 0o7777 for name in ("private", "new")]
    assert (modes, (theirs / "touched").stat().st_mtime) == ([0o750, 0o755], 5)


async def test_polling_asks_the_guest_only_once_about_what_cannot_be_copied(ours, theirs, paired):
    os.mkfifo(theirs / "a")
    fill(ours, {"a": "1", "d/b": "1"})
    await eventually(lambda: scanning.now() > (ours / "d/b").stat().st_ctime_ns)
    pair = await paired()
    await pair.merger.merge(pair.theirs, {b"": False})
    with mock.patch.object(pair.theirs, "scan", wraps=pair.theirs.scan) as scan:
        await pair.merger.merge(pair.theirs, {b"": False})
    assert [wanted for call in scan.call_args_list for wanted in call.args[0]] == []
