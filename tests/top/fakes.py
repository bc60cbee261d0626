"""A host with no VMs. It has only the calls that looking may make, and the actions."""

import collections
import contextlib
import json
import time

import attrs
import trio

import qsbx

HOSTILE = "\x1b[2J\x1b]0;title\x07[bold red]markup[/] :smile: \x9b31m\u202e\r"


def info(name, state="running", **fields):
    defaults = {
        "id": f"id{name}",
        "reason": "",
        "image": "base",
        "cpus": 1,
        "memory": 1 << 30,
        "disk": 10 << 30,
        "accel": "kvm",
        "user": "agent",
        "workdir": "/work",
        "labels": {},
        "persistent": True,
        "created_at": 0.0,
        "expires_at": None,
        "idle": None,
        "pause_after": None,
        "volumes": (),
        "pid": None,
    }
    return qsbx.SandboxInfo(name=name, state=qsbx.State(state), **defaults | fields)


def stats(at, cpu_seconds, **fields):
    defaults = {
        "state": qsbx.State.RUNNING,
        "memory_used": 200 << 20,
        "disk_used": 400 << 20,
        "stored": 90 << 20,
        "sent": 1200,
        "received": 3 << 20,
        "connections": (),
        "woke_at": at - 30,
        "wake_seconds": 0.212,
    }
    return qsbx.Stats(at=at, cpu_seconds=cpu_seconds, **defaults | fields)


def entry(seq, type, denied=False, **data):
    line = json.dumps({"data": data})
    return qsbx.AuditEntry(chain="", name="", seq=seq, at=seq, type=type, denied=denied, line=line)


def peek(text, number=1.0):
    process = qsbx.GuestProcess(pid=7, user=text, cpu_seconds=number, memory=9 << 20, command=text)
    output = text.encode(errors="replace")
    command = qsbx.RunningCommand(
        id="c", name=text, pid=7, command=text, started_at=number, stdout=output, stderr=output
    )
    return qsbx.Peek(processes=(process,), commands=(command,))


class Host:
    """`faults` maps a call, or a call and a name, to an error or to an event to wait for."""

    def __init__(self, infos):
        self.infos = {each.id: each for each in infos}
        self.audit = self
        self.entries = []
        self.faults = {}
        self.calls = collections.Counter()
        self.in_flight = self.most_in_flight = 0

    async def call(self, op, name=None):
        self.calls[op, name] += 1
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            await trio.sleep(0.01)
            fault = self.faults.get((op, name), self.faults.get(op))
            if isinstance(fault, trio.Event):
                await fault.wait()
            elif fault is not None:
                raise fault
        finally:
            self.in_flight -= 1

    def called(self, op):
        return {name for each, name in self.calls if each == op}

    async def list(self):
        await self.call("list")
        return list(self.infos.values())

    async def get(self, id):
        await self.call("get", id)
        if id not in self.infos:
            raise qsbx.NotFound(f"there is no sandbox {id}")
        return Sandbox(self, self.infos[id])

    @contextlib.asynccontextmanager
    async def follow(self, id, *, last, types=(), denied=False):
        async def entries():
            sent = 0
            while True:
                for each in self.entries[sent:]:
                    sent += 1
                    if each.denied >= denied and (not types or each.type in types):
                        yield each
                await trio.sleep(0.2)
                await self.call("follow", id)

        await self.call("follow", id)
        async with contextlib.aclosing(entries()) as stream:
            yield stream


class Sandbox:
    def __init__(self, host, info):
        self._host, self.id, self.name = host, info.id, info.name

    async def stats(self):
        await self._host.call("stats", self.name)
        now = trio.current_time()
        return stats(now, now / 2, woke_at=time.time() - 30)

    async def peek(self):
        await self._host.call("peek", self.name)
        return peek(HOSTILE, trio.current_time() / 4)

    async def console(self):
        await self._host.call("console", self.name)
        return f"first\r\n{HOSTILE}last\r\n"

    async def sleep(self):
        await self._become("sleep", "asleep")

    async def wake(self):
        await self._become("wake", "running")

    async def start(self):
        await self._become("start", "running")

    async def destroy(self):
        with trio.CancelScope(shield=True):
            await self._host.call("destroy", self.name)
        del self._host.infos[self.id]

    async def _become(self, op, state):
        await self._host.call(op, self.name)
        self._host.infos[self.id] = attrs.evolve(self._host.infos[self.id], state=qsbx.State(state))
