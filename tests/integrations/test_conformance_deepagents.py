"""LangChain's own suite for a Deep Agents sandbox."""

import pytest
from langchain_tests import integration_tests

from qsbx.integrations.deepagents import QsbxSandbox

# These cases contradict the protocol of Deep Agents 0.7, whose LocalShellBackend fails them too.
_RELATIVE = "the protocol has glob return absolute paths"
OUTDATED = {
    "test_glob": _RELATIVE,
    "test_glob_basic_pattern": _RELATIVE,
    "test_glob_hidden_files_explicitly": _RELATIVE,
    "test_glob_with_character_class": _RELATIVE,
    "test_glob_with_question_mark": _RELATIVE,
    "test_glob_with_directories": "the protocol has glob return only regular files",
    "test_write_existing_file_fails": "the protocol has write replace a file",
}


@pytest.fixture(autouse=True)
def outdated_cases_must_fail(request):
    if reason := OUTDATED.get(request.node.name):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))


# The suite's own `sandbox_backend` is such a fixture.
@pytest.mark.filterwarnings("ignore:Class-scoped fixtures defined as instance methods")
class TestSandbox(integration_tests.SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, embedded):
        with embedded.create() as sandbox:
            yield QsbxSandbox(sandbox)
