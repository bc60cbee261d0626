"""`Sandbox.files`, one file at a time."""

import contextlib
import errno
import hashlib
import io
import os
import tracemalloc
from pathlib import PurePosixPath

import pytest
import trio

import qsbx
from qsbx_agent.wire import CHUNK
from tests.support.commands import (
    MiB,
    agent_peak_memory,
    noise,
    output,
    read_all,
    read_until,
    sha256,
)
from tests.support.processes import eventually


async def names(sb, path="."):
    return [entry.name for entry in await sb.files.list(path)]


async def open_in_agent(sb):
    """Return the workdir's files that the agent holds open, nameless ones included."""
    script = "ls -l /proc/$(head -1 /sys/fs/cgroup/qsbx-agent/cgroup.procs)/fd"
    return [row for row in (await output(sb, script, user="root")).split("\n") if "/work" in row]


async def test_contents_of_any_size_come_back_exactly(sb):
    for size in (0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 2 * MiB - 1, 2 * MiB, 2 * MiB + 1):
        data = noise(size, seed=size)
        await sb.files.write("file", data)
        assert sha256(await sb.files.read_bytes("file")) == sha256(data), size
    assert (await output(sb, "sha256sum file")).split()[0] == sha256(data)


@pytest.mark.parametrize("size", [32, 256, 1024])
@pytest.mark.timeout(1500)
@pytest.mark.slow
async def test_a_large_file_moves_in_flat_memory_beside_a_live_terminal(sb, size, request):
    ends = 1 + (request.node.callspec.params["host"] == "remote")  # Both are in this process.
    terminal = await sb.spawn(["cat"], pty=True)
    sent, received, block = hashlib.sha256(), hashlib.sha256(), noise(MiB)

    async def slow_source():
        for number in range(size):
            piece = number.to_bytes(4) + block[4:]
            sent.update(piece)
            yield piece
            if number % 16 == 8:
                await terminal.stdin.send_all(b"%d\n" % number)
                await read_until(terminal.stdout, b"%d\r\n%d\r\n" % (number, number))
                await trio.sleep(1)

    before = await agent_peak_memory(sb)
    tracemalloc.start()
    try:
        await sb.files.write("large", slow_source())
        async with sb.files.read_stream("large") as stream:
            assert stream.size == size * MiB
            async for data in stream:
                received.update(data)
        assert tracemalloc.get_traced_memory()[1] < ends * 12 * MiB
    finally:
        tracemalloc.stop()
    assert received.hexdigest() == sent.hexdigest()
    assert await agent_peak_memory(sb) - before < 16 * MiB


async def test_data_comes_from_text_files_and_iterables(sb):
    for source in ("é\r\n", io.BytesIO("é\r\n".encode()), ["é", b"\r\n"], io.StringIO("é\r\n")):
        await sb.files.write(PurePosixPath("a/b/c"), source)
        assert await sb.files.read_text("/workspace/a/b/c") == "é\r\n"
    assert await sb.files.read_text("a/b/c", encoding="latin-1") == "Ã©\r\n"


async def test_ranges(sb):
    data = noise(3 * CHUNK)
    await sb.files.write("file", data)
    for offset in (0, 5, CHUNK, 3 * CHUNK - 1, 3 * CHUNK, 1 << 40):
        for length in (0, 1, CHUNK, CHUNK + 1, None):
            got = await sb.files.read_bytes("file", offset=offset, length=length)
            assert sha256(got) == sha256(data[offset:][:length]), (offset, length)
    assert await sb.files.read_bytes("file", length=3, max_size="3 B") == data[:3]
    with pytest.raises(qsbx.LimitExceeded):
        await sb.files.read_bytes("file", max_size="1 KiB")
    assert await open_in_agent(sb) == []


async def test_a_stream_reads_the_file_that_it_opened_across_a_sleep(sb):
    data = noise(3 * MiB)
    await sb.files.write("file", data)
    async with sb.files.read_stream("file") as stream:
        first = await stream.receive_some(10)
        await sb.files.write("file", "new")
        await sb.sleep()
        assert sha256(first + await read_all(stream)) == sha256(data)
    with pytest.raises(trio.ClosedResourceError):
        await stream.receive_some()


