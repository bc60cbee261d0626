"""Guests in which tests/support/liar.py has taken the agent's place."""

import contextlib
import itertools
import tracemalloc
from pathlib import Path

import pytest
import trio

import qsbx
from qsbx import _tasks
from qsbx._api import listing
from qsbx._machine import supervision
from qsbx._model.units import MiB
from tests.support import guests
from tests.support.guests import output, state
from tests.support.processes import eventually

LIAR = (Path(__file__).parents[1] / "support" / "liar.py").read_text()
USELESS = "oversized, damaged, out of order or not asked for"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


async def lie(sb, name):
    """Start the liar. Its command is never answered."""
    result = await sb.run(
        f'exec python3 -S -c "$LIAR" $PPID {name}', env={"LIAR": LIAR}, user="root"
    )
    pytest.fail(f"the liar ended: {result}")


@contextlib.asynccontextmanager
async def lying(sb, name):
    """Have the liar at work during the block, and then destroy its sandbox."""

    async def until_abandoned():
        with contextlib.suppress(qsbx.OutcomeUnknown, qsbx.SandboxGone):
            await lie(sb, name)

    async def has_begun():
        console = await sb.console()
        return "the liar has the port" in console or "flood" in console

    async with _tasks.open_nursery() as nursery, sb:
        nursery.start_soon(until_abandoned)
        await eventually(has_begun)
        yield


@contextlib.asynccontextmanager
async def doing_no_harm(host, home, memory=32 * MiB):
    """Yield a sandbox, and check what it cost the host, and that a sibling answered throughout."""
    sb, sibling = await host.create(**guests.SMALL), await host.create(**guests.SMALL)
    done = trio.Event()

    async def use_sibling():
        while not done.is_set():
            assert await output(sibling, "echo here") == "here"
            await trio.sleep(0.1)

    tracemalloc.start()
    try:
        async with _tasks.open_nursery() as nursery:
            nursery.start_soon(use_sibling)
            yield sb
            done.set()
        assert tracemalloc.get_traced_memory()[1] < memory
    finally:
        tracemalloc.stop()
    assert await output(sibling, "echo still") == "still"
    logs = [*home.glob("sandboxes/*/*.log"), *home.glob(f"audit/{sb.id}/*")]
    assert sum(log.stat().st_size for log in logs) < MiB


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("oversized", USELESS),
        ("nested", "not valid msgpack"),
        ("out_of_order", USELESS),
        ("repeated", USELESS),
        slow("crowded", "more than 131072 values"),
        slow("shapeless", "no known shape"),
        slow("unrequested", USELESS),
        slow("repeated_large", USELESS),
        slow("false_starts", USELESS),
        ("bulk_noise", USELESS),
        slow("announces_too_much", "impossible amount"),
        slow("announces_unasked", USELESS),
    ],
    ids=lambda value: value if " " not in value else "fails",
)
async def test_a_guest_that_breaks_the_protocol_fails_alone(host, home, name, reason):
    async with doing_no_harm(host, home) as sb:
        with pytest.raises(qsbx.OutcomeUnknown, match=f"broke the protocol: .*{reason}"):
            await lie(sb, name)
        assert await state(sb) == "failed"
        with pytest.raises(qsbx.NotRunning, match=reason):
            await sb.run("true")


@pytest.mark.slow
async def test_a_sandbox_that_lied_boots_again_with_its_files(sb):
    await sb.files.write("file", "acknowledged")
    with pytest.raises(qsbx.OutcomeUnknown, match="broke the protocol"):
        await lie(sb, "repeated")
    await sb.start()
    assert await sb.files.read_text("file") == "acknowledged"


@pytest.mark.slow
async def test_calls_to_a_guest_that_never_reads_fail_and_leave_nothing(host, home, monkeypatch):
    async with doing_no_harm(host, home) as sb, lying(sb, "deaf"):
        for _ in range(200):
            with trio.move_on_after(0.01) as scope:
                await sb.files.write("file", bytes(MiB))
            assert scope.cancelled_caught
        monkeypatch.setattr(supervision, "SILENCE_SECONDS", 5)
        with pytest.raises(qsbx.OutcomeUnknown, match="has not answered"):
            await sb.run("true")


@pytest.mark.slow
async def test_a_console_that_is_flooded_without_end_stays_small(host, home):
    async with doing_no_harm(host, home) as sb, lying(sb, "console"):
        log, sizes = guests.folder(home, sb) / "console.log", [0]

        def has_been_cut_thrice():
            sizes.append(log.stat().st_size)
            return sum(after < before for before, after in itertools.pairwise(sizes)) >= 3

        await eventually(has_been_cut_thrice, 120)
        assert max(sizes) <= 128 << 10


@pytest.mark.parametrize("name", ["empty_pages", slow("heavy_pages")])
async def test_a_listing_without_end_is_refused(host, home, monkeypatch, name):
    monkeypatch.setattr(listing, "MAX_ENTRIES", 10_000)
    monkeypatch.setattr(listing, "MAX_PATH_BYTES", 8 * MiB)
    async with doing_no_harm(host, home) as sb, lying(sb, name):
        with pytest.raises(qsbx.LimitExceeded, match="10000 entries or 8 MiB"):
            await sb.files.list("/")
