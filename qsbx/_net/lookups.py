"""One sandbox's lookups: which may leave the host, what they answer, and what is remembered."""

import contextlib
import ipaddress
import re
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import attrs
import trio

from qsbx_agent.names import TYPE_A, TYPE_AAAA, Record, address_records

from .._model import events
from .._model.errors import InvalidOption
from .._model.network import Network
from .._model.rules import Address, normalise_name
from . import records, uplink
from .host_network import HostNetwork
from .pace import Bucket
from .policy import Denied, Policy, is_public_name
from .uplink import NoAddress, NoSuchName, Unreachable

_THREADS = 8
_MAX_NAMES, _MAX_ADDRESSES = 1024, 64
_FRESH_SECONDS = 10.0  # An answer serves so long for further lookups,
_KNOWN_SECONDS = 300  # and so long for connections to its addresses.
_LONGEST_WAIT = 30  # For a turn. By then, whoever asked has given up.
_BEHIND_PROXY_SECONDS = 3
_FAILED_SECONDS = 1.0
_REVERSE = (".in-addr.arpa", ".ip6.arpa")
# In the guest, these are the guest, or are its stand-ins.
_LOCAL = [
    ipaddress.ip_network(x)
    for x in ("127.0.0.0/8", "0.0.0.0/8", "198.18.0.0/15", "::/127", "fe80::/10")
]


class Settings(Protocol):
    sandbox: str
    network: Network
    host_network: HostNetwork
    emit: events.Emit

    @property
    def policy(self) -> Policy: ...


class Answer(NamedTuple):
    """A name that is "found" with None for `records` gets a stand-in from the agent."""

    outcome: str
    records: list[Record] | None = None


@attrs.define
class _Resolved:
    """`known` has each address that the name has had, and until when that counts."""

    turn: trio.Lock = attrs.Factory(trio.Lock)
    until: float = float("-inf")
    found: list[Address] | Unreachable = attrs.Factory(list)
    known: dict[Address, float] = attrs.Factory(dict)


