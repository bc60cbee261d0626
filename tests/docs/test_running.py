"""Running the docs' Python blocks. Each is run here, unless NOT_RUN gives a reason.

A block is named by its page and a piece of its text.
"""

import ast
import contextlib
import inspect
import textwrap
import traceback
from pathlib import Path

import pytest
import trio

import qsbx
from tests.support import guests, homes

from . import blocks

BLOCKS = blocks.written_in("python", "py")

_INTERNET = "it reaches for a host on the internet"
_ENDLESS = "it follows a stream that never ends"
_MODEL = "it needs a language model; tests/integrations runs the example that has a stand-in"
_EXCERPT = "it is a sketch of examples/agent_loop.py, which tests/integrations runs"

NOT_RUN = {
    ("README.md", "trio.run(main)"): "tests/cli/test_commands.py runs it",
    ("commands.md", "async for data in p.stderr"): _ENDLESS,
    ("docker.md", "wait_for_port"): "it needs an image of PostgreSQL; tests/images runs the like",
    ("embedding.md", "start_soon(solve"): _EXCERPT,
    ("embedding.md", "model.next_step"): _EXCERPT,
    ("fleet.md", "open_fleet"): "it needs Ray; tests/fleet runs it",
    ("images.md", "pip install"): _INTERNET,
    ("integrations.md", "QsbxWorkspace"): _MODEL,
    ("integrations.md", "QsbxConfig"): _MODEL,
    ("integrations.md", "QsbxSandbox"): _MODEL,
    ("interpreter.md", "sb.interpreter("): "it needs the image data; tests/interpreter runs it",
    ("migration.md", "qsbx.connect("): _INTERNET,
    ("network.md", "bridges="): "it needs a bridge on the host",
    ("network.md", "curl https://"): _INTERNET,
    ("network.md", "proxy="): _INTERNET,
    ("images.md", "user_data="): "it needs the full image and Debian's packages",
    ("sandboxes.md", "host.events()"): _ENDLESS,
    ("secrets.md", "qsbx.Secret("): _INTERNET,
    ("server-protocol.md", "run_once"): "tests/server/test_protocol.py runs it",
    ("server.md", "qsbx.connect("): _INTERNET,
}

# What is run before a block and after it, with its names and in its folder.
AROUND = {
    ("commands.md", "unittest"): (
        "await sb.files.mkdir('project')",
        "assert r.stdout == '2\\n'",
    ),
    ("commands.md", "sb.shell("): (
        """
        await sb.run("mkdir -p project/tests", check=True)
        await sb.files.write("project/.venv/bin/activate", "pytest() { pwd; }")
        """,
        "assert r.stdout.endswith('/project/tests\\n')",
    ),
    ("embedding.md", "max_output="): (
        "command = 'echo out; echo err >&2'",
        "assert result.stdout == 'out\\nerr\\n'",
    ),
    ("embedding.md", "sb.restore("): (
        "command = 'touch made; false'",
        "await sb.run('test ! -e made', check=True)",
    ),
    ("embedding.md", "sb.fork("): (
        """
        fixes, tried = "abc", set()

        async def attempt(fork, fix):
            tried.add((await fork.run(["echo", fix])).stdout.strip())
        """,
        "assert tried == set(fixes)",
    ),
    ("files.md", "files.upload("): (
        """
        Path("project/dist").mkdir(parents=True)
        Path("project/dist/app").write_text("built")
        """,
        "assert (text, Path('dist/app').read_text()) == (\"print('hi')\\n\", 'built')",
    ),
    ("quickstart.md", "sb.restore("): (
        "said = []; print = said.append",
        "assert said == ['safe']",
    ),
    ("audit.md", "audit.read("): (
        "await (await host.create(name='web')).run('true')",
        "assert entry.data['operation'] == 'run'",
    ),
    ("sync.md", "sb.sync("): (
        'Path("project").mkdir()',
        "assert Path('project/answer.txt').read_text() == '42\\n'",
    ),
    ("network.md", "open_connection("): (
        """
        await sb.spawn(["python3", "-m", "http.server", "8000"])
        await sb.run("until curl -s 127.0.0.1:8000; do sleep 0.2; done", timeout=90, check=True)
        """,
        "assert address == '127.0.0.1' and port > 0",
    ),
    ("sandboxes.md", "open_sandbox("): ("", "assert same.id == sb.id"),
    ("sandboxes.md", "host.pool("): ("", "await sb.run('true', check=True)"),
    ("checkpoints.md", "sb.fork("): (
        "",
        """
        assert c.name == "try-3"
        assert {"ready", "copy"} <= {each.name for each in await host.checkpoints.list()}
        """,
    ),
    ("checkpoints.md", "qsbx.Mount("): (
        """
        for name in ("models", "work"):
            await host.volumes.create(name, size="16M")
        """,
        "assert (await shared.info()).volumes[0].read_only",
    ),
    ("server.md", "sandbox=sb.name"): ("", "assert token.sandbox == sb.id"),
    ("server.md", "sb.expose("): ("", "assert await sb.exposures() == []"),
    ("sync-and-asyncio.md", "asyncio.gather("): (
        "",
        "await trio.to_thread.run_sync(asyncio.run, main())",
    ),
    ("sync-and-asyncio.md", "fail_after("): (
        """
        import qsbx.sync

        opening = qsbx.sync.open_sandbox()
        process = opening.__enter__().spawn("echo hi")
        """,
        """
        opening.__exit__(None, None, None)
        assert data == b"hi\\n"
        """,
    ),
}