async def test_a_stream_refuses_a_second_reader(sb):
    await sb.files.write("file", bytes(2 * MiB))
    async with sb.files.read_stream("file") as stream:
        await stream.receive_some()
        with pytest.RaisesGroup(trio.BusyResourceError):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(stream.receive_some)
                nursery.start_soon(stream.receive_some)


async def test_a_write_goes_on_across_a_sleep(sb):
    data = noise(4 * MiB)

    async def source():
        yield data[: 2 * MiB]
        await sb.sleep()
        yield data[2 * MiB :]

    await sb.files.write("file", source())
    assert sha256(await sb.files.read_bytes("file")) == sha256(data)


@pytest.mark.parametrize("ending", ["cancelled", "failed"])
async def test_an_unfinished_overwrite_leaves_the_old_contents_and_nothing_else(sb, ending):
    async def source():
        yield bytes(3 * MiB)
        assert len(await open_in_agent(sb)) == 1
        assert await sb.files.read_text("file") == "old"
        if ending == "failed":
            raise ZeroDivisionError
        scope.cancel()
        yield bytes(3 * MiB)

    await sb.files.write("file", "old")
    async with contextlib.aclosing(source()) as pieces:
        with trio.CancelScope() as scope, pytest.raises(ZeroDivisionError):
            await sb.files.write("file", pieces)
    assert scope.cancelled_caught == (ending == "cancelled")
    assert await sb.files.read_text("file") == "old"
    assert await names(sb) == ["file"]

    async def closed():
        return not await open_in_agent(sb)

    await eventually(closed)


async def test_a_replacement_keeps_mode_and_owner_and_goes_through_a_link(sb):
    await sb.run("echo old >file; chmod 751 file; ln -s file link", check=True)
    await sb.files.write("link", "new", user="root")
    assert await output(sb, "stat -c '%U %a' file; readlink link; cat file") == (
        "agent 751\nfile\nnew"
    )
    await sb.files.write("file", "newer", mode=0o600)
    await sb.files.write("fresh", "")
    assert await output(sb, "stat -c '%U %a' file fresh") == "agent 600\nagent 644"


async def test_a_running_program_can_be_replaced(sb):
    await sb.files.copy("/bin/sleep", "program")
    await sb.spawn(["./program", "300"])
    await sb.files.write("program", "echo new")
    assert await output(sb, "./program") == "new"


async def test_a_writable_file_can_be_written_wherever_it_is(sb):
    script = "for f in /etc/shared /tmp/shared; do echo old >$f; chmod 666 $f; done"
    await sb.run(f"{script}; touch a b; mount --bind a b", user="root", check=True)
    for path in ("/etc/shared", "/tmp/shared"):
        await sb.files.write(path, "new")
        assert await output(sb, f"stat -c '%U %a' {path}; cat {path}") == "root 666\nnew"
    await sb.files.write("b", "bound", user="root")
    assert await sb.files.read_text("a") == "bound"
    await sb.files.write("/proc/sys/vm/swappiness", "7", user="root")
    assert await sb.files.read_text("/proc/sys/vm/swappiness") == "7\n"
    assert await output(sb, "ls -A . /tmp /etc | grep -c qsbx || true") == "0"


async def test_a_large_overwrite_in_place_is_not_held_in_memory(sb):
    async def shared_memory():
        return int((await output(sb, ["grep", "^Shmem:", "/proc/meminfo"])).split()[1]) << 10

    async def source():
        before = await shared_memory()
        yield data
        assert await shared_memory() - before < MiB

    data = noise(6 * MiB)
    await sb.files.write("/etc/shared", "old", mode=0o666, user="root")
    await sb.files.write("/etc/shared", source())
    assert sha256(await sb.files.read_bytes("/etc/shared")) == sha256(data)


