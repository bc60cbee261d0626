"""Give a Pydantic AI agent a sandbox as its workspace. Needs the extra `pydantic-ai`.

No model is called: `scripted` is a stand-in. Put a model's name in its place.
"""

import asyncio
import os

from pydantic_ai import Agent, ModelResponse, RunContext, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import qsbx.aio
from qsbx.integrations.pydantic_ai import QsbxWorkspace

os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = "1"


def scripted(messages, info):
    if len(messages) == 1:
        return ModelResponse([ToolCallPart("shell", {"command": "echo $((6 * 7))"})])
    return ModelResponse([TextPart(f"The sandbox says {messages[-1].parts[0].content}")])


async def shell(ctx: RunContext, command: str) -> str:
    """Run a shell command."""
    result = await ctx.workspace.run(command, shell=True, timeout=60)
    return result.stdout + result.stderr


async def main():
    async with qsbx.aio.open_host() as host:  # Or qsbx.aio.connect(url, token).
        agent = Agent(FunctionModel(scripted), tools=[shell], capabilities=[QsbxWorkspace(host)])
        print((await agent.run("What is six times seven?")).output)


asyncio.run(main())
