"""A sandbox's name serves wherever its id does. No VM runs here."""

import json

import attrs
import pytest
import trio

import qsbx
from qsbx._host.registry import Registry
from qsbx._model import codec
from qsbx._model.records import Snapshot
from qsbx._store import folders
from tests.support import records


@pytest.fixture(params=[{}, {"tenant": "ann"}, {"sandbox": "example"}], ids=str)
async def hosts(tmp_path, request):
    async with qsbx.open_server(tmp_path, listen="ws://127.0.0.1:0") as server:
        records.plant(tmp_path, tenant="ann")
        token = await server.host.tokens.create(**request.param)
        async with qsbx.connect(server.urls[0], token.secret) as client:
            yield server.host, client


async def test_events_are_followed_by_name(hosts):
    operator, client = hosts
    sandbox = await operator.get("example")
    async with client.events(sandbox="example") as events:
        await sandbox.update(labels={})
        with trio.fail_after(30):
            assert (await anext(events)).sandbox == sandbox.id


async def test_checkpoints_are_listed_by_name(hosts, tmp_path):
    operator, client = hosts
    stored = codec.load(Snapshot, json.loads((records.STORED / "checkpoint.json").read_text()))
    id = (await operator.get("example")).id
    (folder := tmp_path / "checkpoints/ready").mkdir()
    snapshot = attrs.evolve(stored, name="ready", sandbox=id, tenant="ann")
    folders.Folder(folder).commit(snapshot, durable=False)
    assert [each.name for each in await client.checkpoints.list(sandbox="example")] == ["ready"]
    assert await client.checkpoints.list(sandbox="other") == []


async def test_a_tenant_is_never_shown_what_takes_the_place_of_its_sandbox(tmp_path, monkeypatch):
    async def find_another(self, key, real=Registry.find):
        return attrs.evolve(await real(self, key), id="f" * 16, tenant=None)

    async with qsbx.open_server(tmp_path, listen="ws://127.0.0.1:0") as server:
        planted = records.plant(tmp_path, tenant="ann")
        token = await server.host.tokens.create(tenant="ann")
        async with qsbx.connect(server.urls[0], token.secret) as client:
            assert (await client.get("example")).id == planted.id
            monkeypatch.setattr(Registry, "find", find_another)
            with pytest.raises(qsbx.NotFound):
                await client.get("example")
