"""From a `docker save` archive to the first result in a sandbox of it."""

import hashlib
import io
import json
import random
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path

import trio

from .. import steps
from ..bench import Bench

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_MEAN_SIZE = 16 << 10


async def imports(bench: Bench) -> None:
    """From `import_` of a `docker save` archive to the first result in a sandbox of it.

    It has half of --tree-files files, of 16 KiB on average. Then the same for an image that differs
    in its last layer.
    """
    await bench.open_baseline()
    sb = await bench.create()
    arch = (await bench.host.images.inspect(bench.setup.image)).arch
    busybox = await sb.files.read_bytes("/dev/.qsbx/runtime/usr/bin/busybox", user="root")
    await bench.destroy(sb)
    count = bench.settings.tree_files // 2
    parent = [_tar({"bin/cat": busybox}), await trio.to_thread.run_sync(_many_files, count)]
    with tempfile.TemporaryDirectory(prefix="qsbx-bench-", dir="/var/tmp") as folder:
        archives = [str(Path(folder, name)) for name in ("first", "second")]
        for path in archives:
            layers = [*parent, _tar({"mark": path.encode()})]
            await trio.to_thread.run_sync(Path(path).write_bytes, _archive(layers, arch))
        shape = {**bench.shape, "idle": None}
        for _ in range(bench.settings.boots):
            bench.add_all(await steps.import_images(bench.host, shape, archives), "ms")
            await bench.take_baseline("import_images", "ms", archives=archives)


def _many_files(count: int) -> bytes:
    chance = random.Random(0)
    sizes = (int(chance.expovariate(1 / _MEAN_SIZE)) for _ in range(count))
    return _tar({f"usr/{n // 20}/{n}": chance.randbytes(size) for n, size in enumerate(sizes)})


def _archive(layers: list[bytes], arch: str) -> bytes:
    ids = [f"sha256:{hashlib.sha256(layer).hexdigest()}" for layer in layers]
    config = {"architecture": _ARCHITECTURES[arch], "os": "linux", "rootfs": {"diff_ids": ids}}
    documents = {"config": config, "manifest.json": [{"Config": "config", "Layers": ids}]}
    texts = {name: json.dumps(document).encode() for name, document in documents.items()}
    return _tar({**dict(zip(ids, layers, strict=True)), **texts})


def _tar(files: Mapping[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), 0o755
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()
