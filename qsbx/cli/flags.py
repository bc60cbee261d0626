"""The flags that follow from the table of options."""

import argparse
from collections.abc import Iterable
from typing import Any

from .._model.options import TABLE


def add(parser: argparse._ActionsContainer, options: Iterable[str]) -> dict[str, argparse.Action]:
    """Add the flag of each of these options that has one."""
    added = {}
    for name in options:
        if (flag := TABLE[name].flag) is not None:
            how: dict[str, Any] = {"metavar": flag.metavar, "type": flag.type}
            if flag.metavar is None:
                how = {"action": "store_true", "default": None}
            elif flag.metavar.startswith("{"):
                how = {"choices": flag.metavar.strip("{}").split(",")}
            spellings = filter(None, [flag.short, "--" + name.replace("_", "-")])
            added[name] = parser.add_argument(*spellings, help=flag.help, **how)
    return added


def read(args: argparse.Namespace, options: Iterable[str]) -> dict[str, Any]:
    """Return the value, or None, of each such flag that the command has."""
    return {name: getattr(args, name) for name in options if TABLE[name].flag and name in args}
