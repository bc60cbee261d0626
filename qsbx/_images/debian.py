"""Debian trees from mmdebstrap, and ext4 filesystems from trees."""

import hashlib
import os
import shlex
from pathlib import Path

import qsbx_images
from qsbx_images import Recipe

from .._model.units import MiB
from .._qemu import architectures
from .._store import files
from . import tools
from .tools import Report

# Part of every cache key. Raise it when a change to a builder alters what it makes.
_BUILDER = 1

# The options are spelled out so that the host's mke2fs.conf does not matter. meta_bg lets the
# kernel grow the filesystem to any size without reserved blocks.
_MKE2FS = (
    *("mke2fs", "-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256", "-i", "16384", "-m", "0"),
    "-O",
    "none,has_journal,extent,huge_file,flex_bg,metadata_csum,64bit,dir_nlink,extra_isize,"
    "sparse_super,large_file,filetype,dir_index,ext_attr,meta_bg",
    *("-E", "root_owner=0:0,lazy_itable_init=1,lazy_journal_init=1"),
)


def arch() -> str:
    return architectures.native().debian


def cache_key(*inputs: object) -> str:
    """Return a digest of `inputs` and of all else that decides what a build makes."""
    everything = (_BUILDER, qsbx_images.SUITE, arch(), _mirrors(), inputs)
    return hashlib.sha256(repr(everything).encode()).hexdigest()[:32]


def _mirrors() -> list[str]:
    return [mirror] if (mirror := os.environ.get("QSBX_DEBIAN_MIRROR")) else []


async def extract(packages: list[str], tree: Path, report: Report) -> None:
    """Unpack packages and what they depend on, running none of their scripts."""
    await tools.run(
        [
            *("mmdebstrap", "--mode=chrootless", "--variant=extract"),
            *("--skip=check/chrootless", "--format=directory", f"--keyring={tools.KEYRING}"),
            *(f"--architectures={arch()}", f"--include={','.join(packages)}"),
            *(qsbx_images.SUITE, str(tree), *_mirrors()),
        ],
        # Its warning that this mode endangers the host is about the scripts, which do not run.
        lambda line: None if "chrootless" in line else report(line),
    )


async def install(recipe: Recipe, tarball: Path, report: Report, *, unshare: bool) -> None:
    """Install and configure a whole system, and write it to `tarball`."""
    script = shlex.quote(recipe.source())
    with open(files.create(tarball), "wb") as output:
        await tools.run(
            [
                *("mmdebstrap", "--verbose", "--variant=minbase", "--format=tar"),
                f"--mode={'unshare' if unshare else 'root'}",
                f"--keyring={tools.KEYRING}",
                f"--include={','.join(recipe.packages)}",
                "--dpkgopt=path-exclude=/usr/share/locale/*",
                f'--customize-hook=chroot "$1" sh -c {script}',
                *(qsbx_images.SUITE, "-", *_mirrors()),
            ],
            report,
            stdout=output,
            cwd=Path("/"),
            # The namespace's users cannot enter a private temporary folder.
            env={"TMPDIR": "/var/tmp"},
        )


async def pack_tarball(tarball: Path, disk: Path) -> None:
    """Make an ext4 filesystem of a tarball, with its owners, modes and attributes."""
    files.write_new(disk, size=_filesystem_size(tarball.stat().st_size))
    unpack = "mkdir tree && tar -C tree --xattrs --xattrs-include='*' --numeric-owner -xpf \"$0\""
    pack = [*_MKE2FS, "-J", "size=64", "-d", "tree", disk.name]
    await tools.run(
        ["fakeroot", "sh", "-c", f'{unpack} && "$@"', tarball.name, *pack], cwd=disk.parent
    )


async def pack_tree(tree: Path, disk: Path) -> None:
    """Make an ext4 filesystem, for reading only, in which root owns everything in `tree`."""
    size = sum(path.lstat().st_size + 4096 for path in tree.rglob("*"))
    files.write_new(disk, size=_filesystem_size(size))
    await tools.run(["fakeroot", *_MKE2FS, "-O", "^has_journal", "-d", tree, disk])


async def format_empty(disk: Path, size: int, *, journal: int | None = None) -> None:
    files.write_new(disk, size=size)
    await tools.run([*_MKE2FS, *(["-J", f"size={journal // MiB}"] if journal else []), disk])


def _filesystem_size(size: int) -> int:
    return (size * 5 // 4 // MiB + 160) * MiB
