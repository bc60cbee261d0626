"""The property test of two tenants, through each HTTP API."""

import random
import types
import urllib.parse

import pytest

import qsbx
from tests.server.test_tenants import CALLS, NAMES, Tenant
from tests.web.test_e2b import access


def quoted(key):
    return urllib.parse.quote(key, safe="")


class HostOverHttp:
    """As much of a `Host` as that test uses. It exports only what is absent, so that removes."""

    def __init__(self, api):
        self._api = api
        self.checkpoints = self._stored("checkpoints")
        self.volumes = self._stored("volumes")

    async def ask(self, method, path, body=None, **query):
        reply = await self._api.request(method, path, json=body, params=query)
        value = reply.json() if reply.content else {}
        if error := value.get("error"):
            raise getattr(qsbx, error["type"])(error["message"], hint=error["hint"])
        if "items" in value:
            return [types.SimpleNamespace(**each) for each in value["items"]]
        return types.SimpleNamespace(**value)

    def list(self):
        return self.ask("GET", "/sandboxes")

    async def create(self, **options):
        return self._sandbox(await self.ask("POST", "/sandboxes", options))

    async def get(self, key):
        return self._sandbox(await self.ask("GET", f"/sandboxes/{quoted(key)}"))

    def _stored(self, kind):
        def remove(key, *_):
            return self.ask("DELETE", f"/{kind}/{quoted(key)}")

        return types.SimpleNamespace(
            list=lambda **query: self.ask("GET", f"/{kind}", **query),
            create=lambda name, size: self.ask("POST", f"/{kind}", {"name": name, "size": size}),
            remove=remove,
            export=remove,
        )

    def _sandbox(self, info):
        def post(route, **body):
            return self.ask("POST", f"/sandboxes/{info.id}/{route}", body)

        async def fork(name):
            return [*map(self._sandbox, await post("forks", name=name))]

        info.fork, info.run = fork, lambda command, check: post("commands", command=command)
        info.checkpoint = lambda name: post("checkpoints", name=name)
        info.restore = lambda key: post("restore", checkpoint=key)
        info.destroy = lambda: self.ask("DELETE", f"/sandboxes/{info.id}")
        return info


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
async def test_two_tenants_that_use_each_others_names_and_ids_stay_apart(client_of, seed):
    dice, calls = random.Random(seed), [call for call in CALLS if call != "read_audit"]
    async with client_of(tenant="ann") as ann, client_of(tenant="bob") as bob:
        tenants = [Tenant("ann", HostOverHttp(ann), dice), Tenant("bob", HostOverHttp(bob), dice)]
        for _ in range(200):
            caller, other = dice.sample(tenants, 2)
            keys = dice.choice([NAMES, other.keys(), other.keys(), caller.keys()]) or NAMES
            await getattr(caller, dice.choice(calls))(dice.choice(keys))
            for each in tenants:
                await each.has_just_its_own()


class E2BTenant:
    """Makes calls through E2B's API, and foretells each outcome from its own calls alone."""

    def __init__(self, name, control):
        self.name, self.control = name, control
        self.sandboxes, self.snapshots = {}, {}  # By id, their secrets and their names.

    def keys(self):
        names = self.snapshots.values()
        return [*self.sandboxes, *self.snapshots, *names, *(f"{self.name}/{x}" for x in names)]

    def snapshot_of(self, key):
        short = key.removeprefix(f"{self.name}/")
        return next((id for id, name in self.snapshots.items() if id == key or name == short), None)

    async def ask(self, is_own, method, path, body=None):
        reply = await self.control.request(method, path, json=body)
        assert reply.is_success if is_own else reply.status_code in (400, 404), reply.text
        return reply.json() if is_own and reply.content else None

    async def add(self, made):
        self.sandboxes[made["sandboxID"]] = made["envdAccessToken"]
        owner = await self.control.get("/files?path=owner", headers=access(made))
        assert owner.status_code == 404 or owner.text == self.name
        await self.control.post("/files?path=owner", content=self.name, headers=access(made))

    async def create(self, key):
        if len(self.sandboxes) < 3:
            key = key if self.sandboxes else "base"
            is_own = key == "base" or self.snapshot_of(key)
            if made := await self.ask(is_own, "POST", "/v2/sandboxes", {"templateID": key}):
                await self.add(made)

    async def on(self, key, method, route="", body=None):
        path = f"/sandboxes/{quoted(key)}{route}"
        return await self.ask(key in self.sandboxes, method, path, body)

    async def fork(self, key):
        if len(self.sandboxes) < 3 and (forks := await self.on(key, "POST", "/fork", {})):
            await self.add(forks[0]["sandbox"])

    async def kill(self, key):
        await self.on(key, "DELETE")
        self.sandboxes.pop(key, None)

    async def pause(self, key):
        await self.on(key, "POST", "/pause", {})
        await self.on(key, "POST", "/connect", {})

    async def read(self, key):
        for id, secret in self.sandboxes.items():
            headers = access({"sandboxID": key, "envdAccessToken": secret})
            reply = await self.control.get("/files?path=owner", headers=headers)
            assert reply.text == self.name if id == key else reply.status_code == 401

    async def snapshot(self, key):
        for name in sorted({*NAMES} - {*self.snapshots.values()})[:1]:
            if made := await self.on(key, "POST", "/snapshots", {"name": name}):
                self.snapshots[made["snapshotID"]] = name

    async def remove_snapshot(self, key):
        await self.ask(id := self.snapshot_of(key), "DELETE", f"/templates/{quoted(key)}")
        self.snapshots.pop(id, None)

    async def has_just_its_own(self):
        listed = await self.ask(True, "GET", "/v2/sandboxes")
        assert {each["sandboxID"] for each in listed} == {*self.sandboxes}
        listed = await self.ask(True, "GET", "/snapshots")
        assert {each["snapshotID"]: each["names"][0] for each in listed} == self.snapshots


@pytest.mark.slow
async def test_two_tenants_stay_apart_through_e2bs_api(control_of):
    dice = random.Random(1)
    calls = ["create", "create", "fork", "kill", "pause", "read", "snapshot", "remove_snapshot"]
    async with control_of(tenant="ann") as ann, control_of(tenant="bob") as bob:
        tenants = [E2BTenant("ann", ann), E2BTenant("bob", bob)]
        for _ in range(250):
            caller, other = dice.sample(tenants, 2)
            keys = dice.choice([other.keys(), caller.keys()]) or NAMES
            await getattr(caller, dice.choice(calls))(dice.choice(keys))
            for each in tenants:
                await each.has_just_its_own()
