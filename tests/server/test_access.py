"""Every operation with every kind of token."""

import contextlib
import enum
import json
import types
import typing
from pathlib import Path

import attrs
import pytest

import qsbx
from qsbx._host.bus import Bus
from qsbx._host.dispatch import Dispatcher
from qsbx._model.transport import REQUESTS, Use
from tests.support import guests, network
from tests.support.processes import eventually

STORED = Path(__file__).parents[1] / "store/format-1"

# What each operation needs, and what it is about. This is written out, not derived from the code.
TABLE = {
    ("read", "sandbox"): "find info stats list_exposures read_audit verify_audit tie locate",
    ("read", "any"): "list_sandboxes list_checkpoints list_volumes list_images events moves",
    ("exec", "sandbox"): """wake peek console run spawn poll listen wait write close_stdin signal
        resize kill abandon forget release processes open_shell open_file read_file create_file
        write_file stat list mkdir remove move copy chmod set_attributes symlink sync connect
        receive send disconnect wait_for_port check_health watch_attempt
        list_tree inspect_tree read_tree change_tree
        open_watch read_watch scan_folders digest_files read_files swap_entries
        open_kernel run_cell poll_cell interrupt_kernel kill_kernel""",
    ("manage", "sandbox"): """pause sleep stop start reboot destroy update checkpoint restore fork
        expose unexpose remove_checkpoint remove_volume export persist""",
    ("manage", "any"): "create create_volume inspect_image",
    ("read", "no sandbox's"): "disk_usage inspect_store",
    ("manage", "no sandbox's"): "recover",
    ("read", "the host's"): "inspect_host",
    ("read", "the caller's"): "console_link",
    ("admin or tenant", "any"): "plan_image assemble_image tag_image remove_image upload",
    ("admin or tenant", "sandbox"): "commit",
    ("admin", "any"): """prepare_image build_image import_image import_checkpoint
        import_volume gc create_token list_tokens revoke_token invite migrate reclaim
        set_draining duties offer put prepare_arrival sum_memory take_over settle delegate
        withdraw is_alive keep_pool wait_for_pool""",
    ("nobody", "any"): "connect_peer connect_peer_udp disconnect_peer",
}
NEEDS = {op: need for need, ops in TABLE.items() for op in ops.split()}
RANKS = ["read", "exec", "manage", "admin", "nobody"]

# For each kind: its options, its widest scope, and whose things it sees.
TOKENS = {
    "admin": ({"scopes": "admin"}, "admin", {"ann", "bob", None}),
    "manage": ({}, "manage", {"ann", "bob", None}),
    "exec": ({"scopes": "exec"}, "exec", {"ann", "bob", None}),
    "read": ({"scopes": "read"}, "read", {"ann", "bob", None}),
    "tenant": ({"tenant": "ann"}, "manage", {"ann"}),
    "tenant's exec": ({"tenant": "ann", "scopes": "exec"}, "exec", {"ann"}),
    "tenant's read": ({"tenant": "ann", "scopes": "read"}, "read", {"ann"}),
    "sandbox": ({"sandbox": "ann-box"}, "exec", {"ann"}),
    "sandbox's read": ({"sandbox": "ann-box", "scopes": "read"}, "read", {"ann"}),
}


def blank(kind):
    if isinstance(kind, types.UnionType):
        return None
    if attrs.has(kind):
        hints = typing.get_type_hints(kind)
        needed = [f.name for f in attrs.fields(kind) if f.default is attrs.NOTHING]
        return {name: blank(hints[name]) for name in needed}
    if isinstance(kind, enum.EnumType):
        return next(iter(kind)).value
    return {str: "x", int: 1, float: 1.0, tuple: []}.get(
        origin := typing.get_origin(kind) or kind, origin()
    )


def sample(op, sandbox, name):
    """Return a well-formed request about a sandbox, and the checkpoint and volume of `name`."""
    args = blank(REQUESTS[op])
    if op == "offer":
        args["manifest"] = json.loads((STORED / "sandbox.json").read_text())
        del args["manifest"]["format"]
    elif op == "assemble_image":
        args |= {"diff_ids": ["sha256:" + "0" * 64], "uploads": [None]}
    elif op == "migrate":
        args["url"] = "ws://127.0.0.1"
    elif op == "locate":
        args["id"] = sandbox
    args |= {key: name for key in ("checkpoint", "key", "name") if key in args}
    if op in ("find", "read_audit", "verify_audit"):
        args["key"] = sandbox
    elif isinstance(args.get("sandbox"), str):
        args["sandbox"] = sandbox
    args |= {"export": {"kind": "volume"}, "create_token": {"scopes": ["read"]}}.get(op, {})
    return qsbx._model.codec.load(REQUESTS[op], args)


