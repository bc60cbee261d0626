"""Other people's tools against the API: Schemathesis, curl, and a client made from the schema."""

import os
import sys
from pathlib import Path

import pytest
import trio

from tests.docs import blocks
from tests.support import guests
from tests.web.test_routes import ok

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

MODULES = Path(__file__).parents[2] / "node_modules"
CHECKS = """not_a_server_error status_code_conformance content_type_conformance
    response_schema_conformance ignored_auth"""
# These send nothing until something happens, and never end.
ENDLESS = ("follow_events", "watch_folder")
SETTINGS = """
[parameters]
"path.sandbox" = "box"
"path.process" = "ended"
"""


async def run(argv, cwd, **env):
    options = {"capture_stdout": True, "stderr": -2, "check": False}
    done = await trio.run_process(argv, cwd=cwd, env=os.environ | env, **options)
    assert done.returncode == 0, done.stdout.decode()[-6000:]
    return done.stdout.decode()


def manuals(language):
    return [each.text for each in blocks.written_in(language) if each.page == "http.md"]


@pytest.mark.parametrize("is_real", [True, False], ids=["one-sandbox", "any-name"])
async def test_schemathesis_finds_no_error_and_no_reply_outside_the_schema(
    server, client_of, tmp_path, is_real
):
    """The routes that would end the real sandbox, or wait for long, are left to the other run."""
    limits = {"max_sandboxes": 2, "max_memory": "2G", "max_disk": "30G"}
    async with client_of(tenant="fuzz", **limits) as api:
        left_out = [*ENDLESS]
        if is_real:
            await ok(api.post("/sandboxes", json={"name": "box", **guests.SMALL}))
            await ok(
                api.post("/sandboxes/box/processes", json={"command": "true", "name": "ended"})
            )
            (tmp_path / "schemathesis.toml").write_text(SETTINGS)
            left_out += ["destroy_sandbox", "change_state", "update_sandbox", "wait_for_port"]
        argv = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.http_url}/openapi.json",
        ]
        argv += [
            "-H",
            f"Authorization: Bearer {api.token.secret}",
            "--checks",
            ",".join(CHECKS.split()),
        ]
        argv += ["--seed", "1", "--max-examples", "15", "--request-timeout", "120"]
        argv += [
            "--phases",
            "coverage,fuzzing",
            *(f"--exclude-operation-id={id}" for id in left_out),
        ]
        await run(argv, tmp_path)


async def test_the_manuals_curl_commands_work(server, api, tmp_path):
    (script,) = (text for text in manuals("sh") if "api()" in text)
    script = script.replace("http://127.0.0.1:7080", server.http_url)
    shown = await run(["bash", "-ec", script], tmp_path, QSBX_TOKEN=api.token.secret)
    assert '"stdout":"42\\n"' in shown and '{"stream":"stdout","data":"1\\n' in shown
    assert (await ok(api.get("/sandboxes")))["items"] == []


async def test_the_manuals_typescript_compiles_against_the_schema_and_works(server, api, tmp_path):
    (program,) = manuals("ts")
    (tmp_path / "node_modules").symlink_to(MODULES)
    (tmp_path / "package.json").write_text('{"type": "module"}')
    (tmp_path / "main.ts").write_text(program.replace("http://127.0.0.1:7080", server.http_url))
    (tmp_path / "openapi.json").write_bytes(
        (await api.get(f"{server.http_url}/openapi.json")).content
    )
    generate = "openapi-typescript openapi.json --default-non-nullable=false -o qsbx.d.ts"
    assert any(generate in text for text in manuals("sh"))
    await run([MODULES / ".bin/openapi-typescript", *generate.split()[1:]], tmp_path)
    await run(
        [MODULES / ".bin/tsc", "--strict", "--module", "nodenext", "--skipLibCheck", "main.ts"],
        tmp_path,
    )
    assert await run(["node", "main.js"], tmp_path, QSBX_TOKEN=api.token.secret) == "42\n\n"
