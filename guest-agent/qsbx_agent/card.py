"""The network card of a guest that is on a bridge. Most guests have none."""

import contextlib
import fcntl
import functools
import os
import signal
import socket
import struct
import time
from typing import Any

from . import routing
from .calls import Call, Refusal
from .loop import Loop

_BUSYBOX = "/usr/bin/busybox"
_LEASED, _ON_LEASE = "/run/leased", "/run/on-lease"
_LEASE_SECONDS = 20
_RESOLVER = "/proc/1/root/etc/resolv.conf"
_CARD = routing.CARD
# Several times, since the link may be slow to come up, and a frame may be lost.
_ANNOUNCE_SECONDS = (0.02, 0.15, 0.35, 0.7, 1.1)
_SIOCGIFADDR, _SIOCGIFHWADDR = 0x8915, 0x8927
_ETHERNET, _IPV4, _ARP, _RARP, _REQUEST, _REVERSE_REQUEST = 1, 0x0800, 0x0806, 0x8035, 1, 3

# Each script takes its values from variables, so nothing that a DHCP server sends is run.
_FUNCTIONS = f"""
ip() {{ {_BUSYBOX} ip "$@"; }}
use() {{
    ip address add "$1" dev {_CARD} 2>/dev/null || :
    for hop in $2; do ip route replace default via "$hop" dev {_CARD}; break; done
    (for server in $3; do echo "nameserver $server"; done >{_RESOLVER}) || :
}}
"""
_PLUG = f"""
ip link set {_CARD} down
ip address flush dev {_CARD}
ip link set qsbx0 down
if [ -z "$mac" ]; then
    ip link set qsbx0 up
    ip address add {routing.ADDRESS6}/128 dev qsbx0
    for family in -4 -6; do ip $family route add default dev qsbx0; done
    [ -z "$was_plugged" ] || (echo "nameserver {routing.NAMESERVER}" >{_RESOLVER}) || :
else
    ip link set {_CARD} address "$mac"
    echo 1 >/proc/sys/net/ipv6/conf/{_CARD}/ndisc_notify || :
    ip link set {_CARD} up
    [ -z "$address" ] || use "$address" "$gateway" "$nameservers"
fi
"""
_LEASE = f"""#!{_BUSYBOX} sh
set -f
{_FUNCTIONS}
case $1 in
    deconfig) ip -4 address flush dev {_CARD} ;;
    bound | renew) use "$ip/${{mask:-24}}" "$router" "$dns" && : >{_LEASED} ;;
esac
"""


class Card:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._settings: dict[str, str] | None = None
        self._dhcp: int | None = None
        self._lease_by = 0.0

    def plug(self, call: Call, hostname: str, **settings: Any) -> None:
        """Give the card its addresses, or with no `mac` go back to the proxied network."""
        if settings != self._settings:
            self._stop_dhcp()
            was = (self._settings or {}).get("mac", "")
            argv = ["sh", "-efc", _FUNCTIONS + _PLUG]
            if os.waitpid(os.posix_spawn(_BUSYBOX, argv, {**settings, "was_plugged": was}), 0)[1]:
                raise Refusal("invalid", "the guest cannot use the bridge's address or gateway")
            if settings["mac"] and not settings["address"]:
                self._start_dhcp(hostname)
            self._settings = settings
        call.reply()

    def announce(self, call: Call) -> None:
        """Tell the switches where the card is, and the neighbours its IPv4 address.

        The kernel advertises each new IPv6 address itself, since `plug` sets `ndisc_notify`.
        """
        for delay in _ANNOUNCE_SECONDS:
            self._loop.later(delay, self._broadcast)
        call.reply()

    def wait_for_lease(self, call: Call) -> None:
        if time.monotonic() >= self._lease_by or os.path.exists(_LEASED):
            call.reply()
        else:
            self._loop.later(0.05, lambda: self.wait_for_lease(call))

    @functools.cached_property
    def _packet_socket(self) -> socket.socket:
        """It receives nothing, and is kept because closing such a socket blocks."""
        return socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)

    def _broadcast(self) -> None:
        """Send a gratuitous ARP request or, with no IPv4 address, a RARP request."""
        card = struct.pack("40s", _CARD.encode())
        with contextlib.suppress(OSError):  # The guest may have taken the card down, or away.
            mac = fcntl.ioctl(self._packet_socket, _SIOCGIFHWADDR, card)[18:24]
            try:
                own = fcntl.ioctl(self._packet_socket, _SIOCGIFADDR, card)[20:24]
                protocol, operation, target = _ARP, _REQUEST, bytes(6)
            except OSError:
                own, protocol, operation, target = bytes(4), _RARP, _REVERSE_REQUEST, mac
            header = struct.pack(">HHBBH", _ETHERNET, _IPV4, len(mac), len(own), operation)
            everyone = (_CARD, protocol, 0, 0, b"\xff" * 6)
            self._packet_socket.sendto(header + mac + own + target + own, everyone)

    def _start_dhcp(self, hostname: str) -> None:
        with open(os.open(_ON_LEASE, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o700), "w") as script:
            script.write(_LEASE)
        argv = ["udhcpc", "-f", "-i", _CARD, "-s", _ON_LEASE, "-x", f"hostname:{hostname}"]
        self._dhcp = os.posix_spawn(_BUSYBOX, [*argv, "-T", "1", "-t", "20"], {})
        self._lease_by = time.monotonic() + _LEASE_SECONDS

    def _stop_dhcp(self) -> None:
        """Stop the DHCP client without releasing its lease, which in a fork is the parent's."""
        if self._dhcp is not None:
            os.kill(self._dhcp, signal.SIGKILL)
            os.waitpid(self._dhcp, 0)
        self._dhcp, self._lease_by = None, 0.0
        with contextlib.suppress(FileNotFoundError):
            os.unlink(_LEASED)
