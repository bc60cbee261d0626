"""What the screen shows."""

import hypothesis
import pytest
from hypothesis import strategies as st

import qsbx
from qsbx.cli.top import formats, frame
from qsbx.cli.top.board import Board, Notice, Tab
from qsbx.cli.top.controls import press
from tests.top import fakes

KEYS = [*"jkgG123456/o?cfdyé", "enter", "escape", "page-down", "page-up"]


def screen(board, width=80, height=24):
    return [line.plain for line in frame.draw(board, width, height, 100)]


def fill(board, text, number):
    """Put `text` and `number` wherever a guest or another user can choose them."""
    connection = qsbx.OpenConnection(host=text, port=1, sent=0, received=0)
    for at in (1, 2):
        board.selected.measure(fakes.stats(at, number * at, connections=(connection,)))
        board.detail.see(fakes.peek(text, number * at), at, 1)
    board.notice = Notice.of(text, 100, failed=True)
    board.detail.console, board.detail.loaded = text, True
    denial = fakes.entry(1, "Lookup", True, name=text, reason=text, rule=text)
    board.detail.denials.append(denial)
    board.detail.entries += [
        denial,
        fakes.entry(2, "Requested", operation=text, details={text: text}),
        fakes.entry(3, "CommandEnded", command=text, exit={"exit_code": number}),
        fakes.entry(4, text, what=[text]),
    ]


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    text=st.text() | st.just(fakes.HOSTILE + "\n\t漢字" * 300),
    number=st.floats(),
    width=st.integers(1, 200),
    height=st.integers(1, 60),
    keys=st.lists(st.sampled_from(KEYS), max_size=8),
    tab=st.sampled_from(Tab),
)
def test_every_frame_fits_and_holds_only_text(text, number, width, height, keys, tab):
    board = Board(tab=tab)
    infos = [fakes.info(f"box-{n}" * n, labels={text: text}, reason=text) for n in range(1, 12)]
    board.update(infos, 0)
    for key in [*keys, "ctrl-l"]:
        if board.selected:
            fill(board, text, number)
        lines = frame.draw(board, width, height, 100)
        board.notice = None
        lines += frame.draw(board, width, height, 100)
        assert [line.cell_len for line in lines] == [width] * height * 2
        assert all(line.plain.isprintable() for line in lines)
        press(board, key)


@pytest.mark.parametrize("tab", Tab)
def test_escape_codes_and_markup_are_spelled_out(tab):
    board = Board(tab=tab)
    board.update([fakes.info("web", reason=fakes.HOSTILE)], 0)
    fill(board, fakes.HOSTILE, 1.0)
    board.notice = None
    assert r"\x1b[2J\x1b]0;title\x07[bold red]markup[/] :smile:" in "".join(screen(board, 160))


def test_80_columns_hold_every_figure():
    board = Board()
    board.update([fakes.info("web", cpus=2, expires_at=700)], 0)
    for at, used in enumerate([0, 0, 0.6, 2.6, 4.2], 96):
        board.selected.measure(fakes.stats(at, used))
    _, heading, row, *_ = screen(board)
    assert dict(zip(heading.split(), [c for c in row.split() if c.isascii()], strict=True)) == {
        "NAME": "web",
        "STATE": "running",
        "CPU": "160%",
        "MEM": "200M",
        "DISK": "400M",
        "SENT": "1.2K",
        "RECV": "3.0M",
        "TTL": "10m",
        "WOKE": "30s",
        "WAKE": "212ms",
    }
    assert " ▁▃█▇ 160%" in row


def test_a_reboot_or_a_sleep_is_not_a_spike():
    board = Board()
    board.update([fakes.info("web")], 0)
    row = board.selected
    row.measure(fakes.stats(1, 500))
    row.measure(fakes.stats(2, 3))
    assert row.cpu == 0
    board.update([fakes.info("web", "asleep")], 0)
    row.measure(fakes.stats(3, 4))
    assert (row.cpu, row.memory) == (None, None)


def test_the_selection_is_always_in_sight():
    board = Board()
    board.update([fakes.info(f"box-{n}") for n in range(1000)], 0)
    for key in ["G", "page-up", "k", "g", "page-down", "page-down", "j"]:
        press(board, key)
        assert any(line.startswith(f"▸ {board.selected.info.name} ") for line in screen(board))
    assert board.index == 21


def test_an_open_tab_reaches_every_line_and_then_follows_the_end_again():
    board = Board(tab=Tab.CONSOLE)
    board.update([fakes.info("web")], 0)
    board.detail.console = "".join(f"<{n} {'x' * n} {n}>\n" for n in range(100))
    press(board, "enter")
    seen = ""
    for _ in range(20):
        seen += "".join(screen(board))
        press(board, "page-up")
    assert [n for n in range(100) if f"<{n} " not in seen or f" {n}>" not in seen] == []
    press(board, "G")
    board.detail.console += "newest\n"
    assert "newest" in "".join(screen(board))


@hypothesis.given(st.floats() | st.integers(-(1 << 63), 1 << 64) | st.integers(0, 1 << 21))
def test_figures_keep_to_their_columns(number):
    assert len(formats.size(number)) <= 4
    assert len(formats.span(number)) <= 4
    assert len(formats.latency(number)) <= 5
