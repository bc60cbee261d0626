"""Reading `.dockerignore`."""

from pathlib import PurePosixPath

import pytest

import qsbx
from qsbx._api.dockerignore import Ignored
from tests.images.ignore_cases import CASES, PATHS


@pytest.mark.parametrize("rules", CASES)
def test_a_walk_leaves_out_what_docker_does(rules):
    def is_left_out(path):
        folders = map(str, PurePosixPath(path).parents[:-1])
        return ignored.leaves_out(path, False) or any(ignored.leaves_out(f, True) for f in folders)

    ignored = Ignored(rules)
    assert set(filter(is_left_out, PATHS)) == set(CASES[rules].split())


def test_an_ignored_folder_is_entered_only_for_an_exception_within_it():
    ignored = Ignored("data\nlogs\n!logs/*.keep")
    assert [ignored.leaves_out(name, True) for name in ("data", "logs")] == [True, False]


@pytest.mark.parametrize("pattern", ["[a", "[z-a]"])
def test_a_malformed_pattern_is_named(pattern):
    with pytest.raises(qsbx.InvalidOption, match="is malformed"):
        Ignored(pattern)