@contextlib.asynccontextmanager
async def tenant(server, name, **options):
    token = await server.host.tokens.create(tenant=name, **options)
    async with qsbx.connect(server.urls[0], token.secret) as host:
        yield host


@pytest.fixture
async def server(home):
    async with qsbx.open_server(home, listen="ws://127.0.0.1:0") as opened:
        yield opened
        for info in await opened.host.list():
            await (await opened.host.get(info.id)).destroy()


@pytest.fixture
async def owners(server):
    """For two tenants and the operator: a sandbox, a checkpoint and a volume."""
    made = {}
    async with tenant(server, "ann") as ann, tenant(server, "bob") as bob:
        for name, host in (("ann", ann), ("bob", bob), (None, server.host)):
            sb = await host.create(name=f"{name}-box".lower(), persistent=True, **guests.SMALL)
            await sb.sleep()
            await sb.checkpoint(f"{name}-thing")
            await host.volumes.create(f"{name}-thing", size="16M")
            made[name] = sb.id
    return made


def test_the_table_has_every_operation():
    assert set(NEEDS) == set(REQUESTS)


async def test_each_token_reaches_the_host_with_just_what_it_may(server, owners, monkeypatch):
    reached, wanted, real_call = [], [None], Dispatcher.call

    def stop_here(request):
        if request.op == wanted[0]:
            reached.append(request)
            raise qsbx.BuildError("reached")

    async def call(self, principal, request):
        stop_here(request)
        return await real_call(self, principal, request)

    def open_stream(self, principal, request, real=Dispatcher.open_stream):
        stop_here(request)
        return real(self, principal, request)

    def subscribe(self, wants, real=Bus.subscribe):
        stop_here(REQUESTS["events"])
        return real(self, wants)

    monkeypatch.setattr(Bus, "subscribe", subscribe)
    monkeypatch.setattr(Dispatcher, "call", call)
    monkeypatch.setattr(Dispatcher, "open_stream", open_stream)

    async def outcome(host, request):
        reached.clear()
        wanted[0], error = request.op, None
        try:
            if request.stream:
                async with host._transport.open_stream(request):
                    pass
            else:
                await host._transport.call(request)
            if request.use is Use.POSTED:  # It has no reply, but comes before the next call.
                await host.images.list()
        except qsbx.Error as caught:
            error = caught
        finally:
            wanted[0] = None
        if reached:
            return "reached"
        if request.use is Use.POSTED:
            return "dropped"
        hidden = error is None or isinstance(error, qsbx.NotFound | qsbx.SandboxGone)
        return "hidden" if hidden else type(error).__name__

    wrong, tried = [], 0
    for kind, (options, widest, sees) in TOKENS.items():
        token = await server.host.tokens.create(**options)
        async with qsbx.connect(server.urls[0], token.secret) as host:
            for op, (needs, about) in NEEDS.items():
                for whose, sandbox in owners.items():
                    expected = "hidden" if about == "sandbox" and whose not in sees else "reached"
                    either = "manage" if "tenant" in options else "admin"
                    rank = RANKS.index(either if needs == "admin or tenant" else needs)
                    barred = {"no sandbox's": {"sandbox"}, "the host's": {"sandbox", "tenant"}}
                    if rank > RANKS.index(widest) or options.keys() & barred.get(about, set()):
                        expected = "PermissionDenied"
                    if REQUESTS[op].use is Use.POSTED and expected != "reached":
                        expected = "dropped"
                    got = await outcome(host, sample(op, sandbox, f"{whose}-thing"))
                    tried += 1
                    if got != expected:
                        wrong.append((kind, op, whose, expected, got))
    assert wrong == []
    assert tried == len(TOKENS) * len(REQUESTS) * 3


