"""The systemd unit, installed as the manual says, in a sandbox that has systemd and KVM."""

import json

import pytest

from tests.docs import blocks
from tests.support import homes, nesting
from tests.support.guests import output
from tests.support.processes import eventually

# In place of pip and of a first build, for which this guest has no network.
_INSTALL = """
mkdir -p /opt/qsbx/bin
printf '#!/bin/sh\\nexec python3 -m qsbx "$@"\\n' >/opt/qsbx/bin/qsbx
chmod +x /opt/qsbx/bin/qsbx
chgrp kvm /dev/kvm
rm -rf /kit/state
mkdir -m 700 /kit/state /var/lib/qsbx
cp -a --sparse=always /kit/cache/home/images /kit/cache/home/runtimes /kit/state
chown -R qsbx: /kit/state
mount --bind /kit/state /var/lib/qsbx
"""


def documented(page, language, word):
    (text,) = (b.text for b in blocks.written_in(language) if b.page == page and word in b.text)
    return text


@pytest.mark.slow
@pytest.mark.timeout(2400)
async def test_a_sandbox_under_the_unit_lives_through_a_restart_and_a_crash(cached_home):
    add_user, _, flags, *start = documented("server.md", "sh", "useradd").splitlines()
    strict = documented("security.md", "ini", "Delegate")
    strict += "".join(f"Environment={name}={value}\n" for name, value in nesting.MIRROR.items())
    async with nesting.open_sandbox(homes.CACHE / "full", "full") as sb:

        async def qsbx(words):
            client = "/opt/qsbx/bin/qsbx -H ws://127.0.0.1:7070 --token-file /kit/source/me.token"
            return await output(sb, f"{client} {words}")

        async def serves_anew():
            pid = await output(sb, "systemctl show --value -p MainPID qsbx")
            return pid != killed and (await sb.run("systemctl is-active qsbx")).ok

        await sb.files.write("/etc/systemd/system/qsbx.service.d/strict.conf", strict)
        try:
            await output(
                sb, "\n".join(["set -e; cd /kit/source", add_user, _INSTALL, flags, *start])
            )
            await qsbx("create web -m 256M --accel kvm --idle never")
            await qsbx("exec web 'echo in memory >/dev/shm/note'")
            await output(sb, "systemctl restart qsbx")
            assert json.loads(await qsbx("ls --json"))[0]["state"] == "asleep"
            assert await qsbx("exec web cat /dev/shm/note") == "in memory"
            (before,) = json.loads(await qsbx("ls --json"))
            assert {"cgroup", "namespaces"} <= set(before["confinement"])

            killed = await output(sb, "systemctl show --value -p MainPID qsbx")
            await output(sb, f"kill -KILL {killed}")
            await eventually(serves_anew, 300)
            assert await qsbx("exec web cat /dev/shm/note") == "in memory"
            assert json.loads(await qsbx("ls --json"))[0]["pid"] == before["pid"]
            await qsbx("rm web")
            await output(sb, "systemctl stop qsbx; ! pgrep -a -u qsbx")
        except Exception as error:
            error.add_note((await sb.run("journalctl -n 60 -u qsbx")).stdout)
            raise
