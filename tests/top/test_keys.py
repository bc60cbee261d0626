"""Decoding keys, and what they do."""

import hypothesis
import pytest
from hypothesis import strategies as st

from qsbx.cli.top.board import Action, Board, Tab
from qsbx.cli.top.controls import press
from qsbx.cli.top.keys import Decoder, Paste
from tests.top import fakes

TYPED = "j\x1b[A\x1bOB\x1b[6~é\x1b[1;5d\x1b[[D\x1bd\x1b[200~dy\x1b[A\n\x1b[201~\r\x1b[Z".encode()
MEANT = ["j", "up", "down", "page-down", "é", Paste("dy\x1b[A\n"), "enter", "shift-tab"]


def test_keys_are_the_same_at_every_split_and_unknown_sequences_do_nothing():
    for cut in range(len(TYPED) + 1):
        decoder = Decoder()
        assert decoder.feed(TYPED[:cut]) + decoder.feed(TYPED[cut:]) == MEANT


def test_escape_is_a_key_once_nothing_follows():
    decoder = Decoder()
    assert decoder.feed(b"\x1b") == []
    assert decoder.flush() == ["escape"]
    assert decoder.feed(b"\x1b[") + decoder.flush() + decoder.feed(b"A") == ["up"]


def test_escape_is_a_key_before_another_sequence_and_alt_with_a_key_is_nothing():
    assert Decoder().feed(b"\x1b\x1b[A\x1b[1;3A\x1b\rq") == ["escape", "up", "q"]


def test_a_long_paste_is_cut():
    decoder = Decoder()
    assert decoder.feed(b"\x1b[200~" + b"d" * 100_000) == []
    assert decoder.feed(b"\x1b[201~q") == [Paste("d" * 256), "q"]


@hypothesis.given(st.binary().filter(lambda data: b"[200~" not in data))
def test_no_input_stops_later_keys(data):
    decoder = Decoder()
    decoder.feed(data)
    assert decoder.feed(b"qq")[-1] == "q"


@pytest.fixture
def board():
    board = Board()
    infos = [
        fakes.info("web"),
        fakes.info("db", "asleep", labels={"team": "Red"}),
        fakes.info("ci"),
    ]
    board.update(infos, 0)
    return board


def type_(board, *keys):
    return [outcome for key in keys if (outcome := press(board, key))]


@pytest.mark.parametrize("answer", ["n", "enter", "escape", "d", "s", Paste("y")])
def test_only_y_destroys(board, answer):
    assert type_(board, "d", answer) == []
    assert type_(board, "d", "y") == [Action("destroy", board.rows["idweb"])]


def test_an_answer_is_about_the_sandbox_that_was_asked_about(board):
    web = board.selected
    press(board, "d")
    board.update([fakes.info("db")], 0)
    assert type_(board, "y") == [Action("destroy", web)]


def test_text_that_is_typed_or_pasted_is_not_commands(board):
    keys = [Paste("dy"), "f", *"sqdyx", "backspace", Paste("-1\n"), "enter"]
    assert type_(board, *keys) == [Action("fork", board.selected, "sqdy-1")]
    assert type_(board, "c", "a", "escape") == []


def test_the_selection_stays_on_its_sandbox_or_else_in_its_place(board):
    type_(board, "j", "o")
    assert [row.info.name for row in board.shown] == ["web", "ci", "db"]
    assert board.selected.info.name == "db"
    board.update([fakes.info("web"), fakes.info("ci")], 0)
    assert board.selected.info.name == "ci"
    assert board.notice.text == "db is gone"


def test_the_filter_matches_labels_in_any_case_and_hidden_rows_take_no_action(board):
    type_(board, "/", *"TEAM=red", "enter")
    assert [row.info.name for row in board.shown] == ["db"]
    assert type_(board, "/", "!", "enter", "s", "d", "y", "enter") == []
    press(board, "escape")
    assert len(board.shown) == 3


def test_tabs_go_round(board):
    type_(board, "left")
    assert board.tab is Tab.INFO
    type_(board, "3", "tab")
    assert board.tab is Tab.AUDIT
