import base64
import mmap
import os
import sys

import pytest
import trio

import qsbx
from tests.support import servers
from tests.support.guests import SMALL, folder, output
from tests.support.network import curl, pinned, python

VALUE = f"sk-{os.urandom(16).hex()}"


def with_secret(authority, **options):
    secret = qsbx.Secret(VALUE, hosts=["a.test"], **options)
    return {**pinned("a.test", "b.test"), "ca_certs": authority.pem, "secrets": {"KEY": secret}}


async def send(sb, url):
    return (await sb.run(f'curl -sS -m 60 -H "X-Key: $KEY" {url} 2>&1')).stdout


def files_with(home, text):
    """Search all that a guest or its host has written, which leaves out only the images."""
    found = []
    for path in home.rglob("*"):
        made_before = path.name.startswith(("raw-", "kernel-")) or "templates" in path.parts
        if path.is_file() and not made_before and path.stat().st_size:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                if data.find(text.encode()) >= 0:
                    found.append(path)
    return found


async def test_a_secret_reaches_its_host_and_nothing_that_is_stored(
    home, host, seen, authority, secure
):
    sb = await host.create(**with_secret(authority), **SMALL)
    url, placeholder = f"https://a.test:{secure.port}", await output(sb, "echo $KEY")
    script = f'curl -sS -H "X-Key: $KEY" -u "me:$KEY" -d "$KEY" {url}/ {url}/echo | tee log; sync'
    echoed = await output(sb, script)
    basic = base64.b64encode(f"me:{VALUE}".encode()).decode()
    assert [(r.headers["X-Key"], r.headers["Authorization"], r.body) for r in secure.requests] == [
        (VALUE, f"Basic {basic}", placeholder.encode())
    ] * 2
    assert secure.connections == 1
    assert f"X-Key: {'*' * len(VALUE)}" in echoed and basic not in echoed
    await sb.checkpoint()
    await sb.sleep()
    assert files_with(home, VALUE) == files_with(home, basic) == []
    kinds = {path.name.partition("-")[0] for path in files_with(folder(home, sb), "X-Key: ****")}
    assert {"pages", "layer"} <= kinds  # So the search would have found it.
    assert files_with(home / "audit", "SecretUsed")
    assert VALUE not in repr([seen, await sb.info()])
    assert [(e.name, e.host) for e in seen.of(qsbx.SecretUsed)] == [("KEY", "a.test")] * 2


async def test_only_verified_tls_to_its_hosts_gets_it(host, authority, secure, web):
    sb = await host.create(**with_secret(authority))
    placeholder = await output(sb, "echo $KEY")
    assert await send(sb, f"http://a.test:{web.port}/") == "hello"
    assert await send(sb, f"https://b.test:{secure.port}/") == "hello"
    assert [r.headers["X-Key"] for r in web.requests + secure.requests] == [placeholder] * 2
    for name, issuer in (("a.test", "CN=qsbx"), ("b.test", "CN=mock")):
        assert f"issuer: {issuer}" in await curl(sb, "-v", f"https://{name}:{secure.port}/")
    secure.requests.clear()
    fronted = await send(sb, f"-H 'Host: b.test' https://a.test:{secure.port}/")
    assert "the Host header is 'b.test'" in fronted
    with servers.web(authority.context("b.test")) as impostor:
        assert "Hostname mismatch" in await send(sb, f"-k https://a.test:{impostor.port}/")
    await sb.update(ca_certs=[])
    assert "a.test is not trusted" in await send(sb, f"https://a.test:{secure.port}/")
    assert impostor.requests == secure.requests == []


@pytest.mark.slow
async def test_python_trusts_the_interception_and_large_bodies_pass(host, authority, secure):
    sb = await host.create(**with_secret(authority))
    script = """
import os, sys, urllib.request as u
request = u.Request(sys.argv[1], bytes(3 << 20), {"X-Key": os.environ["KEY"]})
print(u.urlopen(request).read().decode())
"""
    assert await python(sb, script, f"https://a.test:{secure.port}/") == "hello"
    assert [(r.headers["X-Key"], len(r.body)) for r in secure.requests] == [(VALUE, 3 << 20)]


