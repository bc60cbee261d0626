"""The guest is an ordinary Linux for a developer's tools."""

import io
import platform
import ssl

import pytest

from tests.support import oci
from tests.support.guests import SMALL, output


async def test_base_has_the_usual_tools_devices_and_limits(sb):
    await output(sb, "type git curl rg jq unzip nano vi patch; exec 3<>/dev/fuse 4<>/dev/net/tun")
    loop = "truncate -s 1M disk; sudo losetup -f --show disk"
    assert await output(sb, loop) == "/dev/loop0"
    limits = "cat /proc/sys/{fs/inotify/max_user_{watches,instances},vm/max_map_count}"
    assert (await output(sb, limits)).split() == ["524288", "1024", "1048576"]
    if platform.machine() == "x86_64":
        assert "x86-64-v3 (supported" in await output(sb, "/lib64/ld-linux-x86-64.so.2 --help")


async def test_a_path_that_was_set_holds_under_a_login_shell(sb):
    await sb.files.write("/etc/profile.d/own.sh", "PATH=/added:$PATH", user="root")
    env, wanted = {"PATH": "/it's mine:/usr/bin"}, "/added:/it's mine:/usr/bin\n"
    for command in ("echo $PATH", ["printenv", "PATH"]):
        assert (await sb.run(command, env=env, login=True)).stdout == wanted
    async with sb.shell(env=env, login=True) as shell:
        assert (await shell.run("echo $PATH")).stdout == wanted


@pytest.mark.usefixtures("own_images")
@pytest.mark.slow
async def test_an_oci_images_programs_find_what_they_would_in_docker(host):
    files = oci.tar(oci.entry("data/", mode=0o775), oci.entry("run/kept", b"yes"))
    settings = {"User": "1001", "Volumes": {"/volume": {}}, "Env": ["A=b"]}
    archive = oci.docker_archive([oci.busybox_layer(), files], "app", **settings)
    await host.images.import_(io.BytesIO(archive))
    sb = await host.create(image="app", name="box", disk="256M", **SMALL)
    path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    assert sorted((await output(sb, ["env"])).split()) == [
        "A=b",
        "HOME=/",
        "HOSTNAME=box",
        f"PATH={path}",
    ]
    script = "id -G; echo >/data/new; cat /run/kept; ls /.dockerenv /volume/ >/dev/null"
    assert await output(sb, f"set -e; {script}") == "0\nyes"
    # It has no modprobe of its own.
    await sb.run("echo >/disk; busybox losetup -f /disk", user="root", check=True)


async def test_a_binary_certificate_is_read(host, authority, tmp_path):
    (path := tmp_path / "root.cer").write_bytes(ssl.PEM_cert_to_DER_cert(authority.pem))
    sb = await host.create(ca_certs=path)
    line = authority.pem.split()[4]
    assert line in await sb.files.read_text("/etc/ssl/certs/ca-certificates.crt")
