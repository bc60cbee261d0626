"""A host that recovers the sandbox, and changes and stores it until it is killed at a step."""

import itertools
import os
import random
import sys

import trio

import qsbx
from qsbx._bucket.client import Bucket
from tests.replication import guests
from tests.support import crashing


def arm(fatal):
    """Each write to the store is two more steps: before it, and before its reply."""
    step = crashing.arm(fatal)

    def counted(method):
        def wrapper(self, key, *args):
            step(f"{method.__name__} {key}")
            result = method(self, key, *args)
            step(f"the reply to {method.__name__} {key}")
            return result

        return wrapper

    Bucket.put, Bucket.swap = counted(Bucket.put), counted(Bucket.swap)


async def main(home, seed):
    chance = random.Random(seed)
    async with qsbx.open_host(home, store_interval=3) as host:
        if is_early := seed % 7 == 6:
            arm(chance.randrange(25))
        sb = await host.recover("kept", force=True)
        os.write(1, b"found %d\n" % (found := await guests.number(sb)))
        if not is_early:
            arm(chance.randrange(160))
        for number in itertools.count(found + 1):
            await guests.set_number(sb, number)
            await chance.choice([sb.info, sb.info, sb.sleep, sb.checkpoint])()
            await sb.persist()
            os.write(1, b"stored %d\n" % number)


trio.run(main, sys.argv[1], int(sys.argv[2]))
