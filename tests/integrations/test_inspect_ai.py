"""Whole evals, with Inspect's mock model."""

import asyncio
import subprocess
import sys

import pytest
from inspect_ai.log import read_eval_log
from inspect_ai.util import OutputLimitExceededError, SandboxUnavailableError

import qsbx.aio
import qsbx.sync
from qsbx.integrations.inspect_ai import QsbxConfig
from qsbx.integrations.inspect_ai import QsbxSandboxEnvironment as Provider
from tests.support import processes

# It does not import qsbx, so the provider can be found only by its entry point.
TASKS = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, text_editor

def scripted(messages, *_):
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm", messages[-1].text)
    elif messages[-1].text == "edit":
        view = {"command": "view", "path": "/workspace/f"}
        output = ModelOutput.for_tool_call("mockllm", "text_editor", view)
    else:
        output = ModelOutput.for_tool_call("mockllm", "bash", {"command": "echo $A $(cat f)"})
    output.usage = ModelUsage()
    return output

def make(*samples):
    return Task(
        dataset=list(samples),
        solver=[use_tools(bash(), text_editor(timeout=200)), generate()],
        scorer=includes(),
        sandbox="qsbx",
        model=get_model("mockllm/model", custom_outputs=scripted),
    )

@task
def shell():
    return make(
        Sample("shell", target="set given", files={"f": "given"}),
        Sample("shell", target="set made", setup="echo made >> f"),
    )

@task
def editor():
    return make(Sample("edit", target="quince", files={"f": "quince"}))
"""


def inspect(folder, *args):
    argv = [sys.executable, "-m", "inspect_ai._cli.main", *args]
    done = subprocess.run(argv, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stderr


def evaluate(folder, task, *flags, tasks=TASKS):
    (folder / "tasks.py").write_text(tasks)
    (folder / "qsbx.toml").write_text('\ufeff[env]\r\nA = "set"\r\n')
    said = inspect(
        folder, "eval", f"tasks.py@{task}", "--display=none", "--log-format=json", *flags
    )
    (log,) = map(read_eval_log, folder.glob("logs/*.json"))
    assert log.status == "success", log.error
    assert [s.scores["includes"].value for s in log.samples] == ["C"] * len(log.samples), [
        s.messages[-2:] for s in log.samples
    ]
    return log, said


def test_an_eval_passes_and_leaves_nothing(variables, shared_home, tmp_path):
    log, _ = evaluate(tmp_path, "shell")
    assert len(log.samples) == 2
    assert list(shared_home.glob("sandboxes/*")) == processes.vms_in(shared_home) == []


def test_a_config_object_reaches_the_sandbox_and_comes_back_from_the_log(shared_home, tmp_path):
    tasks = """
from inspect_ai.util import SandboxEnvironmentSpec
from qsbx.integrations.inspect_ai import QsbxConfig

@task
def configured():
    spec = SandboxEnvironmentSpec("qsbx", QsbxConfig(user="root", allow=["files.test:443"]))
    return make(Sample("shell", target="root", setup="whoami > f", sandbox=spec))
"""
    log, _ = evaluate(tmp_path, "configured", tasks=TASKS + tasks)
    assert log.samples[0].sandbox.config == QsbxConfig(user="root", allow=("files.test:443",))


def test_a_sandbox_can_be_kept_and_removed_later(shared_home, tmp_path):
    _, said = evaluate(tmp_path, "editor", "--no-sandbox-cleanup")
    with qsbx.sync.open_host() as host:
        (kept,) = host.list()
        assert kept.id in said and kept.state == "asleep"
        assert host.get(kept.id).files.read_text("f") == "quince"
        with host.create(labels=kept.labels) as in_use:
            inspect(tmp_path, "sandbox", "cleanup", "qsbx")
            assert [info.id for info in host.list()] == [in_use.id]


async def test_configurations_share_a_host_and_failures_are_inspects_own(shared_home):
    config = Provider.config_deserialize(QsbxConfig(user="root").model_dump())
    await asyncio.gather(Provider.task_init("t", None), Provider.task_init("t", config))
    try:
        environment = (await Provider.sample_init("t", config, {}))["default"]
        await Provider.task_cleanup("t", None, True)
        assert (await environment.exec(["whoami"])).stdout == "root\n"
        assert (await environment.exec(["sh", "-c", "exit 126"])).returncode == 126
        assert "nowhere" in (await environment.exec(["true"], cwd="nowhere")).stderr
        assert (await environment.connection()).command == f"qsbx shell {environment.sandbox.id}"
        with pytest.raises(OutputLimitExceededError):
            await environment.exec(["head", "-c", "11M", "/dev/zero"])
        with pytest.raises(FileNotFoundError):
            await environment.read_file("")
    finally:
        await Provider.task_cleanup("t", config, True)
    with pytest.raises(SandboxUnavailableError):
        await environment.exec(["true"])
    assert list(shared_home.glob("sandboxes/*")) == []


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("compose.yaml", "", "give a .toml file"),
        ("qsbx.toml", 'memroy = "1G"', "did you mean memory"),
        ("qsbx.toml", 'name = "a"', "share a name"),
    ],
)
async def test_a_bad_configuration_fails_before_any_sample(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(qsbx.InvalidOption, match=cause):
        await Provider.task_init("t", str(tmp_path / name))


async def test_a_tilde_is_the_users_home(embedded):
    with embedded.create() as sandbox:
        environment = Provider(qsbx.aio.Sandbox(sandbox))
        await environment.write_file("~/notes", "own")
        await environment.write_file("~/notes", "root's", user="root")
        assert sandbox.run("ls -A; sudo cat /home/agent/notes /root/notes").stdout == "ownroot's"
        assert await environment.read_file("~/notes") == "own"
        assert (await environment.exec(["pwd"], cwd="~")).stdout == "/home/agent\n"
