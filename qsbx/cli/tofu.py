"""`qsbx tofu install`."""

import argparse
from pathlib import Path

from qsbx import _extras
from qsbx.tofu._install import SOURCE, install

from .output import note, one_line
from .parsing import Commands, add_command, add_group


def register(commands: Commands) -> None:
    verbs = add_group(commands, "tofu", "Manage the OpenTofu provider.", ["tofu install"])
    parser = add_command(
        verbs,
        "install",
        _install,
        "Install the provider for this user. `tofu init` then needs no registry for it.",
        ["tofu install", "tofu install --dir /opt/providers"],
    )
    parser.add_argument(
        "--dir",
        default="~/.terraform.d/plugins",
        metavar="PATH",
        help="a filesystem mirror; default: ~/.terraform.d/plugins",
    )


async def _install(args: argparse.Namespace) -> None:
    _extras.require("tofu", "the provider")
    print(one_line(str(install(Path(args.dir).expanduser()))))
    note(f'in required_providers, write: qsbx = {{ source = "{SOURCE}" }}')
