"""What hosts and clients make of a move, with sandboxes that are only a record. No VM runs here."""

import time

import pytest
import trio

import qsbx
from qsbx._host.dispatch import Dispatcher
from qsbx._migration.forwarding import Forwarding
from qsbx._model import migration
from qsbx._model.network import Network
from qsbx._model.records import Route
from qsbx._model.transport import Migrated
from qsbx._remote import moved as moved_sandboxes
from tests.support import records
from tests.support.processes import eventually

HOUR = 3600


@pytest.fixture
async def server(tmp_path):
    async with qsbx.open_server(tmp_path / "b", listen="ws://127.0.0.1:0") as opened:
        yield opened


@pytest.fixture
def offer(server, monkeypatch):
    """Offer the server one of ann's sandboxes. Return whether it gets past the tenant's limits."""

    async def let_in(self, request):
        return ("let in",)

    monkeypatch.setattr("qsbx._migration.arrival.Arrivals.offer", let_in)

    async def offer(ttl=HOUR, **network):
        manifest = records.manifest(
            tenant="ann", expires_at=ttl and time.time() + ttl, network=Network(**network)
        )
        invitation = await server.host._transport.call(migration.Invite(id=manifest.id))
        request = migration.Offer(move=invitation.move, manifest=manifest, checkpoints=(), files={})
        async with qsbx.connect(server.urls[0], invitation.token) as source:
            return await source._transport.call(request) == ("let in",)

    return offer


@pytest.mark.parametrize(
    ("sandbox", "cause"),
    [
        ({"allow": ("b.test",)}, "does not permit b.test"),
        ({"allow": ("a.test",), "extra_hosts": {"a.test": "10.0.0.1"}}, "extra_hosts"),
        ({"bridge": qsbx.Bridge("br0")}, "bridge"),
        ({"ttl": 2 * HOUR}, "ttl of at most 3600 s"),
        ({"ttl": None}, "ttl of at most 3600 s"),
    ],
)
async def test_a_destination_holds_a_tenant_to_its_own_limits(server, offer, sandbox, cause):
    assert await offer(**sandbox)  # The tenant has no token here yet.
    await server.host.tokens.create(tenant="ann", max_ttl=HOUR, allow=["a.test"])
    assert await offer(allow=("a.test",), ttl=HOUR + 5)  # Its clock may be a little behind.
    with pytest.raises(qsbx.PermissionDenied, match=f"tenant ann .*{cause}"):
        await offer(**sandbox)


async def test_one_token_must_allow_for_the_whole_sandbox(server, offer):
    await server.host.tokens.create(tenant="ann")
    await server.host.tokens.create(tenant="ann", max_disk="1G", allow=["a.test"])
    with pytest.raises(qsbx.CapacityError, match="max_disk"):
        await offer(allow=("a.test",))
    await server.host.tokens.create(tenant="ann", allow=["a.test"])
    assert await offer(allow=("a.test",))


@pytest.fixture
async def moved(server, tmp_path, monkeypatch):
    """A handle from one host, on a sandbox that has gone from there to the server."""
    monkeypatch.setattr(moved_sandboxes, "CHECK_SECONDS", 0.02)
    token = await server.host.tokens.create()

    async def locate(self, request):
        return Route(url=server.urls[0], token=token.secret, ca_certs="")

    async def call(self, principal, request, real=Dispatcher.call):
        if self.services.home.path.name == "a" and hasattr(request, "sandbox"):
            raise Migrated("it has moved")
        return await real(self, principal, request)

    monkeypatch.setattr(Forwarding, "locate", locate)
    monkeypatch.setattr(Dispatcher, "call", call)
    there = await server.host.get(records.plant(tmp_path / "b").id)
    async with qsbx.open_host(tmp_path / "a") as first:
        handle = qsbx.Sandbox(first._transport, await there.info())
        assert (await handle.info()).state == "stopped"
        yield first, handle, there, first._transport._way_to(there.id)


async def test_a_connection_is_closed_once_its_moved_sandbox_has_expired(moved):
    _, handle, there, connection = moved
    await trio.sleep(0.1)
    assert connection.connected
    await there.update(ttl=0.01)
    await eventually(lambda: not connection.connected)
    with pytest.raises(qsbx.SandboxGone, match="time to live"):
        await handle.info()
    assert await handle.destroy() == qsbx.Removal()


async def test_an_abandoned_host_is_not_taken_for_a_destroyed_sandbox(moved, server):
    first, handle, _, _ = moved
    await first.abandon(server.urls[0], "its machine burnt")
    await trio.sleep(0.1)
    with pytest.raises(qsbx.SandboxGone, match="burnt"):
        await handle.destroy()
