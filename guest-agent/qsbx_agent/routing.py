"""The guest's proxied network, set up at boot: outgoing traffic is led to the agent.

TCP is redirected to the agent's listener, and each first packet waits in a queue for its verdict.
UDP leaves by a tunnel that the agent reads. None of this is a defence: a guest that changes it only
loses its one way out.
"""

import fcntl
import os
import struct
import sys

from . import linux

# From the ranges for benchmarks and for local use, which no real destination is likely to have.
ADDRESS, ADDRESS6, NAMESERVER = "198.18.0.1", "fd71:7362:7800::1", "198.18.0.2"
CARD = "lan0"
PORT = 4  # Unassigned, so that it is in no server's way.
QUEUE = 29026
# The marks by which the agent has a connection fail, each with its own error.
REFUSALS = {"refused": 0x71730001, "no host": 0x71730002, "no route": 0x71730003}

_TUNSETIFF, _TUNSETPERSIST, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x400454CB, 0x1, 0x1000
_RESOLVER_IS_SET = "trusted.qsbx.resolver"

# Holding comes after all translation, so that a guest's own rules, such as a cluster's, go first.
# Linux sends a reset for a bridged packet untranslated, so containers are refused by ICMP.
_RULES = f"""
table inet qsbx {{
    chain divert {{
        meta nfproto ipv4 meta l4proto tcp dnat ip to {ADDRESS}:{PORT}
        meta nfproto ipv6 meta l4proto tcp dnat ip6 to [{ADDRESS6}]:{PORT}
    }}
    chain output {{
        type nat hook output priority -90
        oifname "qsbx0" jump divert
    }}
    chain containers {{
        type nat hook prerouting priority -90
        fib daddr oifname "qsbx0" jump divert
    }}
    chain hold {{
        type filter hook input priority 110
        tcp dport {PORT} tcp flags & (syn | ack) == syn ct status dnat queue num {QUEUE}
    }}
    chain refuse {{
        type filter hook input priority 111
        meta mark {REFUSALS["refused"]} iifname "lo" meta l4proto tcp reject with tcp reset
        meta mark {REFUSALS["refused"]} reject with icmpx type port-unreachable
        meta mark {REFUSALS["no host"]} reject with icmpx type host-unreachable
        meta mark {REFUSALS["no route"]} reject with icmpx type no-route
    }}
}}
"""

_MODULES = """
/usr/sbin/modprobe -a tun nft_chain_nat nft_nat nft_fib_inet nft_ct nft_queue nft_reject_inet \
    nfnetlink_queue nf_conntrack_netlink
"""
_SCRIPT = f"""
echo 0 >/proc/sys/net/ipv6/conf/qsbx0/router_solicitations
echo 0 >/proc/sys/net/ipv4/icmp_ratelimit
echo 0 >/proc/sys/net/ipv6/icmp/ratelimit
ip link set qsbx0 mtu 65535 up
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


def open_tunnel() -> int:
    """Return a descriptor that reads and writes the interface's IP packets, one at a time."""
    fd = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(fd, _TUNSETIFF, struct.pack("16sH22x", b"qsbx0", _IFF_TUN | _IFF_NO_PI))
    return fd


def set_up() -> None:
    """Make the interface, routes and rules with the runtime's programs."""
    _run(_MODULES)
    with linux.closing(open_tunnel()) as fd:
        fcntl.ioctl(fd, _TUNSETPERSIST, 1)
    _run(_SCRIPT)


def _run(script: str) -> None:
    argv = ["sh", "-ec", 'ip() { /usr/bin/busybox ip "$@"; }' + script]
    if os.waitpid(os.posix_spawn("/usr/bin/busybox", argv, {}), 0)[1]:
        sys.exit("qsbx: cannot set up the guest's network")


def name_the_resolver(etc: str) -> None:
    """Replace an image's file, which is of the machine that built it. Then it is the user's."""
    path, line = f"{etc}/resolv.conf", f"nameserver {NAMESERVER}\n".encode()
    is_the_users = _RESOLVER_IS_SET in os.listxattr(etc) and os.path.lexists(path)
    if not is_the_users:
        if os.path.islink(path):
            os.unlink(path)
        with open(path, "a+b") as file:
            file.seek(0)
            if line not in file.read(1 << 16):
                file.truncate(0)
                file.write(line)
        os.setxattr(etc, _RESOLVER_IS_SET, b"")
