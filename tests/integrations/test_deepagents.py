"""What LangChain's suite does not cover."""

import asyncio

import pytest

import qsbx.aio
from qsbx.integrations.deepagents import QsbxSandbox


async def test_a_handle_of_either_kind_serves_both_kinds_of_call(any_host):
    blocking = any_host.create()
    for sandbox in (blocking, qsbx.aio.Sandbox(blocking)):
        backend = QsbxSandbox(sandbox)
        assert backend.id == blocking.id
        assert (await backend.awrite("/workspace/a/b", "text\n")).error is None
        assert backend.execute("cat a/b >&2").output == "text\n"
    assert backend.edit("/workspace/a/b", "text", "new").occurrences == 1
    paths = ["/workspace/a/b", "/workspace/a/b/c", "/dev/zero"]
    good, under_a_file, device = await backend.adownload_files(paths)
    assert (good.content, under_a_file.error) == (b"new\n", "invalid_path")
    assert "not a regular file" in device.error
    assert "permission_denied" in backend.write("/etc/passwd", "").error


async def test_commands_end_when_they_should_and_say_why(embedded):
    with embedded.create() as sandbox:
        backend = QsbxSandbox(sandbox, timeout=0.5)
        late = backend.execute("sleep 1000")
        assert late.exit_code == 124 and "timed out" in late.output
        assert backend.execute("sleep 1", timeout=0).exit_code == 0
        assert "NUL" in backend.execute("echo \0").output
        long = backend.execute("head -c 17M /dev/zero", timeout=0)
        assert long.truncated and f"{1 << 20} bytes are left out" in long.output

        running = asyncio.create_task(backend.aexecute("touch began; exec sleep 999", timeout=0))
        await backend.aexecute("until [ -e began ]; do sleep 0.1; done", timeout=60)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        assert sandbox.run("pgrep -x sleep").exit_code == 1


def test_glob_and_write_follow_the_protocol_where_the_suite_does_not(embedded):
    with embedded.create() as sandbox:
        backend = QsbxSandbox(sandbox)
        sandbox.run("mkdir folder; touch a1 a2 a33 .hidden", check=True)
        for pattern, names in (
            ("*", "a1 a2 a33"),
            ("a?", "a1 a2"),
            ("a[2]", "a2"),
            (".*", ".hidden"),
        ):
            found = sorted(match["path"] for match in backend.glob(pattern, "/workspace").matches)
            assert found == [f"/workspace/{name}" for name in names.split()]
        assert backend.write("/workspace/a1", "replaced").error is None
        assert sandbox.files.read_text("a1") == "replaced"
