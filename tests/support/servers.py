"""Mock servers for guests to reach. All listen on loopback."""

import contextlib
import datetime
import http.server
import select
import socket
import socketserver
import ssl
import threading
import urllib.parse

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256
    tls = None

    def finish_request(self, sock, address):
        self.connections += 1
        # Clients that hang up or reset are what many tests are about.
        with contextlib.suppress(OSError):
            if self.tls is not None:
                sock = self.tls.wrap_socket(sock, server_side=True)
            with sock:
                self.handle(sock, address)


@contextlib.contextmanager
def tcp(handle, tls=None):
    """Call `handle(sock)` in a thread for each connection. The server has `port`."""
    with _Server(("127.0.0.1", 0), None) as server:
        server.port, server.connections, server.tls = server.server_address[1], 0, tls
        server.handle = lambda sock, address: handle(sock)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


@contextlib.contextmanager
def udp_echo():
    """Yield a server that has `port`, and notes the datagrams that it has `received`."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            server.received.append(self.request[0])
            self.request[1].sendto(self.request[0], self.client_address)

    with socketserver.UDPServer(("127.0.0.1", 0), Handler) as server:
        server.port, server.received, server.max_packet_size = server.server_address[1], [], 1 << 16
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def echo(sock):
    while data := sock.recv(1 << 16):
        sock.sendall(data)


@contextlib.contextmanager
def web(tls=None, *, folder=None, login=None):
    """Serve `folder`, or else "hello", and the request's headers at /echo.

    The server notes its `requests`. With `login`, that Authorization header is required.
    """
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append(self)
            if login is not None and self.headers["Authorization"] != login:
                self.answer(401, b"")
            elif folder is not None:
                super().do_GET()
            else:
                self.answer(200, bytes(self.headers) if self.path == "/echo" else b"hello")

        do_POST = do_GET

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("WWW-Authenticate", 'Basic realm="mock"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with tcp(lambda sock: Handler(sock, ("", 0), None, directory=folder), tls) as server:
        server.requests = requests
        yield server


@contextlib.contextmanager
def proxy(routes):
    """Tunnel to the loopback port that `routes` has for a target, and echo any other request."""
    heads = []

    def handle(sock):
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            if not (byte := sock.recv(1)):
                return
            head += byte
        heads.append(head.decode())
        method, target, _ = head.decode().split(" ", 2)
        if method != "CONNECT":
            assert urllib.parse.urlsplit(target).scheme == "http"
            sock.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + head)
        elif target not in routes:
            sock.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
        else:
            with socket.create_connection(("127.0.0.1", routes[target])) as onward:
                sock.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
                while True:
                    source = select.select([sock, onward], [], [])[0][0]
                    if not (data := source.recv(1 << 16)):
                        return
                    (onward if source is sock else sock).sendall(data)

    with tcp(handle) as server:
        server.heads = heads
        yield server


class Authority:
    """A certificate authority that nothing trusts until it is given `pem`."""

    def __init__(self, folder):
        self._file = folder / "server.pem"
        self._key = ec.generate_private_key(ec.SECP256R1())
        usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        self.pem = self._sign("mock", self._key, x509.BasicConstraints(True, None), usage).decode()

    def context(self, *names):
        """Return a server's context for `names`. It notes the server names that it is `asked`."""
        key = ec.generate_private_key(ec.SECP256R1())
        names = x509.SubjectAlternativeName(
            [x509.DNSName(n) if isinstance(n, str) else x509.IPAddress(n) for n in names]
        )
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        private = key.private_bytes(serialization.Encoding.PEM, *plain)
        self._file.write_bytes(private + self._sign("server", key, names))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._file)
        context.asked = asked = []
        context.sni_callback = lambda _, name, __: asked.append(name)
        return context

    def _sign(self, subject, key, *extensions):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        builder = (
            x509.CertificateBuilder()
            .issuer_name(x509.Name.from_rfc4514_string("CN=mock"))
            .subject_name(x509.Name.from_rfc4514_string(f"CN={subject}"))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - day)
            .not_valid_after(now + day)
        )
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
