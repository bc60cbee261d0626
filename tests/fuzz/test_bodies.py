"""The bodies of HTTP requests that qsbx takes apart itself, and a guest's ignore files."""

import gzip
import json
import struct

import httpx

import qsbx
from qsbx._api.patterns import Patterns
from qsbx._web.e2b import wire
from qsbx._web.e2b.uploads import Form, Gunzipped
from tests.fuzz.harness import REFUSED, attempt, fuzz
from tests.fuzz.mutations import (
    ODD_JSON,
    cuts,
    in_pieces,
    mutated_bytes,
    mutated_text,
    restructured,
)


async def body_of(pieces):
    for piece in pieces:
        yield piece


def read_with(reader, data, at=()):
    """Return what `reader` makes of a body that has all arrived, so that it never waits."""

    def run():
        try:
            reader(body_of(in_pieces(data, at))).send(None)
        except StopIteration as end:
            return end.value
        raise AssertionError("it waits for more")

    return attempt(wire.Refused, run)


async def files_in(body):
    form, found = Form(body, b"edge"), []
    while (name := await form.next_file()) is not None:
        found.append((name, b"".join([data async for data in form])))
    return found


async def unzipped(body):
    return b"".join([data async for data in Gunzipped(body)])


class Call(wire.Message):
    cmd: str
    args: list[str]
    timeout: float


async def calls_in(body):
    next_call, found = wire.messages(Call, body), []
    while (call := await next_call()) is not None:
        found.append(call)
    return found


def framed(value):
    return struct.pack(">BI", 0, len(data := json.dumps(value).encode())) + data


FILES = [("a/é", b"one\r\n--"), ('b"', b"")]
FORM = httpx.Request(
    "POST",
    "http://example.com",
    files=[("file", each) for each in FILES],
    headers={"Content-Type": "multipart/form-data; boundary=edge"},
).read()
CALL = {"cmd": "a", "args": ["b"], "timeout": 1.5}


def test_the_samples_are_valid():
    assert read_with(files_in, FORM) == FILES
    assert read_with(unzipped, gzip.compress(FORM)) == FORM
    assert read_with(calls_in, framed(CALL) * 2) == [Call(**CALL)] * 2


@fuzz(150, mutated_bytes([FORM], [b"--edge", b"\r\n--edge--", b"; filename*=a''%ff", b'"']), cuts)
def test_a_form_gives_files_or_is_refused(data, at):
    found = read_with(files_in, data, at)
    assert found is REFUSED or all(content in data for _, content in found)


@fuzz(100, mutated_bytes([gzip.compress(FORM, mtime=0)]), cuts)
def test_a_zipped_body_comes_out_whole_or_is_refused(data, at):
    assert read_with(unzipped, data, at) in (REFUSED, FORM)


@fuzz(150, mutated_bytes([framed(CALL) * 2]) | restructured([CALL], ODD_JSON).map(framed), cuts)
def test_frames_give_the_same_messages_however_they_are_cut(data, at):
    assert read_with(calls_in, data, at) == read_with(calls_in, data)


@fuzz(200, mutated_text(["!a/**/[b-d]*.o", "/[[:digit:]^]?\\ /"], ["**/", "[^", "[:a:]", "z-a"]))
def test_any_line_of_an_ignore_file_can_be_matched(line):
    attempt(qsbx.InvalidOption, lambda: Patterns([line], strict=True))
    assert attempt((), lambda: Patterns([line]).verdict(["a", "b", "c.o"], False)) is not REFUSED
