"""A command at its limit must still fit in a frame, beside all else that goes with it."""

import pytest

import qsbx
from qsbx._api.running import MAX_COMMAND, make_command


@pytest.mark.slow
async def test_the_longest_command_runs_with_variables_and_input(sb):
    words = ["x" * 65000] * (MAX_COMMAND // 65003)
    command = ["sh", "-c", 'printf %s "$A" "$@" | wc -c; wc -c', "sh", *words]
    result = await sb.run(command, env={"A": "a" * 120000}, stdin=bytes(1 << 16), check=True)
    assert result.stdout.split() == [str(120000 + 65000 * len(words)), str(1 << 16)]


@pytest.mark.parametrize(
    "command", ["x" * (MAX_COMMAND + 1), [""] * (1 << 20)], ids=["text", "words"]
)
def test_a_longer_one_is_refused(command):
    with pytest.raises(qsbx.InvalidOption, match=r"longer than 1\.5 MiB"):
        make_command(command)
