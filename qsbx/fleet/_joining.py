"""Joining a fleet: publishing a node's server, and reserving room in Ray for its sandboxes."""

import logging
from collections.abc import Sequence
from pathlib import Path

import trio

import qsbx
from qsbx import _tasks

from . import _ray, _recovering

_POLL_SECONDS = 1.0
_STARTUP_POLL_SECONDS = 0.05

_log = logging.getLogger("qsbx")


async def join(
    address: str,
    url: str,
    token: str,
    *,
    ca_certs: str | Path | None = None,
    node_ip: str | None = None,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Offer this machine's server to the fleet, until cancelled. Its sandboxes outlast that.

    If the server has a replicated store, this also recovers the sandboxes of nodes that die.

    Args:
        address: The HOST:PORT of the Ray cluster's head. This machine is one of its nodes.
        url: Where drivers and other nodes reach the server.
        token: What drivers use there. All who can use the cluster can read it.
        ca_certs: As in `connect`.
        node_ip: As in `open_fleet`.
    """
    opening = qsbx.connect(url, token, ca_certs=ca_certs)
    async with opening as host, _ray.connected(address, node_ip):
        home = store.host if (store := await host.store_info()) else ""
        pem = None if ca_certs is None else qsbx.check_options(ca_certs=ca_certs)["ca_certs"]
        node = await _ray.call(_ray.own_node)
        await _ray.call(_remove_stale_records, node, url)
        reservations = _Reservations(node)
        presence = await _ray.call(_reserve_presence, node)
        try:
            await reservations.reconcile(host)
            while (await _ray.call(_ray.group_status, presence)).node is None:
                await trio.sleep(_STARTUP_POLL_SECONDS)
            record = _ray.NodeRecord(
                url=url, token=token, ca_certs=pem, node=node, presence=presence, home=home
            )
            await _ray.call(_ray.publish, record)
            async with _tasks.open_nursery() as nursery:
                if home:
                    await _ray.call(_ray.put, f"home/{home}", node)
                    nursery.start_soon(_recovering.keep_recovering, url)
                task_status.started()
                await reservations.keep_reconciling(host)
        finally:
            for group in (presence, *reservations.own.values()):
                await _ray.call(_ray.release, group)


def _remove_stale_records(node: str, url: str) -> None:
    """Remove earlier records of this node, and those of dead nodes that Ray has forgotten."""
    records, machines = _ray.records(), _ray.machines()
    for record in records:
        if record.node == node or record.url == url or record.node not in machines:
            if _ray.group_status(record.presence).node is not None:
                raise qsbx.AlreadyExists(
                    f"this server or Ray node is in the fleet already, as {record.url}",
                    hint="each Ray node offers one server",
                )
            _ray.delete(f"node/{record.url}")


def _reserve_presence(node: str) -> str:
    """Reserve a tiny share of the node as a sign of life. Ray frees it when this process ends."""
    return _ray.reserve({f"node:{_ray.machines()[node].ip}": 0.001}, [node])


class _Reservations:
    """Each sandbox has one reservation: its driver's claim while that lives, or else one in `own`.

    So forks, arrivals and sandboxes that were made without the fleet are counted too.
    """

    def __init__(self, node: str) -> None:
        self._node = node
        self.own: dict[str, str] = {}

    async def keep_reconciling(self, host: qsbx.Host) -> None:
        while True:
            await trio.sleep(_POLL_SECONDS)
            try:
                await self.reconcile(host)
            except (qsbx.HostUnreachable, qsbx.OutcomeUnknown) as error:
                _log.warning("%s", error.message)

    async def reconcile(self, host: qsbx.Host) -> None:
        # In this order, a claim's sandbox is missing from the list only if it has gone.
        claims = await _ray.call(_ray.claims, self._node)
        await _ray.call(self._reconcile, claims, await host.list())

    def _reconcile(self, claims: Sequence[_ray.Claim], infos: Sequence[qsbx.SandboxInfo]) -> None:
        present, covered, being_created = {info.id for info in infos}, set(), 0
        for claim in claims:
            if _ray.group_status(claim.group).removed:
                _ray.delete(claim.key)
            elif not claim.sandbox:
                being_created += 1
            elif claim.sandbox in present:
                covered.add(claim.sandbox)
            else:
                _ray.drop(claim)
        for id in [id for id in self.own if id in covered or id not in present]:
            _ray.release(self.own.pop(id))
        unreserved = [info for info in infos if info.id not in covered and info.id not in self.own]
        for info in sorted(unreserved, key=lambda info: -info.created_at)[being_created:]:
            resources = {"CPU": float(info.cpus), "memory": info.memory}
            self.own[info.id] = _ray.reserve(resources, [self._node])
