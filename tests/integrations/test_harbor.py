"""Harbor's own command, on the example tasks. It has no route out, since it reports its use."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import trio

import qsbx
from tests.images.conftest import cached_full, full, own_images  # noqa: F401
from tests.support import homes, oci

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600), pytest.mark.usefixtures("full")]

TASKS = Path(__file__).parents[2] / "examples/harbor"
HARBOR = Path(sys.prefix, "harbor/bin/harbor")


async def add_base(home):
    users = oci.tar(oci.entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\n"))
    archive = oci.docker_archive([oci.tools_layer(), users], "task-base")
    async with qsbx.open_host(home) as host:
        await host.images.import_(io.BytesIO(archive))


def rewards(agent, jobs):
    argv = [HARBOR, "run", "--path", TASKS, "--agent", agent]
    argv += ["--jobs-dir", jobs, "--job-name", agent]
    argv += ["--env", "qsbx.integrations.harbor:Qsbx", "--n-concurrent", "2", "--yes"]
    quiet = {"HOME": str(jobs), "HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    alone = ["bwrap", "--dev-bind", "/", "/", "--unshare-net"]
    subprocess.run([*alone, *argv], env={**os.environ, **quiet}, check=True)
    trials = [json.loads(path.read_text()) for path in jobs.glob(f"{agent}/*/result.json")]
    assert [trial["exception_info"] for trial in trials] == [None] * 3
    return {trial["task_name"]: trial["verifier_result"]["rewards"]["reward"] for trial in trials}


def test_the_oracle_scores_1_and_the_agent_that_does_nothing_0(home, tmp_path):
    trio.run(add_base, home)
    assert rewards("oracle", tmp_path) == {"sum": 1, "web": 1, "services": 1}
    assert rewards("nop", tmp_path) == {"sum": 0, "web": 0, "services": 0}
    assert homes.leftovers(home) == []
