"""Pydantic AI's own suite, with every optional rule turned on."""

import pytest
from pydantic_ai.workspaces import conformance

from qsbx.integrations.pydantic_ai import QsbxWorkspaceBackend


@pytest.fixture(scope="module")
def shared_backend(embedded):
    return QsbxWorkspaceBackend(embedded)


class TestWorkspace(conformance.WorkspaceBackendSuite):
    @pytest.fixture
    def backend(self, shared_backend):
        return shared_backend

    @pytest.fixture
    def fresh_backend(self, embedded):
        yield lambda: QsbxWorkspaceBackend(embedded, labels={"fresh": ""})
        for info in embedded.list(labels={"fresh": ""}):
            embedded.get(info.id).destroy()

    @pytest.fixture
    def attach_backend(self, embedded):
        return lambda ref: QsbxWorkspaceBackend(embedded, ref=ref)

    @pytest.fixture
    def destroy_environment(self):
        async def destroy(backend):
            await (await backend.get_sandbox()).destroy()

        return destroy
