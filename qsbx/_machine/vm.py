"""One QEMU process with its monitor, and the agent's channel while the guest runs."""

import contextlib
import errno
import hashlib
import math
import os
import signal
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import attrs
import trio

from .. import _sockets
from .._channel.channel import Channel
from .._model import codec
from .._model.errors import BootError, Error
from .._model.guest import Command, Configuration, Configured, Greeting, Polled
from .._model.names import new_id
from .._model.records import Disk, Hardware
from .._qemu import cgroups, command, confinement, control, launcher, probe
from .._qemu.confinement import Plan
from .._qemu.jail import View
from .._qemu.qmp import Monitor, QemuError, QemuGone, QmpEvent
from .._qemu.settings import Protection
from .._store.folders import Folder
from .._store.home import blocking
from . import capacity
from .context import Context

BOOT_SECONDS = 420  # A cold boot under emulation, on a busy host, with its services.
STEP_SECONDS = 120  # Any other exchange with QEMU or the agent. Stopping flushes the disks.
SYNC_SECONDS = 60
_EXIT_SECONDS = 10
_SCRIPT_SECONDS = 60
# A service that takes longer than this to start or stop is not waited for.
_SERVICES_START_SECONDS, _SERVICES_STOP_SECONDS = 240, 45
_UNKNOWN = Greeting(configured="", disk_sizes={})
_POLL_SECONDS = 0.5

# Scripts that the host runs in a guest, as root.

# Only a clone whose original had keys pays for this. A running sshd reloads on SIGHUP.
_NEW_SSH_KEY = (
    b"ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key && "
    b"read pid </run/sshd.pid && grep -qx sshd /proc/$pid/comm && kill -HUP $pid"
)

_WAIT_FOR_SERVICES = b"""
until [ -S /run/systemd/private ]; do sleep 0.5; done
while :; do
    case $(systemctl is-system-running --wait) in running|degraded|maintenance) exit; esac
    sleep 0.5
done
"""

# Services stop as at a shutdown, but the disks stay mounted and the agent goes on.
_STOP_SERVICES = b"""
mkdir -p /run/systemd/system
printf '[Unit]\\nDefaultDependencies=no\\nRequires=shutdown.target\\nAfter=shutdown.target\\n' \
    >/run/systemd/system/qsbx-stop.target
systemctl start --job-mode=replace-irreversibly qsbx-stop.target
"""


