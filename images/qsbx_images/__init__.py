"""The recipes of the built-in images and of the agent's runtime."""

from dataclasses import dataclass, field
from importlib import resources

SUITE = "trixie"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A Debian system: packages, then a script that runs inside it as root."""

    packages: tuple[str, ...]
    script: str
    user: str
    workdir: str
    env: dict[str, str] = field(default_factory=dict)


def read(name: str) -> str:
    """Return one of the scripts in this package."""
    return (resources.files(__name__) / name).read_text()


RECIPES = {
    "base": Recipe(
        packages=(
            *("apt", "ca-certificates", "curl", "git", "kmod", "less", "netbase"),
            *("openssh-server", "procps", "python3", "python3-pip", "python3-venv"),
            *("python-is-python3", "rsync", "sudo"),
        ),
        script="base.sh",
        user="agent",
        workdir="/workspace",
    ),
}

# These are only unpacked, never configured. {arch} is Debian's name for the architecture.
RUNTIME_PACKAGES = (
    *("busybox-static", "kmod", "libpython3.13-stdlib", "linux-image-cloud-{arch}"),
    *("nftables", "python3-msgpack", "python3.13-minimal", "zstd"),
)
RUNTIME_PYTHON = "python3.13"

# What the initramfs loads before any disk is mounted, where the kernel lacks it built in.
BOOT_MODULES = ("virtio_pci", "virtio_blk", "virtio_console", "virtio_balloon", "ext4")
