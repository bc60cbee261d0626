import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("agent_loop", "rolled back\nadd: 1 of 3 fixes passed; kept `sed -i 's/ - / + /' add.sh`"),
        ("with_mcp", "run: 42\n"),
        ("with_pydantic_ai", "The sandbox says 42\n"),
        ("with_inspect_ai", "accuracy: 1.0\n"),
        ("with_deepagents", "execute: 42\n"),
    ],
    ids=["loop", "mcp", "pydantic-ai", "inspect-ai", "deepagents"],
)
def test_the_example_runs(shared_home, name, expected):
    assert expected in subprocess.check_output([sys.executable, EXAMPLES / f"{name}.py"], text=True)
    assert list(shared_home.glob("sandboxes/*")) == []
