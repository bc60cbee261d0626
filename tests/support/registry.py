"""A real container registry on loopback."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import time

USER, PASSWORD = "me", "a pass:word"
_BCRYPT = "$2b$04$iIBzZMECYSq9ZALomhScOOEIuTvwsTmICQekP/f3QkdINua1A0NxK"


@contextlib.contextmanager
def serving(folder, *, login=False, tls=None):
    """Yield its port. `tls` is a PEM file with its key and certificate."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    folder.mkdir()
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder)}},
        "http": {"addr": f"127.0.0.1:{port}"},
    }
    if tls is not None:
        settings["http"]["tls"] = {"certificate": str(tls), "key": str(tls)}
    if login:
        (folder / "users").write_text(f"{USER}:{_BCRYPT}\n")
        settings["auth"] = {"htpasswd": {"realm": "mock", "path": str(folder / "users")}}
    (folder / "settings.yml").write_text(json.dumps(settings))
    program = shutil.which("docker-registry") or f"{sys.prefix}/bin/docker-registry"
    argv = [program, "serve", folder / "settings.yml"]
    # It would take a variable such as REGISTRY_AUTH_FILE for a setting of its own.
    with open(folder / "log", "wb") as log:
        server = subprocess.Popen(argv, stdout=log, stderr=log, env={})
    try:
        while "listening on" not in (text := (folder / "log").read_text()):
            assert server.poll() is None, text
            time.sleep(0.02)
        yield port
    finally:
        server.kill()
        server.wait()


def push(layout, port, name, kind="oci"):
    subprocess.run(
        [
            *("skopeo", "copy", "-q", "--dest-tls-verify=false", f"--dest-creds={USER}:{PASSWORD}"),
            *(f"{kind}:{layout}", f"docker://127.0.0.1:{port}/{name}"),
        ],
        check=True,
    )