async def test_a_tenant_sees_only_its_own_and_the_rest_as_absent(server, owners):
    async with tenant(server, "ann") as ann, ann.events() as events:
        assert [info.name for info in await ann.list()] == ["ann-box"]
        assert [each.name for each in await ann.checkpoints.list()] == ["ann-thing"]
        assert [each.name for each in await ann.volumes.list()] == ["ann-thing"]
        own = await ann.get("ann-box")
        for attempt in (
            ann.get,
            own.restore,
            lambda name: ann.audit.read(name),
            lambda name: ann.create(checkpoint=name),
            lambda name: ann.create(volumes={"/data": name}),
        ):
            for theirs in ("bob-box", "bob-thing"):
                texts = []
                for name in (theirs, "nothing"):
                    with pytest.raises(qsbx.NotFound) as caught:
                        await attempt(name)
                    texts.append(str(caught.value).replace(name, "NAME"))
                assert texts[0] == texts[1]
        with pytest.raises(qsbx.PermissionDenied, match="one sandbox at a time"):
            await ann.audit.read()
        with pytest.raises(qsbx.PermissionDenied):
            await ann.images.export("base", "/dev/null")
        await (await server.host.get("bob-box")).update(labels={"a": "b"})
        await own.update(labels={"a": "b"})
        assert (await anext(events)).sandbox == own.id
        (child,) = await own.fork()
        assert (await child.info()).tenant == "ann"
        assert "token" in (await ann.audit.read("ann-box", types="update"))[0].data["principal"]
    denials = await server.host.audit.read(denied=True)
    assert {"find", "restore", "create", "export"} <= {e.data["operation"] for e in denials}


async def test_tenants_do_not_share_a_private_network_of_the_same_name(server):
    options = {"private_network": "team", **guests.SMALL}
    async with tenant(server, "ann") as ann, tenant(server, "bob") as bob:
        web = await ann.create(name="web", **options)
        await web.spawn(["python3", "-m", "http.server", "80"], user="root")
        await web.run("until curl -s localhost; do sleep 0.2; done")
        fetch = "curl -fsS -o /dev/null http://web.internal/"
        assert (await (await ann.create(**options)).run(fetch)).ok
        assert "Could not resolve" in (await (await bob.create(**options)).run(fetch)).stderr


async def test_quotas_hold_against_calls_at_once_and_free_up_again(server):
    limits = {"max_sandboxes": 3, "max_memory": "512M", "max_disk": "21G", "max_ttl": "1h"}
    async with tenant(server, "ann", max_cpus=4, allow=["*.a.test:443"], **limits) as ann:

        async def attempt():
            with contextlib.suppress(qsbx.CapacityError):
                return await ann.create(persistent=True, **guests.SMALL)

        first, second = filter(None, await qsbx._tasks.gather([attempt] * 5))
        info = await first.info()
        assert info.expires_at - info.created_at == pytest.approx(3600, abs=60)
        for refused, cause in [
            (first.fork, "max_memory"),
            (first.checkpoint, "max_disk"),
            (lambda: first.update(disk="12G"), "max_disk"),
            (lambda: ann.volumes.create("data", size="2G"), "max_disk"),
            (lambda: ann.create(cpus=3), "max_cpus"),
        ]:
            with pytest.raises(qsbx.CapacityError, match=cause):
                await refused()
        for options in [{"ttl": None}, {"ttl": "2h"}, {"allow": ["b.test"]}, {"allow": "x.a.test"}]:
            for change in (first.update, first.fork, ann.create):
                with pytest.raises(qsbx.PermissionDenied):
                    await change(**options)
        with pytest.raises(qsbx.PermissionDenied, match="extra_hosts"):
            await first.update(extra_hosts={"x.a.test": network.PUBLIC})
        with pytest.raises(qsbx.PermissionDenied, match="emulation"):
            await ann.create(accel="tcg")
        with pytest.raises(qsbx.PermissionDenied, match="nested"):
            await ann.create(nested=True)
        await first.update(allow=["x.a.test:443"], ttl="30m", disk="11G")
        await first.destroy()
        assert len(await second.fork()) == 1


async def test_revoking_a_token_ends_its_calls_and_its_passing_sandboxes(server):
    token = await server.host.tokens.create("ci")
    async with qsbx.connect(server.urls[0], token.secret) as host:
        sb = await host.create(**guests.SMALL)
        with pytest.raises(qsbx.PermissionDenied):
            await sb.run("echo; sleep 600", on_stdout=lambda _: server.host.tokens.revoke("ci"))
        await eventually(lambda: guests.is_gone(qsbx.Sandbox(server.host._transport, sb))())
        with pytest.raises(qsbx.PermissionDenied):
            await host.list()


@pytest.mark.parametrize("op", ["fork", "update"])
@pytest.mark.parametrize("option", [{"volumes": {"/v": {"volume": "theirs"}}}, {"tenant": "bob"}])
def test_a_request_cannot_carry_an_option_that_its_handle_would_refuse(op, option):
    with pytest.raises(qsbx.InvalidOption, match="not an option here"):
        qsbx._model.codec.load(REQUESTS[op], {"sandbox": "a", "count": 1, "options": option})
