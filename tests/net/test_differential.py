"""Programs find in a sandbox what they find on the host, in a small internet of the test's own."""

import json
import sys
from pathlib import Path

import pytest
import trio

from tests.support import probes, world

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

# The manual lists these, under "What differs".
DIFFERENT = {"an alias's canonical name", "ANY records", "the client's own address"}
UDP = [f"udp://*.test:{port}" for port in (7001, 7002, 7003, 7004)]
BY_ADDRESS = [
    world.SERVER,
    world.SECOND,
    world.NO_HOST,
    world.NO_ROUTE,
    f"udp://{world.SECOND}:7001",
]


async def test_probes_find_the_same_in_a_sandbox_as_in_a_plain_namespace(home, tmp_path):
    program = Path(probes.__file__).read_text()
    async with world.host_in_it(home, tmp_path) as (host, prefix):
        done = await trio.run_process([*prefix, sys.executable, "-c", program], capture_stdout=True)
        plain = json.loads(done.stdout)
        # A rule for an address lifts a name's checks, so the probes that use names go without.
        rules = ["*.test", *UDP]
        async with await host.create(allow=[*rules, *BY_ADDRESS]) as sb:
            found = json.loads((await sb.run(["python3", "-c", program], check=True)).stdout)
            await sb.update(allow=rules)
            by_name = json.loads((await sb.run(["python3", "-c", program], check=True)).stdout)
    assert len(plain) >= 60 and len(set(plain.values())) > 40
    assert plain["a closed port"] == "'ECONNREFUSED'" and "7001" in plain["an open port"]
    assert {name for name in plain if plain[name] != found[name]} == DIFFERENT, (plain, found)
    never_looked_up = {"no route to a host", "no route to a network"}
    differing = {name for name in plain if plain[name] != by_name[name]}
    assert differing == DIFFERENT | never_looked_up, (plain, by_name)
