"""`Files.upload` and `Files.download`."""

import os
import stat

import pytest
import trio

import qsbx
from qsbx._api import listing
from tests.support.commands import MiB, noise, output, sha256


def describe(root):
    """Return each entry's mode and its contents or target, with no link followed."""
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (os.path.join(folder, name) for name in folders + files):
            mode, value = os.lstat(path).st_mode, None
            if stat.S_ISLNK(mode):
                value = os.readlink(path)
            elif stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    value = sha256(file.read())
            found[os.path.relpath(path, root)] = (stat.filemode(mode), value)
    return found


@pytest.fixture
def outside(tmp_path):
    """A folder beside the destination, which must not change."""
    (folder := tmp_path / "outside").mkdir()
    (folder / "secret").write_text("secret")
    before = describe(folder)
    yield folder
    assert describe(folder) == before


async def test_a_tree_makes_the_round_trip_with_progress(sb, tmp_path):
    (tree := tmp_path / "tree").mkdir()
    (tree / "empty").mkdir(0o750)
    (tree / ".git/deep").mkdir(parents=True)
    (tree / ".git/deep/large").write_bytes(noise(3 * MiB))
    for name in (".hidden", "a\nb", os.fsdecode(b"\xff"), *map(str, range(20))):
        (tree / name).write_bytes(b"x")
    (tree / "link").symlink_to(".git")
    (tree / "dangling").symlink_to("/no/where")
    total, up, down = qsbx.Transfer(files=26, bytes=3 * MiB + 23), [], []

    async def note(progress):
        await trio.lowlevel.checkpoint()
        down.append(progress)

    assert await sb.files.upload(tree, "in/tree", on_progress=up.append) == total
    assert await sb.files.download("in/tree", tmp_path / "out/tree", on_progress=note) == total
    assert describe(tmp_path / "out/tree") == describe(tree)
    for seen in (up, down):
        assert seen[-1] == total
        assert [each.bytes for each in seen] == sorted(each.bytes for each in seen)
        assert any(MiB < each.bytes < 3 * MiB for each in seen)


async def test_uploads_belong_to_the_user_and_keep_their_modes(sb, tmp_path):
    for name, mode in (("key", 0o600), ("script", 0o755)):
        (tmp_path / name).write_text("echo ran")
        (tmp_path / name).chmod(mode)
    await sb.files.upload(tmp_path / "key", "new/keys/key")
    await sb.files.upload(tmp_path / "script", "new/bin/")
    listed = await output(sb, "stat -c '%U:%G %a' new new/keys new/keys/key new/bin/script")
    assert listed.split("\n") == [f"agent:agent {mode}" for mode in (755, 755, 600, 755)]
    assert await output(sb, "new/bin/script") == "ran"


async def test_a_read_only_tree_can_be_uploaded_twice(sb, tmp_path):
    (objects := tmp_path / "objects").mkdir()
    (objects / "blob").write_text("x")
    (objects / "blob").chmod(0o444)
    objects.chmod(0o555)
    for _ in range(2):
        await sb.files.upload(tmp_path, "repo")
        assert await output(sb, "stat -c %a repo/objects repo/objects/blob") == "555\n444"


async def test_an_upload_replaces_a_link_inside_the_tree(sb, tmp_path):
    (tmp_path / "name").write_text("new")
    await sb.run("echo kept >other; ln -s other name", check=True)
    await sb.files.upload(tmp_path, ".")
    assert await output(sb, "cat other name") == "kept\nnew"


async def test_links_are_downloaded_as_links_twice_over(sb, tmp_path, outside):
    links = {
        "relative": "file",
        "dangling": "nothing",
        "loop": "loop",
        "self": ".",
        "absolute": str(outside),
        "up": "../outside/secret",
    }
    await sb.files.write("tree/file", "x")
    for name, target in links.items():
        await sb.files.symlink(target, f"tree/{name}")
    for _ in range(2):
        assert (await sb.files.download("tree", tmp_path / "out")).files == 7
        assert {name: os.readlink(tmp_path / "out" / name) for name in links} == links
        assert len(describe(tmp_path / "out")) == 7


