"""`qsbx completion`, and answering the shell that it sets up."""

import argparse
import os
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import qsbx

from .parsing import Commands, add_command

_RECONNECT_SECONDS = 3  # Someone is waiting with a finger on Tab.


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
    from argcomplete.shell_integration import shellcode

    print(shellcode(["qsbx"], shell=args.shell))


def answer(
    build_parser: Callable[[Sequence[str]], argparse.ArgumentParser],
    apply_environment: Callable[[argparse.Namespace], None],
) -> None:
    """Give the shell its completions, and exit."""
    from argcomplete import autocomplete
    from argcomplete.lexers import split_line

    Names.apply_environment = apply_environment
    words = split_line(os.environ["COMP_LINE"], int(os.environ["COMP_POINT"]))[3]
    autocomplete(build_parser(words[1:]), always_complete_options=False)


class Names:
    """Completes the names of a host's sandboxes, checkpoints or volumes, waking nothing."""

    apply_environment: ClassVar[Callable[[argparse.Namespace], None]]

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __call__(self, parsed_args: argparse.Namespace, **_: Any) -> list[str]:
        import trio

        from .hosts import open_host

        async def names() -> list[str]:
            with trio.move_on_after(_RECONNECT_SECONDS):
                async with open_host(parsed_args, progress=False) as host:
                    if self._kind == "checkpoint":
                        return [each.name or each.id for each in await host.checkpoints.list()]
                    if self._kind == "volume":
                        return [each.name for each in await host.volumes.list()]
                    return [each.name for each in await host.list()]
            return []

        Names.apply_environment(parsed_args)
        found: list[str] = []
        try:
            found = trio.run(names)
        except* qsbx.Error:
            pass  # The command itself will say what is wrong.
        return found
