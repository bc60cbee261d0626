"""Finding the one command that was asked for. Nothing heavy is imported until it is known."""

import argparse
import atexit
import gc
import os
import sys
import warnings
from collections.abc import Sequence

import qsbx

from . import catalogue
from .parsing import Parser, apply_environment

FAILED = 1

_EXAMPLES = """\
examples:
  qsbx run -- uname -r
  qsbx create web && qsbx shell web
  qsbx --host wss://sandboxes.example.com --token-file token ls

Each command has its own --help."""


def _add_global_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    where = parser.add_mutually_exclusive_group().add_argument
    where("--home", metavar="PATH", help="where all is stored (default: $QSBX_HOME, else XDG)")
    where("-H", "--host", metavar="URL", help="a server to use instead (default: $QSBX_HOST)")
    add("--token-file", metavar="FILE", help="has the server's token (default: $QSBX_TOKEN)")
    add("--ca-certs", metavar="FILE", help="verifies the server (default: $QSBX_CA_CERTS)")
    add("--proxy", metavar="URL", help="an HTTP proxy for sandboxes (default: $QSBX_PROXY)")


def _misplaced_flag(args: argparse.Namespace, given: argparse.Namespace) -> str | None:
    """Return why a global flag that was given would have no effect."""
    if args.is_local and given.host:
        return "this command acts on this machine, and takes no --host"
    if given.proxy and args.host and not args.is_local:
        return "--proxy has no effect on a server: give it to that server's `qsbx serve`"
    return None


def command_in(words: Sequence[str]) -> str | None:
    """Return the first word that is not a global flag or its value."""
    rest = iter(words)
    for word in rest:
        if word in ("-h", "--help", "--version"):
            return None
        if word in ("--home", "-H", "--host", "--token-file", "--ca-certs", "--proxy"):
            next(rest, None)
        elif not word.startswith("-"):
            return word
    return None


def build_parser(command: str | None) -> Parser:
    """Return a parser that knows `command` in full, or else all commands by name."""
    parser = Parser(
        prog="qsbx",
        usage="qsbx [options] COMMAND ...",
        description="Real Linux VMs for AI agents.",
    )
    parser.add_argument("--version", action="version", version=f"qsbx {qsbx.__version__}")
    _add_global_flags(parser)
    parser.set_defaults(command=None, failure=FAILED, runs_until_stopped=False, is_local=False)
    parser.set_defaults(shortcut=lambda args: None)  # If it gives a status, `command` is not run.
    commands = parser.add_subparsers(prog="qsbx", metavar="COMMAND", help=argparse.SUPPRESS)
    if command is not None and (register := catalogue.load(command)):
        register(commands)
    else:
        parser.epilog = f"{catalogue.describe()}\n{_EXAMPLES}"
        for name, summary in catalogue.summaries().items():
            commands.add_parser(name, help=summary)
    return parser


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    from .output import complain

    complain("warning", str(message))


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    if argv is None:  # The process is ours. Collecting finds little in imports, or at the exit.
        gc.disable()
        atexit.register(gc.freeze)
    if "_ARGCOMPLETE" in os.environ:
        from . import completion

        completion.answer(lambda words: build_parser(command_in(words)))
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    command = command_in(words)
    parser = build_parser(command)
    if command is not None and catalogue.load(command) is None:
        import difflib

        close = difflib.get_close_matches(command, catalogue.summaries(), n=1)
        hint = f"did you mean {close[0]}?" if close else "`qsbx --help` lists them"
        parser.exit(2, f"qsbx: error: there is no command {command!r}\nhint: {hint}\n")
    args = parser.parse_args(words)
    if args.command is None:
        parser.print_help(sys.stderr)
        return 2
    given = argparse.Namespace(**vars(args))
    apply_environment(args)
    if problem := _misplaced_flag(args, given):
        parser.error(problem)
    warnings.showwarning = _show_warning
    status: int | None = args.shortcut(args)
    if status is not None:
        return status

    from .runner import run_command

    if argv is None:
        gc.freeze()
        gc.enable()
    return run_command(args)
