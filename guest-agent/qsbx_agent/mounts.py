"""Mounting the image at boot, with all that programs expect in it and it may lack."""

import contextlib
import os
import stat

from . import disks, linux
from .linux import MS_BIND, MS_NODEV, MS_NOSUID

_MAX_RUN_FOLDERS = 256


def mount_kernel_filesystems(root: str) -> None:
    linux.mount("proc", f"{root}/proc", "proc", MS_NOSUID | MS_NODEV)
    linux.mount("sysfs", f"{root}/sys", "sysfs", MS_NOSUID | MS_NODEV)
    linux.mount("cgroup2", f"{root}/sys/fs/cgroup", "cgroup2", MS_NOSUID | MS_NODEV)


def mount_image(root: str) -> None:
    disks.mount(0, root, read_only=False)
    for name in ("proc", "sys", "dev", "run"):
        if os.path.islink(path := f"{root}/{name}") or os.path.isfile(path):
            os.unlink(path)
    for name, mode in (("etc", 0o755), ("tmp", 0o1777)):
        with contextlib.suppress(OSError):
            _make_folder(f"{root}/{name}", mode)
    mount_kernel_filesystems(root)
    linux.mount("devtmpfs", f"{root}/dev", "devtmpfs", MS_NOSUID, "mode=755")
    linux.mount("devpts", f"{root}/dev/pts", "devpts", MS_NOSUID, "gid=5,mode=620,ptmxmode=666")
    linux.mount("tmpfs", f"{root}/dev/shm", "tmpfs", MS_NOSUID | MS_NODEV, "size=40%")
    linux.mount("mqueue", f"{root}/dev/mqueue", "mqueue", MS_NOSUID | MS_NODEV)
    for name, target in (("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")):
        os.symlink(f"/proc/self/fd{target}", f"{root}/dev/{name}")
    _mount_run(f"{root}/run")
    _mount_modules(root)


def _make_folder(path: str, mode: int) -> None:
    os.mkdir(path)
    os.chmod(path, mode)


def _mount_run(run: str) -> None:
    """Mount an empty /run but for the image's folders, which a container's servers count on."""
    walk = zip(range(_MAX_RUN_FOLDERS), os.walk(run), strict=False)
    folders = {path: os.stat(path) for _, (path, _, _) in walk if path != run}
    linux.mount("tmpfs", run, "tmpfs", MS_NOSUID | MS_NODEV, "size=20%,mode=755")
    for path, found in folders.items():
        _make_folder(path, stat.S_IMODE(found.st_mode))
        os.chown(path, found.st_uid, found.st_gid)
    with contextlib.suppress(FileExistsError):
        _make_folder(f"{run}/lock", 0o1777)


def _mount_modules(root: str) -> None:
    for lib in (f"{root}/lib", f"{root}/usr/lib"):
        # An absolute link would be followed from the runtime's root.
        if os.path.isdir(lib) and os.path.realpath(target := f"{lib}/modules") == target:
            with contextlib.suppress(OSError):
                linux.mount("/usr/lib/modules", target, flags=MS_BIND)
            return
