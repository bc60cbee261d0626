"""One client's sandboxes and checkpoints, and the tools that manage them.

The model's names for them mean nothing to the host, so it can reach only what this session made.
"""

from typing import Annotated, Any

import trio
from pydantic import Field

import qsbx
from qsbx.cli import tilde

MAIN = "main"
MAX_OUTPUT = 16 << 10  # Bytes of a guest's text in one reply: about 4,000 tokens.

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$")]
SandboxName = Annotated[str, Field(description='"main", or a name that `fork` returned')]


class Session:
    def __init__(self, host: qsbx.Host, max_sandboxes: int, max_checkpoints: int) -> None:
        self._host = host
        self.max_sandboxes = max_sandboxes
        self.max_checkpoints = max_checkpoints
        self._sandboxes: dict[str, qsbx.Sandbox] = {}
        self._checkpoints: dict[str, qsbx.Checkpoint] = {}
        self._forks = 0
        self._changing = trio.Lock()  # So that calls which overlap cannot pass a limit together.
        self.started = trio.Event()

    async def start(self, options: dict[str, Any]) -> None:
        options = await tilde.for_create(self._host, options)
        self._sandboxes[MAIN] = await self._host.create(**options)
        self.started.set()

    def get(self, name: str) -> qsbx.Sandbox:
        if name not in self._sandboxes:
            hint = f"the sandboxes are {', '.join(self._sandboxes)}"
            raise qsbx.NotFound(f"there is no sandbox {name!r}", hint=hint)
        return self._sandboxes[name]

    async def status(self) -> str:
        """List the sandboxes and checkpoints, with the limits and the network rules."""
        lines = [f"sandboxes (at most {self.max_sandboxes}):"]
        for name, sandbox in list(self._sandboxes.items()):
            info = await sandbox.info()
            memory, disk = qsbx.format_size(info.memory), qsbx.format_size(info.disk)
            lines.append(
                f"  {name}: {info.state}; image {info.image}, {info.cpus} CPU, {memory} of memory, "
                f"{disk} of disk; user {info.user} in {info.workdir}"
            )
        rules = (await self.get(MAIN).info()).allow
        lines.append(f"checkpoints (at most {self.max_checkpoints}): {self._checkpoint_names()}")
        lines.append(f"allowed destinations: {', '.join(rules) or 'none'}")
        return "\n".join(lines)

    async def checkpoint(self, name: Name, sandbox: SandboxName = MAIN) -> str:
        """Save a sandbox's files, memory and running processes. A name in use is replaced."""
        async with self._changing:
            old = self._checkpoints.get(name)
            if old is None and len(self._checkpoints) >= self.max_checkpoints:
                raise qsbx.CapacityError(
                    f"there can be at most {self.max_checkpoints} checkpoints",
                    hint=f"replace one by using its name: {self._checkpoint_names()}",
                )
            source = self.get(sandbox)
            with trio.CancelScope(shield=True):  # Or one could be made and never counted.
                self._checkpoints[name] = await source.checkpoint()
                if old is not None:
                    await self._host.checkpoints.remove(old)
        return f"saved {sandbox} as the checkpoint {name}"

    async def rollback(self, checkpoint: str, sandbox: SandboxName = MAIN) -> str:
        """Put a sandbox's files and processes back as a checkpoint has them, losing later changes.

        The checkpoint may be of another sandbox: this is how a fork's work gets into main.
        """
        async with self._changing:
            if checkpoint not in self._checkpoints:
                hint = f"the checkpoints are: {self._checkpoint_names()}"
                raise qsbx.NotFound(f"there is no checkpoint {checkpoint!r}", hint=hint)
            await self.get(sandbox).restore(self._checkpoints[checkpoint])
        return f"{sandbox} is now as it was at {checkpoint}"

    async def fork(
        self, count: Annotated[int, Field(ge=1)] = 1, sandbox: SandboxName = MAIN
    ) -> str:
        """Make independent copies of a sandbox, with its processes running, to try alternatives.

        Returns their names, which other tools take as `sandbox`.
        """
        async with self._changing:
            if count > (room := self.max_sandboxes - len(self._sandboxes)):
                raise qsbx.CapacityError(
                    f"there can be at most {self.max_sandboxes} sandboxes, so {room} more",
                    hint="`destroy_fork` makes room",
                )
            source, names = self.get(sandbox), []
            with trio.CancelScope(shield=True):
                for fork in await source.fork(count):
                    self._forks += 1
                    names.append(f"fork-{self._forks}")
                    self._sandboxes[names[-1]] = fork
        return f"made {', '.join(names)}"

    async def destroy_fork(self, sandbox: str) -> str:
        """Remove a fork for good, with the checkpoints that were taken of it."""
        if sandbox == MAIN:
            raise qsbx.InvalidOption("main is not a fork, and stays")
        async with self._changing:
            fork = self.get(sandbox)
            await fork.destroy()
            del self._sandboxes[sandbox]
            self._checkpoints = {n: c for n, c in self._checkpoints.items() if c.sandbox != fork.id}
        return f"destroyed {sandbox}"

    async def reboot(self, sandbox: SandboxName = MAIN) -> str:
        """Boot a sandbox afresh, as when it has stopped or failed. Files stay and processes end."""
        await self.get(sandbox).reboot()
        return f"rebooted {sandbox}"

    def _checkpoint_names(self) -> str:
        return ", ".join(self._checkpoints) or "none"
