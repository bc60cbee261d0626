"""Inspect's own checks of a sandbox provider."""

import asyncio

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from qsbx.integrations.inspect_ai import QsbxSandboxEnvironment as Provider


def _untime_adduser(environment):
    """The checks set up a user within 10 s, which an emulated guest on a busy host may miss."""
    timed = environment.exec

    async def exec(cmd, *args, timeout=None, **options):
        limit = None if cmd[:1] == ["adduser"] else timeout
        return await timed(cmd, *args, timeout=limit, **options)

    environment.exec = exec


@pytest.fixture(scope="module")
def sandbox_env(shared_home):
    asyncio.run(Provider.task_init("self_check", None))
    try:
        environments = asyncio.run(Provider.sample_init("self_check", None, {}))
        _untime_adduser(environments["default"])
        yield environments["default"]
        asyncio.run(Provider.sample_cleanup("self_check", None, environments, False))
    finally:
        asyncio.run(Provider.task_cleanup("self_check", None, True))
