"""LangChain's own suite for a Deep Agents sandbox."""

import pytest
from langchain_tests import integration_tests

from qsbx.integrations.deepagents import QsbxSandbox


# The suite's own `sandbox_backend` is such a fixture.
@pytest.mark.filterwarnings("ignore:Class-scoped fixtures defined as instance methods")
class TestSandbox(integration_tests.SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, embedded):
        with embedded.create() as sandbox:
            yield QsbxSandbox(sandbox)
