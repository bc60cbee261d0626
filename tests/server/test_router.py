"""Which redirects a router follows, with no host behind it."""

import pytest

from qsbx._model import requests
from qsbx._model.address import Endpoint
from qsbx._model.names import new_id
from qsbx._model.transport import Migrated, Moved, Principal
from qsbx._remote.remote import Remote
from qsbx._remote.router import Local, Router
from qsbx._remote.wire import Dialler


def spawn_nothing(job):
    pytest.fail("the router has begun to follow")


async def test_a_migration_is_left_to_the_client_unless_the_router_is_told_to_follow():
    class Dispatcher:
        async def call(self, principal, request):
            raise Migrated("it has moved")

    router = Router(Local(Dispatcher(), Principal("a client", new_id())), spawn_nothing)
    with pytest.raises(Migrated):
        await router.call(requests.Info(sandbox=new_id()))


async def test_a_server_cannot_redirect_its_client_to_a_local_socket(tmp_path):
    class Server(Remote):
        async def send(self, request):
            raise Moved(str(tmp_path / "other.sock"))

    server = Server(Dialler(Endpoint("unix", str(tmp_path / "server.sock"))), new_id(), 0)
    with pytest.raises(Moved):
        await Router(server, spawn_nothing).call(requests.Info(sandbox=new_id()))
