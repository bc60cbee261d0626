"""What Pydantic AI's suite does not cover."""

import pytest
from pydantic_ai import Agent, ModelResponse, RunContext, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.workspaces import (
    Workspace,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

import qsbx
from qsbx.integrations.pydantic_ai import QsbxWorkspace, QsbxWorkspaceBackend


async def test_a_later_run_goes_on_in_the_same_sandbox(any_host):
    seen = []

    async def count(ctx: RunContext) -> str:
        seen.append((await ctx.workspace.run("echo $A >> f; cat f", shell=True)).stdout)
        return "done"

    def scripted(messages, _):
        counted = messages[-1].parts[0].part_kind == "tool-return"
        return ModelResponse([TextPart("counted") if counted else ToolCallPart("count", {})])

    workspace = QsbxWorkspace(any_host, env={"A": "a"})
    agent = Agent(FunctionModel(scripted), tools=[count], capabilities=[workspace])
    first = await agent.run("count")
    await agent.run("count", message_history=first.all_messages())
    (info,) = any_host.list()
    await agent.run("count", workspace=WorkspaceRef(provider="qsbx", id=info.id))
    assert seen == ["a\n", "a\na\n", "a\na\na\n"]
    assert len(any_host.list()) == 1


async def test_failures_are_the_ones_that_the_contract_names(any_host):
    backend = QsbxWorkspaceBackend(any_host, name="guessable")
    with pytest.raises(WorkspaceOutputLimitError) as raised:
        await backend.run(["cat", "/dev/zero"])
    assert raised.value.stdout == "\0" * raised.value.limit
    with pytest.raises(WorkspaceTimeoutError) as raised:
        await backend.run("echo begun; sleep 1000", shell=True, timeout=5)
    assert raised.value.stdout == "begun\n"
    with pytest.raises(ValueError, match="timeout"):
        await backend.run(["true"], timeout=0)

    await backend.run("mkdir d; ln -s / root; mkfifo d/fifo", shell=True)
    for path in ("/workspace/d/..", "/workspace/root/workspace/", "//workspace", "/"):
        with pytest.raises(ValueError, match="working directory"):
            await backend.remove(path)
    await backend.remove("/workspace/root")
    with pytest.raises(OSError, match="FIFO"):
        await backend.copy("/workspace/d", "/workspace/e")
    assert [entry.name for entry in await backend.list_dir("/workspace")] == ["d"]

    by_name = QsbxWorkspaceBackend(any_host, ref=WorkspaceRef(provider="qsbx", id="guessable"))
    with pytest.raises(WorkspaceUnavailableError):
        await by_name.working_dir()
    with pytest.raises(qsbx.InvalidOption, match="belongs to 'local'"):
        QsbxWorkspaceBackend(any_host, ref=WorkspaceRef(provider="local", id="/"))
    await (await backend.get_sandbox()).stop()
    with pytest.raises(WorkspaceUnavailableError):
        await backend.run(["true"])


async def test_a_tilde_is_the_users_home(embedded):
    workspace = Workspace(backend := QsbxWorkspaceBackend(embedded))
    async with await backend.get_sandbox() as sandbox:
        await workspace.write_bytes("~/a/notes", b"text")
        assert (await sandbox.run("ls -A; cat /home/agent/a/notes")).stdout == "text"
        assert await workspace.realpath("~/a") == "/home/agent/a"  # What its rules go by.
        await workspace.copy("~/a/notes", "~/a/copy")
        await workspace.move("~/a/copy", "~/a/moved")
        await workspace.remove("~/a/notes")
        (entry,) = await workspace.list_dir("~/a")
        assert (entry.name, await workspace.read_bytes(entry.path)) == ("moved", b"text")
        assert (await backend.run_in_directory(["pwd"], cwd="~")).stdout == "/home/agent\n"
        with pytest.raises(ValueError, match="home directory"):
            await workspace.remove("~")
