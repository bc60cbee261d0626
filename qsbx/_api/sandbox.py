"""The handle on a sandbox."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Self, Unpack

import attrs

from .. import _tasks
from .._model import exposure, guest, imaging, references, requests, storing, watching
from .._model.checks import check_flag, check_range, check_text
from .._model.errors import InvalidOption, NotFound
from .._model.events import Persisted
from .._model.info import Checkpoint, ImageInfo, Removal, SandboxInfo
from .._model.migration import Migration, Reclaim
from .._model.names import check_name
from .._model.options import ForkOptions, UpdateOptions
from .._model.records import Exposure
from .._model.results import GuestPath, HealthReport, ProcessInfo, Result
from .._model.transport import Transport
from .._model.units import Duration, parse_duration, parse_size
from .._model.watching import Peek, Stats
from .._net.stream import Connection
from . import local, migrating, network, running, services
from .files import Files
from .interpreter import Interpreter, parse_language
from .link import Link, ProcessKey
from .local import LocalPath
from .options import read_options
from .process import Process, checked_size
from .running import DEFAULT_MAX_OUTPUT, CommandLine, OutputCallback
from .shell import Shell
from .sources import Source
from .syncing.handle import Sync

_DEFAULT_TERMINAL = (24, 80)


class Sandbox:
    """A VM. Any use wakes it, and `async with` destroys it on exit.

    A change of state that has begun is completed even if its caller is cancelled.

    Attributes:
        name: The name that it was given, or else its id.
    """

    def __init__(self, transport: Transport, info: SandboxInfo) -> None:
        self._link = Link(transport, info.id)
        self.id: str = info.id
        self.name: str = info.name
        self.files: Files = Files(self._link)

    def __repr__(self) -> str:
        return f"<qsbx.Sandbox {self.name}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.destroy()

    async def run(
        self,
        command: CommandLine,
        *,
        stdin: Source | None = None,
        env: Mapping[str, str] | None = None,
        cwd: GuestPath | None = None,
        user: str | None = None,
        timeout: Duration | None = None,
        check: bool = False,
        merge_stderr: bool = False,
        login: bool = False,
        max_output: str = DEFAULT_MAX_OUTPUT,
        on_stdout: OutputCallback | None = None,
        on_stderr: OutputCallback | None = None,
    ) -> Result:
        """Run a command, and return when its first process ends. Its background jobs go on.

        A timeout, or cancelling this call, kills the command and every process that it started.

        Args:
            command: A string runs under bash, or sh where there is none; a list runs as it is.
            stdin: Bytes, text, a binary file, or an iterable or async iterable of bytes or text.
            env: Added to the image's and the sandbox's variables.
            cwd: May be relative to the workdir. One that cannot be used raises InvalidOption.
            user: A name or a number, with an optional ":group". A number that the image does not
                list is in group 0, as in Docker.
            timeout: Counted in the guest, so not while it sleeps. The host enforces it too.
            check: Raise CommandFailed unless the command exits with status 0 in time.
            merge_stderr: Send stderr to stdout, in the order of writing.
            login: Run under a login shell, whose profile can add to `PATH` but not take from it.
            max_output: How much of each stream to keep: its start and its end, half each.
            on_stdout: Given each piece of stdout as bytes, whatever `max_output` is. It may be
                async, and the command waits for a slow one.
        """
        spec = running.make_command(
            command,
            env=env,
            cwd=cwd,
            user=user,
            timeout=timeout,
            login=login,
            merge_stderr=merge_stderr,
        )
        run = running.Running(self._link, spec, max_output, on_stdout, on_stderr)
        return await run.to_end(stdin, check=check)

    async def spawn(
        self,
        command: CommandLine,
        *,
        pty: tuple[int, int] | bool | None = None,
        name: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: GuestPath | None = None,
        user: str | None = None,
        timeout: Duration | None = None,
        merge_stderr: bool = False,
        login: bool = False,
        keep_awake: bool = False,
        stdin: bool = True,
    ) -> Process:
        """Start a command and return at once. If this call is cancelled, the command is killed.

        On a terminal all output comes on stdout, `TERM` is xterm-256color and `LANG` is C.UTF-8
        unless they are set.

        Args:
            pty: Give it a terminal of (rows, columns), or with True of 24 by 80.
            name: What `attach` can find it by. No two running processes share one.
            keep_awake: Keep the sandbox from idling for as long as it runs.
            stdin: With False its stdin is empty, unless it has a terminal.
        """
        if pty is not None and not isinstance(pty, bool):
            if not isinstance(pty, tuple | list) or len(pty) != 2:
                raise InvalidOption(f"pty={pty!r} is not True or (rows, columns)")
            pty = checked_size(*pty)
        spec = attrs.evolve(
            running.make_command(
                command,
                env=env,
                cwd=cwd,
                user=user,
                timeout=timeout,
                login=login,
                merge_stderr=merge_stderr,
            ),
            stdin_open=bool(stdin or pty),
            pty=_DEFAULT_TERMINAL if pty is True else pty or None,
            name=None if name is None else check_name(name, "process"),
            keep_awake=bool(keep_awake),
        )
        try:
            spawned = await self._link.call(guest.Spawn(sandbox=self.id, spec=spec))
        except BaseException as error:
            key = ProcessKey(sandbox=self.id, epoch=None, id=spec.id)
            await running.kill(self._link, key, error)
            raise
        return Process(self._link, spawned.epoch, spawned, (0, 0))

    async def processes(self) -> list[ProcessInfo]:
        """List the spawned processes, oldest first, with those that ended recently."""
        listed = await self._link.call(guest.ListProcesses(sandbox=self.id, key=None))
        return list(listed.processes)

    async def attach(
        self, name_or_id: str, *, offset: int | None = None, stderr_offset: int | None = None
    ) -> Process:
        """Return a handle on a spawned process, by id or name.

        Its stdout starts at `offset` and its stderr at `stderr_offset`: by default, the oldest
        output that the guest still has.
        """
        for option, value in (("offset", offset), ("stderr_offset", stderr_offset)):
            check_range(option, value, 0, 1 << 62)
        key = check_text("name_or_id", name_or_id)
        listed = await self._link.call(guest.ListProcesses(sandbox=self.id, key=key))
        if not listed.processes:
            raise NotFound(f"the sandbox has no process with the id or name {key!r}")
        return Process(self._link, listed.epoch, listed.processes[0], (offset, stderr_offset))

    @contextlib.asynccontextmanager
    async def shell(
        self,
        *,
        env: Mapping[str, str] | None = None,
        cwd: GuestPath | None = None,
        user: str | None = None,
        login: bool = False,
    ) -> AsyncIterator[Shell]:
        """Open a persistent shell. Its background jobs go on after it closes."""
        request = guest.OpenShell(
            sandbox=self.id,
            id=self._link.new_resource_id(),
            env=running.checked_env(env),
            cwd=running.checked_cwd(cwd),
            user=running.checked_user(user),
            login=bool(login),
        )
        try:
            yield Shell(self._link, (await self._link.call(request)).epoch, request.id)
        finally:
            await self._link.release(request.id)

    @contextlib.asynccontextmanager
    async def interpreter(
        self,
        language: str = "python",
        name: str | None = None,
        *,
        env: Mapping[str, str] | None = None,
        cwd: GuestPath | None = None,
        user: str | None = None,
    ) -> AsyncIterator[Interpreter]:
        """Open an interpreter, and start it unless it runs. It runs on after the block.

        Args:
            language: The language of one of the image's Jupyter kernels, or that kernel's name.
            name: Interpreters of one name share their state. By default it is the language.
            env: With `cwd` and `user`, this counts only when the interpreter is started.
        """
        language = parse_language(language)
        name = language if name is None else check_name(name, "interpreter")
        spec = running.make_command(["kernel"], env=env, cwd=cwd, user=user, merge_stderr=True)
        interpreter = Interpreter(self._link, name, language, spec)
        try:
            await interpreter._open()
            yield interpreter
        finally:
            await interpreter._close()

    @contextlib.asynccontextmanager
    async def sync(
        self,
        source: LocalPath,
        destination: GuestPath,
        *,
        exclude: Iterable[str] = (),
        write_back: bool = False,
        max_size: str = "10 GiB",
        user: str | None = None,
    ) -> AsyncIterator[Sync]:
        """Keep a guest's folder in step with a local one. The block starts and ends with a flush.

        `.git`, and what `.gitignore` files name, is left out on both sides.

        A file keeps its time, and hard links become separate files. An error that ends the sync
        does not interrupt the block: `flush`, `next_conflict` and the block's end raise it. On a
        network filesystem, or with no inotify watches left, the local folder is looked through
        every second. The guest keeps a record of the last sync in /var/lib/qsbx/sync. With none,
        every file that differs is a conflict.

        Args:
            exclude: More patterns as in `.gitignore`, which overrule those of the files.
            write_back: Whether the guest's changes, deletions too, are made to `source`.
            max_size: How much those may add to it.
        """
        local.require_linux("sync")
        from .syncing.opening import open_sync

        async with open_sync(
            *(self._link, source, destination),
            exclude=exclude,
            write_back=check_flag("write_back", write_back),
            max_size=parse_size(max_size, "max_size"),
            user=running.checked_user(user),
        ) as sync:
            yield sync

    async def wait_for_port(self, port: int, timeout: Duration | None = 60) -> None:
        """Return once a server in the guest listens on a TCP port. No connection is made.

        Raise NotReady, with the job's exit and last output, as soon as the entrypoint or the job
        that was to be the server has died, or else after `timeout`.

        That job is the entrypoint, or else the newest that was spawned. A server may listen a
        moment before it serves, which is what `health` is for.
        """
        await services.wait_for_port(self._link, port, timeout)

    async def health(self) -> HealthReport | None:
        """Run its image's HEALTHCHECK now. None if the image has no such check."""
        spec = running.make_command(["healthcheck"], merge_stderr=True)
        return (await self._link.call(guest.CheckHealth(sandbox=self.id, spec=spec))).report

    async def open_connection(self, port: int) -> Connection:
        """Connect to a server in the guest, or raise ConnectionRefused if none has the port."""
        return await network.open_connection(self._link, port)

    @contextlib.asynccontextmanager
    async def forward(
        self, port: int, local_port: int = 0, *, any_user: bool = False
    ) -> AsyncIterator[tuple[str, int]]:
        """Listen on this machine's loopback for a port of the guest, and yield (host, port).

        Listening lets the sandbox sleep, and a connection wakes it. Those that are still open at
        the end of the block are reset. Only this user and root get through, unless `any_user`.
        So a client that sends and closes at once, before its user is known, is refused and logged.
        """
        async with network.forward(self._link, port, local_port, any_user) as address:
            yield address

    async def expose(
        self, port: int, ttl: Duration | None = None, *, embed: Sequence[str] = ()
    ) -> str:
        """Return a URL for an HTTP server in the guest. Anyone who has the URL can use it.

        A request wakes the sandbox. The URL works until `ttl` runs out or `unexpose` ends it.

        The gateway takes the credential out of all that it passes on, adds X-Forwarded-Host and
        X-Forwarded-Proto, refuses service workers, and takes `Domain` off the guest's cookies. The
        URL outlives a restart of its server and a restore.

        Args:
            embed: The origins, such as "https://app.example.com", that may show it in a frame.
        """
        seconds = None if ttl is None else parse_duration(ttl, "ttl")
        origins = exposure.parse_origins(embed)
        request = exposure.Expose(sandbox=self.id, port=port, ttl=seconds, embed=origins)
        return await self._link.call(request)

    async def exposures(self) -> list[Exposure]:
        """List what `expose` has made that still works, without the credentials."""
        return list(await self._link.call(exposure.ListExposures(sandbox=self.id)))

    async def unexpose(self, url_or_id: str) -> None:
        """End an exposure, and the connections that are using it."""
        key = "/".join(check_text("url_or_id", url_or_id).strip().partition("?")[0].split("/")[:3])
        await self._link.call(exposure.Unexpose(sandbox=self.id, key=key))

    async def info(self) -> SandboxInfo:
        """Describe it, without waking it."""
        return await self._link.call(requests.Info(sandbox=self.id))

    async def stats(self) -> Stats:
        """Measure what it uses, without waking it or keeping it awake.

        While a guest gives free memory back to the host, `memory_used` reads up to 128 MiB too
        high.
        """
        return await self._link.call(watching.ReadStats(sandbox=self.id))

    async def peek(self) -> Peek | None:
        """Show what runs in it, without keeping it awake. None unless it runs and answers."""
        return await self._link.call(watching.TakePeek(sandbox=self.id))

    async def console(self) -> str:
        """Return the end of what its kernel has printed since it last woke, without waking it."""
        return await self._link.call(watching.ReadConsole(sandbox=self.id))

    async def pause(self) -> None:
        """Stop its CPUs, and keep its process and memory. A call in flight resumes it at once."""
        await self._link.call(requests.Pause(sandbox=self.id))

    async def sleep(self) -> None:
        """Save it and end its process. A call in flight wakes it again at once, and goes on.

        A call that arrives before the sleep has ended calls it off: this returns, and the sandbox
        runs on.
        """
        await self._link.call(requests.Sleep(sandbox=self.id))

    async def wake(self) -> None:
        """Make it run now, rather than at its next use."""
        await self._link.call(requests.Wake(sandbox=self.id))

    async def stop(self) -> None:
        """End its processes, write out its caches, and keep only its disks."""
        await self._link.call(requests.Stop(sandbox=self.id))

    async def start(self) -> None:
        """Boot it from its disk if it has stopped or failed, or else wake it."""
        await self._link.call(requests.Start(sandbox=self.id))

    async def reboot(self) -> None:
        """Stop it and boot it from its disk. This also gives up saved memory that is unusable."""
        await self._link.call(requests.Reboot(sandbox=self.id))

    async def destroy(self) -> Removal:
        """Remove it for good, from any state, even if cancelled. A second call removes nothing."""
        return await _tasks.shielded(self._link.call, requests.Destroy(sandbox=self.id))

    async def update(self, **options: Unpack[UpdateOptions]) -> None:
        """Change its settings, without waking it. `ttl` counts from now.

        A list or mapping replaces the old one whole. Connections that the new settings forbid are
        closed before this returns.

        A disk can only grow. If a running guest cannot take a larger disk or new `ca_certs`, this
        raises InvalidOption and nothing is changed. Only later commands see a new secret's
        variable.
        """
        checked = read_options(options, UpdateOptions.__annotations__)
        await self._link.call(requests.Update(sandbox=self.id, options=checked))

    async def checkpoint(self, name: str | None = None) -> Checkpoint:
        """Save its memory and disks as they are at one instant, and let it run on.

        A named checkpoint is kept until it is removed; an unnamed one goes with the sandbox.

        If the guest has changed much memory, that is merged into a base while it is stopped, and it
        gets a new QEMU. One that is paused or asleep ends as it was, though it may run for a
        moment.
        """
        return await self._link.call(requests.TakeCheckpoint(sandbox=self.id, name=name))

    async def persist(self) -> Persisted:
        """Return once its memory and disks, as of this call, are in the host's replicated store."""
        return await self._link.call(storing.Persist(sandbox=self.id))

    async def restore(self, checkpoint: Checkpoint | str) -> None:
        """Roll it back, with its writable volumes. Open processes and shells raise StaleHandle."""
        key = checkpoint.id if isinstance(checkpoint, Checkpoint) else checkpoint
        await self._link.call(requests.Restore(sandbox=self.id, checkpoint=key))

    async def commit(self, image_name: str) -> ImageInfo:
        """Make an image of its root disk, with its user, workdir and env, and let it run on.

        The image has no memory, volumes or network settings, and replaces any of the same name.
        A stopped sandbox stays stopped.

        It stores only what the sandbox changed, and its sandboxes have a disk that is at least as
        large as this one's.
        """
        name = references.parse_image_name(image_name)
        return await self._link.call(imaging.CommitImage(sandbox=self.id, name=name))

    async def fork(self, count: int = 1, **overrides: Unpack[ForkOptions]) -> list["Sandbox"]:
        """Make `count` independent copies with its processes running: all of them, or none.

        They inherit its settings and its deadline. Several with a `name` get "-1", "-2" and so on.

        All need room at once, and a parent that has a process counts too. On a bridge each gets a
        new hardware address, so the fork of a sandbox with a fixed address needs a `bridge` of its
        own.
        """
        options = read_options(overrides, ForkOptions.__annotations__)
        made = await self._link.call(requests.Fork(sandbox=self.id, count=count, options=options))
        return [Sandbox(self._link.transport, info) for info in made]

    async def migrate(
        self, other_host: migrating.Destination, *, timeout: Duration = migrating.DEFAULT_TIMEOUT
    ) -> Migration:
        """Move it to another host as it runs, or as it sleeps. Its handles go on working.

        If this raises OutcomeUnknown, it is held still until the two hosts can talk again. After
        any other error, or if cancelled before the handover, it is where it was.

        During the move, commands and files work as usual, and other changes wait. One that is
        paused arrives asleep. One that is not persistent still ends with the client that made it,
        or after two minutes if that has not followed.

        Args:
            other_host: From `connect`, at a URL that this sandbox's host and clients can reach.
            timeout: When to give up on a guest that changes faster than it can be copied.
        """
        target = migrating.transport_of(other_host, "other_host")
        return await migrating.migrate(self._link.transport, self.id, target, timeout)

    async def reclaim(self) -> None:
        """Let it run here again, after a move whose destination will never say how it ended.

        If that host did take it and still runs, there are now two copies.
        """
        await self._link.call(Reclaim(sandbox=self.id))
