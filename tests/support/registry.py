"""A real container registry on loopback."""

import contextlib
import json
import socket
import subprocess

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
    argv = ["docker-registry", "serve", folder / "settings.yml"]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as server:
        try:
            while b"listening on" not in (line := server.stderr.readline()):
                assert line
            with subprocess.Popen(["cat"], stdin=server.stderr, stdout=subprocess.DEVNULL):
                try:
                    yield port
                finally:
                    server.kill()
        finally:
            server.kill()


def push(layout, port, name):
    subprocess.run(
        [
            *("skopeo", "copy", "-q", "--dest-tls-verify=false", f"--dest-creds={USER}:{PASSWORD}"),
            *(f"oci:{layout}", f"docker://127.0.0.1:{port}/{name}"),
        ],
        check=True,
    )
