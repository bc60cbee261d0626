"""Which certificate authorities the host and the guest trust."""

import ssl
import subprocess
import types

import pytest

import qsbx
from tests.support import servers
from tests.support.guests import output
from tests.support.network import pinned

RED_HAT = "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem"
CERTIFI = "/usr/local/lib/python3.12/site-packages/certifi/cacert.pem"


@pytest.fixture
def plain(tmp_path, monkeypatch):
    """A root and a server's certificate as openssl makes them by default, with no key usage."""

    def openssl(words):
        subprocess.run(["openssl", *words.split()], cwd=tmp_path, check=True, capture_output=True)

    def as_in_python_3_13(*args, **options):
        context = create(*args, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    create = ssl.create_default_context
    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    new = "req -x509 -newkey rsa:2048 -nodes"
    openssl(f"{new} -subj /CN=root -keyout root.key -out root.pem")
    names = "-addext subjectAltName=DNS:a.test,IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    openssl(f"{new} -subj /CN=a.test {names} -CA root.pem -CAkey root.key -keyout key -out cert")
    openssl("verify -CAfile root.pem cert")
    return types.SimpleNamespace(
        root=tmp_path / "root.pem", cert=tmp_path / "cert", key=tmp_path / "key"
    )


@pytest.mark.slow
async def test_a_root_that_openssl_accepts_is_trusted_for_a_secret(host, plain):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(plain.cert, plain.key)
    secrets = {"KEY": qsbx.Secret("the-real-value", hosts=["a.test"])}
    sb = await host.create(**pinned("a.test"), ca_certs=plain.root, secrets=secrets)
    with servers.web(context) as web:
        assert await output(sb, f'curl -sS -H "X: $KEY" https://a.test:{web.port}/') == "hello"
    assert [request.headers["X"] for request in web.requests] == ["the-real-value"]


async def test_a_root_that_openssl_accepts_is_trusted_for_a_server(scratch, plain):
    tls = {"tls_cert": plain.cert, "tls_key": plain.key}
    async with qsbx.open_server(scratch / "home", listen="wss://127.0.0.1:0", **tls) as server:
        token = await server.host.tokens.create()
        async with qsbx.connect(server.urls[0], token.secret, ca_certs=plain.root) as host:
            assert await host.list() == []


@pytest.mark.parametrize("bundle", [RED_HAT, CERTIFI], ids=["red-hat", "only-certifi"])
@pytest.mark.slow
async def test_an_images_own_roots_stay_trusted(host, authority, secure, tmp_path, bundle):
    sb = await host.create(**pinned("a.test"))
    await sb.run("rm -r /etc/ssl/certs", user="root", check=True)
    await sb.files.write(bundle, authority.pem, user="root")
    if bundle is RED_HAT:
        links = f"ln -s {RED_HAT} /etc/pki/tls/certs/ca-bundle.crt; ln -s ../pki/tls/certs /etc/ssl"
        await sb.run(f"mkdir -p /etc/pki/tls/certs; {links}", user="root", check=True)

    async def fetch(port):
        return (await sb.run(["curl", "-sS", f"https://a.test:{port}/"], merge_stderr=True)).stdout

    added = servers.Authority(tmp_path)
    with servers.web(added.context("a.test")) as other:
        await sb.update(ca_certs=added.pem)
        assert [await fetch(secure.port), await fetch(other.port)] == ["hello", "hello"]
        await sb.update(ca_certs=servers.Authority(tmp_path).pem)
        assert await fetch(secure.port) == "hello"
        assert "certificate" in await fetch(other.port)
    await sb.update(ca_certs=[])
    assert await output(sb, ["cat", bundle]) == authority.pem.strip()
