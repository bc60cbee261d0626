"""Tenants are apart: each has its own names, and none can see, change or detect another."""

import contextlib
import io
import os
import random
import re

import pytest
import trio

import qsbx
from qsbx._store import folders
from tests.support import guests, records

NAMES = ("web", "Web", "db")
MAX_SANDBOXES = 2
CHECKPOINT_ID = re.compile(r"[0-9a-f]{16}\.[0-9a-f]{8}")


@pytest.fixture
async def server(home):
    async with qsbx.open_server(home, listen="ws://127.0.0.1:0") as server:
        yield server


@contextlib.asynccontextmanager
async def tenant(server, name):
    token = await server.host.tokens.create(tenant=name, scopes="manage")
    async with qsbx.connect(server.urls[0], token.secret) as host:
        yield host


@pytest.fixture
async def ann(server):
    async with tenant(server, "ann") as host:
        yield host


@pytest.fixture
async def bob(server):
    async with tenant(server, "bob") as host:
        yield host


class Tenant:
    """Makes calls, and foretells each outcome from its own calls alone."""

    def __init__(self, name, host, dice):
        self.name, self.host, self.dice = name, host, dice
        self.sandboxes, self.checkpoints, self.volumes = {}, {}, set()  # Names to ids.
        self.ever = set()

    def keys(self):
        both = (self.sandboxes, self.checkpoints)
        ids = [id for each in both for id in each.values()]
        return ids + [f"{self.name}/{name}" for name in (*self.sandboxes, *self.checkpoints)]

    def resolve(self, table, key):
        return key if key in table.values() else table.get(key.removeprefix(f"{self.name}/"))

    async def is_absent(self, call, key):
        """The answer must be the one for a key that nobody has ever used."""
        unused = re.sub("[0-9a-f]{8}", lambda _: os.urandom(4).hex(), key)
        unused = "unused" if unused == key else unused
        answers = []
        for each in (key, unused):
            with pytest.raises(qsbx.NotFound) as refusal:
                await call(each)
            answers.append(str(refusal.value).replace(repr(each), "KEY"))
        assert answers[0] == answers[1]

    async def make(self, call, name, taken):
        if "/" in name:
            with pytest.raises(qsbx.InvalidOption):
                await call(name)
        elif taken:
            with pytest.raises(qsbx.AlreadyExists):
                await call(name)
        else:
            return await call(name)
        return None

    async def add(self, call, name):
        if len(self.sandboxes) < MAX_SANDBOXES and (
            sb := await self.make(call, name, self.resolve(self.sandboxes, name))
        ):
            self.sandboxes[name] = sb.id
            self.ever.add(sb.id)
            await self.require_own(sb)

    async def require_own(self, sb):
        assert await guests.output(sb, f"cat owner || echo {self.name} | tee owner") == self.name

    async def any_sandbox(self):
        if not self.sandboxes:
            await self.create(self.dice.choice(NAMES))
        return await self.host.get(self.dice.choice(sorted(self.sandboxes)))

    async def create(self, key):
        await self.add(lambda name: self.host.create(name=name, **guests.SMALL), key)

    async def fork(self, key):
        async def call(name):
            return (await sb.fork(name=name))[0]

        sb = await self.any_sandbox()
        await self.add(call, key)

    async def get(self, key):
        if (id := self.resolve(self.sandboxes, key)) is None:
            return await self.is_absent(self.host.get, key)
        sb = await self.host.get(key)
        assert sb.id == id
        return sb

    async def destroy(self, key):
        if sb := await self.get(key):
            await sb.destroy()
            del self.sandboxes[sb.name]

    async def read_audit(self, key):
        async def read(key):
            return (await self.host.audit.verify(sandbox=key))[0].chain

        if id := self.resolve(self.sandboxes, key):
            assert await read(key) == id
        elif key not in self.ever:
            await self.is_absent(read, key)

    async def checkpoint(self, key):
        sb = await self.any_sandbox()
        if CHECKPOINT_ID.fullmatch(key):
            with pytest.raises(qsbx.InvalidOption, match="form of a checkpoint's id"):
                await sb.checkpoint(key)
        elif made := await self.make(sb.checkpoint, key, key in self.checkpoints):
            self.checkpoints[key] = made.id

    async def restore(self, key):
        sb = await self.any_sandbox()
        if self.resolve(self.checkpoints, key):
            await sb.restore(key)
            await self.require_own(sb)
        else:
            await self.is_absent(sb.restore, key)
            await self.is_absent(lambda key: self.host.create(checkpoint=key), key)
            await self.is_absent(lambda key: self.host.checkpoints.export(key, io.BytesIO()), key)

    async def remove_checkpoint(self, key):
        if id := self.resolve(self.checkpoints, key):
            await self.host.checkpoints.remove(key)
            self.checkpoints = {name: each for name, each in self.checkpoints.items() if each != id}
        else:
            await self.is_absent(self.host.checkpoints.remove, key)

    async def list_checkpoints(self, key):
        id = self.resolve(self.sandboxes, key) or key
        own = [each for each in self.checkpoints.values() if each.startswith(f"{id}.")]
        listed = {each.id for each in await self.host.checkpoints.list(sandbox=key)}
        assert listed == set(own)

    async def create_volume(self, key):
        if await self.make(
            lambda n: self.host.volumes.create(n, size="64M"), key, key in self.volumes
        ):
            self.volumes.add(key)

    async def remove_volume(self, key):
        if (name := key.removeprefix(f"{self.name}/")) in self.volumes:
            await self.host.volumes.remove(key)
            self.volumes.remove(name)
        else:
            await self.is_absent(self.host.volumes.remove, key)
            await self.is_absent(lambda key: self.host.create(volumes={"/v": key}), key)
            await self.is_absent(lambda key: self.host.volumes.export(key, io.BytesIO()), key)

    async def has_just_its_own(self):
        host = self.host
        assert {each.name: each.id for each in await host.list()} == self.sandboxes
        assert {each.name: each.id for each in await host.checkpoints.list()} == self.checkpoints
        assert {each.name for each in await host.volumes.list()} == self.volumes


