"""One QEMU process with its monitor, and the agent's channel while the guest runs."""

import contextlib
import hashlib
import math
import os
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence

import attrs
import trio

from .. import _sockets, _tasks
from .._channel.channel import Channel
from .._model import codec
from .._model.errors import BootError, Error, StorageError
from .._model.guest import Configuration, Configured, Greeting, Polled
from .._model.records import Disk, Hardware
from .._qemu import cgroups, command, confinement, control, launcher, probe
from .._qemu.confinement import Confiner, Plan
from .._qemu.device_state import DeviceState
from .._qemu.jail import View
from .._qemu.qmp import AsyncioThread, Monitor, QemuError, QemuGone, QmpEvent
from .._qemu.ram import Ram, open_ram, recover_ram
from .._qemu.settings import Protection
from .._store import memory
from .._store.folders import Folder
from .._store.home import Home, blocking, verify
from . import capacity, scripts

BOOT_SECONDS = 420  # A cold boot under emulation, on a busy host, with its services.
STEP_SECONDS = 120  # Any other exchange with QEMU or the agent. Stopping flushes the disks.
SYNC_SECONDS = 60
_EXIT_SECONDS = 10
_SCRIPT_SECONDS = 60
# A service that takes longer than this to start or stop is not waited for.
_SERVICES_START_SECONDS, _SERVICES_STOP_SECONDS = 240, 45
_UNKNOWN = Greeting(configured="", disk_sizes={})
_POLL_SECONDS = 0.5


@attrs.frozen(kw_only=True)
class VmContext:
    """`spawn` starts a task in the host's nursery. `lifeline` closes when this process dies."""

    home: Home
    spawn: _tasks.Spawn
    qmp_thread: AsyncioThread
    confiner: Confiner
    lifeline: int


class MemoryUnusable(BootError):
    """The saved memory cannot be resumed. The disk can still be booted."""


@attrs.frozen
class Shared:
    """Descriptors of what a QEMU starts with and only reads: a base, and layers by slot."""

    base: int | None
    layers: Mapping[int, Mapping[str, int]]

    @classmethod
    def open(
        cls,
        stack: contextlib.ExitStack,
        folder: Folder,
        base: str | None,
        chains: Mapping[int, Sequence[str]],
    ) -> "Shared":
        def held(name: str) -> int:
            stack.callback(os.close, fd := folder.open(name))
            return fd

        layers = {slot: {name: held(name) for name in chain} for slot, chain in chains.items()}
        return cls(None if base is None else held(base), layers)

    def layer_fds(self) -> list[int]:
        return [fd for chain in self.layers.values() for fd in chain.values()]


