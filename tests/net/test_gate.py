"""A gate with no guest behind it."""

import pytest

from qsbx._model.network import Network
from qsbx._model.traffic import OutboundRequest
from qsbx._net.gate import Gate
from qsbx._net.host_network import HostNetwork


@pytest.mark.parametrize(
    ("rate", "taken", "limit"),
    [(3, 3, "3 lookups a second"), (1000, 256, "256 lookups waiting for the resolver")],
)
async def test_a_refused_lookup_names_the_limit_that_it_met(
    tmp_path, mock_clock, rate, taken, limit
):
    waiting, events, answers = [], [], []  # What is spawned never runs, so nothing is resolved.
    network = Network(max_lookups=rate)
    gate = Gate(
        "id", network, HostNetwork(tmp_path / "authority.pem", None), waiting.append, events.append
    )
    for number in range(taken + 1):
        gate.look_up(OutboundRequest(number=number + 1, host=b"a.test", port=None), answers.append)
    assert (len(waiting), answers) == (taken, ["refused"])
    assert [event.reason for event in events] == [f"over the limit of {limit}"]
