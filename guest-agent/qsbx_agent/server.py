"""The agent's main loop: sessions with the host, and the table of requests."""

import functools
import gc
import os
import resource
from collections.abc import Callable

from . import buffers, files, imaging, init, scanning, syncing, watching, wire
from .calls import Call, Refusal
from .card import Card
from .census import Census
from .cgroups import Cgroups, Priority
from .commands import Commands
from .kernels import Kernels
from .loop import Loop
from .network import Network
from .port import BulkPort, Port
from .service import Service
from .system import System
from .work import Work
from .workers import Workers

_MAX_DESCRIPTORS = 65536
_BULK_WORK = {"read_file", "write_file", "list_tree", "read_tree", "change_tree"}


class Server:
    def __init__(self, loop: Loop, gate: init.Gate | None) -> None:
        cgroups, workers = Cgroups(), Workers(loop)
        self.responder = wire.Responder(buffers.take)
        self.bulk = BulkPort(loop, self.responder, self._receive_completed)
        self._priority = Priority(loop)
        self._parked: dict[str, Call] = {}
        self._owner = ""
        self._system = system = System(loop, cgroups, gate)
        self._commands = commands = Commands(loop, system, cgroups)
        self._service = service = Service(loop, system, commands, cgroups)
        self._files = files.Files(workers, system)
        self._watching = watching.Watching(loop, self._files)
        self._kernels = kernels = Kernels(loop, workers, system, commands)
        self._network = Network(loop)
        self.tell_of_traffic = self._network.tell
        as_user, card = self._files.handler, Card(loop)

        # These give the same result when run again, so their replies need not be kept.
        self._repeatable: dict[str, Callable[..., None]] = {
            "status": self._status,
            "set_clock": system.set_clock,
            "configure": system.configure,
            "plug": card.plug,
            "announce": card.announce,
            "wait_for_lease": card.wait_for_lease,
            "sync": system.sync,
            "freeze_volumes": system.freeze_volumes,
            "work": Work(Workers(loop, 1), system, self._network.has_clients).describe,
            "shut_down": service.shut_down,
            "start_entrypoint": service.start,
            "wait_for_port": service.wait_for_port,
            "check_health": service.check_health,
            "release": self._release,
            "run": commands.run,
            "spawn": commands.spawn,
            "poll": commands.poll,
            "listen": functools.partial(commands.poll, eager=True),
            "wait": commands.wait,
            "kill": commands.kill,
            "abandon": functools.partial(commands.kill, forget=True),
            "forget": commands.forget,
            "resize": commands.resize,
            "processes": commands.processes,
            "peek": Census(workers, system, commands.running).peek,
            "open_file": as_user(self._files.open),
            "read_file": as_user(self._files.read),
            "stat": as_user(files.describe),
            "list": as_user(files.list_folder),
            "list_tree": as_user(self._files.list_tree),
            "inspect_tree": as_user(scanning.inspect),
            "read_tree": as_user(scanning.read),
            "open_watch": self._watching.open,
            "read_watch": self._watching.read,
            "scan_folders": as_user(self._watching.scan),
            "digest_files": as_user(syncing.digests),
            "read_files": as_user(syncing.read),
            "open_kernel": kernels.open,
            "run_cell": kernels.run,
            "poll_cell": kernels.poll,
            "kill_kernel": kernels.kill,
            **self._network.handlers,
        }
        self._once: dict[str, Callable[..., None]] = {
            "write": commands.write,
            "close_stdin": commands.close_stdin,
            "signal": commands.signal,
            "open_shell": commands.open_shell,
            "create_file": as_user(self._files.create),
            "write_file": as_user(self._files.write),
            "change_tree": as_user(self._files.change_tree),
            "swap_entries": as_user(watching.swap),
            "interrupt_kernel": kernels.interrupt,
            "mkdir": as_user(files.make_folder),
            "remove": as_user(files.remove),
            "move": as_user(files.move),
            "copy": as_user(files.copy),
            "set_attributes": as_user(files.set_attributes),
            "chmod": as_user(os.chmod),
            "symlink": as_user(files.symlink),
            "unpack": functools.partial(imaging.unpack, loop),
        }

    def receive(self, data: bytes | memoryview) -> None:
        for event in self.responder.receive(data):
            if isinstance(event, wire.Request):
                self._dispatch(event)
            elif isinstance(event, wire.Hello):
                self._greet(event)
            elif event.id in self._parked:
                self._parked[event.id].drop()

    def _receive_completed(self) -> None:
        for request in self.responder.completed():
            self._dispatch(request)

    def _greet(self, hello: wire.Hello) -> None:
        self._system.set_clock(None, hello.body["now"])
        self._system.thaw_volumes()
        for call in list(self._parked.values()):
            call.drop()
        if hello.new_epoch:
            self._system.reseed(hello.body["entropy"])
            self._system.restart_usage()
            self._commands.new_epoch()
            self._kernels.new_epoch()
            self._files.release("")
            self._watching.release("")
        elif hello.body["owner"] != self._owner:
            self._commands.new_owner()
        if hello.new_epoch or hello.body["owner"] != self._owner:
            self._network.reset()
        self._owner = hello.body["owner"]
        self.responder.welcome({**self._system.describe(), "started": self._service.has_started})

    def _dispatch(self, request: wire.Request) -> None:
        call = Call(self.responder, self._parked, request.id, once=request.op in self._once)
        # Not for all of a stream, whose program would then interrupt the agent at every packet.
        if request.op in _BULK_WORK or (request.op in ("run", "spawn") and self.bulk.is_busy):
            self._priority.give_way()
        try:
            handler = self._repeatable.get(request.op) or self._once.get(request.op)
            if handler is None:
                message = f"this sandbox's agent is too old for {request.op!r}"
                raise Refusal("invalid", message)
            handler(call, **request.args)
        except Exception as error:
            call.fail(error)

    def _status(self, call: Call) -> None:
        call.reply({**self._system.usage(), **self._commands.usage()})

    def _release(self, call: Call, prefix: str) -> None:
        self._files.release(prefix)
        self._watching.release(prefix)
        self._kernels.release(prefix)
        self._network.release(prefix)
        self._commands.release(call, prefix)


def serve(gate: init.Gate | None) -> None:
    """Serve the host for ever. Commands inherit the limits that are set here."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (_MAX_DESCRIPTORS, 1 << 20))
    resource.setrlimit(resource.RLIMIT_NPROC, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    buffers.keep_freed_memory()
    loop = Loop()
    server = Server(loop, gate)
    port = Port(loop, server.responder.outbox, server.receive)

    def end_turn() -> None:
        server.tell_of_traffic()
        port.flush()
        server.bulk.move()
        port.flush()

    # The collector would otherwise touch every page of the agent, soon after each wake.
    gc.collect()
    gc.freeze()
    loop.run(end_turn)
