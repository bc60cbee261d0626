"""The runtime: the kernel, and the read-only system that the agent runs from.

Its packages are only unpacked, which needs no privilege. The few steps that their scripts would
have done run the tree's own programs on the host, through the tree's own loader.
"""

import lzma
import shutil
import struct
from pathlib import Path

import qsbx_images

from .._model.errors import BuildError
from .._model.records import Runtime
from .._store import files
from .._store.home import blocking
from . import debian, initrd, tools
from .tools import Report

_MOUNT_POINTS = ("dev", "proc", "sys", "run", "sysroot")
_UNUSED = ("boot", "dev", "var", "usr/share", "usr/lib/systemd", "usr/lib/udev")
_ZSTD, _XZ, _ELF = b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"\x7fELF"


def current_key() -> str:
    return debian.cache_key(qsbx_images.RUNTIME_PACKAGES, qsbx_images.BOOT_MODULES)


async def build(folder: Path, report: Report) -> Runtime:
    """Build the runtime's files in `folder`."""
    tools.require_tools()
    tree = folder / "tree"
    packages = [name.format(arch=debian.arch()) for name in qsbx_images.RUNTIME_PACKAGES]
    await debian.extract(packages, tree, report)
    for name in ("bin", "sbin", "lib", "lib64"):
        if (tree / "usr" / name).exists() and not (tree / name).exists():
            (tree / name).symlink_to(f"usr/{name}")

    report("unpacking the kernel")
    (kernel,) = (tree / "boot").glob("vmlinuz-*")
    version = kernel.name.removeprefix("vmlinuz-")
    await _unpack_kernel(tree, kernel, folder / "kernel")
    await _run_inside(tree, "usr/bin/kmod", "-b", ".", version, argv0="depmod")
    modules = _boot_modules(tree / "usr/lib/modules" / version)
    busybox = (tree / "usr/bin/busybox").read_bytes()
    files.write_new(folder / "initrd", initrd.boot_part(busybox, modules))

    report("compiling Python's library")
    python = qsbx_images.RUNTIME_PYTHON
    await _run_inside(
        tree,
        *(f"usr/bin/{python}", "-S", "-m", "compileall", "-q", "-f"),
        *("--invalidation-mode=unchecked-hash", f"usr/lib/{python}"),
        "usr/lib/python3/dist-packages/msgpack",
    )

    report("packing the runtime")
    await blocking(_tidy, tree)
    await debian.pack_tree(tree, folder / "disk")
    await blocking(shutil.rmtree, tree)
    return Runtime(
        key=current_key(),
        kernel=await blocking(files.seal, folder / "kernel", "kernel"),
        initrd=await blocking(files.seal, folder / "initrd", "initrd"),
        disk=await blocking(files.seal, folder / "disk", "raw"),
    )


async def _run_inside(tree: Path, program: str, *args: str, argv0: str | None = None) -> None:
    # Relative paths, since a search path cannot hold a home whose name has a colon.
    loader = next(tree.glob("usr/lib/*/ld-linux-*.so.*")).relative_to(tree)
    await tools.run(
        [loader, "--library-path", loader.parent, "--argv0", argv0 or program, program, *args],
        cwd=tree,
        env={"PYTHONHOME": "usr", "PYTHONPATH": "", "PYTHONPYCACHEPREFIX": "", "LD_PRELOAD": ""},
    )


async def _unpack_kernel(tree: Path, packed: Path, target: Path) -> None:
    """Write the kernel as QEMU boots it fastest: on x86-64, the ELF file inside the bzImage."""
    data = packed.read_bytes()
    if data[0x202:0x206] == b"HdrS":
        offset, length = struct.unpack_from("<II", data, 0x248)
        start = (data[0x1F1] + 1) * 512 + offset
        data = data[start : start + length - 4]  # The last four bytes give the unpacked size.
        if data.startswith(_ZSTD):
            (tree / "boot/elf.zst").write_bytes(data)
            await _run_inside(tree, "usr/bin/zstd", "-q", "-d", "boot/elf.zst")
            data = (tree / "boot/elf").read_bytes()
        elif data.startswith(_XZ):
            data = await blocking(lzma.decompress, data)
        if not data.startswith(_ELF):
            raise BuildError(f"{packed.name} is compressed in a way that qsbx does not know")
    files.write_new(target, data)


def _boot_modules(modules: Path) -> list[tuple[str, bytes]]:
    """Return the boot modules and what they need, unpacked, in the order to load them."""
    needs = dict(line.split(":") for line in (modules / "modules.dep").read_text().splitlines())
    paths = {Path(path).name.partition(".")[0].replace("-", "_"): path for path in needs}
    ordered = dict.fromkeys(
        path
        for name in qsbx_images.BOOT_MODULES
        if name in paths
        for path in [*reversed(needs[paths[name]].split()), paths[name]]
    )
    return [(Path(path).stem, lzma.decompress((modules / path).read_bytes())) for path in ordered]


def _tidy(tree: Path) -> None:
    for name in _UNUSED:
        shutil.rmtree(tree / name, ignore_errors=True)
    for name in _MOUNT_POINTS:
        (tree / name).mkdir(exist_ok=True)
    for name in ("etc/hostname", "etc/resolv.conf"):
        (tree / name).unlink(missing_ok=True)
    # Under this name, `pkill python` in the guest leaves the agent alone.
    (tree / "usr/bin/qsbx-agent").symlink_to(qsbx_images.RUNTIME_PYTHON)
    tree.chmod(0o755)
