"""The floor: what QEMU and the guest cost with none of qsbx around them.

It has a sandbox's command line, kernel, runtime and disks, and a bare Python echo in place of the
agent. Its RAM is a file of its own, so it has no changed pages to load. It has no watchdog, record
or confinement beyond seccomp, and neither sets the clock nor reseeds.
"""

from .guest import Floor, open_floor

__all__ = ["Floor", "open_floor"]
