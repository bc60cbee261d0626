"""Putting the provider where OpenTofu finds it without a registry."""

import os
import platform
import sys
from pathlib import Path

import qsbx

SOURCE = "qsbx.invalid/qsbx/qsbx"  # A domain that can never be anybody's registry.

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}

# A lock file has this script's checksum, so what differs between machines is kept outside it.
_SCRIPT = b"""\
#!/bin/sh
here=$(dirname "$(readlink -f "$0")")
exec "$(cat "$here/../../../../python")" -P -m qsbx.cli.provider
"""


def install(plugins: Path) -> Path:
    """Write the provider into a filesystem mirror, and return its path."""
    machine = _ARCHITECTURES.get(platform.machine(), platform.machine())
    folder = plugins / SOURCE / qsbx.__version__ / f"{sys.platform}_{machine}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder.parents[3] / "python").write_bytes(os.fsencode(sys.executable))
    program = folder / "terraform-provider-qsbx"
    program.write_bytes(_SCRIPT)
    program.chmod(0o755)
    return program
