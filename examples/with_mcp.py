"""Call the tools of `qsbx mcp` from the MCP SDK's client. Needs the extra `mcp`."""

import asyncio
import os
import sys

from mcp import Client, StdioServerParameters

CALLS = [
    ("write_file", {"path": "answer.sh", "content": "echo $((6 * 7))\n"}),
    ("checkpoint", {"name": "written"}),
    ("run", {"command": "rm answer.sh"}),
    ("rollback", {"checkpoint": "written"}),
    ("run", {"command": "sh answer.sh"}),
]


async def main():
    # A client passes on only a few variables unless it is told to.
    env = {name: value for name, value in os.environ.items() if name.startswith(("QSBX_", "XDG_"))}
    server = StdioServerParameters(command=sys.executable, args=["-m", "qsbx", "mcp"], env=env)
    async with Client(server) as client:
        for tool, arguments in CALLS:
            result = await client.call_tool(tool, arguments)
            print(f"{tool}: {result.content[0].text}")


asyncio.run(main())
