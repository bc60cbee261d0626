"""`qsbx top` in a real terminal, on a real sandbox that another program owns: this test."""

import json
import shlex

import pytest
import trio

from tests.support import cli, serving
from tests.top import tmux

HOSTILE = r"printf '\033[2J\033]2;taken\007[bold]%s[/]\n' markup"
SPELLED = r"\x1b[2J\x1b]2;taken\x07[bold]markup[/]"


async def states(host, sb):
    return [entry.data["state"] for entry in await host.audit.read(sb.id, types="StateChanged")]


async def piped(*args):
    return (await trio.run_process([*cli.QSBX, "top", *args], capture_stdout=True)).stdout.decode()


@pytest.mark.parametrize("host", ["embedded"], indirect=True)
@pytest.mark.slow
async def test_looking_changes_nothing_and_keys_act(home, host, scratch):
    sb = await host.create(name="web")
    script = f"{HOSTILE} | tee /dev/console; getent hosts denied.test; exec sleep inf"
    await sb.spawn(script, name="job", user="root")
    async with serving.process(home), tmux.shell(scratch) as terminal:
        before = terminal.state()
        terminal.press(shlex.join([*cli.QSBX, "top"]), "Enter")
        await terminal.until("▸ web", "1 running", "sleep inf")
        for key, wanted in (("5", SPELLED), ("3", "denied.test"), ("4", "spawn"), ("2", SPELLED)):
            terminal.press(key)
            await terminal.until(f"[{key} ", wanted)
        assert terminal.show("#{pane_title}") != "taken"

        await sb.spawn(["sleep", "60"], name="nap")
        terminal.press("6")
        await terminal.until("awake for", "waits on a timer")
        await (await sb.attach("nap")).kill()
        terminal.press("2")

        # The guest is asked for its figures and its commands more often than this.
        await sb.update(idle=3)
        await terminal.until("1 asleep", "looking does not wake it")
        asleep = await states(host, sb)
        tabs = {"1": "not wake", "3": "denied.test", "4": "asleep", "5": SPELLED, "6": "stored"}
        for key, wanted in tabs.items():
            terminal.press(key)
            await terminal.until(f"[{key} ", wanted)
        heading, row = (await piped()).splitlines()
        assert (heading.split()[:2], row.split()[:2]) == (["NAME", "STATE"], ["web", "asleep"])
        assert await states(host, sb) == asleep

        terminal("resize-window", "-x", 130, "-y", 30)
        lines = (await terminal.until("IMAGE", "/ filter")).splitlines()
        assert (len(lines), max(map(len, lines))) == (30, 130)

        await sb.update(idle=3600)
        terminal.press("w")
        await terminal.until("woke web", "1 running")
        assert json.loads(await piped("--json", "web"))[0]["stats"]["memory_used"] > 0
        terminal.press("x")
        await terminal.until("@web")
        terminal.press("stty size > size; exit", "Enter")
        await terminal.until("▸ web", "the shell exited with status 0")
        assert await sb.files.read_text("size") == "30 130\n"

        terminal.press("c", "saved", "Enter")
        await terminal.until("as the checkpoint saved")
        await host.checkpoints.remove("saved")
        terminal.press("f", "twin", "Enter")
        await terminal.until("forked web as twin", "2 running")
        terminal.press("d", "n", "s", "j", "d", "y")
        await terminal.until("1 asleep", without="1 running")
        assert [(each.name, each.state) for each in await host.list()] == [("web", "asleep")]

        terminal.press("q")
        await terminal.until("prompt:", without="▸")
        assert terminal.state() == before
