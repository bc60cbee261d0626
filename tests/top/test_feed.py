"""What is asked of a host, and what comes of its faults. Time here is trio's mock clock."""

import contextlib

import pytest
import trio

import qsbx
from qsbx.cli.top import actions, feed, frame
from qsbx.cli.top.board import Action, Board, Tab
from tests.top import fakes


@contextlib.asynccontextmanager
async def watching(host, **options):
    board = Board(**options)
    fed = feed.Feed(host, board, lambda: None)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(fed.run)
        await trio.sleep(3)
        yield board, fed
        nursery.cancel_scope.cancel()


def screen(board):
    return "\n".join(line.plain for line in frame.draw(board, 80, 24, 0))


async def test_of_a_thousand_only_the_awake_and_the_selected_are_asked(autojump_clock):
    host = fakes.Host(fakes.info(f"s{n}", "asleep" if n < 997 else "running") for n in range(1000))
    async with watching(host) as (board, fed):
        for index in range(1, 50):  # An arrow key is held down.
            board.select(index)
            fed.refocus()
            await trio.sleep(0.03)
        await trio.sleep(1)
    assert host.called("stats") == {"s0", "s49", "s997", "s998", "s999"}
    assert host.called("peek") == set()


async def test_many_that_are_awake_take_turns(autojump_clock):
    host = fakes.Host(fakes.info(f"s{n}") for n in range(200))
    async with watching(host) as (board, _):
        await trio.sleep(14)
    assert {round(row.cpu, 2) for row in board.shown} == {0.5}
    assert host.most_in_flight <= feed.MAX_PER_TICK + 3


async def test_sandboxes_that_hang_or_vanish_hold_up_no_others(autojump_clock):
    host = fakes.Host(fakes.info(f"s{n}") for n in range(101))
    host.faults = {("stats", f"s{n}"): trio.Event() for n in range(99)}
    host.faults["peek"], host.faults["get", "ids99"] = trio.Event(), qsbx.NotFound("it has gone")
    async with watching(host) as (board, _):
        await trio.sleep(30)
        assert len(board.rows["ids100"].cpu_history) > 15
        assert host.most_in_flight <= feed.MAX_IN_FLIGHT + 3
        assert "running?" in screen(board)
        assert "its owner is not answering" in screen(board)
        host.faults.clear()
        await trio.sleep(20)
        assert [row.info.name for row in board.shown if row.problem] == []


@pytest.mark.parametrize("waits", [False, True])
async def test_it_carries_on_after_a_restart_with_no_entry_lost_or_repeated(waits, autojump_clock):
    host = fakes.Host([fakes.info("web"), fakes.info("db")])
    host.entries.append(fakes.entry(1, "StateChanged", state="running"))
    async with watching(host, tab=Tab.AUDIT) as (board, _):
        back, lost = trio.Event(), qsbx.OutcomeUnknown("contact was lost")
        host.faults = dict.fromkeys(["list", "get", "stats"], back if waits else lost)
        host.faults["follow"] = lost
        host.entries.append(fakes.entry(2, "StateChanged", state="paused"))
        await trio.sleep(7)
        assert "retrying: " in screen(board)
        host.faults.clear()
        back.set()
        await trio.sleep(4)
        assert "retrying" not in screen(board)
        assert [entry.seq for entry in board.detail.entries] == [1, 2]
        assert [row.problem for row in board.shown] == ["", ""]


async def test_a_token_that_only_reads_sees_the_figures_and_why_not_the_rest(autojump_clock):
    host = fakes.Host([fakes.info("web")])
    host.faults = dict.fromkeys(["peek", "sleep"], qsbx.PermissionDenied("the token may not"))
    async with watching(host) as (board, fed):
        assert "50%" in screen(board)
        assert "the token may not" in screen(board)
        notice = await actions.perform(Action("sleep", board.selected), board, fed)
        assert (notice.text, notice.failed) == ("cannot sleep web: the token may not", True)
        assert board.selected.in_progress == []
        await trio.sleep(60)
    assert host.calls["peek", "web"] == 1


async def test_wake_boots_what_has_stopped(autojump_clock):
    host = fakes.Host([fakes.info("web", "stopped"), fakes.info("db", "asleep")])
    async with watching(host) as (board, fed):
        for row in board.shown:
            await actions.perform(Action("wake", row), board, fed)
    assert (host.called("start"), host.called("wake")) == ({"web"}, {"db"})


async def test_traffic_does_not_push_a_denial_out_of_sight(autojump_clock):
    host = fakes.Host([fakes.info("web")])
    host.entries = [fakes.entry(n, "Lookup", True, name="no.test", reason="why") for n in (1, 2)]
    host.entries += [
        fakes.entry(3, "Lookup", True, name="both.test", reason="looked"),
        fakes.entry(4, "ConnectionDenied", True, host="both.test", port=22, reason="no", rule="*"),
    ]
    closed = {"host": "ok.test", "port": 443, "sent": 1, "received": 2}
    host.entries += [fakes.entry(n, "ConnectionClosed", **closed) for n in range(5, 2000)]
    async with watching(host, tab=Tab.NETWORK) as (board, _):
        assert "denied x2  no.test  why" in screen(board)
        assert "both.test:22  no; allow *" in screen(board)
        assert "looked" not in screen(board)
        assert "ok.test:443" in screen(board)


async def test_a_revoked_token_ends_it(autojump_clock):
    host = fakes.Host([fakes.info("web")])
    with pytest.raises(ExceptionGroup) as caught:
        async with watching(host):
            host.faults["list"] = qsbx.PermissionDenied("the token is not valid here")
            await trio.sleep(10)
    assert caught.group_contains(qsbx.PermissionDenied)
