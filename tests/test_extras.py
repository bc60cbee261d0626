"""Whatever needs an extra names it, with the command that installs it."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

EXTRAS = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"][
    "optional-dependencies"
]


def command(*words):
    return f"sys.argv = {['qsbx', *words]}; import qsbx.cli; sys.exit(qsbx.cli.main())"


# For each extra: a module that it brings, and a use of it. `secrets` is tested with a guest.
USES = {
    "http": ("hypercorn", command("serve", "--http", "http://127.0.0.1:0")),
    "store": ("obstore", command("serve", "--store", "s3://bucket")),
    "mcp": ("mcp", command("mcp")),
    "tofu": ("tf", command("tofu", "install")),
    "ray": ("ray", "import qsbx.fleet.sync as fleet; fleet.open_fleet('[::1]:1').__enter__()"),
    "pydantic-ai": ("pydantic_ai", "import qsbx.integrations.pydantic_ai"),
    "inspect-ai": ("inspect_ai", "import qsbx.integrations.inspect_ai"),
    "deepagents": ("deepagents", "import qsbx.integrations.deepagents"),
    "harbor": ("harbor", "import qsbx.integrations.harbor"),
}


@pytest.mark.parametrize("extra", sorted(EXTRAS.keys() - {"dev", "dev-integrations", "secrets"}))
def test_a_missing_extra_is_named_with_its_command(extra, tmp_path, monkeypatch):
    module, use = USES[extra]
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("QSBX_HOME", str(tmp_path / "home"))
    program = f"import sys; sys.modules[{module!r}] = None; {use}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode != 0
    assert f"{sys.executable} -m pip install 'qsbx[{extra}]'" in done.stderr
