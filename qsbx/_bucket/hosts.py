"""Which hosts are alive, by the store's own clock, and telling one that it has lost a sandbox."""

from typing import NamedTuple

from .._model.names import is_name, new_id
from .client import Bucket

RENEW_SECONDS, LEASE_SECONDS = 5.0, 30.0


class Signs(NamedTuple):
    """A host's signs of life, one for each of its processes, and the age of the newest."""

    etags: frozenset[str]
    age: float


def renew(bucket: Bucket, host: str, owner: str) -> None:
    bucket.put(f"hosts/{host}/{owner}", new_id().encode())


def leave(bucket: Bucket, host: str, owner: str) -> None:
    bucket.delete([f"hosts/{host}/{owner}"])


def signs(bucket: Bucket) -> dict[str, Signs]:
    """The caller renews its own, so the newest of all tells the time."""
    listed, found = bucket.list("hosts"), dict[str, Signs]()
    now = max((each.at for each in listed.values()), default=0)
    for key, each in listed.items():
        old = found.get(host := key.split("/")[1], Signs(frozenset(), float("inf")))
        found[host] = Signs(old.etags | {each.etag}, min(old.age, now - each.at))
    return found


def living(bucket: Bucket) -> set[str]:
    return {host for host, each in signs(bucket).items() if each.age < LEASE_SECONDS}


def notify(bucket: Bucket, host: str, sandbox: str) -> None:
    """Have a host look whether it still has a sandbox's lease. This comes before that is taken."""
    bucket.put(f"notices/{host}/{sandbox}", b"")


def notices(bucket: Bucket, host: str) -> dict[str, float]:
    """Return the sandboxes to look at, each with the time of its notice."""
    found = {key.rpartition("/")[2]: x.at for key, x in bucket.list(f"notices/{host}").items()}
    return {id: at for id, at in found.items() if is_name(id)}


def dismiss(bucket: Bucket, host: str, sandbox: str) -> None:
    bucket.delete([f"notices/{host}/{sandbox}"])
