"""`qsbx exec` and `qsbx shell`: commands in a sandbox that exists.

The quick client is done sooner than trio is imported, so all else is imported where it is used.
"""

import argparse
import os
import sys
from typing import Any

import qsbx

from . import command_flags, tilde
from .parsing import Commands, add_command, add_sandbox, stop_signals
from .server_settings import home_path, ignored_settings
from .texts import read_token


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "exec",
        _exec,
        "Run a command in a sandbox, which wakes it. The status is the command's, 124 after a "
        "timeout, or 125 if qsbx itself fails.",
        [
            "exec web -- uname -r",
            "exec -it -u root web bash",
            "exec web tar c project > project.tar",
            "exec -d --name server web python3 -m http.server",
        ],
        usage="qsbx exec [options] SANDBOX [--] COMMAND [ARG ...]",
    )
    add_sandbox(parser)
    command_flags.add_setting(parser, "the sandbox's")
    add = parser.add_argument
    add("-i", "--interactive", action="store_true", help="pass on stdin even from a terminal")
    add("-d", "--detach", action="store_true", help="leave it running as a job, and print its id")
    add("--name", help="with -d: the job's name")
    add("--keep-awake", action="store_true", help="with -d: do not idle while it runs")
    command_flags.add_command_line(parser)
    parser.set_defaults(shortcut=_try_quickly, started=None)

    parser = add_command(
        commands,
        "shell",
        _shell,
        "Open the user's shell in a sandbox. While it is quiet the sandbox may sleep, and the "
        "next key wakes it.",
        ["shell web", "shell -u root -w /etc web"],
    )
    add_sandbox(parser)
    command_flags.add_setting(parser, "the sandbox's")
    parser.set_defaults(failure=command_flags.QSBX_FAILED)


def _command_options(args: argparse.Namespace) -> dict[str, Any]:
    return {"env": command_flags.variables(args), "user": args.user}


def _try_quickly(args: argparse.Namespace) -> int | None:
    """Return the status, or None to have `_exec` finish `args.started` or do it all."""
    if args.tty or args.detach or args.name or args.keep_awake:
        return None
    if tilde.starts_at_home(args.workdir) or None in (sys.stdin, sys.stdout, sys.stderr):
        return None
    if not all(map(os.path.isfile, filter(None, [args.token_file, *args.env_file]))):
        return None  # `_exec` could not read a pipe a second time.
    from .._quick import client

    try:
        command, settings = command_flags.command_line(args), _command_options(args)
        if args.host:
            url, token = args.host, read_token(args.token_file, "QSBX_TOKEN") or ""
        elif any(ignored_settings(home_path(args.home), args.proxy)):
            return None
        else:
            url, token = qsbx.local_url(args.home), ""
    except (qsbx.Error, OSError):
        return None
    settings |= {"cwd": args.workdir, "timeout": args.timeout, "stdin": _passes_stdin(args)}
    outcome = client.run(url, token, args.sandbox, command, signals=stop_signals(), **settings)
    if isinstance(outcome, int):
        return outcome
    args.started = outcome
    return None


def _passes_stdin(args: argparse.Namespace) -> bool:
    return args.interactive or not os.isatty(0)


async def _exec(args: argparse.Namespace) -> int:
    from . import attached
    from .hosts import open_named

    if args.started is not None:
        return attached.status_of(await attached.take_over(args.started))
    command, settings = command_flags.command_line(args), _command_options(args)
    if not args.detach and (args.name or args.keep_awake):
        args.usage_error("--name and --keep-awake go with --detach")
    async with open_named(args, args.sandbox) as sb:
        cwd = await tilde.expand(sb, args.workdir, **settings)
        settings |= {"cwd": cwd, "timeout": args.timeout}
        if args.detach:
            job = await sb.spawn(
                command, pty=args.tty, name=args.name, keep_awake=args.keep_awake, **settings
            )
            if not (args.interactive or args.tty):
                await job.stdin.aclose()
            if job.pid is not None:
                print(job.name or job.id)
                return 0
            output = await job.read(stream="stdout" if args.tty else "stderr")
            os.write(2, output.data)
            ended = await job.wait()
        elif args.tty:
            ended = await attached.on_terminal(sb, command, **settings)
        else:
            ended = await attached.on_pipes(sb, command, stdin=_passes_stdin(args), **settings)
    return attached.status_of(ended)


async def _shell(args: argparse.Namespace) -> int:
    from . import attached
    from .hosts import open_named

    settings = _command_options(args)
    async with open_named(args, args.sandbox) as sb:
        cwd = await tilde.expand(sb, args.workdir, **settings)
        ended = await attached.shell(sb, cwd=cwd, **settings)
    return attached.status_of(ended)
