"""Inspect's own checks of a sandbox provider."""

import asyncio

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from qsbx.integrations.inspect_ai import QsbxSandboxEnvironment as Provider


@pytest.fixture(scope="module")
def sandbox_env(shared_home):
    asyncio.run(Provider.task_init("self_check", None))
    try:
        environments = asyncio.run(Provider.sample_init("self_check", None, {}))
        yield environments["default"]
        asyncio.run(Provider.sample_cleanup("self_check", None, environments, False))
    finally:
        asyncio.run(Provider.task_cleanup("self_check", None, True))
