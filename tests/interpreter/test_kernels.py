"""Real kernels, in the image `data`."""

import json

import pytest
import trio

import qsbx
from tests.docs import blocks
from tests.docs.test_running import execute
from tests.support import homes, serving
from tests.support.guests import is_in
from tests.support.processes import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200), pytest.mark.usefixtures("data")]


@pytest.fixture
async def sb(host):
    return await host.create(image="data")


async def test_python_gives_values_output_errors_tables_and_charts(host, sb):
    async with sb.interpreter() as py:
        result = await py.run("import sys\nx = 6\nprint('é')\nprint(1, file=sys.stderr)\nx * 7")
        assert (result.text, result.stdout, result.stderr, result.ok) == ("42", "é\n", "1\n", True)
        assert (await py.run("")).text is None
        error = (await py.run("def f(): return 1 / 0\nf()")).error
        assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
        assert "return 1 / 0" in error.traceback and "\x1b" not in error.traceback
        assert (await py.run("input()")).error.name == "StdinNotImplementedError"
        assert (await py.run("!echo shell")).stdout.strip() == "shell"
        (table,) = (await py.run("import pandas as pd\n(t := pd.DataFrame({'a': [x]}))")).results
        assert "<td>6</td>" in table.html and table.png is None
        chart = await py.run("t.plot();")
        assert chart.results[0].png.startswith(b"\x89PNG") and chart.stderr == ""
        shown = await py.run("from IPython.display import JSON\nJSON({'a': [1]})")
        assert shown.results[0].json == {"a": [1]}

        large = await py.run(f"print(len('{'y' * (1 << 20)}') * 'abc')")
        assert large.stdout == "abc" * (1 << 20) + "\n" and not large.truncated
        cut = await py.run("print('a' * 100 + 'b' * 100, end='')", max_output="4B")
        assert (cut.stdout, cut.truncated) == ("aabb", True)
        huge = await py.run("display({'text/plain': 'a' * (40 << 20)}, raw=True); x")
        assert (huge.text, huge.truncated) == ("6", True)
        with pytest.raises(qsbx.KernelDied, match="closed its sockets"):
            await py.run("import os; os.execvp('sleep', ['sleep', 'infinity'])")
    logged = [entry.data for entry in await host.audit.read(sb.id) if entry.type == "Requested"]
    assert {"code": "t.plot();"} in [each["details"] for each in logged]


CELLS = {
    "python": {
        "set": "x = 41",
        "busy": "print('begun', flush=True)\nwhile True: pass",
        "waiting": "import asyncio; print('begun', flush=True); await asyncio.sleep(1000)",
        "dying": "import os, time; print('last', flush=True); time.sleep(1); os._exit(3)",
    },
    "javascript": {
        "set": "let x = 41",
        "busy": "console.log('begun'); while (true) {}",
        "waiting": "console.log('begun'); await new Promise(() => {})",
        "dying": "console.log('last'); process.exit(3)",
    },
}


@pytest.mark.parametrize("language", CELLS)
async def test_state_outlasts_all_but_the_kernels_death(sb, language):
    cells = CELLS[language]

    async def has_state(interpreter):
        return (await interpreter.run("x + 1")).text == "42"

    async with sb.interpreter(language) as first:
        await first.run(cells["set"])
        for kind in ("busy", "waiting"):
            result = await first.run(cells[kind], timeout=5)
            assert (result.timed_out, result.stdout, result.ok) == (True, "begun\n", False)
            assert await has_state(first)
        with trio.CancelScope() as scope:
            await first.run(cells["busy"], on_stdout=lambda _: scope.cancel())
        assert await has_state(first)
        result = await first.run(cells["busy"], on_stdout=lambda _: first.interrupt())
        assert result.error and not result.timed_out

        await sb.update(idle=2)
        await eventually(is_in(sb, "asleep"))
        await sb.update(idle=None)
        checkpoint, (fork,) = await sb.checkpoint(), await sb.fork()
        async with fork, fork.interpreter(language) as copy:
            assert await has_state(copy)
            await copy.run("x = 0")
        assert await has_state(first)

        with pytest.raises(qsbx.KernelDied, match="status 3") as caught:
            await first.run(cells["dying"])
        assert (caught.value.exit.exit_code, caught.value.result.stdout) == (3, "last\n")
        assert not await has_state(first)
        await sb.restore(checkpoint)
        with pytest.raises(qsbx.StaleHandle, match="state was lost"):
            await first.run("x")
        assert await has_state(first)
        await first.kill()
        assert all(each.exit for each in await sb.processes())


