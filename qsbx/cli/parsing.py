"""The parser that every command gets, and the arguments that many share."""

import argparse
import functools
import os
import signal
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
Command: TypeAlias = Callable[[argparse.Namespace], Awaitable[int | None]]


class _Formatter(argparse.HelpFormatter):
    def _fill_text(self, text: str, width: int, indent: str) -> str:
        """Wrap prose, and leave text that has lines of its own, such as examples."""
        return text if "\n" in text else super()._fill_text(text, width, indent)


class Parser(argparse.ArgumentParser):
    """Takes no abbreviations, since a later flag would change what they mean."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"allow_abbrev": False, "formatter_class": _Formatter, **options})
        self._retrying = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        verbs = self.get_default("verbs")
        if verbs and args and args[0] not in (*verbs.choices, "-h", "--help"):
            args = [next(iter(verbs.choices)), *args]
        parsed, extra = super().parse_known_args(args, namespace)
        takes_the_rest = any(
            a.nargs in (argparse.PARSER, argparse.REMAINDER) for a in self._actions
        )
        if not extra or takes_the_rest or self._retrying:
            return parsed, extra
        self._retrying = True  # As in `logs web -f server`, a flag came between two arguments.
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self._retrying = False


def apply_environment(args: argparse.Namespace) -> None:
    """Fill in the global flags that were not given. `--home` overrides $QSBX_HOST."""
    for name in ("ca_certs", "proxy", *(() if args.home else ("host",))):
        if getattr(args, name) is None:
            setattr(args, name, os.environ.get(f"QSBX_{name.upper()}"))
        setattr(args, name, getattr(args, name) or None)


def stop_signals() -> tuple[int, ...]:
    """Return the signals that cancel a command."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return (signal.SIGINT, signal.SIGTERM, *(() if under_nohup else (signal.SIGHUP,)))


def add_command(
    commands: Commands,
    name: str,
    command: Command,
    description: str,
    examples: Sequence[str],
    **options: Any,
) -> argparse.ArgumentParser:
    """Add a command or a verb. `examples` are command lines, each without its `qsbx`."""
    summary = description[0].lower() + description[1:].partition(". ")[0].removesuffix(".")
    parser = commands.add_parser(
        name, help=summary, description=description, epilog=_epilog(examples), **options
    )
    parser.set_defaults(command=command, usage_error=parser.error)
    return parser


def add_group(
    commands: Commands,
    name: str,
    description: str,
    examples: Sequence[str],
    *,
    first_is_default: bool = False,
) -> Commands:
    """Add a command that has verbs. With `first_is_default`, the first verb may be omitted."""
    parser = commands.add_parser(name, description=description, epilog=_epilog(examples))
    verbs = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    if first_is_default:
        parser.set_defaults(verbs=verbs)
    return verbs


def _epilog(examples: Sequence[str]) -> str:
    return "examples:\n" + "\n".join(f"  qsbx {example}" for example in examples)


def time_or_never(text: str) -> str | None:
    """Parse a TIME argument: "never" becomes None, as the library expects."""
    return None if text.strip().lower() == "never" else text


def completes(action: argparse.Action, kind: str) -> None:
    """Have a shell offer the names of this kind: "sandbox", "checkpoint" or "volume"."""
    action.completes = kind  # type: ignore[attr-defined]


def add_key(parser: argparse.ArgumentParser, kind: str, *, nargs: str | None = None) -> None:
    """Add the argument `kind`, such as "sandbox", which is a list if `nargs` is "+"."""
    options: dict[str, Any] = {"nargs": nargs, "metavar": kind.upper(), "help": "a name or id"}
    completes(parser.add_argument(kind, **options), kind)


add_sandbox = functools.partial(add_key, kind="sandbox")