async def test_operations_have_the_users_permissions(sb):
    files = sb.files
    await files.write("mine", "x", mode=0o400)
    for call, *arguments in [
        (files.read_bytes, "/etc/shadow"),
        (files.write, "/etc/passwd", "x"),
        (files.write, "/etc/new/file", "x"),
        (files.write, "mine", "x"),
        (files.list, "/root"),
        (files.stat, "/root/.profile"),
        (files.mkdir, "/etc/new"),
        (files.remove, "/etc/passwd"),
        (files.move, "/etc/passwd", "here"),
        (files.copy, "/etc/shadow", "here"),
        (files.chmod, "/etc/passwd", 0o777),
        (files.symlink, "x", "/etc/link"),
    ]:
        with pytest.raises(PermissionError):
            await call(*arguments)
    assert "root:" in await files.read_text("/etc/shadow", user="root")


async def test_users_do_not_leak_between_calls_that_overlap(sb):
    async def write(uid):
        await sb.files.write(f"/tmp/{uid}", "x", user=str(uid))
        assert await output(sb, ["id", "-u"], user=str(uid)) == str(uid)

    async with trio.open_nursery() as nursery:
        for uid in range(2000, 2030):
            nursery.start_soon(write, uid)
    assert [(e.name, e.uid) for e in await sb.files.list("/tmp")] == [
        (str(uid), uid) for uid in range(2000, 2030)
    ]


async def test_failures_are_the_built_in_errors_and_name_the_path(sb):
    files = sb.files
    await sb.run("mkdir -p folder/inner; touch file; mkfifo fifo; ln -s loop loop", check=True)
    for code, call, *arguments in [
        (errno.ENOENT, files.read_bytes, "missing"),
        (errno.ENOENT, files.remove, "missing"),
        (errno.ENOENT, files.move, "missing", "there"),
        (errno.ENOENT, files.copy, "missing", "there"),
        (errno.EISDIR, files.read_bytes, "folder"),
        (errno.EISDIR, files.write, "folder", "x"),
        (errno.EISDIR, files.write, "missing/", "x"),
        (errno.ENOTDIR, files.write, "file/inner", "x"),
        (errno.ENOTDIR, files.list, "file"),
        (errno.EEXIST, files.mkdir, "file"),
        (errno.ENOTEMPTY, files.remove, "folder"),
        (errno.EINVAL, files.copy, "folder", "folder/inner/copy"),
        (errno.EINVAL, files.read_bytes, "fifo"),
        (errno.EINVAL, files.write, "fifo", "x"),
        (errno.EINVAL, files.read_bytes, "/dev/zero"),
        (errno.ELOOP, files.read_bytes, "loop"),
        (errno.ELOOP, files.write, "loop", "x"),
        (errno.ENAMETOOLONG, files.write, "x" * 256, "x"),
    ]:
        with pytest.raises(OSError) as failure:
            await call(*arguments)
        assert failure.value.errno == code, (call, arguments)
        assert arguments[0] in failure.value.filename
    assert await names(sb) == ["fifo", "file", "folder", "loop"]


async def test_any_name_that_linux_allows_works(sb):
    odd = ["-rf", " ", "a\nb", "$(x)'\"*\\", "😀", "x" * 255, os.fsdecode(b"\xff\xfe"), "~"]
    for name in odd:
        await sb.files.write(name, os.fsencode(name))
        assert await sb.files.read_bytes(os.fsencode(name)) == os.fsencode(name)
    assert await names(sb) == sorted(odd, key=os.fsencode)
    for name in odd:
        await sb.files.move(name, f"moved/{name}")
        await sb.files.remove(f"moved/{name}")
    assert await names(sb, "moved") == []


async def test_list_and_stat_describe_entries(sb):
    await sb.run("printf abc >file; touch -d @1000 file; ln -s file link; mkdir dir", check=True)
    folder, file, link = await sb.files.list()
    assert file == qsbx.FileInfo(
        name="file", kind="file", size=3, mode=0o644, uid=1000, gid=1000, mtime=1000, target=None
    )
    assert (folder.is_dir, link.kind, link.target) == (True, "symlink", "file")
    assert (await sb.files.stat("link")).size == 3
    assert await sb.files.stat("link", follow_symlinks=False) == link
    assert [await sb.files.exists(p) for p in ("link", "no", "file/no")] == [True, False, False]


async def test_a_long_listing_is_whole(sb):
    await sb.run("mkdir /dev/shm/d; cd /dev/shm/d; touch {1000..2200}", check=True)
    assert await names(sb, "/dev/shm/d") == [str(n) for n in range(1000, 2201)]


