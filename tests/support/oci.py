"""OCI images, put together from entries."""

import gzip
import hashlib
import io
import json
import platform
import subprocess
import tarfile
from pathlib import Path

from tests.support import homes

ARCH = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
_TYPE = "application/vnd.oci.image"
_APPLETS = "sh cat echo env find id ls stat sleep pwd true wget hostname grep sort tty nc dd rm"
_APPLETS += " mkdir httpd"


def entry(name, data=b"", **fields):
    """A file, or a folder if its name ends in "/". `fields` are those of TarInfo."""
    info = tarfile.TarInfo(name)
    info.size, info.mode = len(data), 0o644
    if name.endswith("/"):
        info.type, info.mode = tarfile.DIRTYPE, 0o755
    for key, value in fields.items():
        setattr(info, key, value)
    return info, data


def symlink(name, target):
    return entry(name, type=tarfile.SYMTYPE, linkname=target)


def hardlink(name, target):
    return entry(name, type=tarfile.LNKTYPE, linkname=target)


def tar(*entries):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def busybox():
    """Return the static busybox that the guests' initramfs holds."""
    cpio = next(homes.CACHED_HOME.glob("images/base/initrd-*")).read_bytes()
    name = cpio.index(b"bin/busybox\0")
    start = -(-(name + 12) // 4) * 4
    return cpio[start : start + int(cpio[name - 56 : name - 48], 16)]


def tools_layer():
    """Return all of busybox's programs, and bash."""
    listed = subprocess.run(["busybox", "--list"], capture_output=True, text=True, check=True)
    return tar(
        entry("bin/busybox", busybox(), mode=0o755),
        *(symlink(f"bin/{name}", "busybox") for name in listed.stdout.split() if name != "busybox"),
        entry("bin/bash", Path("/usr/bin/bash-static").read_bytes(), mode=0o755),
        entry("tmp/", mode=0o1777),
    )


def busybox_layer():
    links = (symlink(f"bin/{name}", "busybox") for name in _APPLETS.split())
    return tar(entry("bin/"), entry("bin/busybox", busybox(), mode=0o755), *links)


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def configuration(layers, architecture=ARCH, os="linux", **settings):
    rootfs = {"type": "layers", "diff_ids": list(map(digest, layers))}
    image = {"architecture": architecture, "os": os, "rootfs": rootfs, "config": settings}
    return json.dumps(image).encode()


def docker_archive(layers, tag=None, **settings):
    """Return what `docker save` writes."""
    names = [f"{n}/layer.tar" for n in range(len(layers))]
    manifest = [{"Config": "config.json", "RepoTags": tag and [tag], "Layers": names}]
    return tar(
        *map(entry, names, layers),
        entry("config.json", configuration(layers, **settings)),
        entry("manifest.json", json.dumps(manifest).encode()),
    )


def add_blob(folder, kind, data):
    (folder / "blobs/sha256").mkdir(parents=True, exist_ok=True)
    (folder / "blobs" / digest(data).replace(":", "/")).write_bytes(data)
    return {"mediaType": f"{_TYPE}.{kind}", "digest": digest(data), "size": len(data)}


def add_manifest(folder, layers, compress=gzip.compress, **settings):
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_TYPE}.manifest.v1+json",
        "config": add_blob(folder, "config.v1+json", configuration(layers, **settings)),
        "layers": [add_blob(folder, "layer.v1.tar+gzip", compress(each)) for each in layers],
    }
    return add_blob(folder, "manifest.v1+json", json.dumps(manifest).encode())


def write_index(folder, *manifests):
    (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": manifests}))
    (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return folder


def layout(folder, layers, **options):
    return write_index(folder, add_manifest(folder, layers, **options))
