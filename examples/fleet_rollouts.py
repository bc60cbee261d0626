"""Run tasks across a fleet, each in a sandbox of its own: fleet_rollouts.py HOST:PORT"""

import sys

import trio

from qsbx.fleet import Fleet, open_fleet


async def rollout(fleet: Fleet, number: int) -> None:
    async with await fleet.create(memory="256M") as sb:  # Waits if the fleet is full.
        result = await sb.run(f"echo $(({number} * {number}))")
        print(f"{number} squared is {result.stdout.strip()}, says {await fleet.locate(sb.id)}")


async def main(address: str) -> None:
    async with open_fleet(address) as fleet, trio.open_nursery() as nursery:
        for number in range(1, 6):
            nursery.start_soon(rollout, fleet, number)


trio.run(main, sys.argv[1])
