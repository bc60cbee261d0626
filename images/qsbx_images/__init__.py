"""The recipes of the built-in images and of the agent's runtime."""

from dataclasses import dataclass, field
from importlib import resources

SUITE = "trixie"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A Debian system: packages, then a script that runs inside it as root.

    `after` names the scripts that run before its own, and `files` what is put in /tmp for them.
    """

    packages: tuple[str, ...]
    script: str
    user: str
    workdir: str
    env: dict[str, str] = field(default_factory=dict)
    after: tuple[str, ...] = field(default=(), repr=False)
    files: tuple[str, ...] = field(default=(), repr=False)

    def source(self) -> str:
        files = (f"cat >/tmp/{name} <<'END'\n{read(name)}END" for name in self.files)
        return "\n".join([*files, *map(read, (*self.after, self.script))])


def read(name: str) -> str:
    """Return one of the scripts in this package."""
    return (resources.files(__name__) / name).read_text()


_BASE_PACKAGES = (
    *("apt", "ca-certificates", "curl", "git", "kmod", "less", "netbase"),
    *("openssh-server", "procps", "python3", "python3-pip", "python3-venv"),
    *("python-is-python3", "rsync", "sudo"),
    *("file", "fuse3", "jq", "nano", "patch", "ripgrep", "unzip", "vim-tiny", "wget"),
    *("xz-utils", "zip"),
)
_DATA_MODULES = (
    *("ipykernel", "numpy", "pandas", "scipy", "sklearn", "statsmodels", "sympy"),
    *("matplotlib", "seaborn", "pil", "networkx"),
    *("bs4", "jinja2", "lxml", "openpyxl", "requests", "tabulate", "yaml"),
)

RECIPES = {
    "base": Recipe(packages=_BASE_PACKAGES, script="base.sh", user="agent", workdir="/workspace"),
    "data": Recipe(
        packages=(
            *_BASE_PACKAGES,
            *("nodejs", "npm", "node-acorn", "node-typescript", "sqlite3", "tzdata"),
            *(f"python3-{name}" for name in _DATA_MODULES),
        ),
        after=("base.sh",),
        files=("kernel.js", "modules.js", "bash.js", "e2b_forms.py"),
        script="data.sh",
        user="agent",
        workdir="/workspace",
    ),
    "full": Recipe(
        packages=(
            *_BASE_PACKAGES,
            *("systemd", "systemd-sysv", "udev", "dbus", "cloud-init", "gpg", "tzdata"),
            *("docker.io", "docker-cli", "docker-buildx", "docker-compose"),
            *("build-essential", "python3-dev", "nodejs", "npm"),
            *("e2fsprogs", "iproute2"),
        ),
        after=("base.sh",),
        script="full.sh",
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
