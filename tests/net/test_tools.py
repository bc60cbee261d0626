"""Real package managers and git, against mock servers."""

import base64
import hashlib
import io
import os
import subprocess
import tarfile
import zipfile

import pytest

import qsbx
from tests.support import servers
from tests.support.guests import output
from tests.support.network import pinned

TOKEN = "a-token-for-the-mock"
LOGIN = "Basic " + base64.b64encode(f"me:{TOKEN}".encode()).decode()


async def sandbox_with_token(host, authority):
    secrets = {"TOKEN": qsbx.Secret(TOKEN, hosts=["a.test"])}
    return await host.create(**pinned("a.test"), ca_certs=authority.pem, secrets=secrets)


@pytest.mark.slow
async def test_git_clones_with_a_token_that_it_never_sees(host, authority, tmp_path):
    script = """
        git init -q work; echo content >work/file; git -C work add file
        git -C work -c user.name=me -c user.email=me@example.com commit -qm first
        git clone -q --bare work served/repo.git; git -C served/repo.git update-server-info
    """
    subprocess.run(
        ["sh", "-ec", script], cwd=tmp_path, env={"PATH": os.environ["PATH"]}, check=True
    )
    with servers.web(
        authority.context("a.test"), folder=tmp_path / "served", login=LOGIN
    ) as server:
        sb = await sandbox_with_token(host, authority)
        await output(sb, f"git clone -q https://me:$TOKEN@a.test:{server.port}/repo.git")
    assert await sb.files.read_text("repo/file") == "content\n"
    assert TOKEN not in await sb.files.read_text("repo/.git/config")


@pytest.mark.slow
async def test_pip_installs_from_a_private_index_and_requests_trusts_it(host, authority, tmp_path):
    (project := tmp_path / "simple" / "greeting").mkdir(parents=True)
    with zipfile.ZipFile(project / "greeting-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "print('hello')")
        info = "greeting-1.0.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    with servers.web(authority.context("a.test"), folder=tmp_path, login=LOGIN) as server:
        sb = await sandbox_with_token(host, authority)
        index = f"https://me:$TOKEN@a.test:{server.port}/simple/"
        await output(sb, f"pip install --disable-pip-version-check -i {index} greeting")
        get = f"from pip._vendor import requests; print(requests.get('{index}').status_code)"
        assert await output(sb, f'python3 -c "import greeting; {get}"') == "hello\n200"


def tar(name, data):
    with tarfile.open(
        fileobj=(file := io.BytesIO()), mode="w:gz", format=tarfile.GNU_FORMAT
    ) as made:
        (entry := tarfile.TarInfo(name)).size = len(data)
        made.addfile(entry, io.BytesIO(data))
    return file.getvalue()


@pytest.mark.slow
async def test_apt_installs_from_an_allowed_mirror(host, tmp_path):
    control = "Package: greeting\nVersion: 1\nArchitecture: all\nMaintainer: me\nDescription: x\n"
    package = b"!<arch>\n"
    for name, data in {
        "debian-binary": b"2.0\n",
        "control.tar.gz": tar("./control", control.encode()),
        "data.tar.gz": tar("./opt/greeting", b"hello"),
    }.items():
        header = f"{name:16}{0:<12}{0:<6}{0:<6}{644:<8}{len(data):<10}`\n"
        package += header.encode() + data + b"\n" * (len(data) % 2)
    (tmp_path / "greeting.deb").write_bytes(package)
    digest = hashlib.sha256(package).hexdigest()
    entry = f"{control}Filename: greeting.deb\nSize: {len(package)}\nSHA256: {digest}\n"
    (tmp_path / "Packages").write_text(entry)
    with servers.web(folder=tmp_path) as server:
        sb = await host.create(**pinned("a.test"), user="root")
        await output(sb, "rm -f /etc/apt/sources.list.d/*")
        source = f"deb [trusted=yes] http://a.test:{server.port}/ ./\n"
        await sb.files.write("/etc/apt/sources.list", source)
        await output(sb, "apt-get update && apt-get install -y greeting")
        assert await sb.files.read_text("/opt/greeting") == "hello"
        await sb.update(allow=[])
        assert (
            "Could not resolve 'a.test'"
            in (await sb.run("apt-get update", merge_stderr=True)).stdout
        )
