"""Fetching the DNS records that are not addresses, and deciding which a guest may ask for."""

import re

import trio

from qsbx_agent.names import Record

from . import uplink
from .uplink import NoSuchName, Unreachable

KINDS = {
    1: "A",
    2: "NS",
    5: "CNAME",
    6: "SOA",
    12: "PTR",
    15: "MX",
    16: "TXT",
    28: "A",
    33: "SRV",
    35: "NAPTR",
    43: "DS",
    44: "SSHFP",
    48: "DNSKEY",
    52: "TLSA",
    64: "SVCB",
    65: "HTTPS",
    256: "URI",
    257: "CAA",
}

_MAX_BYTES = 60 << 10
# Too little room to carry data out in, and only where records of these kinds are kept.
_PREFIXES = {
    "SRV": r"_[a-z0-9-]{1,15}\._(tcp|udp|tls|sctp)\.",
    "TLSA": r"_[0-9]{1,5}\._(tcp|udp)\.",
    "TXT": r"_dmarc\.",
}
# A client would take these for addresses that it has looked up, or hide its server's name by them.
_HINTS = {4, 5, 6}


def owner_of(name: str, kind: str) -> str:
    """Return the name whose rule covers a query: `a.test` for the SRV of `_imap._tcp.a.test`."""
    return re.sub(f"^{_PREFIXES[kind]}", "", name) if kind in _PREFIXES else name


async def fetch(name: str, kind: int, threads: trio.CapacityLimiter) -> list[Record]:
    """Return the records, following any alias, or raise Unreachable."""
    import dns.exception
    import dns.resolver

    try:
        answer = await uplink.query(name, kind, threads)
    except dns.resolver.NXDOMAIN:
        raise NoSuchName(f"{name} does not exist") from None
    except (dns.exception.DNSException, OSError) as error:
        # Not its text, which names the host's servers.
        raise Unreachable(f"cannot resolve {name}: {type(error).__name__}") from None
    found, room = [], _MAX_BYTES
    for record in answer.rrset or ():
        if KINDS[kind] in ("SVCB", "HTTPS"):
            kept = {key: value for key, value in record.params.items() if key not in _HINTS}
            if 0 in kept and _HINTS & set(kept[0].keys):  # It is of no use without them.
                continue
            record = record.replace(params=kept)
        if (room := room - len(data := record.to_wire()) - 12) >= 0:
            found.append((kind, answer.chaining_result.minimum_ttl, data))
    return found
