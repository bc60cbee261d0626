"""Every use of Ray: its node table, its placement groups and its key-value store.

There is no task, actor or object, so nothing is pickled. Every call blocks: use `call`.
"""

import contextlib
import ipaddress
import json
import logging
import os
import socket
import urllib.parse
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any, TypeVar

import attrs
import trio

import qsbx
from qsbx import _extras, _tasks

T = TypeVar("T")

_NAMESPACE = "qsbx-1"
_DIAL_SECONDS = 5


@attrs.frozen(kw_only=True)
class NodeRecord:
    """A node's entry in Ray's store. It takes sandboxes while the group `presence` exists.

    `home` is its id in the replicated store, if it has one.
    """

    url: str
    token: str = attrs.field(repr=False)
    ca_certs: str | None
    node: str
    presence: str
    home: str = ""


@attrs.frozen(kw_only=True)
class Machine:
    """A node in Ray's table. `death` is why it died, or None."""

    ip: str
    cpus: int
    memory: int
    death: str | None


@attrs.frozen(kw_only=True)
class Claim:
    """A driver's placement group, and the sandbox that it is for: "" until it is created."""

    node: str
    group: str
    sandbox: str = ""

    @property
    def key(self) -> str:
        return f"claim/{self.node}/{self.group}/{self.sandbox}"


@attrs.frozen
class GroupStatus:
    """A placement group's state. `refused` means that Ray has looked, and found no room."""

    node: str | None
    refused: bool
    removed: bool


def _ray() -> Any:
    import ray

    return ray


def _store() -> Any:
    from ray.experimental import internal_kv

    return internal_kv


async def call(function: Callable[..., T], *args: Any) -> T:
    """Make a blocking call to its end, even if cancelled, so that no reservation leaks."""

    def work() -> T:
        try:
            return function(*args)
        except (_ray().exceptions.RayError, OSError) as error:
            raise qsbx.HostUnreachable(f"cannot use the Ray cluster: {error}") from None

    return await _tasks.shielded(trio.to_thread.run_sync, work)


@contextlib.asynccontextmanager
async def connected(address: str, node_ip: str | None) -> AsyncIterator[None]:
    """Be a driver of a cluster that is running, unless this process is one already."""
    place = _parse(address)
    node_ip = node_ip or os.environ.get("QSBX_NODE_IP") or None
    try:
        ipaddress.ip_address(node_ip or "::1")
    except ValueError:
        raise qsbx.InvalidOption(f"the node's address {node_ip!r} is no IP address") from None
    _extras.require("ray", "a fleet")
    began = await call(_init, place, address, node_ip)
    try:
        await trio.lowlevel.checkpoint()
        yield
    finally:
        if began:
            await call(_shutdown)


def _parse(address: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address:
            return parts.hostname, parts.port
    hint = "give its head's HOST:PORT, as to `ray start --address`"
    raise qsbx.InvalidOption(f"{address!r} is not the address of a Ray cluster", hint=hint)


def _init(place: tuple[str, int], address: str, node_ip: str | None) -> bool:
    if _ray().is_initialized():
        return False
    try:  # Ray itself would go on trying for minutes.
        socket.create_connection(place, _DIAL_SECONDS).close()
    except OSError as error:
        message = f"cannot reach Ray at {address}: {error.strerror or error}"
        raise qsbx.HostUnreachable(message, hint="is `ray start --head` running there?") from None
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        with _uploading_nothing():
            _ray().init(address, _node_ip_address=node_ip, **quiet)
    except (OSError, RuntimeError, ValueError) as error:
        hint = "this machine must be a node of the cluster, and have its token"
        raise qsbx.HostUnreachable(f"cannot use Ray at {address}: {error}", hint=hint) from None
    # Despite `log_to_driver`, Ray would report a node's death on stdout, amid a command's output.
    _ray()._private.worker._worker_logs_enabled = False
    return True


def _shutdown() -> None:
    _ray().shutdown()
    _ray()._private.worker._worker_logs_enabled = True


@contextlib.contextmanager
def _uploading_nothing() -> Iterator[None]:
    """Under `uv run`, Ray would send the working folder to the cluster, for tasks that we lack.

    The variable of this name is read when Ray is imported, which the program may have done.
    """
    from ray._private import ray_constants

    before = ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    try:
        yield
    finally:
        ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = before


def own_node() -> str:
    return str(_ray().get_runtime_context().get_node_id())


def machines() -> dict[str, Machine]:
    return {
        node["NodeID"]: Machine(
            ip=node["NodeManagerAddress"],
            cpus=int(node["Resources"].get("CPU", 0)),
            memory=int(node["Resources"].get("memory", 0)),
            death=None if node["Alive"] else node.get("DeathReasonMessage") or "no reason given",
        )
        for node in _ray().nodes()
    }


def reserve(resources: dict[str, float], nodes: Iterable[str]) -> str:
    """Ask for room on one of `nodes`, and return the group's id. It ends with this driver."""
    selector = {"ray.io/node-id": f"in({','.join(nodes)})"}
    return str(_ray().util.placement_group([resources], bundle_label_selector=[selector]).id.hex())


def _group(id: str) -> Any:
    from ray.util.placement_group import PlacementGroup

    return PlacementGroup(_ray().PlacementGroupID(bytes.fromhex(id)))


def group_status(group: str) -> GroupStatus:
    table = _ray().util.placement_group_table(_group(group)) or {"state": "REMOVED"}
    return GroupStatus(
        node=table["bundles_to_node_id"][0] if table["state"] == "CREATED" else None,
        refused=table.get("stats", {}).get("scheduling_state") in ("NO_RESOURCES", "INFEASIBLE"),
        removed=table["state"] == "REMOVED",
    )


def release(group: str) -> None:
    _ray().util.remove_placement_group(_group(group))


def put(key: str, value: str = "1") -> None:
    _store()._internal_kv_put(key, value, namespace=_NAMESPACE)


def delete(key: str) -> None:
    _store()._internal_kv_del(key, namespace=_NAMESPACE)


def keys(prefix: str) -> list[str]:
    found = _store()._internal_kv_list(prefix, namespace=_NAMESPACE)
    return [key.decode().removeprefix(prefix) for key in found]


def publish(record: NodeRecord) -> None:
    put(f"node/{record.url}", json.dumps(attrs.asdict(record)))


def records() -> list[NodeRecord]:
    texts = (get(f"node/{url}") for url in keys("node/"))
    return [NodeRecord(**json.loads(text)) for text in texts if text]


def claims(node: str) -> list[Claim]:
    pairs = (key.split("/") for key in keys(f"claim/{node}/"))
    return [Claim(node=node, group=group, sandbox=sandbox) for group, sandbox in pairs]


def drop(claim: Claim) -> None:
    release(claim.group)
    delete(claim.key)


def get(key: str) -> str | None:
    value = _store()._internal_kv_get(key, namespace=_NAMESPACE)
    return None if value is None else str(value.decode())


def homes() -> dict[str, str]:
    """Return the node of each home that has a replicated store, by the home's id there."""
    return {home: node for home in keys("home/") if (node := get(f"home/{home}"))}
