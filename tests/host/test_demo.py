"""`make demo` on the hosts that users have. Nothing can be installed or fetched meanwhile."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import bubblewrap, users

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.usefixtures("cached_home")]

CONDA = users.ROOT / ".venv/conda"
JAILED = {"seccomp", "no-new-privileges", "unprivileged"}


def demo(scratch, *, venv=Path(sys.prefix), without=(), ordinary=False):
    """Run it in a clone whose `.venv` is `venv`, and return the layers that it reports."""
    assert (venv / "installed.toml").exists(), "`make test-slow` installs this"
    for name in ("scripts", "examples"):
        shutil.copytree(users.ROOT / name, scratch / "clone" / name)
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(users.ROOT / name, scratch / "clone")
    (scratch / "clone/.venv").symlink_to(venv)
    variables = [
        f"PATH={bubblewrap.path_without(scratch / 'bin', ('apt-get', 'sudo', *without))}",
        f"HOME={scratch}",
        f"QSBX_HOME={users.stock(scratch / 'home')}",
        f"PYTHON={venv}/bin/python",
        "PIP_NO_INDEX=1",
    ]
    prefix = users.ordinary(scratch) if ordinary else []
    argv = [*prefix, "env", *variables, "make", "-C", scratch / "clone", "demo"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not re.search("None|Warning", done.stdout + done.stderr)
    before, after = re.search(r"counted on, from (\d+) to (\d+)", done.stdout).groups()
    assert int(before) < int(after)
    return set(re.search(r"confined by: (.*)", done.stdout)[1].split(", "))


def test_the_demo_runs_jailed_as_an_ordinary_user(scratch):
    assert demo(scratch, ordinary=True) >= JAILED | {"namespaces"}


def test_the_demo_runs_jailed_on_condas_python(scratch):
    assert demo(scratch, venv=CONDA) >= JAILED | {"namespaces"}


def test_the_demo_runs_jailed_without_bubblewrap(scratch):
    assert demo(scratch, without=["bwrap"], ordinary=True) >= JAILED | {"landlock"}


def test_what_depends_on_the_build_of_python_works_on_condas():
    tests = [
        "tests/net/test_trust.py::test_a_root_that_openssl_accepts_is_trusted_for_a_secret",
        "tests/net/test_trust.py::test_a_root_that_openssl_accepts_is_trusted_for_a_server",
        "tests/machine/test_confinement.py::test_a_vm_under_landlock_is_adopted_as_it_runs",
        "tests/cli/test_on_demand.py::test_it_keeps_only_the_variables_that_it_needs",
    ]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    argv = [CONDA / "bin/python", "-m", "pytest", "-q", "-m", "not slow", *tests]
    done = subprocess.run(argv, cwd=users.ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
