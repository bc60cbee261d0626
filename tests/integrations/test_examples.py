import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("agent_loop", "rolled back\nadd: 1 of 3 fixes passed; kept `sed -i 's/ - / + /' add.sh`"),
        ("edit_and_test", "net * tax fails\nnet + tax passes\nthe report ends: OK\n"),
        ("with_mcp", "run: 42\n"),
        ("with_pydantic_ai", "The sandbox says 42\n"),
        ("with_inspect_ai", "accuracy: 1.0\n"),
        ("with_deepagents", "execute: 42\n"),
    ],
    ids=["loop", "edit-and-test", "mcp", "pydantic-ai", "inspect-ai", "deepagents"],
)
def test_the_example_runs(shared_home, name, expected):
    assert expected in subprocess.check_output([sys.executable, EXAMPLES / f"{name}.py"], text=True)
    assert list(shared_home.glob("sandboxes/*")) == []


@pytest.mark.timeout(1200)
@pytest.mark.usefixtures("data")
def test_each_fork_of_a_loaded_dataset_returns_a_chart(tmp_path):
    command = [sys.executable, EXAMPLES / "charts_from_forks.py"]
    assert "rows: 150\n" in subprocess.check_output(command, text=True, cwd=tmp_path)
    charts = {path.read_bytes() for path in tmp_path.glob("*.png")}
    assert [chart[:4] for chart in charts] == [b"\x89PNG"] * 2
