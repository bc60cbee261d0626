import attrs
import msgpack
import pytest

from qsbx._model import codec, guest
from qsbx._model.transport import REQUESTS


def test_a_request_survives_the_wire():
    request = guest.Poll(
        sandbox="s", id="p", reader=None, offsets=(3, None), wait=True, eager=False, epoch="e"
    )
    assert codec.load(guest.Poll, msgpack.unpackb(msgpack.packb(codec.dump(request)))) == request


@pytest.mark.parametrize("kind", REQUESTS.values(), ids=REQUESTS)
def test_every_request_is_frozen_plain_data(kind):
    with pytest.raises(ValueError, match="expected dict"):
        codec.load(kind, None)  # It would be a TypeError for a field that is not plain data.
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        object.__new__(kind).anything = 1


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"cpu_seconds": 1}, "keep_awake is missing"),
        ({"cpu_seconds": "1", "keep_awake": True}, "cpu_seconds: expected float, got str"),
        ({"cpu_seconds": 1, "keep_awake": 1}, "keep_awake: expected bool, got int"),
    ],
)
def test_wrong_data_names_the_field(data, cause):
    with pytest.raises(ValueError, match=cause):
        codec.load(guest.Status, data)


def test_fields_from_a_later_version_are_ignored():
    loaded = codec.load(guest.Status, {"cpu_seconds": 1, "keep_awake": True, "new": []})
    assert loaded == guest.Status(cpu_seconds=1.0, keep_awake=True)
