"""An edit in a folder that is kept in step, and a cell in an interpreter."""

import contextlib
import tempfile
from pathlib import Path

import trio

import qsbx

from .. import steps
from ..bench import Bench, Unavailable, require, true

_REST_SECONDS = 0.1
_EDITED = "0/0/file0.py"


async def sync(bench: Bench) -> None:
    """From writing one of --tree-files synced files until a watch in the guest reports it.

    A warm command is sampled in turn, and each follows a rest of 0.1 s.
    """
    sb = await bench.create()
    with tempfile.TemporaryDirectory(prefix="qsbx-bench-", dir="/var/tmp") as folder:
        await trio.to_thread.run_sync(steps.make_tree, Path(folder), bench.settings.tree_files)
        async with contextlib.AsyncExitStack() as stack:
            opening = sb.sync(folder, "tree", write_back=True)
            kept = await bench.timed("first sync", stack.enter_async_context, opening)
            changes = await stack.enter_async_context(sb.files.watch("tree/0/0"))

            async def edit(text: str) -> None:
                Path(folder, _EDITED).write_text(text)
                require((await anext(changes)).kind == "created", "an edit is not one change")

            await true(sb)
            for number in range(3 * bench.settings.samples):
                await trio.sleep(_REST_SECONDS)
                await bench.timed("warm command", true, sb)
                await trio.sleep(_REST_SECONDS)
                await bench.timed("edit", edit, text := f"edit {number}")
                require(await sb.files.read_text(f"tree/{_EDITED}") == text, "an edit is missing")
                await kept.flush()
                await bench.timed("flush, with no change", kept.flush)


async def cell(bench: Bench) -> None:
    """`1 + 1` in the interpreters of `data`, if that is built, in turn with a warm command."""
    if "data" not in [image.name for image in await bench.host.images.list()]:
        raise Unavailable("it needs `qsbx image build data`")
    sb = await bench.create(image="data")

    async def trivial(interpreter: qsbx.Interpreter) -> None:
        require((await interpreter.run("1 + 1")).text == "2", "a cell has the wrong value")

    async with contextlib.AsyncExitStack() as stack:
        opened = {}
        for language in ("Python", "JavaScript"):
            opening = sb.interpreter(language)
            opened[language] = await bench.timed(
                f"start {language}", stack.enter_async_context, opening
            )
            await trivial(opened[language])
        await true(sb)
        for _ in range(3 * bench.settings.samples):
            await bench.timed("warm command", true, sb)
            for language, interpreter in opened.items():
                await bench.timed(f"{language} cell", trivial, interpreter)
