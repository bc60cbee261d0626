"""`qsbx completion`, and answering the shell that it sets up."""

import argparse
import os
from collections.abc import Callable, Sequence
from typing import Any, cast

from argcomplete import autocomplete
from argcomplete.completers import FilesCompleter
from argcomplete.lexers import split_line
from argcomplete.shell_integration import shellcode

import qsbx

from .parsing import Commands, add_command, apply_environment

_TIMEOUT_SECONDS = 3  # Someone is waiting with a finger on Tab.


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "completion",
        _print_script,
        "Print the script that completes commands, flags and names in a shell.",
        [
            "completion bash > ~/.local/share/bash-completion/completions/qsbx",
            "completion zsh > ~/.qsbx.zsh    # and source it in ~/.zshrc, after compinit",
            "completion fish > ~/.config/fish/completions/qsbx.fish",
        ],
    )
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))


async def _print_script(args: argparse.Namespace) -> None:
    print(shellcode(["qsbx"], shell=args.shell))


def answer(build_parser: Callable[[Sequence[str]], argparse.ArgumentParser]) -> None:
    """Give the shell its completions, and exit."""
    words = split_line(os.environ["COMP_LINE"], int(os.environ["COMP_POINT"]))[3]
    parser = build_parser(words[1:])
    autocomplete(parser, always_complete_options=False, default_completer=cast(Any, _complete))


def _complete(action: argparse.Action, parsed_args: argparse.Namespace, **context: Any) -> Any:
    """Offer the names that `parsing.completes` asked for, or else those of files."""
    if (kind := getattr(action, "completes", None)) is None:
        return FilesCompleter()(action=action, parsed_args=parsed_args, **context)
    import trio

    from .hosts import open_host

    async def names() -> list[str]:
        with trio.move_on_after(_TIMEOUT_SECONDS):
            async with open_host(parsed_args, progress=False) as host:
                if kind == "checkpoint":
                    return [each.name or each.id for each in await host.checkpoints.list()]
                if kind == "volume":
                    return [each.name for each in await host.volumes.list()]
                return [each.name for each in await host.list()]
        return []

    apply_environment(parsed_args)
    found: list[str] = []
    try:
        found = trio.run(names)
    except* qsbx.Error:
        pass  # The command itself will say what is wrong.
    return found