async def test_mkdir_chmod_symlink_and_remove(sb):
    await sb.files.mkdir("a/b/", mode=0o770)
    await sb.files.mkdir("a/b")
    with pytest.raises(FileExistsError):
        await sb.files.mkdir("a/b", exist_ok=False)
    with pytest.raises(FileNotFoundError):
        await sb.files.mkdir("x/y", parents=False)
    await sb.files.write("kept/file", "x")
    await sb.files.chmod("kept/file", 0o4711)
    assert await output(sb, "stat -c %a a/b kept/file") == "770\n4711"
    await sb.files.symlink("../kept", "a/link")
    await sb.files.symlink("kept", "top")
    assert await names(sb, "a/link") == ["file"]
    await sb.files.remove("a", recursive=True)
    await sb.files.remove("top/", recursive=True)
    await sb.files.remove("a", missing_ok=True)
    assert await output(sb, "find -mindepth 1") == "./kept\n./kept/file"


async def test_copy_and_move_keep_modes_and_links_even_between_filesystems(sb):
    script = "mkdir -p t/empty; echo x >t/run; chmod 750 t/run t/empty; ln -s run t/link"
    await sb.run(script, check=True)
    describe = "find -printf '%p %y %m %l\n' | sort; cat link"
    expected = await output(sb, describe, cwd="t")
    await sb.files.copy("t", "new/copy")
    await sb.files.move("t", "/dev/shm/new/moved")
    for path in ("new/copy", "/dev/shm/new/moved"):
        assert await output(sb, describe, cwd=path) == expected
    assert await names(sb) == ["new"]


async def test_a_move_between_filesystems_follows_the_rules_of_a_rename(sb):
    script = "mkdir d /dev/shm/d; touch d/a /dev/shm/d/b; echo new >f; echo old >/dev/shm/kept"
    await sb.run(f"{script}; ln -s kept /dev/shm/link", check=True)
    with pytest.raises(OSError, match="not empty"):
        await sb.files.move("d", "/dev/shm/d")
    await sb.files.move("f", "/dev/shm/link")
    assert await output(sb, "ls d; cd /dev/shm; ls d; cat link kept") == "a\nb\nnew\nold"
    await sb.run("touch -d @1000 d/a", check=True)
    await sb.files.move("d", "/dev/shm/moved", user="root")
    assert await names(sb, "/dev/shm") == ["d", "kept", "link", "moved"]
    assert await output(sb, "stat -c '%U %Y' /dev/shm/moved/a") == "agent 1000"


async def test_bad_arguments_are_refused(sb):
    files = sb.files
    for call in [
        lambda: files.write("", "x"),
        lambda: files.write("a\0b", "x"),
        lambda: files.write(3, "x"),
        lambda: files.write("file", None),
        lambda: files.write("file", [1, 2]),
        lambda: files.write("file", "x", mode="644"),
        lambda: files.write("file", "x", user="nobody-at-all"),
        lambda: files.read_bytes("/etc/passwd", offset=-1),
        lambda: files.read_bytes("/etc/passwd", offset=None),
        lambda: files.read_bytes("/etc/passwd", max_size=10),
        lambda: files.chmod(".", 0o10000),
        lambda: files.chmod(".", None),
    ]:
        with pytest.raises(qsbx.InvalidOption):
            await call()
    assert await names(sb) == []


async def test_attributes_are_set_removed_and_kept_through_a_write(sb):
    await sb.files.write("d/a", "")
    await sb.files.symlink("a", "d/link")
    await sb.files.set_attributes("d/a", {"one": "é", "two": "", "absent": None})
    await sb.files.write("d/a", "new")
    assert [x.attributes for x in await sb.files.list("d")] == [{"one": "é", "two": ""}, {}]
    await sb.files.set_attributes("d/link", {"one": None})
    assert (await sb.files.stat("d/link")).attributes == {"two": ""}
    with pytest.raises(PermissionError):
        await sb.files.set_attributes("/etc/passwd", {"a": "1"})
    with pytest.raises(qsbx.InvalidOption, match="4 KiB"):
        await sb.files.set_attributes("d/a", {"a": "x" * 4096})
