"""`qsbx mcp` as a process, through the SDK's own client."""

import asyncio
import base64
import contextlib
import json
import re
import signal
import subprocess
import sys

import pytest
from mcp import Client, StdioServerParameters

import qsbx
from qsbx.integrations._mcp import files
from qsbx.integrations._mcp.session import MAX_OUTPUT
from tests.support import cli


class Tools:
    def __init__(self, client):
        self.client = client

    async def __call__(self, tool, /, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert not result.is_error, result.content[0].text
        return result.content[0].text

    async def refused(self, tool, /, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error
        return result.content[0].text


@contextlib.asynccontextmanager
async def serving(env, *flags, **options):
    args = ["-m", "qsbx", "mcp", *flags]
    server = StdioServerParameters(command=sys.executable, args=args, env=env)
    async with Client(server, **options) as client:
        yield Tools(client)


@pytest.fixture
def env(shared_home):
    yield {"QSBX_HOME": str(shared_home)}
    assert list(shared_home.glob("sandboxes/*")) == []


async def test_checkpoints_and_forks_stay_within_the_operators_limits(variables, embedded):
    flags = ("--max-sandboxes=2", "--max-checkpoints=2", "--allow=files.test:443", "-e", "A=b")
    async with serving(variables, *flags) as call:
        assert await call("run", command="echo $A | tee f") == "b\n[exited with status 0]"
        await call("start_process", name="job", command="sleep 1000")
        await call("checkpoint", name="first")
        await call("checkpoint", name="first")
        assert len(embedded.checkpoints.list()) == 1
        await call("run", command="rm f")
        await call("rollback", checkpoint="first")
        assert await call("read_file", path="f") == "1\tb\n"

        both = await asyncio.gather(*(call.client.call_tool("fork", {}) for _ in range(2)))
        assert sorted(result.is_error for result in both) == [False, True]
        assert "job: running" in await call("list_processes", sandbox="fork-1")
        await call("write_file", path="f", content="fixed", sandbox="fork-1")
        assert await call("read_file", path="f") == "1\tb\n"
        await call("checkpoint", name="fix", sandbox="fork-1")
        assert "at most 2" in await call.refused("checkpoint", name="third")
        await call("rollback", checkpoint="fix")
        await call("destroy_fork", sandbox="fork-1")
        assert await call("read_file", path="f") == "1\tfixed\n"
        assert "not a fork" in await call.refused("destroy_fork", sandbox="main")
        assert "are: first" in await call.refused("rollback", checkpoint="fix")
        assert (await call("status")).endswith("first\nallowed destinations: files.test:443")
    await asyncio.to_thread(
        cli.until, lambda: not embedded.list() and not embedded.checkpoints.list()
    )


@pytest.mark.timeout(1200)
@pytest.mark.usefixtures("data")
async def test_code_keeps_its_state_and_images_come_as_images(home):
    async with serving({"QSBX_HOME": str(home)}, "--image", "data") as call:
        assert await call("run_code", code="x = 6") == "[no output]"
        assert await call("run_code", code="print('a'); x * 7") == "a\n42"
        assert await call("run_code", code="[1, 2].length", language="javascript") == "2"
        assert "NameError" in await call.refused("run_code", code="y")
        assert "timed out" in await call.refused("run_code", code="while True: pass", timeout=1)
        assert len(await call("run_code", code="print('a' * 99999); 'b' * 99999")) < MAX_OUTPUT
        draw = "from PIL import Image; i = Image.new('RGB', (x, x)); i.save('i.png'); i"
        for tool, arguments in (("run_code", {"code": draw}), ("read_file", {"path": "i.png"})):
            _, image = (await call.client.call_tool(tool, arguments)).content
            assert (image.mime_type, base64.b64decode(image.data)[:4]) == ("image/png", b"\x89PNG")
        assert "state is lost" in await call.refused("run_code", code="import os; os._exit(1)")
        assert "NameError" in await call.refused("run_code", code="x")


async def test_commands_and_processes_give_output_sized_for_a_model(env):
    async with serving(env) as call:
        text = await call("run", command="seq 100000; exit 3")
        assert text.startswith("1\n2\n") and text.endswith("100000\n[exited with status 3]")
        assert f"[truncated: {588895 - MAX_OUTPUT} bytes are left out here]" in text
        assert "timed out" in await call("run", command="sleep 1000", timeout=0.5)
        assert "--image data" in await call.refused("run_code", code="1")
        assert (await call("run", command="cat >&2", stdin="[1]")).startswith("[1]\n")

        await call("start_process", name="cat", command="cat")
        assert await call("read_process", name="cat") == "[running; next offset 0]"
        sent, got, offset = "€" * 12000, "", 0
        await call("write_process", name="cat", text=sent, close=True)
        for more in (True, True, False):
            page = await call("read_process", name="cat", offset=offset, wait=60)
            text, note = page.split("\n")
            assert ("truncated" in note) == more and "exited with status 0" in note
            got, offset = got + text, int(re.search(r"offset (\d+)", note)[1])
        assert got == sent
        assert "closed" in await call.refused("write_process", name="cat", text="x")

        await call("start_process", name="job", command="sleep 1000")
        await call("stop_process", name="job", signal="term")
        assert "signal 15" in await call("read_process", name="job", wait=60)
        await call("start_process", name="job", command="sleep 1000")
        await call("stop_process", name="job")
        assert (await call("list_processes")).startswith("job: was killed by signal 9")

        running = asyncio.create_task(call("run", command="touch began; exec sleep 999"))
        await call("run", command="until [ -e began ]; do sleep 0.1; done")
        running.cancel()
        gone = await call("run", command="while pgrep -x sleep; do :; done >/dev/null")
        assert gone == "[exited with status 0]"


async def test_tools_reach_only_the_sessions_own_guest(env, embedded, tmp_path):
    (tmp_path / "mine").write_text("the host's")
    with embedded.create(name="other") as other:
        other.sleep()
        async with serving(env, "--max-sandboxes=1", mode="legacy") as call:
            tools = (await call.client.list_tools()).tools
            assert "fork" not in {tool.name for tool in tools}
            parameters = {name for tool in tools for name in tool.input_schema["properties"]}
            assert not parameters & qsbx.SandboxOptions.__annotations__.keys() - {
                "name",
                "checkpoint",
            }
            assert "no tool" in await call.refused("fork")
            assert "allow: Unexpected" in await call.refused("run", command="true", allow="*")
            assert "timeout: " in await call.refused("run", command="true", timeout=1e6)
            for key in (other.name, other.id):
                assert "no sandbox" in await call.refused("run", command="true", sandbox=key)
            assert "No such file" in await call.refused("read_file", path=str(tmp_path / "mine"))
            assert "binary" in await call.refused("read_file", path="/bin/true")
            assert "Permission denied" in await call.refused("write_file", path="/x", content="")

            await call("write_file", path="a/b", content="\ufeffone\r\ntwo\r\nthree\r\n")
            await asyncio.gather(
                call("edit_file", path="a/b", old_text="one\ntwo", new_text="1\n2"),
                call("edit_file", path="a/b", old_text="three", new_text="3\n4"),
            )
            text = await call("run", command="cat a/b")
            assert text.startswith("\ufeff1\r\n2\r\n3\r\n4\r\n")

            await call.client.call_tool(
                "run", {"command": "echo o | sudo tee /proc/sysrq-trigger; sleep 99"}
            )
            await asyncio.to_thread(cli.until, lambda: embedded.list(state="stopped"))
            assert "`reboot`" in await call.refused("run", command="true")
            await call("reboot")
            assert await call("read_file", path="a/b", start_line=4) == "4\t4\n"


def test_a_signal_ends_it_while_stdin_is_open(env, shared_home):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*cli.QSBX, "mcp"], **pipes) as server:
        server.stdin.write(b'\r\n{"jsonrpc": "2.0", "id": 1, "method": "ping"}\r\n')
        server.stdin.flush()
        assert json.loads(server.stdout.readline())["id"] == 1
        cli.until(lambda: list(shared_home.glob("sandboxes/*")))
        server.send_signal(signal.SIGTERM)
        assert server.wait(60) == 0


