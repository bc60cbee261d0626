"""Finding an image's Jupyter kernels, and preparing to start one. For worker threads."""

import contextlib
import encodings.utf_8_sig  # noqa: F401 - for JSON with a byte-order mark; no worker may import
import json
import os
import shutil
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import users
from .calls import Refusal
from .launch import Setting

_FOLDERS = "/dev/.qsbx/kernels"
_PORTS = {"shell": 1, "iopub": 2, "stdin": 3, "control": 4, "hb": 5}
_SYSTEMS = ("/usr/local/share/jupyter", "/usr/share/jupyter")


class Kernelspec(NamedTuple):
    """`argv` and `env` start it. It is interrupted by a message, or else by a signal."""

    argv: list[bytes]
    env: dict[str, str]
    takes_messages: bool


def prepare(id: str, language: str, setting: Setting) -> Kernelspec:
    """Choose a kernel by its name or else its language, and make the folder for its sockets."""
    with users.acting_as(setting.user):
        found = list(_installed(setting))
    matching = [each for each in found if os.path.basename(each[0]).casefold() == language]
    matching += [each for each in found if str(each[1].get("language")).casefold() == language]
    if not matching:
        others = ", ".join(sorted({str(spec.get("language")) for _, spec in found}))
        text = f"the sandbox has no Jupyter kernel for {language!r}"
        raise Refusal("missing", f"{text}, only for {others}" if others else text)
    place, spec = matching[0]
    os.makedirs(_FOLDERS, exist_ok=True)
    os.mkdir(folder := f"{_FOLDERS}/{id}", 0o700)
    # Only its user can reach the sockets, so messages need no signature.
    ports = {f"{name}_port": number for name, number in _PORTS.items()}
    address = {"transport": "ipc", "ip": f"{folder}/socket", "signature_scheme": "hmac-sha256"}
    with open(file := f"{folder}/connection.json", "wb") as opened:
        opened.write(json.dumps({**address, **ports, "key": ""}).encode())
    for path in (file, folder):
        os.chown(path, setting.user.uid, setting.user.gid)
    words = (str(word).replace("{connection_file}", file) for word in spec["argv"])
    return Kernelspec(
        argv=[os.fsencode(word.replace("{resource_dir}", place)) for word in words],
        env={str(key): str(value) for key, value in spec.get("env", {}).items()},
        takes_messages=spec.get("interrupt_mode") == "message",
    )


def socket_path(id: str, name: str) -> str:
    return f"{_FOLDERS}/{id}/socket-{_PORTS[name]}"


def clear(id: str) -> None:
    shutil.rmtree(f"{_FOLDERS}/{id}", ignore_errors=True)


def _installed(setting: Setting) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each kernel's folder and description. Those of environments on the PATH come early."""
    prefixes = (os.path.dirname(each.rstrip("/")) for each in setting.env["PATH"].split(":"))
    for root in (
        *filter(None, setting.env.get("JUPYTER_PATH", "").split(":")),
        *(
            root
            for each in prefixes
            if (root := os.path.join(each, "share/jupyter")) not in _SYSTEMS
        ),
        f"{setting.env['HOME']}/.local/share/jupyter",
        *_SYSTEMS,
    ):
        kernels = os.path.join(os.fsdecode(setting.cwd), root, "kernels")
        with contextlib.suppress(OSError):
            for name in sorted(os.listdir(kernels)):
                with contextlib.suppress(OSError, ValueError):
                    with open(f"{kernels}/{name}/kernel.json", "rb") as file:
                        spec = json.loads(file.read(1 << 20))
                    match spec:
                        case {"argv": [_, *_]} if isinstance(spec.get("env", {}), dict):
                            yield f"{kernels}/{name}", spec
