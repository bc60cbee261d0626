"""The image's systemd, which becomes PID 1 once the guest has its identity and its volumes."""

import os
import signal

_PROGRAM = "/etc/qsbx/init"
_PROBE_SECONDS = 60


def is_usable(root: str) -> bool:
    """Whether the image asks for an init that can run. One that cannot would panic the kernel."""
    if not os.path.lexists(root + _PROGRAM):
        return False
    if (pid := os.fork()) == 0:
        try:
            signal.alarm(_PROBE_SECONDS)
            os.dup2(os.open("/dev/null", os.O_WRONLY), 1)
            os.chroot(root)
            os.execve(_PROGRAM, ["systemd", "--version"], {})
        finally:
            os._exit(1)
    if failed := os.waitpid(pid, 0)[1]:
        os.write(2, f"qsbx: {_PROGRAM} does not run, so the guest has no init\n".encode())
    return not failed


class Gate:
    """Delays the image's init until the agent is ready. Make it before forking the agent."""

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        self._is_open = False

    def open(self) -> bool:
        """In the agent: let the init start, and return whether it was still waiting."""
        was_open, self._is_open = self._is_open, True
        if not was_open:
            os.write(self._writer, b".")
        return not was_open

    def become_init(self) -> None:
        """In PID 1, inside the image."""
        os.read(self._reader, 1)
        os.execve(_PROGRAM, ["/sbin/init"], {})
