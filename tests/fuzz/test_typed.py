"""Requests, replies, events, errors and records, with odd values in their fields."""

import datetime
import json
import math

import attrs
import pytest
from hypothesis import strategies as st

import qsbx
from qsbx._audit import fields, lines
from qsbx._model import codec
from qsbx._model.events import EVENTS, Event
from qsbx._model.network import Network
from qsbx._model.options import Options
from qsbx._model.records import Manifest
from qsbx._model.transport import REQUESTS
from qsbx._model.units import format_size
from qsbx._net.policy import Policy
from qsbx._qemu import command
from qsbx._remote import messages, session
from qsbx._store import folders
from tests.fuzz import mutations, samples
from tests.fuzz.harness import REFUSED, assert_harmless, attempt, fuzz
from tests.fuzz.mutations import ODD_JSON, ODD_PACKED, restructured


def assert_usable(value):
    """Do to each part of a value what some consumer does to a part of that type."""
    if isinstance(value, Options):
        assert_applicable(value)
    elif isinstance(value, Network):
        Policy(value, lambda _: False)
        assert value.max_connections > 0 and value.max_lookups > 0 and value.bandwidth >= 0
    elif isinstance(value, float):
        datetime.datetime.fromtimestamp(value)
    elif isinstance(value, int):
        format_size(value)
        value.to_bytes(8, signed=True)
    elif isinstance(value, tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            assert_usable(each)
    elif attrs.has(type(value)):
        assert_usable(attrs.astuple(value, recurse=False))


def assert_applicable(options):
    assert all(each is None or each > 0 for each in (options.ttl, options.idle))
    if options.ttl not in (None, math.inf):
        datetime.datetime.fromtimestamp(2e9 + options.ttl)
    network = attempt(qsbx.InvalidOption, lambda: Network(allow=options.allow or ()))
    if network is not REFUSED:
        assert_usable(network)


def check_loaded(kind, value):
    if value is not REFUSED:
        assert_usable(value)
        again = codec.load(kind, messages.unpack(messages.pack(codec.dump(value)))[0], strict=True)
        assert again == value


def check_request(op, args):
    check_loaded(REQUESTS[op], attempt(qsbx.InvalidOption, session._load_request, op, args))


def check_reply(kind, data):
    check_loaded(kind, attempt(ValueError, codec.load, kind, data))


def check_record(kind, data):
    record = attempt(qsbx.StorageError, folders.decode, kind, json.dumps(data).encode(), "it")
    check_loaded(kind, record)
    if record is not REFUSED:
        assert folders.decode(kind, folders.encode(record), "it") == record
        assert not any("/" in name or name.startswith(".") for name in record.files())
    if isinstance(record, Manifest):
        attempt(qsbx.BootError, command.devices_of, record.hardware)


REQUEST_CASES = [(op, samples.sample(kind)) for op, kind in REQUESTS.items()]
REPLY_CASES = [(kind, samples.sample(kind)) for kind in samples.REPLIES]
RECORD_CASES = list(samples.RECORDS.items())


def damaged(cases, odd):
    return mutations.one_of(cases).flatmap(
        lambda case: st.tuples(st.just(case[0]), restructured([case[1]], odd))
    )


def test_every_sample_is_valid_before_it_is_damaged():
    for op, args in REQUEST_CASES:
        assert type(session._load_request(op, args)) is REQUESTS[op]
    for kind, data in (*REPLY_CASES, *RECORD_CASES):
        check_loaded(kind, codec.load(kind, data))


@fuzz(150, damaged(REQUEST_CASES, ODD_PACKED))
def test_a_request_is_usable_or_an_invalid_option(case):
    check_request(*case)


@fuzz(150, damaged(REPLY_CASES, ODD_PACKED))
def test_a_reply_is_usable_or_a_value_error(case):
    check_reply(*case)


@fuzz(100, damaged(RECORD_CASES, ODD_JSON))
def test_a_record_is_usable_or_a_storage_error(case):
    check_record(*case)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "cases", "odd"),
    [
        (check_request, REQUEST_CASES, ODD_PACKED),
        (check_reply, REPLY_CASES, ODD_PACKED),
        (check_record, RECORD_CASES, ODD_JSON),
    ],
    ids=["requests", "replies", "records"],
)
def test_every_odd_value_in_every_field(check, cases, odd):
    for kind, data in cases:
        for changed in mutations.each_with_one_change(data, odd):
            check(kind, changed)


@fuzz(70, mutations.mutated_bytes([json.dumps(r).encode() for _, r in RECORD_CASES], [b"[" * 9999]))
def test_damaged_text_is_a_record_or_a_storage_error(text):
    for kind in samples.RECORDS:
        check_loaded(kind, attempt(qsbx.StorageError, folders.decode, kind, text, "it"))


@fuzz(100, restructured([samples.sample(k) | {"type": n} for n, k in EVENTS.items()], ODD_PACKED))
def test_an_event_that_is_read_can_be_sent_on_and_audited(data):
    if (event := attempt(ValueError, messages.load_item, Event, data)) is not REFUSED:
        messages.pack(messages.dump_item(event))
        assert len(lines.to_json(fields.of_event(event, fields.GUEST))) <= fields.GUEST.total


ERRORS = [qsbx.BootError("m", hint="h", stderr="s", console="c"), OSError(2, "m", "name")]


@fuzz(100, restructured(list(map(messages.dump_error, ERRORS)), [*ODD_PACKED, "printable", "Any"]))
def test_an_error_that_is_read_can_be_shown_and_sent_on(data):
    if (error := attempt(ValueError, messages.load_error, data)) is not REFUSED:
        messages.pack(messages.dump_error(error))
        if not isinstance(error, OSError):
            assert_harmless(str(error))
