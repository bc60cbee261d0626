"""The certificate authority that guests with secrets trust. It alone needs `cryptography`."""

import contextlib
import datetime
import functools
import os
import ssl
import tempfile
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from .._linux import memfd_create
from .._model.errors import StorageError

_MAX_CONTEXTS = 256  # A wildcard lets a guest ask for any number of names.
_AUTHORITY_DAYS, _LEAF_DAYS = 30 * 365, 30
_PEM = serialization.Encoding.PEM


class Authority:
    """One for each home, kept in `path`, so that guests go on trusting it under a new owner."""

    def __init__(self, path: Path) -> None:
        try:
            if not path.exists():
                _create(path)
            stored = path.read_bytes()
            key = serialization.load_pem_private_key(stored, None)
            self._certificate = x509.load_pem_x509_certificate(stored)
            if not isinstance(key, ec.EllipticCurvePrivateKey):
                raise ValueError("its key is of the wrong kind")
        except (OSError, ValueError, TypeError) as error:
            raise StorageError(
                f"cannot use the certificate authority in {path}: {error}",
                hint="if it is damaged, remove it, and a new one is made",
            ) from None
        self._key = key
        self._context = functools.lru_cache(_MAX_CONTEXTS)(self._new_context)
        self.pem = self._certificate.public_bytes(_PEM).decode()

    def context_for(self, name: str) -> ssl.SSLContext:
        """Return the context in which to serve a guest TLS as the host `name`."""
        return self._context(name, datetime.date.today())

    def _new_context(self, name: str, day: datetime.date) -> ssl.SSLContext:
        key = ec.generate_private_key(ec.SECP256R1())
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        certificate = (
            _builder(_name(name[:64]), self._certificate.subject, key, _LEAF_DAYS)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(issuer, critical=False)
            .sign(self._key, hashes.SHA256())
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        with open(memfd_create("leaf"), "wb", buffering=0) as file:  # ssl loads only files.
            file.write(_key_and_certificate(key, certificate))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context


def _create(path: Path) -> None:
    key, name = ec.generate_private_key(ec.SECP256R1()), _name(f"qsbx {os.urandom(6).hex()}")
    usage = x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    certificate = (
        _builder(name, name, key, _AUTHORITY_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
        .sign(key, hashes.SHA256())
    )
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".authority-", buffering=0) as file:
        file.write(_key_and_certificate(key, certificate))
        os.fsync(file.fileno())
        with contextlib.suppress(FileExistsError):  # Another process was first.
            os.link(file.name, path)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: int
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=(now - datetime.timedelta(days=1)).replace(tzinfo=None),
        not_valid_after=(now + datetime.timedelta(days=days)).replace(tzinfo=None),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _key_and_certificate(key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> bytes:
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key.private_bytes(_PEM, *plain) + certificate.public_bytes(_PEM)