@pytest.mark.parametrize(
    ("flag", "cause"), [("--memory=1M", b"memory cannot be"), ("--max-sandboxes=0", b"at least 1")]
)
def test_a_bad_flag_ends_it_before_any_call(env, flag, cause):
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*cli.QSBX, "mcp", flag], **pipes) as server:
        said = server.stderr.read()
        assert cause in said and b"Traceback" not in said
        assert server.wait() == 1


def test_pages_add_up_to_the_file():
    lines = [f"é{'x' * (n % 90)}" for n in range(3000)]
    data, start, got = "\r\n".join(lines).encode(), 1, []
    while True:
        page = files.page(data, start, 2000)
        assert len(page.encode()) < MAX_OUTPUT + 100
        got += re.findall(r"(?m)^\d+\t(.*)", page)
        if not (more := re.search(r"next start_line (\d+)", page)):
            break
        start = int(more[1])
    assert got == lines
    assert "this line has 2 more bytes" in files.page(b"x" * MAX_OUTPUT, 1, 1)


@pytest.mark.parametrize(
    ("data", "old", "cause"),
    [(b"a a", b"a", "more than once"), (b"aaa", b"aa", "more than once"), (b"a", b"b", "not in")],
)
def test_an_edit_that_is_not_exact_is_refused(data, old, cause):
    with pytest.raises(qsbx.Error, match=cause):
        files.replace(data, old, b"x", every=False)


def test_an_edit_keeps_bytes_that_are_not_text():
    assert files.replace(b"\xff a\r\nb a\n", b"a", b"c", every=True) == (b"\xff c\r\nb c\n", 2)


async def test_a_tilde_is_the_users_home(env):
    async with serving(env) as call:
        await call("write_file", path="~/notes.txt", content="old")
        await call("edit_file", path="~/notes.txt", old_text="old", new_text="new")
        listed = await call("run", command="ls -A; cat /home/agent/notes.txt")
        assert listed == "new\n[exited with status 0]"
        assert await call("read_file", path="~/notes.txt") == "1\tnew\n"
        assert (await call("run", command="pwd", cwd="~")).startswith("/home/agent\n")
        await call("start_process", name="job", command="pwd", cwd="~/")
        assert (await call("read_process", name="job", wait=60)).startswith("/home/agent\n")
