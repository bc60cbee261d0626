"""What real sandboxes leave in the log."""

import pytest
import trio

import qsbx
from tests.support import cli, owners, serving
from tests.support.processes import eventually


async def outcomes(host, sb):
    entries = await host.audit.read(sb.id, types=["CommandEnded"])
    return {entry.data["command"]: entry.data for entry in entries}


async def test_a_sandboxs_whole_life_is_logged_and_an_edit_is_detected(home, host):
    sb = await host.create(name="logged", env={"TOKEN": "hush"})
    await sb.run("exit 3", env={"OTHER": "hush"}, user="root")
    await sb.files.write("file", "hush")
    with pytest.raises(FileNotFoundError):
        await sb.files.read_bytes("missing")
    await sb.sleep()
    await sb.destroy()

    entries = await host.audit.read("logged")
    told = [(e.type, e.data.get("operation") or e.data.get("state")) for e in entries]
    assert told == [
        *(("StateChanged", "creating"), ("StateChanged", "running"), ("Requested", "create")),
        *(("Requested", "run"), ("CommandEnded", None), ("Requested", "create_file")),
        *(("Requested", "open_file"), ("RequestFailed", "open_file")),
        *(("Requested", "sleep"), ("StateChanged", "asleep")),
        *(("Requested", "destroy"), ("StateChanged", "destroyed")),
    ]
    asked, ended = entries[3].data, entries[4].data
    assert asked["principal"] == await serving.principal(host)
    assert asked["details"] == {"id": ended["id"], "command": "exit 3", "user": "root"}
    assert ended["exit"]["exit_code"] == 3

    (log,) = (home / "audit" / sb.id).glob("main-*")
    assert b"hush" not in log.read_bytes()
    assert cli.qsbx("audit", "logged", "--verify").returncode == 0
    log.write_bytes(log.read_bytes().replace(b"exit 3", b"exit 0", 1))
    done = cli.qsbx("audit", "logged", "--verify")
    assert done.returncode == 1
    assert log.name.encode() in done.stdout + done.stderr


async def test_outcomes_are_logged_when_nobody_is_listening(host, sb):
    await sb.spawn(forgotten := "until [ -e go ]; do sleep 0.1; done; exit 4")
    await sb.spawn(endless := "sleep 1000")
    await sb.sleep()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(sb.run, cancelled := "touch go; sleep 999")

        async def first_has_ended():
            return forgotten in await outcomes(host, sb)

        await eventually(first_has_ended)
        nursery.cancel_scope.cancel()
    await sb.destroy()

    found = await outcomes(host, sb)
    assert found[forgotten]["exit"]["exit_code"] == 4
    assert found[cancelled]["exit"]["signal"] == 9
    assert found[endless]["exit"] is None
    assert "destroyed" in found[endless]["unknown"]


async def test_the_sweep_of_a_dead_owners_sandbox_continues_its_chain(home):
    async with owners.running("await host.create(name='orphan')") as owner:
        await owners.kill(owner)
    async with qsbx.open_host() as host:
        last = (await host.audit.read("orphan"))[-1]
    assert (last.data["state"], last.data["reason"]) == ("destroyed", "its owner died")
    assert cli.qsbx("audit", "orphan", "--verify").returncode == 0
