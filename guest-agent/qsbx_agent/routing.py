"""The guest's proxied network, set up at boot: outgoing traffic is redirected to the agent.

None of this is a defence. A guest that changes it only loses its one way out.
"""

import contextlib
import os
import sys

# From the ranges for benchmarks and for local use, which no real destination is likely to have.
ADDRESS, ADDRESS6, NAMESERVER = "198.18.0.1", "fd71:7362:7800::1", "198.18.0.2"
CARD = "lan0"
PORT = 4  # Unassigned, so that it is in no server's way.
_CLOSED_PORT = 6  # Other UDP goes here, and so is refused at once rather than timing out.

_RULES = f"""
table inet qsbx {{
    chain divert {{
        meta nfproto ipv4 meta l4proto tcp dnat ip to {ADDRESS}:{PORT}
        meta nfproto ipv6 meta l4proto tcp dnat ip6 to [{ADDRESS6}]:{PORT}
        meta nfproto ipv4 udp dport 53 dnat ip to {ADDRESS}:{PORT}
        meta nfproto ipv4 meta l4proto udp dnat ip to {ADDRESS}:{_CLOSED_PORT}
        meta nfproto ipv6 meta l4proto udp dnat ip6 to [{ADDRESS6}]:{_CLOSED_PORT}
    }}
    chain output {{
        type nat hook output priority -90
        oifname "qsbx0" jump divert
    }}
    chain containers {{
        type nat hook prerouting priority -90
        fib daddr oifname "qsbx0" jump divert
    }}
}}
"""

_SCRIPT = f"""
/usr/sbin/modprobe dummy numdummies=0
/usr/sbin/modprobe -a nft_chain_nat nft_nat nft_fib_inet
ip link add qsbx0 type dummy
echo 0 >/proc/sys/net/ipv6/conf/qsbx0/router_solicitations
ip link set qsbx0 mtu 65520 up
ip address add {ADDRESS}/32 dev qsbx0
ip address add {ADDRESS6}/128 dev qsbx0
ip route add default dev qsbx0
ip -6 route add default dev qsbx0
/usr/sbin/nft '{_RULES}'
if [ -e /sys/bus/pci/devices/0000:00:11.0 ]; then
    /usr/sbin/modprobe virtio_net
    ip link set eth0 name {CARD}
fi
"""


def set_up(image_root: str) -> None:
    """Make the interface, routes and rules with the runtime's programs, and name the resolver."""
    argv = ["sh", "-ec", 'ip() { /usr/bin/busybox ip "$@"; }' + _SCRIPT]
    if os.waitpid(os.posix_spawn("/usr/bin/busybox", argv, {}), 0)[1]:
        sys.exit("qsbx: cannot set up the guest's network")
    # A full or damaged disk must not keep the guest from booting.
    with contextlib.suppress(OSError):
        if os.path.islink(path := f"{image_root}/etc/resolv.conf"):
            os.unlink(path)
        with open(path, "wb") as file:
            file.write(f"nameserver {NAMESERVER}\n".encode())