async def test_a_second_download_never_writes_through_the_firsts_links(sb, tmp_path, outside):
    await sb.run(f"mkdir t; ln -s {outside} t/folder; ln -s {outside}/secret t/file", check=True)
    await sb.files.download("t", out := tmp_path / "out")
    await sb.run("rm t/*; mkdir t/folder; echo new | tee t/file t/folder/secret", check=True)
    with pytest.raises(qsbx.InvalidOption, match="is a link"):
        await sb.files.download("t/folder", out / "folder")
    await sb.files.download("t", out)
    assert (out / "file").read_text() == (out / "folder/secret").read_text() == "new\n"


async def test_special_files_are_reported_as_skipped(sb, tmp_path):
    await sb.run("mkdir -p t/empty t/in; touch t/.dot; mkfifo t/in/fifo", check=True)
    assert (await sb.files.download("t", tmp_path)).skipped == ("in/fifo",)
    assert sorted(describe(tmp_path)) == [".dot", "empty", "in"]
    with pytest.raises(OSError, match="FIFO"):
        await sb.files.download("t/in/fifo", tmp_path / "fifo")
    os.mkfifo(tmp_path / "pipe")
    assert (await sb.files.upload(tmp_path, "back")).skipped == ("pipe",)
    with pytest.raises(qsbx.InvalidOption):
        await sb.files.upload(tmp_path / "pipe", "pipe")


async def test_an_unreadable_file_fails_the_download(sb, tmp_path):
    await sb.run("mkdir t; touch t/locked; chmod 0 t/locked", check=True)
    with pytest.raises(PermissionError, match="locked"):
        await sb.files.download("t", tmp_path)


async def test_a_download_drops_dangerous_mode_bits(sb, tmp_path):
    await sb.files.write("program", "x", mode=0o6777)
    await sb.files.download("program", f"{tmp_path}/")
    assert stat.S_IMODE((tmp_path / "program").stat().st_mode) == 0o755


async def test_a_download_stops_at_its_limits(sb, tmp_path):
    script = "truncate -s 1T sparse; mkdir many; for i in {1..9}; do truncate -s 1M many/$i; done"
    await sb.run(f"{script}; mkdir -p deep/{'d/' * 200}", check=True)
    with pytest.raises(qsbx.LimitExceeded):
        await sb.files.download("sparse", tmp_path / "sparse")
    with pytest.raises(qsbx.LimitExceeded):  # It claims to be empty.
        await sb.files.download("/proc/kallsyms", tmp_path / "symbols", max_size="1 KiB")
    assert describe(tmp_path) == {}
    with pytest.raises(qsbx.LimitExceeded):
        await sb.files.download("many", tmp_path / "many", max_size="4 MiB")
    sizes = [path.stat().st_size for path in (tmp_path / "many").iterdir()]
    assert sizes == [MiB] * min(4, len(sizes))
    with pytest.raises(qsbx.LimitExceeded):
        await sb.files.download("deep", tmp_path / "deep")


async def test_a_cancelled_download_leaves_the_old_file_and_nothing_else(sb, tmp_path):
    await sb.run("head -c 50M /dev/zero >file", check=True)
    (tmp_path / "file").write_text("old")
    with trio.CancelScope() as scope:
        await sb.files.download("file", tmp_path / "file", on_progress=lambda _: scope.cancel())
    assert scope.cancelled_caught
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


async def test_local_failures_are_not_oserrors(sb, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(qsbx.InvalidOption, match="missing"):
        await sb.files.upload(tmp_path / "missing", "x")
    with pytest.raises(qsbx.InvalidOption):
        await sb.files.download("/etc/passwd", tmp_path / "file/inner")
    with pytest.raises(qsbx.InvalidOption):
        await sb.files.download("/etc/passwd", tmp_path)
    with pytest.raises(qsbx.InvalidOption):
        await sb.files.download("/etc/passwd", tmp_path / "x", on_progress=3)
    with pytest.raises(FileNotFoundError):
        await sb.files.download("missing", tmp_path / "x")
    assert list(describe(tmp_path)) == ["file"]


async def test_the_limit_on_paths_holds_for_a_download_as_a_whole(sb, tmp_path, monkeypatch):
    await sb.run(
        "mkdir -p tree/{a,b,c} && for d in tree/*; do ln -s $(printf %01000d) $d/link; done"
    )
    monkeypatch.setattr(listing, "MAX_PATH_BYTES", 2500)
    assert len(await sb.files.list("tree/a")) == 1
    with pytest.raises(qsbx.LimitExceeded, match="of paths"):
        await sb.files.download("tree", tmp_path / "tree")