async def test_a_server_that_speaks_first_works_on_a_host_with_secrets(host, authority):
    with servers.tcp(lambda sock: sock.sendall(b"SSH-2.0-mock\n")) as server:
        sb = await host.create(**with_secret(authority))
        assert await output(sb, f"cat </dev/tcp/a.test/{server.port}") == "SSH-2.0-mock"


async def test_a_secret_that_cannot_work_is_refused(host, monkeypatch):
    secrets = {"KEY": qsbx.Secret(VALUE, hosts=["*.a.test"])}
    for allow in ([], ["x.a.test"], ["a.test"]):
        with pytest.raises(qsbx.InvalidOption, match=r"KEY is for \*\.a\.test, which is not"):
            await host.create(allow=allow, secrets=secrets)
    with pytest.raises(qsbx.InvalidOption, match="both env and secrets"):
        await host.create(allow="*", secrets=secrets, env={"KEY": "x"})
    monkeypatch.setitem(sys.modules, "cryptography", None)
    with pytest.raises(qsbx.InvalidOption, match=r"pip install 'qsbx\[secrets\]'"):
        await host.create(allow="*", secrets=secrets)
    assert await host.list() == []


@pytest.mark.slow
async def test_forks_inherit_it_checkpoints_do_not_and_it_expires(host, authority, secure):
    url = f"https://a.test:{secure.port}/"
    sb = await host.create(**pinned("a.test"), ca_certs=authority.pem)
    await sb.update(**with_secret(authority))
    placeholder = await output(sb, "echo $KEY")
    (child,) = await sb.fork()
    fresh = await host.create(checkpoint=await sb.checkpoint(), **pinned("a.test"))
    assert await output(fresh, "echo ${KEY-unset}") == "unset"
    await sb.update(**with_secret(authority, ttl=0.01))
    await trio.sleep(0.02)
    assert "the secret KEY has expired" in await send(sb, url)
    assert await send(child, url) == "hello"
    assert await curl(fresh, "-k", "-H", f"X-Key: {placeholder}", url) == "hello"
    await child.update(secrets={})
    assert await curl(child, "-H", f"X-Key: {placeholder}", url) == "hello"
    assert [r.headers["X-Key"] for r in secure.requests] == [VALUE, placeholder, placeholder]
    await sb.update(allow=[])
    assert "Could not resolve" in await send(sb, url)


async def test_a_new_owner_fails_closed_until_it_is_given_the_secret(
    home, authority, secure, monkeypatch
):
    url = f"https://a.test:{secure.port}/"
    async with qsbx.open_host(home) as host:
        sb = await host.create(**with_secret(authority), name="kept", persistent=True)
        placeholder = await output(sb, "echo $KEY")
    with monkeypatch.context() as without_cryptography:
        without_cryptography.setitem(sys.modules, "cryptography", None)
        async with qsbx.open_host(home) as host:
            assert "alert internal error" in await send(await host.get("kept"), url)
    async with qsbx.open_host(home) as host, await host.get("kept") as sb:
        assert "never given the secret KEY; update(secrets=...)" in await send(sb, url)
        assert secure.requests == []
        await sb.update(secrets={"KEY": qsbx.Secret("rotated", hosts=["a.test"])})
        assert await output(sb, "echo $KEY") == placeholder
        assert await send(sb, url) == "hello"
    assert [r.headers["X-Key"] for r in secure.requests] == ["rotated"]
    assert (home / "authority.pem").stat().st_mode & 0o077 == 0


async def test_a_value_that_is_split_between_chunks_is_masked(host, authority):
    def stream_it_back(sock):
        with sock.makefile("rb") as request:
            lines = list(iter(request.readline, b"\r\n"))
        (line,) = (line for line in lines if line.startswith(b"X-Key"))
        sock.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        for piece in (line[:7], line[7:20], line[20:30], line[30:], b""):
            sock.sendall(b"%x\r\n%s\r\n" % (len(piece), piece))

    sb = await host.create(**with_secret(authority))
    with servers.tcp(stream_it_back, authority.context("a.test")) as server:
        assert await send(sb, f"https://a.test:{server.port}/") == f"X-Key: {'*' * len(VALUE)}\r\n"