def entry_for(block, table):
    found = (value for (page, text), value in table.items() if is_named(block, page, text))
    return next(found, None)


def is_named(block, page, text):
    return block.page == page and text in block.text


def takes_a_sandbox(source):
    """Return whether it uses `sb` without having made one."""
    uses = [node for node in ast.walk(ast.parse(source)) if getattr(node, "id", None) == "sb"]
    first = min(uses, key=lambda node: (node.lineno, node.col_offset), default=None)
    return first is not None and isinstance(first.ctx, ast.Load)


async def execute(source, where, names):
    code = compile(source, where, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if code.co_flags & inspect.CO_COROUTINE:
        await eval(code, names)
    else:  # It may block, and the shared host must go on meanwhile.
        await trio.to_thread.run_sync(eval, code, names)


async def run(block, host):
    before, after = map(textwrap.dedent, entry_for(block, AROUND) or ("", ""))
    names = {"qsbx": qsbx, "trio": trio, "Path": Path, "host": host}
    if takes_a_sandbox(block.text):
        names["sb"] = await host.create(**guests.SMALL)
    await execute(before, f"before {block}", names)
    await execute("\n" * block.line + block.text, block.page, names)
    await execute(after, f"after {block}", names)


async def empty(host):
    for info in await host.list():
        await (await host.get(info.id)).destroy()
    for checkpoint in await host.checkpoints.list():
        await host.checkpoints.remove(checkpoint)
    for volume in await host.volumes.list():
        await host.volumes.remove(volume.name)


@pytest.mark.parametrize(("page", "text"), [*NOT_RUN, *AROUND])
def test_each_entry_names_one_block(page, text):
    (block,) = (block for block in BLOCKS if is_named(block, page, text))
    assert None in (entry_for(block, NOT_RUN), entry_for(block, AROUND))


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_the_blocks_run(home, scratch):
    failures = []
    async with qsbx.open_host(home) as host:
        for block in (block for block in BLOCKS if entry_for(block, NOT_RUN) is None):
            (folder := scratch / f"{block.page}-{block.line}").mkdir()
            try:
                with contextlib.chdir(folder), trio.fail_after(300):
                    await run(block, host)
            except Exception:
                failures.append(f"{block}\n{traceback.format_exc()}")
            await empty(host)
    assert not failures, "\n".join(failures)
    assert homes.leftovers(home) == []
