"""A tree's copy is faithful, moves only what differs, and leaves out or deletes as it is told."""

import itertools
import os
import random

import pytest
import trio

import qsbx
from qsbx._api.trees.guest_side import GuestSide
from tests.support import trees
from tests.support.commands import MiB, noise, output
from tests.support.trees import describe


def make(top, **files):
    for name, text in files.items():
        (path := top / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return top


def names(top):
    return sorted(str(path.relative_to(top)) for path in top.rglob("*") if not path.is_dir())


async def guest_names(sb, top):
    return sorted((await output(sb, f"cd {top}; find . ! -type d -printf '%P\\n'")).split())


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.slow
async def test_random_trees_come_back_the_same_after_every_change(sb, tmp_path, seed):
    chance, (top, back) = random.Random(seed), (tmp_path / "top", tmp_path / "back")
    for number in range(5):
        top.mkdir(exist_ok=True)
        trees.change(top, chance, 25 if number else 80)
        if number:  # The copies have been changed too.
            trees.change(back, chance, 5)
            await sb.run("cd tree; echo stray >stray; chmod -R u+w .; rm -rf a", check=True)
        sent = await sb.files.upload(top, "tree", delete=True)
        fetched = await sb.files.download("tree", back, delete=True)
        assert describe(back) == describe(top)
        assert sent.files == fetched.files > (0 if number else 10)
        still = qsbx.Transfer(files=sent.files, unchanged=sent.files)
        assert await sb.files.upload(top, "tree", delete=True) == still
        assert await sb.files.download("tree", back, delete=True) == still
        assert describe(back) == describe(top)
    await sb.files.download("tree", tmp_path / "fresh")
    assert describe(tmp_path / "fresh") == describe(top)


async def test_a_stale_output_is_still_stale_in_the_guest(sb, tmp_path):
    make(tmp_path, **{"a.in": "new", "z.out": "stale"})
    os.utime(tmp_path / "z.out", ns=(1, 1_000_000_000_123_456_789))
    await sb.files.upload(tmp_path, "t")
    await sb.files.upload(tmp_path / "z.out", "alone")
    times = await output(sb, "[ t/a.in -nt t/z.out ] && stat -c %.9Y alone")
    assert times == "1000000000.123456789"


async def test_only_what_changed_travels_and_the_rest_is_not_even_read(sb, tmp_path, monkeypatch):
    top = make(tmp_path / "top", **{f"{n % 3}/{n}": f"{n:03}" for n in range(280)})
    both = [lambda: sb.files.upload(top, "t"), lambda: sb.files.download("t", tmp_path / "back")]
    for copy in both:
        assert await copy() == qsbx.Transfer(files=280, bytes=280 * 3)
    for copy in both:  # Files that were written within a tick of the clock are read once more.
        assert await copy() == qsbx.Transfer(files=280, unchanged=280)
    digested, inspect = [], GuestSide.inspect

    async def noting(self, paths, *, digests):
        digested.extend(paths if digests else [])
        return await inspect(self, paths, digests=digests)

    monkeypatch.setattr(GuestSide, "inspect", noting)
    (top / "1/1").write_text("more")
    await sb.sleep()
    for copy in both:
        assert await copy() == qsbx.Transfer(files=280, bytes=4, unchanged=279)
    assert digested == []


async def test_a_file_of_the_same_size_and_time_is_not_taken_for_the_same(sb, tmp_path):
    for version in ("one", "two"):
        os.utime(make(tmp_path / version, file=version) / "file", (5, 5))
    for version in ("one", "two", "one"):
        await sb.files.upload(tmp_path / version, "t")
        await sb.files.upload(tmp_path / version / "file", "single")
        assert await output(sb, "cat t/file single") == 2 * version
        await sb.files.download("t", tmp_path / "back")
        assert (tmp_path / "back/file").read_text() == version
    await sb.run("printf six >t/file; touch -d @5 t/file", check=True)
    assert (await sb.files.download("t", tmp_path / "back")).bytes == 3
    assert (await sb.files.upload(tmp_path / "one", "t")).bytes == 3
    assert (await sb.files.upload(tmp_path / "one/file", "single")).bytes == 0


async def test_holes_do_not_travel(sb, tmp_path):
    with open(make(tmp_path / "top", sparse="start") / "sparse", "r+b") as file:
        file.seek(4 << 30)
        file.write(b"middle")
        file.truncate(8 << 30)
    assert (await sb.files.upload(tmp_path / "top", "t")).bytes < MiB
    assert (await sb.files.download("t", tmp_path / "back")).bytes < MiB
    info = (back := tmp_path / "back/sparse").stat()
    assert (info.st_size, info.st_blocks * 512 < MiB) == (8 << 30, True)
    with open(back, "rb") as file:
        assert (file.read(5), file.seek(4 << 30), file.read(7)) == (b"start", 4 << 30, b"middle\0")


async def test_what_is_excluded_is_neither_copied_nor_deleted(sb, tmp_path):
    files = ["main.py", "a.log", "keep.log", ".git/config", "sub/.git/x", "build/x", "sub/build/x"]
    files.append("new\nline/a.log")
    top, back = make(tmp_path / "top", **dict.fromkeys(files, "ours")), tmp_path / "back"
    options = {"exclude": [".git", "*.log", "!keep.log", "/build/"], "delete": True}
    await sb.run("mkdir -p t/.git t/old/in; touch t/{.git/theirs,old/in/b.log,old/x,y}", check=True)
    assert (await sb.files.upload(top, "t", **options)).deleted == 2
    copied = ["keep.log", "main.py", "sub/build/x"]
    assert await guest_names(sb, "t") == sorted([*copied, ".git/theirs", "old/in/b.log"])

    make(back, **{".git/hooks/mine": "", "gone/file": "", "c.log": ""})
    assert (await sb.files.download("t", back, **options)).deleted == 2
    assert names(back) == sorted([*copied, ".git/hooks/mine", "c.log"])


async def test_a_file_that_was_left_out_is_not_taken_for_compared(sb, tmp_path):
    os.utime(make(tmp_path, **{"sub/conf": "new"}) / "sub/conf", (5, 5))
    await sb.run("mkdir -p t/sub; printf old >t/sub/conf; touch -d @5 t/sub/conf", check=True)
    make(tmp_path, **{"sub/other": ""})
    await sb.files.upload(tmp_path, "t", exclude=["sub/conf"])
    await sb.files.upload(tmp_path / "sub", "t/sub", exclude=["sub/conf"])
    assert await sb.files.read_text("t/sub/conf") == "new"


async def test_a_folder_that_is_swapped_during_a_download_is_not_taken_for_copied(sb, tmp_path):
    script = "for n in one two; do mkdir $n; printf $n >$n/file; touch -d @5 $n/file; done"
    await sb.run(script, check=True)

    async def swap(progress):
        if progress.files:
            await sb.run("mv one old; mv two one", check=True)

    await sb.files.download("one", tmp_path, on_progress=swap)
    await sb.files.download("one", tmp_path)
    assert (tmp_path / "file").read_text() == "two"


async def test_read_only_folders_that_stay_get_their_modes_back(sb, tmp_path):
    await sb.run("mkdir -p t/old t/name; touch t/old/a.log; chmod 555 t/old t", check=True)
    with pytest.raises(IsADirectoryError):
        await sb.files.upload(make(tmp_path, name=""), "t")
    await sb.files.upload(tmp_path, "t", exclude=["*.log"], delete=True)
    assert await output(sb, "stat -c %a t t/old") == "555\n555"


async def test_a_file_of_patterns_works_however_it_was_saved(sb, tmp_path):
    make(tmp_path, a="", b="", c="")
    await sb.files.upload(tmp_path, "t", exclude="\ufeffa\r\n\r\n# c\r\nb\r\n")
    assert await guest_names(sb, "t") == ["c"]


async def test_nothing_is_deleted_unless_asked_or_by_a_copy_that_fails(sb, tmp_path):
    make(tmp_path, **{"mine": "", "name/inside": ""})
    await sb.run("mkdir t; touch t/name", check=True)
    with pytest.raises(qsbx.InvalidOption, match="name"):
        await sb.files.download("t", tmp_path)
    await sb.run("mv t/name t/locked; chmod 0 t/locked", check=True)
    with pytest.raises(PermissionError):
        await sb.files.download("t", tmp_path, delete=True)
    with pytest.raises(FileNotFoundError):
        await sb.files.download("missing", tmp_path, delete=True)
    for bad in ({"delete": "no"}, {"exclude": [3]}, {"exclude": None}, {"exclude": ["x"] * 5000}):
        with pytest.raises(qsbx.InvalidOption, match=next(iter(bad))):
            await sb.files.download("t", tmp_path, **bad)
    assert names(tmp_path) == ["mine", "name/inside"]


async def test_a_destination_that_exists_keeps_its_mode_and_its_links_to_folders(sb, tmp_path):
    make(tmp_path / "overlay", **{"bin/tool": "x"}).chmod(0o700)
    (tmp_path / "overlay/bin").chmod(0o700)
    await sb.files.upload(tmp_path / "overlay", "/", user="root")
    found = await output(sb, "stat -c %a / /usr/bin; readlink /bin; cat /usr/bin/tool")
    assert found.split() == ["755", "755", "usr/bin", "x"]


async def test_a_folder_of_many_pages_is_listed_whole(sb, tmp_path):
    script = "mkdir t; cd t; seq -f %0250g 2500 | xargs touch; touch -d 2400-01-01 late"
    await sb.run(script, check=True)
    assert (await sb.files.download("t", tmp_path)).files == len(os.listdir(tmp_path)) == 2501


@pytest.mark.parametrize("cut_at", [1, 3, 6])
async def test_an_interrupted_copy_leaves_each_file_old_or_new(sb, tmp_path, cut_at):
    versions = {}
    for version in ("old", "new"):
        top = make(tmp_path / version, **{f"{n % 2}/{n}": version * n for n in range(1, 20)})
        (top / "large").write_bytes(noise(8 * MiB, version))
        versions[version] = describe(top)

    async def cut(copy, *paths):
        counts = itertools.count()
        with trio.CancelScope() as scope:
            await copy(*paths, on_progress=lambda _: next(counts) < cut_at or scope.cancel())
        assert scope.cancelled_caught

    await sb.files.upload(tmp_path / "old", "t")
    await cut(sb.files.upload, tmp_path / "new", "t")
    await sb.files.download("t", tmp_path / "uploaded")
    await sb.files.upload(tmp_path / "new", "t")
    await cut(sb.files.download, "t", tmp_path / "old")
    for mixed in (describe(tmp_path / "uploaded"), describe(tmp_path / "old")):
        assert mixed.keys() == versions["old"].keys()
        assert all(
            mixed[name][3] in [each[name][3] for each in versions.values()] for name in mixed
        )


@pytest.mark.slow
async def test_a_copy_goes_on_through_sleeps_checkpoints_and_forks(sb, tmp_path):
    top = make(tmp_path / "top", **{f"{n % 9}/{n}": str(n) for n in range(300)})
    (top / "large").write_bytes(noise(24 * MiB))
    wanted, asked = trio.open_memory_channel(1000)

    async def fork():
        await (await sb.fork())[0].destroy()

    async def disturb():
        for step in 2 * [sb.sleep, sb.checkpoint, fork]:
            await asked.receive()
            await step()

    seen = set()

    def note(progress):
        if (mark := (direction, progress.bytes // (8 * MiB))) not in seen:
            seen.add(mark)
            wanted.send_nowait(None)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(disturb)
        direction = "in"
        await sb.files.upload(top, "t", on_progress=note)
        direction = "out"
        await sb.files.download("t", tmp_path / "back", on_progress=note)
    assert describe(tmp_path / "back") == describe(top)