CALLS = (
    *("create", "fork", "get", "destroy", "read_audit", "checkpoint", "restore"),
    *("remove_checkpoint", "list_checkpoints", "create_volume", "remove_volume"),
)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3, 4])
async def test_two_tenants_that_use_each_others_names_and_ids_stay_apart(ann, bob, seed):
    dice, heard = random.Random(seed), []
    tenants = [Tenant("ann", ann, dice), Tenant("bob", bob, dice)]

    async def listen(task_status):
        async with ann.events() as events:
            task_status.started()
            async for event in events:
                heard.append(event.sandbox)

    async with trio.open_nursery() as nursery:
        await nursery.start(listen)
        for _ in range(200):
            caller, other = dice.sample(tenants, 2)
            keys = dice.choice([NAMES, other.keys(), other.keys(), caller.keys()]) or NAMES
            await getattr(caller, dice.choice(CALLS))(dice.choice(keys))
            for each in tenants:
                await each.has_just_its_own()
        nursery.cancel_scope.cancel()
    assert heard and set(heard) <= tenants[0].ever


async def test_a_checkpoints_id_is_never_taken_for_a_name(ann, bob):
    hers, his = await ann.create(**guests.SMALL), await bob.create(**guests.SMALL)
    await hers.files.write("owner", "ann")
    checkpoint = await hers.checkpoint("mine")
    with contextlib.suppress(qsbx.InvalidOption):
        await his.checkpoint(checkpoint.id)
    await his.checkpoint("mine")
    await hers.restore(checkpoint)
    assert await hers.files.read_text("owner") == "ann"
    await ann.checkpoints.remove(checkpoint)
    assert [each.name for each in await bob.checkpoints.list()] == ["mine"]


@pytest.mark.slow
async def test_the_operator_says_whose_it_means_when_a_name_is_shared(server, ann, bob):
    operator = server.host
    await ann.volumes.create("data", size="64M")
    async with await ann.create(name="web", volumes={"/v": "data"}) as hers:
        await hers.run("echo ann >/v/owner", check=True)
        assert (await operator.get("web")).id == hers.id
        await bob.volumes.create("data", size="64M")
        his = await bob.create(name="web", **guests.SMALL)
        with pytest.raises(qsbx.InvalidOption, match="ann/web"):
            await operator.get("web")
        assert (await operator.get("bob/web")).id == his.id
        await his.checkpoint("ready")
    for bare in ({"volumes": {"/v": "data"}}, {"checkpoint": "ready"}):
        with pytest.raises(qsbx.NotFound):
            await operator.create(**bare)
    both = {"/ann": "ann/data", "/bob": "bob/data"}
    async with await operator.create(name="web", volumes=both) as own:
        assert (await operator.get("web")).id == own.id
        await own.run("sed s/ann/bob/ /ann/owner >/bob/owner", check=True)
    for name, host in (("ann", ann), ("bob", bob)):
        async with await host.create(volumes={"/v": "data"}) as sb:
            assert await sb.files.read_text("/v/owner") == f"{name}\n"


async def test_a_lookup_on_a_private_network_reads_no_other_sandbox(home, monkeypatch):
    def counted(kind, text, origin):
        read.append(origin)
        return decode(kind, text, origin)

    async with qsbx.open_host() as host:
        sb = await host.create(private_network="team", **guests.SMALL)
        for n in range(50):
            records.plant(home, id=f"{n:016x}", name=f"other-{n}")
        read, decode = [], folders.decode
        monkeypatch.setattr(folders, "decode", counted)
        await sb.run("for n in 1 2 3 4 5; do : </dev/tcp/x$n.internal/80; done")
        assert len(read) < 100  # One sweep may fall in this time.
