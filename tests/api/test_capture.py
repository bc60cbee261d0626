"""Keeping both ends of a command's output."""

from hypothesis import given
from hypothesis import strategies as st

from qsbx._api.running import Capture


@given(st.lists(st.binary(max_size=40)), st.integers(0, 100))
def test_the_head_and_tail_are_kept_however_the_stream_is_cut(pieces, limit):
    capture, whole = Capture(limit), b"".join(pieces)
    for piece in pieces:
        capture.add(piece)
    omitted, head = max(0, len(whole) - limit), (limit + 1) // 2
    assert capture.omitted == omitted
    assert capture.value() == whole[:head] + whole[head + omitted :]