async def test_javascript_awaits_requires_displays_and_fails_plainly(sb):
    async with sb.interpreter("js", "mine", env={"A": "b"}, cwd="/tmp") as js:
        for _ in range(2):
            result = await js.run("const a = await Promise.resolve({ n: 1n }); a")
            assert result.text == "{ n: 1n }"
        assert (
            await js.run("[process.env.A, require('path').resolve()]")
        ).text == "[ 'b', '/tmp' ]"
        result = await js.run("display({'image/png': Buffer.from('ab'), 'text/html': '<b>'}); null")
        assert (result.results[0].png, result.results[0].html, result.text) == (
            b"ab",
            "<b>",
            "null",
        )
        for code, name in (
            ("missing", "ReferenceError"),
            ("(", "SyntaxError"),
            ("throw 1", "Error"),
        ):
            assert (await js.run(code)).error.name == name
        late = "Promise.reject(new Error('late')); await new Promise((r) => setTimeout(r, 100))"
        assert "late" in (await js.run(late)).stderr
        with pytest.raises(qsbx.AlreadyExists, match="runs javascript"):
            async with sb.interpreter("python", "mine"):
                pass
        deaf = "await 1; while (true) {}"
        with pytest.raises(qsbx.KernelDied, match="after an interrupt"):
            await js.run(deaf, timeout=1)


async def test_imports_and_types_are_taken_and_their_names_last(sb):
    await sb.files.write("m.mjs", "export default 1; export const two = await 2")
    async with sb.interpreter("ts") as ts:
        first = """import one, { two as b } from "./m.mjs"\nimport * as path from "path"
        interface N { n: number }; export const c: N = { n: one + b }"""
        for _ in range(2):
            assert (await ts.run(first)).ok
        assert (await ts.run("path.join('a', `${c.n as number}`)")).text == "'a/3'"
        for code in ("import { no } from './m.mjs'", "let x: = 1"):
            assert (await ts.run(code)).error.name == "SyntaxError"
        assert "absent" in (await ts.run("import 'absent'")).error.value


async def test_bash_keeps_its_state_through_a_failure_and_an_interrupt(sb):
    async with sb.interpreter("bash") as bash:
        result = await bash.run("cd /tmp; x=1; cat; printf 'a\\0'; echo b >/dev/stderr; (exit 3)")
        assert (result.stdout, result.stderr, result.error.value) == ("a\0", "b\n", "3")
        assert (await bash.run("(")).error.name == "ExitStatus"
        for endless in ("f() { sleep 600; }; f; x=2", "while :; do :; done"):
            assert (await bash.run(endless, timeout=1)).timed_out
        assert (await bash.run("seq 100000")).stdout.split() == [*map(str, range(1, 100001))]
        result = await bash.run("echo $x $PWD")
        assert (result.stdout, result.number, result.ok) == ("1 /tmp\n", 6, True)
        with pytest.raises(qsbx.KernelDied):
            await bash.run("exit 1")


_JUPYTERS_CLIENT = """
import json
from jupyter_client.manager import start_new_kernel
manager, client = start_new_kernel(kernel_name="javascript", startup_timeout=200)
outputs = []
client.execute_interactive("6 * 7", output_hook=lambda message: outputs.append(message["content"]))
manager.shutdown_kernel()
print(json.dumps(outputs))
"""


async def test_jupyters_own_client_can_use_the_javascript_kernel(sb):
    outputs = json.loads((await sb.run(["python3", "-c", _JUPYTERS_CLIENT], check=True)).stdout)
    assert {"text/plain": "42"} in [each.get("data") for each in outputs]


async def test_a_cell_goes_on_through_a_move_to_another_host(home):
    other = homes.stock(home.with_name("other"))
    async with (
        serving.remote_host(home) as a,
        serving.remote_host(other) as b,
        await a.create(image="data") as sb,
        sb.interpreter("js") as js,
    ):

        async def move(data):
            if data == b"1\n":
                await sb.migrate(b)
                await sb.files.write("moved", "")

        pause = "await new Promise((r) => setTimeout(r, 100))"
        wait = f"while (!require('fs').existsSync('moved')) {pause}"
        result = await js.run(f"console.log(1); {wait}; console.log(2)", on_stdout=move)
        assert result.stdout == "1\n2\n"


async def test_the_manuals_example_gives_a_table_and_a_chart(host):
    (block,) = (each for each in blocks.written_in("python") if each.page == "interpreter.md")
    await execute(block.text, block.page, names := {"host": host})
    assert "<td>5</td>" in names["html"] and names["png"].startswith(b"\x89PNG")