class Vm:
    """A VM. Its host watches the process, and `ended` is set when that is gone and reaped.

    It starts with no guest of its own: `assign`, `connect`, `attach` and `load` give it one.

    Attributes:
        confinement: The protections that were found in force on connecting.
    """

    def __init__(
        self,
        context: VmContext,
        plan: Plan,
        process: launcher.Process,
        hardware: Hardware,
        opened: Mapping[int, int] | None = None,
    ) -> None:
        """`opened` has how many layers of each slot QEMU was started with, if by this process."""
        self.plan = plan
        self.process = process
        self.confinement: tuple[str, ...] = ()
        self._hardware = hardware
        self._opened = opened
        self.monitor = Monitor(context.qmp_thread, self._on_event)
        self.devices = DeviceState(self.monitor, hardware.machine_type)
        self.ended = trio.Event()
        self.on_disk_full: Callable[[], None] = lambda: None
        self.powered_off = False
        self._channel: Channel | None = None
        self._ram: Ram | None = None
        self._spawn = context.spawn
        self._home = context.home
        self._reservation: str | None = None
        self._connected = self._running = False
        self._guest = _UNKNOWN  # How the agent says that it is configured.
        self._cause = ""
        self._shutdown = ""
        self._fault: Exception | None = None  # An error of qsbx's in watching the process.
        self._steps: set[trio.CancelScope] = set()
        context.spawn(self._watch)

    @classmethod
    def launch(
        cls,
        context: VmContext,
        plan: Plan,
        folder: Folder,
        hardware: Hardware,
        shared: Shared,
        *,
        incoming: bool,
        tap: int | None = None,
    ) -> "Vm":
        """Start a QEMU in a folder that has the hardware's files. It ends with this process."""

        def argv(qmp: int, channel: int, bulk: int, console: int) -> list[str]:
            fds = command.Descriptors(
                qmp=qmp, channel=channel, bulk=bulk, console=console, layers=shared.layers, tap=tap
            )
            options = command.arguments(hardware, fds, qemu=plan.release, incoming=incoming)
            return [plan.qemu, *options]

        devices = [probe.KVM_DEVICE] if hardware.accel == "kvm" else []
        view = View(folder=folder.path, readable=sorted({*hardware.files()}), devices=devices)
        with context.home.reservations.new_token(folder) as token:
            process = launcher.launch(
                *(plan.jail, view, argv),
                base=shared.base,
                lifeline=context.lifeline,
                more_fds=[*shared.layer_fds(), *([] if tap is None else [tap])],
                held_fds=[token],
            )
        opened = {slot: len(chain) for slot, chain in shared.layers.items()}
        vm = cls(context, plan, process, hardware, opened)
        vm.monitor.capabilities = set()
        return vm

    @classmethod
    def launch_for(
        cls,
        context: VmContext,
        plan: Plan,
        folder: Folder,
        hardware: Hardware,
        base: str | None,
        disks: Sequence[Disk],
        *,
        incoming: bool,
        tap: int | None = None,
    ) -> "Vm":
        """Like `launch`, for a guest whose files are all in `folder`."""
        with contextlib.ExitStack() as stack:
            shared = Shared.open(stack, folder, base, {d.slot: d.layers[:-1] for d in disks})
            return cls.launch(context, plan, folder, hardware, shared, incoming=incoming, tap=tap)

    @property
    def channel(self) -> Channel:
        assert self._channel is not None, "assign comes first"
        return self._channel

    @property
    def ram(self) -> Ram:
        assert self._ram is not None, "connect comes first"
        return self._ram

    @property
    def writes_its_base(self) -> bool:
        """Whether it is of format 1, where QEMU's RAM is a file of the sandbox's own."""
        return self._connected and self._ram is None

    def move_to(self, folder: Folder) -> None:
        self._home.reservations.move_token(Folder(self.process.folder), folder)
        self.process.move_to(folder.path)

    def assign(self, channel: Channel) -> None:
        """Give it a guest's channel, and room to save that guest. Raise if the disk lacks it."""
        self._channel = channel
        reservations, folder = self._home.reservations, Folder(self.process.folder)
        if self._opened is None:
            self._reservation = reservations.name_of(folder, self._hardware.memory)
        else:
            self._reservation = reservations.reserve(folder, self._hardware.memory)
            # After reserving, so that two processes can never both take the last room.
            capacity.require_disk(self._home, 0)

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
        except trio.ClosedResourceError:  # Watching the process has failed, and let go of it.
            if self._fault is None:
                raise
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
            return "QEMU could not read the guest's memory, as when the host's disk is a full tmpfs"
        if status is not None and status < 0:
            return f"QEMU was killed by signal {-status}"
        return "QEMU ended" if status is None else f"QEMU exited with status {status}"

    async def connect(self) -> None:
        """Reach QEMU's monitor and RAM, and add the confinement that comes after its start."""
        if self._connected:
            return
        await self.process.wait_started()
        cpus, size, folder = self._hardware.cpus, self._hardware.memory, self.process.folder
        if (pid := self.process.pid) is None:
            raise QemuGone("QEMU did not start")
        try:
            if self.plan.cgroup is not None:
                await blocking(cgroups.enter, self.plan.cgroup, pid, cpus, size)
            sock = await _sockets.connect_in_turn(Folder(folder).file(launcher.QMP_SOCKET))
            await self.monitor.connect(sock)
            found = confinement.in_force(pid)
            is_own = self._opened is not None
            ram = open_ram(pid, size, folder) if is_own else await recover_ram(pid, size, folder)
            self._ram = ram
            if ram is not None and self.ended.is_set():
                ram.close()
        except (ProcessLookupError, FileNotFoundError) as error:
            raise QemuGone(f"QEMU has gone: {error.strerror}") from None
        await self.throttle([0])  # The root disk's. `attach` does the others.
        self._connected = True
        if self.plan.settings.mode != "off":
            found.add(Protection.DISK_THROTTLE)
        self.confinement = tuple(layer.value for layer in Protection if layer in found)

    async def throttle(self, slots: Iterable[int]) -> None:
        if (settings := self.plan.settings).mode != "off":
            await control.throttle(self.monitor, slots, settings.disk_bandwidth, settings.disk_iops)

    async def attach(self, folder: Folder, disks: Sequence[Disk], *, durable: bool = False) -> None:
        """Connect, and fill the drives. Unless `durable`, only volumes wait for the host's disk."""
        await self.connect()
        for disk in disks:
            opened = (self._opened or {}).get(disk.slot, 0)
            await control.attach(self.monitor, folder.path, disk, opened, durable=durable)
        await self.throttle(disk.slot for disk in disks[1:])

    async def load(
        self,
        folder: Folder,
        disks: Sequence[Disk],
        changes: str | None,
        saved: str,
        *,
        durable: bool = False,
        lap: Callable[[str], None] = lambda _: None,
    ) -> None:
        """Like `attach`, and load a saved guest, which stays stopped. Raise MemoryUnusable."""
        async with self.step("start QEMU"):
            await self.connect()
        lap("start QEMU")
        try:
            await verify(folder, filter(None, [changes, saved]))
            async with self.step("give QEMU its disks and memory"), _tasks.open_nursery() as both:
                if changes is not None:
                    both.start_soon(blocking, memory.unpack, folder, changes, self.ram)
                await self.attach(folder, disks, durable=durable)
        except StorageError as error:
            raise MemoryUnusable(error.message) from None
        lap("disks and pages")
        try:
            async with self.step("load it"):
                await self.devices.load(folder.read_bytes(saved))
        except BootError as error:
            raise MemoryUnusable(error.message, stderr=error.stderr) from None
        lap("load devices")

    @property
    def is_as_planned(self) -> bool:
        """Whether it has exactly the protections that this host gives. An adopted VM may not."""
        return set(self.confinement) == set(self.plan.layers)

    async def run(self) -> None:
        self._running = True
        await self.monitor.execute("cont")

    async def run_until_blank(self) -> None:
        """Run a guest that has no image, until it says that it is waiting for one."""
        with trio.socket.from_stdlib_socket(await self._dial(launcher.CHANNEL_SOCKET)) as sock:
            await self.run()
            if not await sock.recv(1):
                raise QemuGone("QEMU has closed the channel")

    async def greet(self, epoch: str, seconds: float = math.inf) -> bool:
        """Greet the agent of a guest that runs, and return whether it answered within `seconds`."""
        await self.devices.note_running()
        sock, self._guest = await self._dial(launcher.CHANNEL_SOCKET), _UNKNOWN
        with trio.move_on_after(seconds):
            self._guest = await self.channel.attach(
                sock, epoch, lambda: self._dial(launcher.BULK_SOCKET)
            )
        return self._guest is not _UNKNOWN

    async def _dial(self, name: str) -> socket.socket:
        # If QEMU stopped the guest itself, for a disk error or a move, its port missed the host's
        # leaving. What the guest then writes to nobody blocks the port until a connection closes.
        (await _sockets.connect_in_turn(Folder(self.process.folder).file(name))).close()
        return await _sockets.connect_in_turn(Folder(self.process.folder).file(name))

    async def freeze(self) -> None:
        """Stop the guest, such that nothing changes its memory or disks."""
        self.channel.detach()
        await control.wait_channel_closed(self.monitor)
        self._running = False
        await self.monitor.execute("stop")

    async def save_devices(self, folder: Folder, *, close_disks: bool) -> str:
        """Write a frozen guest's device state into `folder`, and return the file's name."""
        return folder.add(await self.devices.save(close_disks=close_disks), "state")

    async def require_alive(self) -> None:
        """Call this after reading the RAM too: the kernel takes a killed QEMU's pages at once."""
        await self.monitor.execute("query-status")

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
                await self.run_script(scripts.NEW_SSH_KEY, "root")
            if done.starting:
                await self.run_script(scripts.WAIT_FOR_SERVICES, "root", _SERVICES_START_SECONDS)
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
        spec = scripts.own_command(script, user, seconds)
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
                    await self.run_script(scripts.STOP_SERVICES, "root", _SERVICES_STOP_SECONDS)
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
            if data.get("nospace"):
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
            self._home.reservations.release(self._reservation)
        except Exception as error:
            self._fault, self._cause = error, f"qsbx could not watch QEMU: {error!r}"
            self.process.kill_group()
        finally:
            try:
                self.process.let_go()
                if self._channel is not None:
                    self._channel.detach()
                await self.monitor.aclose()
                if self.plan.cgroup is not None and self.process.pid is not None:
                    cgroups.leave(self.plan.cgroup, self.process.pid)
            finally:  # Whatever went wrong, nobody may be left waiting for this.
                self.devices.close()
                if self._ram is not None:
                    self._ram.close()
                self.ended.set()
                for scope in self._steps:
                    scope.cancel()


@contextlib.asynccontextmanager
async def open_temporary(
    context: VmContext,
    folder: Folder,
    hardware: Hardware,
    disks: Sequence[Disk],
    base: str | None = None,
) -> AsyncIterator[Vm]:
    """Yield a new VM that is no sandbox's, and kill it on exit. With a `base`, it awaits a load."""
    plan, incoming = await context.confiner.plan(), base is not None
    vm = Vm.launch_for(context, plan, folder, hardware, base, disks, incoming=incoming)
    try:
        vm.assign(Channel(context.spawn, context.home.owner, vm.abort))
        yield vm
    finally:
        await vm.kill()
