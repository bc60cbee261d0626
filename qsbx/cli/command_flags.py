"""The arguments that describe a command to run in a guest. Parsing them imports nothing heavy."""

import argparse
import io
import os
from collections.abc import Iterator

import qsbx

from .parsing import time_or_never
from .texts import read_text

QSBX_FAILED = 125


def add_setting(parser: argparse.ArgumentParser, whose: str) -> None:
    """Add the user, the workdir and the variables, which by default are `whose`."""
    add = parser.add_argument
    add("-u", "--user", help=f"default: {whose}")
    add("-w", "--workdir", metavar="PATH", help=f"default: {whose}")
    text = "set a variable; without a value, to this shell's"
    add("-e", "--env", action="append", default=[], metavar="NAME[=VALUE]", help=text)
    add("--env-file", action="append", default=[], metavar="FILE", help="set those of a .env file")


def add_command_line(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-t", "--tty", action="store_true", help="give the command a terminal")
    parser.add_argument("--timeout", type=time_or_never, metavar="TIME", help="such as 90s or 5m")
    parser.add_argument("argv", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(failure=QSBX_FAILED)


def command_line(args: argparse.Namespace) -> str | list[str]:
    argv: list[str] = args.argv[1:] if args.argv[:1] == ["--"] else args.argv
    if not argv:
        args.usage_error("there is no command to run")
    if argv[0].startswith("-"):
        args.usage_error(f"{argv[0]!r} is no command: options go first, as the usage shows")
    # One word with spaces in it can only be meant for a shell.
    return argv[0] if len(argv) == 1 and len(argv[0].split()) > 1 else argv


def variables(args: argparse.Namespace) -> dict[str, str]:
    return dict([*(p for file in args.env_file for p in _env_file(file)), *map(variable, args.env)])


def _env_file(file: str) -> Iterator[tuple[str, str]]:
    """Read a dotenv file, expanding nothing. A bare name has this shell's value, if any."""
    from dotenv.parser import parse_stream  # `dotenv_values` would pass over a faulty line.

    for name, value, (text, line), is_faulty in parse_stream(io.StringIO(read_text(file))):
        if is_faulty:
            line += text[: len(text) - len(text.lstrip())].count("\n")  # Blank lines before it.
            raise qsbx.InvalidOption(  # The line is not quoted, since it may hold a password.
                f"{file}, line {line}: this is not NAME=VALUE", hint="check its spaces and quotes"
            )
        if name is not None and (value is not None or name in os.environ):
            yield name, os.environ[name] if value is None else value


def variable(text: str) -> tuple[str, str]:
    """Read NAME=VALUE, or a NAME whose value is this shell's."""
    name, has_value, value = text.partition("=")
    if name.split() != [name]:
        raise qsbx.InvalidOption(f"{name!r} cannot name a variable", hint="write NAME=VALUE")
    if not has_value and name not in os.environ:
        raise qsbx.InvalidOption(f"{name} is not set in this shell", hint=f"give {name}=VALUE")
    return name, value if has_value else os.environ[name]
