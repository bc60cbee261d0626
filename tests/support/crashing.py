"""Killing this process with SIGKILL at a chosen step of whatever it does next."""

import os
import signal
import sys

from qsbx._channel.channel import Channel
from qsbx._qemu.qmp import Monitor

_CHANGES = {"os.rename", "os.link", "os.remove", "os.mkdir", "os.symlink", "subprocess.Popen"}


def arm(fatal):
    """Die just before step number `fatal`.

    A step is a change to a folder, a new process, a QMP command, or greeting the agent or calling
    it. A run of links, or of removals, is one step. Call the result with a name to add a step.
    """
    steps = []

    def step(name):
        if steps[-1:] != [name] or name not in ("os.link", "os.remove"):
            if len(steps) == fatal:
                os.write(1, f"killed before {name}\n".encode())
                os.kill(os.getpid(), signal.SIGKILL)
            steps.append(name)

    def counted(method):
        async def wrapper(self, first, *args, **kwargs):
            if first != "status":
                step(f"{method.__name__} {first if isinstance(first, str) else ''}")
            return await method(self, first, *args, **kwargs)

        return wrapper

    sys.addaudithook(lambda event, _: step(event) if event in _CHANGES else None)
    Monitor.execute = counted(Monitor.execute)
    Channel.attach, Channel.call = counted(Channel.attach), counted(Channel.call)
    return step
