"""What becomes of the tokens that moves make. The sandboxes are stopped, so no VM runs here."""

import contextlib
import json
import shutil
import time
import types

import attrs
import pytest

import qsbx
from qsbx._host import tokens
from qsbx._model import migration
from qsbx._model.records import Manifest
from qsbx._model.transport import REQUESTS
from qsbx._store import files, folders, qcow2
from qsbx._store.home import Home
from tests.support import records, serving
from tests.support.processes import eventually

DAY = 86400
SOON = 20  # Seconds, for what takes about one.


@contextlib.asynccontextmanager
async def open_site(home):
    """A server that other hosts reach through a link, which a test can take down."""
    async with qsbx.open_server(home, listen="ws://127.0.0.1:0") as server:
        token = await server.host.tokens.create(scopes="admin", ttl=None)
        async with (
            serving.link_to(server.urls[0]) as link,
            qsbx.connect(link.url, token.secret, reconnect=SOON) as host,
        ):
            yield types.SimpleNamespace(
                home=home, url=link.url, link=link, host=host, own=server.host
            )


@pytest.fixture
async def sites(tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        yield [await stack.enter_async_context(open_site(tmp_path / name)) for name in "abc"]


@pytest.fixture
def skip_days(monkeypatch):
    def skip(days):
        real = time.time
        monkeypatch.setattr(time, "time", lambda: real() + days * DAY)

    return skip


def plant(home, id="a" * 16, **changes):
    """Put a stopped sandbox in a home, with files that pass a destination's checks."""
    (folder := home / "sandboxes" / id).mkdir()
    sealed = {}
    for kind in ("kernel", "initrd", "raw"):
        (folder / "new").write_text(kind)
        sealed[kind] = files.seal(folder / "new", kind)
    base = records.manifest()
    hardware = attrs.evolve(
        base.hardware, kernel=sealed["kernel"], initrd=sealed["initrd"], runtime=sealed["raw"]
    )
    layers = (sealed["raw"], qcow2.new_layer(folder, base.disks[0].size))
    disks = (attrs.evolve(base.disks[0], layers=layers),)
    manifest = records.manifest(id=id, name=id, hardware=hardware, disks=disks, **changes)
    folders.Folder(folder).commit(manifest, durable=False)
    return id


async def travel(first, *others):
    """Move a new sandbox from site to site, and return the handle that has followed it."""
    sb = await first.own.get(plant(first.home))
    for site in others:
        await sb.migrate(site.host)
        await sb.info()
    return sb


async def minted(site):
    return [info for info in await site.own.tokens.list() if info.migration]


def minted_unasked(home):
    """Like `minted`, without the review that listing starts."""
    return [info for info in tokens.list_all(Home(home)) if info.migration]


def stands_in(home, token):
    return token.id in [info.stands_for for info in minted_unasked(home)]


def invitation_of(source, id):
    leaving = json.loads((source.home / "departures" / id / "record.json").read_text())["leaving"]
    return leaving["move"], leaving["to"]["token"]


async def ask(url, token, request):
    async with qsbx.connect(url, token) as host:
        return await host._transport.call(request)


async def test_a_destroyed_sandbox_leaves_no_token_on_any_host_that_it_passed(sites):
    a, b, c = sites
    sb = await travel(a, b, a, b, c)
    assert all([await minted(site) for site in sites])
    await sb.destroy()
    # The first is asked first, so the news has to come back through the second.
    assert [await minted(site) for site in sites] == [[], [], []]


@pytest.mark.parametrize("end", ["destroy", "ttl"])
async def test_tokens_go_without_anyone_listing_them(sites, end):
    a, b, _ = sites
    sb = await travel(a, b)
    assert minted_unasked(b.home)
    await (sb.destroy() if end == "destroy" else sb.update(ttl=0.01))
    await eventually(lambda: not minted_unasked(b.home), SOON)


async def test_tokens_go_with_a_sandbox_that_is_swept_after_its_owner(sites, tmp_path):
    a = sites[0]
    async with open_site(tmp_path / "d") as d:
        sb = await travel(a, d)
        await a.own.abandon(d.url, "it is about to stop")
    manifest = folders.Folder(folder := d.home / "sandboxes" / sb.id).read(Manifest)
    folders.Folder(folder).commit(attrs.evolve(manifest, persistent=False), durable=False)
    assert minted_unasked(d.home)
    async with qsbx.open_host(d.home):
        await eventually(lambda: not minted_unasked(d.home), SOON)


async def test_gc_asks_the_next_host(sites):
    a, b, c = sites
    await (await travel(a, b, c)).destroy()
    await b.own.gc()
    assert minted_unasked(b.home) == []


async def test_a_host_asks_the_next_by_itself(tmp_path, monkeypatch):
    monkeypatch.setattr("qsbx._host.retirement.REVIEW_SECONDS", 0.1)
    async with open_site(tmp_path / "a") as a, open_site(tmp_path / "b") as b:
        sb = await travel(a, b, a, b)
        assert minted_unasked(a.home)
        await sb.destroy()
        await eventually(lambda: not minted_unasked(a.home), SOON)


async def test_a_fork_keeps_the_tokens_that_cover_it_however_old(sites, skip_days):
    a, b, _ = sites
    sb = await travel(a, b)
    move, token = invitation_of(a, sb.id)
    fork = plant(b.home, "f" * 16, arrived_by=move)
    await sb.destroy()
    skip_days(31)
    await b.own.gc()
    async with qsbx.connect(b.url, token) as host:
        await (await host.get(fork)).destroy()
    assert await minted(b) == []


@pytest.mark.parametrize("fault", ["down", "deaf"])
async def test_a_host_that_gets_no_answer_keeps_its_tokens(sites, fault):
    a, b, c = sites
    sb = await travel(a, b, c)
    before = await minted(b)
    await sb.destroy()
    setattr(c.link, fault, True)
    assert await minted(b) == before != []
    setattr(c.link, fault, False)
    c.link.cut()
    assert await minted(b) == []


async def test_a_next_host_that_does_not_know_the_question_changes_nothing(sites, monkeypatch):
    a, b, c = sites
    monkeypatch.delitem(REQUESTS, "is_alive")
    sb = await travel(a, b, c)
    assert await minted(b) != []
    late = qsbx.Sandbox(a.host._transport, await sb.info())
    assert (await late.info()).state == "stopped"


async def test_a_revoked_invitation_is_not_taken_for_the_end_of_the_sandbox(sites):
    a, b, c = sites
    sb = await travel(c, a, b, c)
    await c.own.tokens.revoke(invitation_of(b, sb.id)[0])
    assert await minted(a) == await minted(b) == []  # They can lead nobody to it now.
    for site in (a, b):
        with pytest.raises(qsbx.NotFound) as caught:
            await site.own.get(sb.id)
        assert "has moved" in caught.value.hint


async def test_a_retired_token_can_only_learn_how_its_move_ended(sites):
    a, b, _ = sites
    sb = await travel(a, b)
    move, token = invitation_of(a, sb.id)
    await sb.destroy()
    await b.own.gc()
    plant(b.home, sb.id)  # It would be within the token's view.
    async with qsbx.connect(b.url, token) as host:
        call = host._transport.call
        stale = qsbx.Sandbox(host._transport, await (await b.own.get(sb.id)).info())
        for use in (
            host.list,
            host.images.list,
            stale.info,
            stale.destroy,
            lambda: host.audit.read(sb.id),
            lambda: call(migration.Delegate(move=move, holder=None)),
        ):
            with pytest.raises(qsbx.SandboxGone):
                await use()
        assert await call(migration.Settle(move=move)) is True
        with pytest.raises(qsbx.InvalidOption, match="has been made"):
            await call(migration.Withdraw(move=move, holder=None))


async def test_the_records_of_retired_tokens_and_old_moves_are_collected(sites, skip_days):
    a, b, _ = sites
    await (await travel(a, b, a, b)).destroy()
    assert await minted(a) == await minted(b) == []
    skip_days(31)
    for site in (a, b):
        await site.own.gc()
        assert len(list(site.home.glob("tokens/*"))) == 1
        kept = ("arrivals", "departures", "routes", "outbox")
        assert [path for part in kept for path in site.home.glob(f"{part}/*")] == []


async def test_a_client_that_comes_late_finds_the_sandbox_destroyed(sites):
    a, b, c = sites
    sb = await travel(a, b, c)
    info = await sb.info()
    await sb.destroy()
    assert await minted(c) == await minted(b) == []
    late = qsbx.Sandbox(a.host._transport, info)
    assert await late.destroy() == qsbx.Removal()
    with pytest.raises(qsbx.SandboxGone, match="destroyed"):
        await qsbx.Sandbox(b.host._transport, info).info()


async def test_an_invitation_that_is_never_used_lasts_a_day(sites, skip_days):
    b = sites[1]
    invited = await b.host._transport.call(migration.Invite(id=plant(b.home)))
    skip_days(0.9)
    assert [info.id for info in await minted(b)] == [invited.move]
    skip_days(0.2)
    assert await minted(b) == []
    assert await ask(b.url, invited.token, migration.Settle(move=invited.move)) is False
    await ask(b.url, invited.token, migration.Withdraw(move=invited.move, holder=None))
    assert not (b.home / "tokens" / invited.move).exists()


async def test_stored_tokens_of_a_sandbox_that_ended_long_ago_are_retired(tmp_path):
    text = json.loads((records.STORED / "token.json").read_text())
    text["info"]["expires_at"] = None
    async with qsbx.open_host(home := tmp_path / "home"):
        pass
    (folder := home / "tokens" / text["info"]["id"]).mkdir()
    (folder / "record.json").write_text(json.dumps(text))
    (home / "arrivals" / text["info"]["migration"]).touch()
    assert minted_unasked(home)
    async with qsbx.open_host(home) as host:
        assert await host.tokens.list() == []


async def follow(site, sb):
    """Make a token at the site that a sandbox left, and have a client follow it with that."""
    token = await site.own.tokens.create(ttl=None)
    async with qsbx.connect(site.url, token.secret) as client:
        await qsbx.Sandbox(client._transport, await sb.info()).info()
    return token


async def test_a_revocation_is_sent_again_until_it_arrives(sites):
    a, b, c = sites
    token = await follow(a, await travel(a, b, c))
    assert stands_in(b.home, token) and stands_in(c.home, token)
    c.link.down, dialled = True, c.link.connections
    await a.own.tokens.revoke(token.id)
    await eventually(lambda: c.link.connections > dialled and not stands_in(b.home, token), SOON)
    assert stands_in(c.home, token)
    c.link.down = False
    await eventually(lambda: not stands_in(c.home, token), SOON)
    await eventually(lambda: not list(b.home.parent.glob("*/outbox/*")), SOON)


@pytest.fixture
async def unsent(sites, tmp_path):
    """A home whose server revoked a token and stopped, while the next host was out of reach."""
    b = sites[1]
    async with open_site(tmp_path / "first") as a:
        token = await follow(a, await travel(a, b))
        b.link.down = True
        await a.own.tokens.revoke(token.id)
    assert stands_in(b.home, token)
    return a.home, b, token


async def test_a_revocation_is_sent_after_a_restart(unsent):
    home, b, token = unsent
    b.link.down = False
    async with qsbx.open_host(home):
        await eventually(lambda: not stands_in(b.home, token), SOON)


async def test_a_revocation_is_given_up_in_the_end(unsent, skip_days, caplog):
    home, _, _ = unsent
    assert list(home.glob("outbox/*"))
    skip_days(31)
    async with qsbx.open_host(home):
        await eventually(lambda: not list(home.glob("outbox/*")), SOON)
    assert "never answered a revocation" in caplog.text


@pytest.mark.parametrize("only_the_departure", [False, True])
async def test_a_revocation_reaches_a_host_that_the_sandbox_came_back_from(
    sites, only_the_departure
):
    a, b, _ = sites
    sb = await travel(a, b)
    token = await follow(a, sb)
    if only_the_departure:  # As in a home from before `routes` was kept.
        for route in a.home.glob("routes/*"):
            shutil.rmtree(route)
    await sb.migrate(a.host)
    assert stands_in(b.home, token)
    await a.own.tokens.revoke(token.id)
    await eventually(lambda: not stands_in(b.home, token), SOON)


async def test_a_revocation_passes_retired_tokens_to_reach_a_fork_that_moved_on(sites):
    a, b, c = sites
    sb = await travel(a, b)
    fork = await b.own.get(plant(b.home, "f" * 16, arrived_by=invitation_of(a, sb.id)[0]))
    token = await a.own.tokens.create()
    route = await ask(a.url, token.secret, migration.Locate(id=sb.id))
    async with qsbx.connect(route.url, route.token) as client:
        theirs = await client.get(fork.id)
        await fork.migrate(c.host)
        await theirs.info()
    await sb.destroy()
    assert await minted(b) == [] and stands_in(c.home, token)
    await a.own.tokens.revoke(token.id)
    await eventually(lambda: not stands_in(c.home, token), SOON)


async def test_a_failed_move_is_called_off_once_its_destination_is_back(sites):
    a, b, _ = sites
    id = plant(a.home)
    invited = await b.own._transport.call(migration.Invite(id=id))
    b.link.down = True
    request = migration.Migrate(
        sandbox=id, move=invited.move, url=b.url, token=invited.token, ca_certs="", timeout=60.0
    )
    async with qsbx.open_host(a.home) as source:
        with pytest.raises(qsbx.HostUnreachable):
            await source._transport.call(request)
    assert minted_unasked(b.home)
    b.link.down = False
    async with qsbx.open_host(a.home):
        await eventually(lambda: not minted_unasked(b.home), SOON)