class Lookups:
    """Only those that reach the host's resolver count against the sandbox's rate."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._resolved: OrderedDict[str, _Resolved] = OrderedDict()
        self._pace: Bucket | None = None
        self.threads = trio.CapacityLimiter(_THREADS)

    async def answer(self, asked: bytes, kind: int | None) -> Answer:
        """Answer a guest. Addresses come in both kinds. With no `kind`, it knows only stand-ins."""
        name, record = repr(asked[:255])[2:-1], records.KINDS.get(kind or TYPE_A, f"TYPE{kind}")

        def note(allowed: bool, reason: str = "", rule: str = "") -> None:
            fields: dict[str, Any] = {
                "name": name,
                "reason": reason,
                "rule": rule,
                "record": record,
            }
            self._settings.emit(
                events.Lookup(sandbox=self._settings.sandbox, allowed=allowed, **fields)
            )

        if kind is not None and kind not in records.KINDS:
            note(False, f"records of {record} are not served")
            return Answer("unsupported")
        try:
            name = normalise_name(asked.decode("ascii", errors="backslashreplace"))
            found = await (
                self._addresses(name, kind) if record == "A" else self._others(name, kind)
            )
        except InvalidOption as error:
            note(False, error.message)
            return Answer("missing")
        except Denied as denied:
            note(False, denied.reason, denied.rule)
            return Answer("missing")
        except Unreachable as error:
            note(True, str(error))
            if isinstance(error, NoAddress) and kind is not None:
                return Answer("found", [])
            return Answer("missing" if isinstance(error, NoSuchName) else "failed")
        note(True)
        return Answer("found", found)

    async def resolve(self, name: str) -> list[Address | None]:
        """Return the unchecked addresses of an allowed name, or raise Unreachable.

        Behind a proxy, often only the proxy can resolve public names. The one address is then None.
        """
        settings = self._settings
        if (pinned := settings.policy.pinned(name)) is not None:
            return [pinned]
        resolved = self._resolved[name] = self._resolved.pop(name, _Resolved())
        if len(self._resolved) > _MAX_NAMES:
            self._resolved.popitem(last=False)
        is_for_proxy = settings.host_network.proxy is not None and is_public_name(name)
        async with resolved.turn:
            if trio.current_time() >= resolved.until:
                await self._wait_for_turn(lambda: settings.policy.check_name(name, None))
                await self._refresh(name, resolved, is_for_proxy=is_for_proxy)
        if isinstance(resolved.found, list):
            return list(resolved.found)
        if is_for_proxy:
            return [None]
        raise type(resolved.found)(str(resolved.found))

    async def has(self, name: str, address: Address) -> bool:
        """Whether an allowed name has this address, or had it a short while ago."""
        if self._settings.policy.pinned(name) is None and self._knows(name, address):
            return True
        with contextlib.suppress(Unreachable):
            return address in await self.resolve(name)
        return False

    def _knows(self, name: str, address: Address) -> bool:
        known = self._resolved[name].known if name in self._resolved else {}
        return trio.current_time() < known.get(address, float("-inf"))

    async def _refresh(self, name: str, resolved: _Resolved, *, is_for_proxy: bool) -> None:
        resolved.found, lasts = Unreachable(f"cannot resolve {name} in time"), _FRESH_SECONDS
        with trio.move_on_after(_BEHIND_PROXY_SECONDS if is_for_proxy else float("inf")):
            try:
                resolved.found = (await uplink.addresses_of(name, self.threads))[:_MAX_ADDRESSES]
            except Unreachable as error:
                resolved.found, lasts = error.with_traceback(None), _FAILED_SECONDS
        now = trio.current_time()
        if isinstance(resolved.found, list):
            kept = [*resolved.known.items()][-_MAX_ADDRESSES:]
            resolved.known = dict(kept) | dict.fromkeys(resolved.found, now + _KNOWN_SECONDS)
        elif is_for_proxy:
            lasts = _KNOWN_SECONDS
        resolved.until = now + lasts

    async def _wait_for_turn(self, check: Callable[[], object]) -> None:
        rate = self._settings.network.max_lookups
        if self._pace is None or self._pace.rate != rate:
            self._pace = Bucket(rate)
        if self._pace.delay > _LONGEST_WAIT:
            raise Unreachable(f"far over the limit of {rate} lookups a second")
        await self._pace.spend(1)
        check()  # The rules may have changed meanwhile.

    def _is_peer(self, name: str) -> bool:
        settings = self._settings
        return bool(settings.host_network.find_peer(settings.sandbox, settings.network, name))

    async def _addresses(self, name: str, kind: int | None) -> list[Record] | None:
        if self._is_peer(name):
            return None
        self._settings.policy.check_name(name, None)
        resolved, policy = await self.resolve(name), self._settings.policy
        # Any other address would let a guest map the internal network.
        if not (shown := [each for each in resolved if policy.admits(name, each, None)]):
            policy.check(name, resolved[0], None)
        real = [x for x in shown if x is not None and not any(x in subnet for subnet in _LOCAL)]
        if kind is None or len(real) < len(shown):
            return None
        packed = [address.packed for address in real]
        return [*address_records(TYPE_A, *packed), *address_records(TYPE_AAAA, *packed)]

    async def _others(self, name: str, kind: int | None) -> list[Record]:
        assert kind is not None
        owner = records.owner_of(name, records.KINDS[kind])

        def check() -> None:
            policy = self._settings.policy
            if records.KINDS[kind] == "PTR" and (address := _reversed_address(name)):
                names = (each for each in self._resolved if self._knows(each, address))
                if not any(policy.admits(each, address, None) for each in names):
                    policy.check(str(address), address, None)
            elif not policy.admits(name, None, None) or name.endswith(_REVERSE):
                policy.check_name(owner, None)
                if owner.endswith(_REVERSE):
                    raise Denied(f"{name} is not the name of an address")

        if self._is_peer(name):
            return []
        check()
        if self._settings.policy.pinned(name) is not None:
            return []
        await self._wait_for_turn(check)
        return await records.fetch(name, kind, self.threads)


def _reversed_address(name: str) -> Address | None:
    digits = name.split(".")[-3::-1]
    with contextlib.suppress(ValueError):
        if name.endswith(".in-addr.arpa"):
            return ipaddress.IPv4Address(".".join(digits))
        if re.fullmatch(r"([0-9a-f]\.){32}ip6\.arpa", name):
            return ipaddress.IPv6Address(int("".join(digits), 16))
    return None
