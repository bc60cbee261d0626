"""`qsbx run`: one command in a new sandbox, and then a list of what its network was denied."""

import argparse
import contextlib
import shlex
from collections.abc import AsyncIterator

import trio

import qsbx

from . import attached, command_flags, options, sync, tilde
from .hosts import open_host
from .output import complain, note
from .parsing import Commands, add_command

_MAX_LISTED = 20  # A guest can ask for any number of names.
_LAST_EVENT_SECONDS = 5


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "run",
        _run,
        "Run a command in a new sandbox, passing on stdin, output and the exit status. "
        "The status is 124 after a timeout, and 125 if qsbx itself fails.",
        [
            "run -- uname -r",
            "run -m 2G -- sh -c 'ls | wc -l'",
            "run -it bash",
            "run --sync .:project --write-back -- make test",
        ],
        usage="qsbx run [options] -- COMMAND [ARG ...]",
    )
    always = "as in `docker run`; always on"
    parser.add_argument("-i", "--interactive", "--rm", action="store_true", help=always)
    command_flags.add_command_line(parser)
    options.add_sandbox_flags(parser)
    text = "first wait until the entrypoint listens there"
    parser.add_argument("--wait-for-port", type=int, metavar="PORT", help=text)
    text = "keep PATH in step with a local folder; the command starts in the first; repeatable"
    parser.add_argument("--sync", action="append", default=[], metavar="LOCAL:PATH", help=text)
    sync.add_flags(parser)


async def _run(args: argparse.Namespace) -> int:
    command, settings = command_flags.command_line(args), options.sandbox_options(args)
    start = attached.on_terminal if args.tty else attached.on_pipes
    pairs, cwd, kept = sync.parse_pairs(args), None, []
    async with (
        open_host(args) as host,
        await host.create(**await tilde.for_create(host, settings)) as sb,
        listing_denials(host, sb),
        contextlib.AsyncExitStack() as syncs,
    ):
        for source, destination in pairs:
            path = await tilde.expand(sb, destination)
            kept.append(await syncs.enter_async_context(sync.keeping(sb, source, path, args)))
            cwd = None if "workdir" in settings else cwd or path
        if args.wait_for_port is not None:
            await sb.wait_for_port(args.wait_for_port, args.timeout)
        ended = await start(sb, command, cwd=cwd, timeout=args.timeout)
    status = attached.status_of(ended)
    if args.write_back and any(conflict.differs for each in kept for conflict in each.conflicts):
        complain("error", "not every change came home, and the sandbox is gone")
        return status or int(args.failure)
    return status


class Denials:
    """What was denied, each once, with the reason and the rule that would admit it."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[str, str]] = {}
        self._connected: set[str] = set()
        self._more = False

    def note(self, event: qsbx.Event) -> None:
        if isinstance(event, qsbx.ConnectionDenied):
            host = f"[{event.host}]" if ":" in event.host else event.host
            self._found.pop(event.host, None)  # Its denied connection replaces its denied lookup.
            if self._add(
                f"{'udp://' * (event.protocol == 'udp')}{host}:{event.port}",
                event.reason,
                event.rule,
            ):
                self._connected.add(event.host)
        elif isinstance(event, qsbx.Lookup) and not event.allowed:
            if event.name not in self._connected:
                self._add(event.name, event.reason, event.rule)
        elif isinstance(event, qsbx.EventsLost):
            self._more = True

    def lines(self) -> list[str]:
        lines = [f"denied {what}: {reason}" for what, (reason, _) in self._found.items()]
        if lines and self._more:
            lines.append("more was denied than is listed here")
        if rules := dict.fromkeys(rule for _, rule in self._found.values() if rule):
            flags = " ".join(f"--allow{'=' if r[0] == '-' else ' '}{shlex.quote(r)}" for r in rules)
            lines.append(f"if you trust {'them' if len(rules) > 1 else 'it'}, add: {flags}")
        return lines

    def _add(self, what: str, reason: str, rule: str) -> bool:
        if fits := what in self._found or len(self._found) < _MAX_LISTED:
            self._found[what] = (reason, rule)
        self._more |= not fits
        return fits


@contextlib.asynccontextmanager
async def listing_denials(host: qsbx.Host, sb: qsbx.Sandbox) -> AsyncIterator[None]:
    """After the block, destroy the sandbox and list what it was denied."""
    denials = Denials()

    async def follow(task_status: trio.TaskStatus[None]) -> None:
        async with contextlib.AsyncExitStack() as stack:
            try:
                events = await stack.enter_async_context(host.events(sandbox=sb.id))
            except qsbx.PermissionDenied:  # A token may run commands that it may not watch.
                task_status.started()
                return
            task_status.started()
            async for event in events:
                denials.note(event)
                if isinstance(event, qsbx.StateChanged) and event.state == "destroyed":
                    return

    async with trio.open_nursery() as nursery:
        await nursery.start(follow)
        yield
        await sb.destroy()
        nursery.cancel_scope.relative_deadline = _LAST_EVENT_SECONDS
    for line in denials.lines():
        note(line)
