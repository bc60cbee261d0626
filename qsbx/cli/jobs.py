"""`qsbx jobs`, `logs` and `kill`: the commands that run in a sandbox's background."""

import argparse
import codecs
import os
import re
from typing import Literal

import trio

import qsbx

from . import stdio
from .hosts import open_named
from .output import add_list_flags, note, print_list, when
from .parsing import Commands, add_command, add_sandbox
from .sshd import JOB_PREFIX

_MAX_BACKLOG = 8 << 20  # Twice what a guest keeps. Without it, reading might never catch up.


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "jobs",
        _jobs,
        "List what `exec -d` or a program's `spawn` started, with what ended recently.",
        ["jobs web"],
    )
    add_sandbox(parser)
    add_list_flags(parser)

    parser = add_command(
        commands,
        "logs",
        _logs,
        "Show the output that a sandbox keeps of a job, up to 4 MiB of each stream.",
        ["logs web", "logs -f -n 20 web server", "logs --console web"],
    )
    add_sandbox(parser)
    add = parser.add_argument
    add("job", nargs="?", metavar="JOB", help="a name or id (default: the newest job)")
    add("-f", "--follow", action="store_true", help="go on until the job ends")
    add("-n", "--tail", type=int, metavar="N", help="only the last N lines of each stream")
    add("--console", action="store_true", help="show the kernel's console, without waking it")

    parser = add_command(
        commands,
        "kill",
        _kill,
        "Kill a job and all that it started, or send it a signal.",
        ["kill web server", "kill -s HUP web server"],
    )
    add_sandbox(parser)
    parser.add_argument("job", metavar="JOB", help="a name or id")
    parser.add_argument("-s", "--signal", help="a name such as TERM, or a number")


async def _jobs(args: argparse.Namespace) -> None:
    async with open_named(args, args.sandbox) as sb:
        jobs = await sb.processes()
    rows = (
        (
            *(job.name or job.id, str(job.pid or "-"), when(job.started_at)),
            *(job.exit.describe() if job.exit else "running", job.command),
        )
        for job in jobs
    )
    print_list(args, jobs, ("JOB", "PID", "STARTED", "STATUS", "COMMAND"), rows)


async def _kill(args: argparse.Namespace) -> None:
    async with open_named(args, args.sandbox) as sb:
        job = await sb.attach(args.job)
        if args.signal is None:
            await job.kill()
        else:
            await job.send_signal(int(args.signal) if args.signal.isdecimal() else args.signal)
    print(qsbx.printable(args.job))


async def _logs(args: argparse.Namespace) -> None:
    if args.tail is not None and args.tail < 0:
        raise qsbx.InvalidOption("--tail cannot be negative")
    if args.console and (args.job or args.follow):
        raise qsbx.InvalidOption("--console is shown once, and takes neither a job nor --follow")
    async with open_named(args, args.sandbox) as sb:
        if args.console:
            text = qsbx.printable(await sb.console())
            await stdio.write(1, last_lines(text.encode(), args.tail))
            return
        job = await sb.attach(args.job or await _newest(sb))
        async with trio.open_nursery() as nursery:
            if not _is_ssh(job.name):  # An SSH job's stdout is the encrypted connection.
                nursery.start_soon(_show, job, "stdout", args)
            nursery.start_soon(_show, job, "stderr", args)


def _is_ssh(name: str | None) -> bool:
    return re.fullmatch(JOB_PREFIX + "[0-9a-f]{8}", name or "") is not None


async def _newest(sb: qsbx.Sandbox) -> str:
    for job in reversed(await sb.processes()):
        if job.name is None and job.pty:
            continue  # Someone's shell.
        if not _is_ssh(job.name):
            return job.id
    raise qsbx.NotFound(
        f"{sb.name} has no job",
        hint="start one with `qsbx exec -d`, or see `qsbx logs --console` and `qsbx audit`",
    )


def last_lines(data: bytes, count: int | None) -> bytes:
    if count is None:
        return data
    start = len(data) - data.endswith(b"\n")
    for _ in range(count):
        if (start := data.rfind(b"\n", 0, start)) < 0:
            return data
    return data[start + 1 :]


async def _show(
    job: qsbx.Process, stream: Literal["stdout", "stderr"], args: argparse.Namespace
) -> None:
    """Copy one stream, without blocking the job. Control characters are escaped on a terminal."""
    fd = 1 if stream == "stdout" else 2
    decoder = codecs.getincrementaldecoder("utf-8")("replace") if os.isatty(fd) else None

    async def show(data: bytes) -> None:
        await stdio.write(fd, qsbx.printable(decoder.decode(data)).encode() if decoder else data)

    piece, backlog = await job.read(0, stream=stream), bytearray()
    if piece.lost and args.tail is None:
        note(f"the first {qsbx.format_size(piece.lost)} of {stream} are no longer kept")
    backlog += piece.data
    while piece.data and not piece.eof and len(backlog) < _MAX_BACKLOG:
        piece = await job.read(piece.next_offset, stream=stream)
        backlog += piece.data
        if piece.lost:
            note(f"{qsbx.format_size(piece.lost)} of {stream} went by unread")
    await show(last_lines(bytes(backlog), args.tail))
    while args.follow and not piece.eof:
        piece = await job.read(piece.next_offset, stream=stream, wait=True)
        if piece.lost:
            note(f"{qsbx.format_size(piece.lost)} of {stream} went by unread")
        await show(piece.data)
