"""E2B's own SDKs against real guests."""

import sys
from pathlib import Path

import pytest

from tests.images.conftest import cached_data, data, own_images  # noqa: F401
from tests.web.test_clients import run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

PROGRAMS = Path(__file__).with_name("programs")
TOOLS = Path(sys.prefix)  # scripts/setup.sh puts them there.


@pytest.fixture
async def switched(server, home):
    """The three variables that move a program to qsbx."""
    command = [sys.executable, "-m", "qsbx", "--home", home, "token", "create", "--tenant", "ann"]
    key = (await run([*command, "--e2b"], home)).split()
    (key,) = [word for word in key if word.startswith("e2b_")]
    return {"E2B_API_KEY": key, "E2B_API_URL": server.http_url, "E2B_SANDBOX_URL": server.http_url}


@pytest.mark.parametrize("program", ["commands", "files", "lifetimes", "asynchronous"])
async def test_the_python_sdk(switched, program):
    await run([TOOLS / "e2b/bin/python", "with_sdk.py", program], PROGRAMS, **switched)


@pytest.mark.usefixtures("data")
async def test_the_code_interpreter(switched):
    await run([TOOLS / "e2b/bin/python", "with_sdk.py", "cells"], PROGRAMS, **switched)


@pytest.mark.usefixtures("data")
async def test_the_javascript_sdks(switched):
    await run([TOOLS / "node/bin/node", "with_sdk.mjs"], PROGRAMS, **switched)


async def test_openais_agents(server, switched):
    await run([TOOLS / "agents/bin/python", "with_agents.py"], PROGRAMS, **switched)
    assert await server.host.list() == []
