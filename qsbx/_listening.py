"""Listening at an endpoint, and the TLS contexts of both ends."""

import contextlib
import errno
import functools
import os
import socket
import ssl
from collections.abc import Iterator
from pathlib import Path

import attrs
import trio

from . import _sockets
from ._model.address import Endpoint
from ._model.errors import AlreadyExists, InvalidOption


@contextlib.contextmanager
def listen(endpoint: Endpoint) -> Iterator[tuple[trio.SocketListener, Endpoint]]:
    """Yield a listener, and its endpoint with the port filled in."""
    with contextlib.ExitStack() as stack:
        try:
            if endpoint.scheme == "unix":
                plain = stack.enter_context(_listen_unix(Path(endpoint.host)))
            else:
                plain = stack.enter_context(_listen_tcp(endpoint.host, endpoint.port))
                endpoint = attrs.evolve(endpoint, port=plain.getsockname()[1])
        except OSError as error:
            kind = AlreadyExists if error.errno == errno.EADDRINUSE else InvalidOption
            raise kind(f"cannot listen on {endpoint}: {error.strerror or error}") from None
        sock = stack.enter_context(trio.socket.from_stdlib_socket(plain))
        yield trio.SocketListener(sock), endpoint


def _listen_tcp(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)


@contextlib.contextmanager
def _listen_unix(path: Path) -> Iterator[socket.socket]:
    if os.path.lexists(path):
        if not path.is_socket():
            raise OSError(errno.EEXIST, "there is a file of that name")
        if _sockets.is_listening(path):
            raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
    with _sockets.listen(path) as sock:
        try:
            path.chmod(0o666)  # Its folder says who may connect, and other users need a token.
            yield sock
        finally:
            path.unlink(missing_ok=True)


def server_context(
    certificate: str | os.PathLike[str], key: str | os.PathLike[str] | None
) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password=lambda: b"")
    except OSError as error:
        why = error.strerror
        if isinstance(error, ssl.SSLError):
            why = "they are not a PEM certificate and its unencrypted key"
        names = " and ".join(os.fspath(path) for path in (certificate, key) if path)
        raise InvalidOption(f"cannot use {names} for TLS: {why}") from None
    return context


@functools.lru_cache(16)
def client_context(ca_certs: str) -> ssl.SSLContext:
    """Trust `ca_certs`, which is PEM text, or with none the system's authorities."""
    try:
        context = ssl.create_default_context(cadata=ca_certs or None)
    except ssl.SSLError:
        raise InvalidOption("a certificate in ca_certs is damaged") from None
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # Trust a server's own certificate too.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13 asks more than OpenSSL does.
    return context
