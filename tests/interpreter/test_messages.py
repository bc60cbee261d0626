"""A kernel's messages, from its socket to a cell's result, with no VM."""

import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import qsbx
from qsbx._api import cell_output
from qsbx_agent import cell, jupyter, zmtp

_PARTS = st.lists(st.binary(max_size=20) | st.just(bytes(300)), min_size=1, max_size=4)


@given(st.lists(_PARTS, max_size=4), st.integers(1, 400))
def test_messages_are_read_however_their_bytes_are_split(messages, size):
    data, decoder = zmtp.opening(b"PUB") + b"".join(map(zmtp.encode, messages)), zmtp.Decoder()
    read = [each for at in range(0, len(data), size) for each in decoder.feed(data[at : at + size])]
    assert decoder.is_ready and read == [(parts, True) for parts in messages]


def test_a_message_that_is_too_large_loses_only_its_content(monkeypatch):
    monkeypatch.setattr(zmtp, "MAX_MESSAGE", 500)
    data = zmtp.opening(b"PUB") + zmtp.encode([b"head", bytes(600)]) + zmtp.encode([b"next"])
    decoder = zmtp.Decoder()
    read = [each for byte in data for each in decoder.feed(bytes([byte]))]
    assert read == [([b"head"], False), ([b"next"], True)]


def test_a_cell_whose_output_is_dropped_still_fails(monkeypatch):
    monkeypatch.setattr(cell, "MAX_UNREAD", 10)
    running, call, collector = cell.Cell("id", "", False), mock.Mock(), cell_output.Collector(100)
    running.add(jupyter.Message(b"error", b"", b'{"ename": "ValueError"}'))
    running.end()
    running.poll(call, 0)
    (reply,) = call.reply.call_args.args
    assert list(collector.feed(reply["data"])) == [] and reply["truncated"]
    assert not collector.result(timed_out=False, truncated=True).ok


def collect(*messages):
    collector = cell_output.Collector(1 << 20)
    for byte in "".join(f"{kind} {json.dumps(fields)}\n" for kind, fields in messages).encode():
        list(collector.feed(bytes([byte])))
    return collector.result(timed_out=False, truncated=False)


def shown(text, id=None):
    return {"data": {"text/plain": text}, "transient": {"display_id": id}}


def test_displays_are_updated_and_cleared_as_in_a_notebook():
    result = collect(
        *(("display_data", shown("gone")), ("clear_output", {"wait": True})),
        *(("display_data", shown("0%", "bar")), ("display_data", shown("plain"))),
        *(("update_display_data", shown("100%", "bar")), ("execute_result", shown("42"))),
        ("clear_output", {"wait": True}),
    )
    assert ([each.text for each in result.results], result.text) == (["100%", "plain", "42"], "42")


def test_the_value_is_kept_when_displays_are_too_many(monkeypatch):
    monkeypatch.setattr(cell_output, "MAX_RESULTS", 2)
    result = collect(*[("display_data", shown("x"))] * 3, ("execute_result", shown("42")))
    assert (len(result.results), result.text, result.truncated) == (3, "42", True)


_TEXT = st.sampled_from(["stdout", "text/plain", "image/png", "\ud800", "é=", "\x1b[31m", "AAAA"])
_KEYS = st.sampled_from(
    ["name", "text", "data", "transient", "display_id", "ename", "evalue", "traceback", "wait"]
)
_JSON = st.recursive(
    _TEXT | st.booleans() | st.none(),
    lambda x: st.lists(x, max_size=2) | st.dictionaries(_KEYS | _TEXT, x, max_size=4),
    max_leaves=8,
)
_KINDS = st.sampled_from(["stream", "error", "display_data", "update_display_data", "clear_output"])


@given(st.lists(st.tuples(_KINDS, _JSON), max_size=4))
def test_whatever_a_kernel_sends_gives_a_result_that_can_be_printed(messages):
    result = collect(*messages, ("stream", {"name": "stdout", "text": "\ud800end"}))
    assert result.stdout.endswith("\ufffdend")
    for each in result.results:
        assert f"{each.text} {each.html} {each.png}".encode()


async def test_an_image_with_no_kernel_or_a_broken_one_says_what_to_do(sb):
    with pytest.raises(qsbx.NotFound, match=r'(?s)no Jupyter kernel.*image="data".*ipykernel'):
        async with sb.interpreter():
            pass
    spec = json.dumps({"argv": ["python3", "-m", "ipykernel_launcher"], "language": "Python"})
    await sb.files.write("/home/agent/.local/share/jupyter/kernels/p/kernel.json", "\ufeff" + spec)
    with pytest.raises(qsbx.KernelDied, match="No module named ipykernel_launcher"):
        async with sb.interpreter("PY"):
            pass
    with pytest.raises(qsbx.NotFound, match="only for Python"):
        async with sb.interpreter("r"):
            pass


def test_a_result_can_always_be_written_as_json_again():
    collector = cell_output.Collector(100)
    for value in (b"[NaN, 1e999, 0.5]", b"[" * 600 + b"]" * 600):
        list(collector.feed(b'display_data {"data": {"application/json": %b}}\n' % value))
    result = collector.result(timed_out=False, truncated=False)
    assert [each.json for each in result.results] == [[None, None, 0.5]] and result.truncated
