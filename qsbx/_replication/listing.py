"""Describing what a store holds."""

from .._bucket import hosts
from .._bucket.entries import KINDS, Entry
from .._model.records import Manifest, Snapshot
from .._model.storing import StoredItem
from .._store.home import blocking
from . import mirroring
from .link import Link


async def items(link: Link, tenant: str | None) -> tuple[StoredItem, ...]:
    """Return all, or one tenant's with the operator's images."""
    await link.join()
    found, others = await link.read_all(), await link.run(hosts.living) - {link.host}

    def describe(entry: Entry) -> StoredItem | None:
        if (thing := entry.thing) is None:
            return None
        if tenant not in (None, thing.tenant) and not (entry.image and thing.tenant is None):
            return None
        if isinstance(thing, Manifest):
            is_here = entry.host == link.host and thing.id in link.home.sandboxes
            is_elsewhere = entry.host in others or entry.moved_to is not None
        else:
            is_here, is_elsewhere = mirroring.place_of(link.home, thing) is not None, False
        guest = thing if isinstance(thing, Manifest | Snapshot) else None
        return StoredItem(
            kind=KINDS[type(thing)],
            name=str(thing.name),
            id=guest.id if guest else None,
            tenant=thing.tenant,
            stored_at=entry.state_at or entry.at,
            host=entry.host,
            place="here" if is_here else "elsewhere" if is_elsewhere else "store",
            cpus=guest.hardware.cpus if guest else 0,
            memory=guest.hardware.memory if guest else 0,
            private_network=entry.sandbox.network.private_network if entry.sandbox else None,
        )

    described = await blocking(lambda: [describe(each.entry) for each in found.values()])
    return tuple(sorted(filter(None, described), key=lambda each: (each.kind, each.full_name)))
