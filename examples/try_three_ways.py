"""Checkpoint before a risky step, then fork to try three things at once."""

import trio

import qsbx


async def main():
    async with qsbx.open_host() as host, await host.create() as sb:
        await sb.files.write("answer.txt", "41\n")

        before = await sb.checkpoint()
        await sb.run("sudo rm -rf /workspace/*")
        await sb.restore(before)
        print("after the restore:", (await sb.files.read_text("answer.txt")).strip())

        async def attempt(fork, change):
            async with fork:
                result = await fork.run(f"test $(($(cat answer.txt) {change})) = 42")
                print(change, "works" if result.ok else "fails")

        async with trio.open_nursery() as nursery:
            for fork, change in zip(await sb.fork(3), ["- 1", "+ 1", "* 2"], strict=True):
                nursery.start_soon(attempt, fork, change)


trio.run(main)
