from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

import qsbx
from qsbx._model import states
from qsbx._model.options import NEVER, SandboxOptions, parse_options
from qsbx._model.units import GiB, MiB, parse_duration, parse_size


def parse(**given):
    return parse_options(given, SandboxOptions.__annotations__)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("512M", 512 * MiB),
        ("2 GiB", 2 * GiB),
        (" 2gb\r\n", 2 * GiB),
        ("1.5G", 1536 * MiB),
        ("512Mi", 512 * MiB),
        ("64k", 65536),
        ("0B", 0),
    ],
)
def test_sizes_are_binary_however_they_are_typed(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "value", ["lots", "512", 512, "-1G", "1,5G", "1e3M", "", None, "G", "\u0665M"]
)
def test_a_size_needs_a_number_and_a_unit(value):
    with pytest.raises(qsbx.InvalidOption, match="is not a size"):
        parse_size(value)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (2, 2),
        (0.5, 0.5),
        ("90s", 90),
        ("1h30m", 5400),
        (" 1H 30 min ", 5400),
        ("250ms", 0.25),
        ("45", 45),
        (timedelta(days=1), 86400),
    ],
)
def test_durations(value, seconds):
    assert parse_duration(value) == seconds


@pytest.mark.parametrize(
    "value", [0, -1, True, "soon", "1h30", "5 parsecs", "", float("nan"), 1e400]
)
def test_a_duration_is_positive_and_finite(value):
    with pytest.raises(qsbx.InvalidOption, match="is not a duration"):
        parse_duration(value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"memory": "lots"}, "memory='lots' is not a size"),
        ({"memory": "1M"}, "memory cannot be 1 MiB"),
        ({"name": "../x"}, "not a valid sandbox name"),
        ({"name": "x\n"}, "not a valid sandbox name"),
        ({"image": "a,b=c"}, "not a valid image name"),
        ({"cpus": 0}, "cpus=0 is out of range"),
        ({"cpus": "2"}, "cpus='2' is out of range"),
        ({"accel": "fast"}, "use auto, kvm or tcg"),
        ({"memroy": "1G"}, "did you mean memory"),
        ({"env": {"A": 1}}, r"env\['A'\] must be text"),
        ({"env": {"A=B": ""}}, "contains '='"),
        ({"env": {"A": "\0"}}, "has a NUL"),
        ({"env": ["A=1"]}, "must be a mapping"),
        ({"labels": {"k": "v" * 200_000}}, "larger than 128 KiB"),
        ({"workdir": "here"}, "not absolute"),
        ({"persistent": "yes"}, "not True or False"),
        ({"volumes": {"/": "data"}}, "cannot be attached at /"),
        ({"volumes": {"/a": "data", "/b": "data"}}, "only once"),
        ({"volumes": {"/a": "one", "/a/": "two"}}, "same path"),
        ({"volumes": {"/a": "/home/me"}}, "not a valid volume name"),
    ],
)
def test_a_bad_option_names_its_cause(options, cause):
    with pytest.raises(qsbx.InvalidOption, match=cause):
        parse(**options)


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=4,
)


@given(st.sampled_from(sorted(SandboxOptions.__annotations__)), anything)
def test_no_value_raises_anything_but_invalid_option(name, value):
    try:
        options = parse(**{name: value})
    except qsbx.InvalidOption as error:
        assert error.message
    else:
        assert value is None or getattr(options, name) is not None


def test_none_turns_a_time_off_but_leaves_another_option_unset():
    options = parse(ttl=None, memory=None)
    assert (options.ttl, options.memory, options.idle) == (NEVER, None, None)


def test_every_state_can_be_destroyed_and_that_is_final():
    for state in qsbx.State:
        assert states.can_become(state, qsbx.State.DESTROYED)
        assert states.can_become(qsbx.State.DESTROYED, state) == (state == "destroyed")


def test_an_errors_text_cannot_drive_a_terminal():
    error = qsbx.BootError("no \x1b[2Jboot", console="a\x1b]0;title\x07\r\nb", hint="try again")
    assert str(error) == "no \\x1b[2Jboot\nconsole:\n  a\\x1b]0;title\\x07\n  b\nhint: try again"