class Vm:
    """A VM. Its host watches the process, and `ended` is set when that is gone and reaped.

    Attributes:
        confinement: The protections that were found in force on connecting.
    """

    def __init__(
        self,
        context: Context,
        plan: Plan,
        process: launcher.Process,
        channel: Channel,
        hardware: Hardware,
        memory: str,
    ) -> None:
        self.plan = plan
        self.process = process
        self.confinement: tuple[str, ...] = ()
        self._hardware = hardware
        self.monitor = Monitor(context.qmp_thread, self._on_event)
        self.ended = trio.Event()
        self.on_disk_full: Callable[[], None] = lambda: None
        self.powered_off = False
        self.channel = channel
        self._spawn = context.spawn
        self._home = context.home
        self._reservation = (memory, hardware.memory)
        self._running = False
        self._save_unfinished = False
        self._guest = _UNKNOWN  # How the agent says that it is configured.
        self._cause = ""
        self._shutdown = ""
        self._fault: Exception | None = None  # An error of qsbx's in watching the process.
        self._steps: set[trio.CancelScope] = set()
        context.spawn(self._watch)

    @classmethod
    def launch(
        cls,
        context: Context,
        plan: Plan,
        channel: Channel,
        folder: Folder,
        hardware: Hardware,
        disks: Sequence[Disk],
        memory: str,
        *,
        incoming: bool,
        durable: bool = False,
        outlives_owner: bool = False,
        deadline: float | None = None,
        tap: int | None = None,
    ) -> "Vm":
        """Start a QEMU whose guest waits for `thaw`."""

        def argv(qmp_fd: int, channel_fd: int) -> list[str]:
            options: dict[str, Any] = {"qmp_fd": qmp_fd, "channel_fd": channel_fd, "tap_fd": tap}
            options["qemu"] = plan.release
            return [
                plan.qemu,
                *command.arguments(
                    hardware, disks, memory, durable=durable, incoming=incoming, **options
                ),
            ]

        lifeline = None if outlives_owner else context.lifeline
        more = [] if tap is None else [tap]
        beneath = [layer for disk in disks for layer in disk.layers[:-1]]
        view = View(
            folder=folder.path,
            readable=sorted({*hardware.files(), *beneath}),
            writable=[memory, *(disk.layers[-1] for disk in disks)],
            devices=[probe.KVM_DEVICE] if hardware.accel == "kvm" else [],
        )
        with context.home.reservations.reserving(folder, memory, hardware.memory) as held:
            # After reserving, so that two processes can never both take the last room.
            capacity.require_disk(context.home, 0)
            process = launcher.launch(
                *(plan.jail, view, argv),
                lifeline=lifeline,
                deadline=deadline,
                more_fds=more,
                held_fds=[held],
            )
        vm = cls(context, plan, process, channel, hardware, memory)
        vm.monitor.capabilities = set()
        return vm

    @contextlib.asynccontextmanager
    async def step(self, what: str, seconds: float | None = None) -> AsyncIterator[None]:
        """Raise BootError, with evidence, if the block takes too long or QEMU fails or ends."""
        seconds = seconds or STEP_SECONDS
        problem = f"no answer in {seconds:g} s"
        self._steps.add(scope := trio.move_on_after(seconds))
        if self.ended.is_set():
            scope.cancel()
        try:
            with scope:
                yield
                return
        except (QemuGone, ConnectionRefusedError) as error:
            problem = str(error)
            with trio.move_on_after(_EXIT_SECONDS):
                await self.ended.wait()
        except QemuError as error:
            problem = str(error)
        finally:
            self._steps.remove(scope)
        if self._fault is not None:
            raise self._fault
        problem = self.ending() if self.ended.is_set() else problem
        raise BootError(f"cannot {what}: {problem}", hint="run `qsbx doctor`", **self.evidence())

    def evidence(self) -> dict[str, str]:
        return launcher.evidence(self.process.folder)

    def ending(self) -> str:
        """Return why the process ended."""
        if self._cause:
            return self._cause
        status, logs = self.process.status, self.evidence()
        if "Kernel panic" in logs.get("console", ""):
            return "the guest's kernel panicked"
        if "the agent has died" in logs.get("console", ""):
            return "the guest's agent was killed"
        if self._shutdown.startswith("guest-"):
            self.powered_off = True
            return f"the guest {'rebooted' if self._shutdown == 'guest-reset' else 'powered off'}"
        # As the first process of its namespace, QEMU cannot end itself with a signal.
        if status == -signal.SIGBUS or "re-raise SIGBUS" in logs.get("stderr", ""):
            return "QEMU could not write the guest's memory, as when the host's disk is full"
        if status is not None and status < 0:
            return f"QEMU was killed by signal {-status}"
        return "QEMU ended" if status is None else f"QEMU exited with status {status}"

    async def connect(self, disks: Sequence[Disk]) -> None:
        """Reach QEMU's monitor, and add the layers of confinement that come after its start."""
        await self.process.wait_started()
        settings, size = self.plan.settings, (self._hardware.cpus, self._hardware.memory)
        if (pid := self.process.pid) is None:
            raise QemuGone("QEMU did not start")
        try:
            if self.plan.cgroup is not None:
                await blocking(cgroups.enter, self.plan.cgroup, pid, *size)
            sock = await _sockets.connect_in_turn(
                Folder(self.process.folder).file(launcher.QMP_SOCKET)
            )
            await self.monitor.connect(sock)
            found = confinement.in_force(pid)
        except (ProcessLookupError, FileNotFoundError) as error:
            raise QemuGone(f"QEMU has gone: {error.strerror}") from None
        if settings.mode != "off":
            await control.throttle(self.monitor, disks, settings.disk_bandwidth, settings.disk_iops)
            found.add(Protection.DISK_THROTTLE)
        self.confinement = tuple(layer.value for layer in Protection if layer in found)

    @property
    def is_as_planned(self) -> bool:
        """Whether it has exactly the protections that this host gives. An adopted VM may not."""
        return set(self.confinement) == set(self.plan.layers)

    async def thaw(self, epoch: str, seconds: float = math.inf) -> bool:
        """Let the guest run, greet its agent, and return whether that answered within `seconds`."""
        if self._save_unfinished:
            await control.end_migration(self.monitor)
            self._save_unfinished = False
        self._running = True
        await self.monitor.execute("cont")
        path = Folder(self.process.folder).file(launcher.CHANNEL_SOCKET)
        # If QEMU stopped the guest itself, for a disk error or a move, its port missed the host's
        # leaving. What the guest then writes to nobody blocks the port until a connection closes.
        (await _sockets.connect_in_turn(path)).close()
        sock, self._guest = await _sockets.connect_in_turn(path), _UNKNOWN
        with trio.move_on_after(seconds):
            self._guest = await self.channel.attach(sock, epoch)
        return self._guest is not _UNKNOWN

    async def freeze(self) -> None:
        """Stop the guest, such that nothing changes its memory or disks."""
        self.channel.detach()
        await control.wait_channel_closed(self.monitor)
        self._running = False
        await self.monitor.execute("stop")

    async def save(self, folder: Folder) -> str:
        """Write a frozen guest's device state into `folder`, and return the file's name."""
        self._save_unfinished = True
        state = await control.save_state(self.monitor)
        self._save_unfinished = False
        return folder.add(state, "state")

    async def configure(self, wanted: Configuration, disks: Sequence[Disk]) -> dict[str, str]:
        """Give the guest its identity, defaults and disks, unless it has them.

        Returns why, for each option that it refused. It has taken the others.
        """
        args = codec.dump(wanted)
        token = hashlib.sha256(repr(args).encode()).hexdigest()[:16]
        if self._guest.configured == token:
            return {}
        self._guest = attrs.evolve(self._guest, configured="")
        for disk in disks:
            if self._guest.disk_sizes.get(str(disk.slot)) != disk.size:
                await control.announce_size(self.monitor, disk)
        try:
            done = await self.channel.call(
                "configure", {"token": token, **args}, Configured, own=True
            )
            sizes = {str(disk.slot): disk.size for disk in disks}
            taken = "" if done.refused else token
            self._guest = attrs.evolve(self._guest, configured=taken, disk_sizes=sizes)
            if done.needs_ssh_key:
                await self.run_script(_NEW_SSH_KEY, "root")
            if done.starting:
                await self.run_script(_WAIT_FOR_SERVICES, "root", _SERVICES_START_SECONDS)
        except OSError as error:
            raise BootError(f"cannot set up the guest: {error}", **self.evidence()) from None
        return done.refused

    async def warm_up(self) -> None:
        """Have a first command's work done: paging in a shell and, if emulated, translating it."""
        await self.run_script(b"true")
        await self.run_script((b"true",))

    async def run_script(
        self,
        script: bytes | tuple[bytes, ...],
        user: str | None = None,
        seconds: float = _SCRIPT_SECONDS,
    ) -> None:
        """Run a short script or argv of qsbx's own to its end, whatever its status."""
        spec = own_command(script, user, seconds)
        args = {"spec": codec.dump(spec), "reader": "owner", "eager": False}
        await self.channel.call("run", args, Polled, own=True)
        self.channel.post("forget", {"id": spec.id})

    async def ask(self, op: str, args: object) -> None:
        await self.channel.call(op, args, type(None), own=True)

    async def flush(self, op: str = "sync") -> bool:
        """Ask the agent to write out all that is cached. Return whether it did, in time."""
        if op == "shut_down" and self.channel.agent.init:
            with contextlib.suppress(Error, OSError):
                async with self.step("stop the services", SYNC_SECONDS):
                    await self.run_script(_STOP_SERVICES, "root", _SERVICES_STOP_SECONDS)
        with contextlib.suppress(Error, OSError):
            async with self.step("sync", SYNC_SECONDS):
                await self.ask(op, {})
                return True
        return False

    async def quit(self, once_written: Callable[[], None] = lambda: None) -> None:
        """End QEMU, giving it a moment to write out its own caches. If it does, say so first."""
        with trio.move_on_after(_EXIT_SECONDS, shield=True), contextlib.suppress(QemuError):
            await self.monitor.execute("stop")
            once_written()
        await self.kill()

    def abort(self, cause: str = "") -> None:
        self._cause = self._cause or cause
        try:
            self.process.kill()
        except Exception as error:  # Whoever waits for its end must not wait for ever.
            self._fault = error
            self.process.kill_group()

    async def kill(self) -> None:
        self.abort()
        with trio.CancelScope(shield=True):
            await self.ended.wait()

    def _on_event(self, event: QmpEvent) -> None:
        name, data = event
        if name == "SHUTDOWN":
            self._shutdown = data.get("reason", "")
        elif name == "BLOCK_IO_ERROR" and data.get("action") == "stop":
            if _is_disk_full(data):
                self.on_disk_full()
            else:
                self.abort(f"QEMU could not {data['operation']} its disk: {data['reason']}")
        elif name == "STOP" and self._running:
            self._spawn(self._handle_stall)

    async def _handle_stall(self) -> None:
        """QEMU has stopped the guest itself. Abort it, or resume it once the disk has room.

        A wake could not resume it: it would queue behind a transition that waits for the guest.
        """

        async def status() -> object:
            return (await self.monitor.execute("query-status"))["status"]

        def should_run() -> bool:
            return self._running and not self.ended.is_set()

        with contextlib.suppress(QemuError):
            if (cause := await status()) == "internal-error":
                self.abort("KVM could not go on running the guest")
            while cause == "io-error" and should_run():
                await trio.sleep(_POLL_SECONDS)
                with contextlib.suppress(OSError):
                    if self._home.free_space() > capacity.DISK_FLOOR:
                        if await status() == "io-error" and should_run():
                            await self.monitor.execute("cont")
                        return

    async def _watch(self) -> None:
        try:
            await self.process.wait()
            self._home.reservations.release(*self._reservation)
        except Exception as error:
            self._fault, self._cause = error, f"qsbx could not watch QEMU: {error!r}"
            self.process.kill_group()
        finally:
            try:
                self.process.let_go()
                self.channel.detach()
                await self.monitor.aclose()
                if self.plan.cgroup is not None and self.process.pid is not None:
                    cgroups.leave(self.plan.cgroup, self.process.pid)
            finally:  # Whatever went wrong, nobody may be left waiting for this.
                self.ended.set()
                for scope in self._steps:
                    scope.cancel()


@contextlib.asynccontextmanager
async def open_temporary(
    context: Context, folder: Folder, hardware: Hardware, disks: Sequence[Disk], memory: str
) -> AsyncIterator[Vm]:
    """Yield a new VM that is no sandbox's, and kill it on exit."""
    channel = Channel(context.spawn, context.home.owner, lambda why: vm.abort(why))
    plan = await context.confiner.plan()
    vm = Vm.launch(context, plan, channel, folder, hardware, disks, memory, incoming=False)
    try:
        yield vm
    finally:
        await vm.kill()


def own_command(script: bytes | tuple[bytes, ...], user: str | None, seconds: float) -> Command:
    """Return the command for a script or an argv of qsbx's own."""
    return Command(
        id=new_id(),
        argv=script if isinstance(script, tuple) else (),
        script=script if isinstance(script, bytes) else None,
        env={},
        cwd=b"/",
        user=user,
        login=False,
        merge_stderr=True,
        timeout=seconds,
    )


def _is_disk_full(disk_error: dict[str, Any]) -> bool:
    """A read gives EFAULT if the page of the memory file that it fills finds the disk full."""
    return bool(disk_error.get("nospace")) or disk_error.get("reason") == os.strerror(errno.EFAULT)
