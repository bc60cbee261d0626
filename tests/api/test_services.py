"""Entrypoints, health checks and waiting for ports."""

import io

import pytest

import qsbx
from tests.images.conftest import own_images  # noqa: F401
from tests.support import oci
from tests.support.guests import SMALL, output

SERVE = "echo start >>/log; trap 'echo stop >>/log; exit' USR1; echo $0 $WORD; httpd -fp 80 & wait"


@pytest.mark.usefixtures("own_images")
@pytest.mark.slow
async def test_an_images_entrypoint_runs_once_in_each_boot_and_ends_by_its_signal(host):
    settings = {
        "Entrypoint": ["sh", "-c", SERVE],
        "Cmd": ["hello"],
        "User": "1001",
        "StopSignal": "SIGUSR1",
        "Healthcheck": {"Test": ["CMD-SHELL", "cat /tmp/well"], "StartPeriod": 3600 * 10**9},
    }
    layers = [oci.busybox_layer(), oci.tar(oci.entry("log", mode=0o664))]
    await host.images.import_(io.BytesIO(oci.docker_archive(layers, "web", **settings)))
    sb = await host.create(image="web", entrypoint=True, env={"WORD": "you"}, disk="256M", **SMALL)
    await sb.wait_for_port(80)
    assert (await (await sb.attach("entrypoint")).read()).data == b"hello you\n"
    assert (await sb.info()).entrypoint == f"sh -c {SERVE} hello"

    statuses = []
    for step in ("true", "echo fine >/tmp/well", "rm /tmp/well"):
        await output(sb, step)
        statuses.append((report := await sb.health()).status)
    assert statuses == ["starting", "healthy", "unhealthy"]
    assert (report.exit.exit_code, "No such file" in report.output) == (1, True)

    await sb.sleep()
    (fork,) = await sb.fork()
    await fork.wait_for_port(80)
    assert await output(fork, "cat /log") == "start"
    with pytest.raises(qsbx.InvalidOption, match="fixed by the checkpoint"):
        await host.create(checkpoint=await sb.checkpoint(), entrypoint="other")
    await fork.reboot()
    await fork.wait_for_port(80)
    assert await output(fork, "cat /log") == "start\nstop\nstart"


async def test_a_wait_says_at_once_why_the_entrypoint_died(host):
    sb = await host.create(entrypoint="echo no database >&2; exit 3")
    with pytest.raises(qsbx.NotReady, match="'entrypoint' exited with status 3") as caught:
        await sb.wait_for_port(5432, timeout=None)
    assert (caught.value.exit.exit_code, caught.value.stderr) == (3, "no database\n")
    assert await sb.health() is None
    assert (await (await sb.attach("entrypoint")).wait()).exit_code == 3
    await output(sb, "python3 -m http.server 5432 >/dev/null 2>&1 &")
    await sb.wait_for_port(5432, timeout=None)
    with pytest.raises(qsbx.InvalidOption, match="no ENTRYPOINT or CMD"):
        await host.create(entrypoint=True)
    assert len(await host.list()) == 1


async def test_a_wait_outlasts_a_sleep_makes_no_connection_and_knows_other_jobs(sb):
    with pytest.raises(qsbx.NotReady, match=r"after 0\.1 s: no job") as caught:
        await sb.wait_for_port(7000, timeout=0.1)
    assert caught.value.exit is None
    await sb.spawn(["no-such-server"])
    with pytest.raises(qsbx.NotReady, match="command not found"):
        await sb.wait_for_port(7000, timeout=None)
    once = "import socket; input(); server = socket.create_server(('::1', 7000), family=10)"
    once += "; server.accept()[0].send(b'hi')"
    server = await sb.spawn(["python3", "-c", once])

    async def let_it_listen():
        await sb.sleep()
        await server.stdin.send_all(b"\n")

    await qsbx._tasks.gather([lambda: sb.wait_for_port(7000, timeout=None), let_it_listen])
    async with await sb.open_connection(7000) as connection:
        assert await connection.receive_some() == b"hi"


@pytest.mark.parametrize("bad", ["", [], 1, ["a", 1], "a\0", "x" * (1 << 18)], ids=range(6))
def test_what_is_no_entrypoint_is_refused(bad):
    with pytest.raises(qsbx.InvalidOption, match="entrypoint"):
        qsbx.check_options(entrypoint=bad)
