"""A small agent runtime on trio, which docs/embedding.md walks through.

No model is called: `ScriptedModel` is a stand-in that plays back fixed steps.
"""

import contextlib
from dataclasses import dataclass

import trio

import qsbx


@dataclass
class Task:
    name: str
    files: dict[str, str]
    check: str  # A command that succeeds once the task is done.


@dataclass
class Run:
    command: str
    risky: bool = False


@dataclass
class TryEach:
    commands: list[str]


class ScriptedModel:
    """A stand-in for a model. A real one would choose its next step from `history`."""

    def __init__(self, steps):
        self._steps = iter(steps)

    async def next_step(self, history):
        await trio.sleep(0.5)
        return next(self._steps, None)


async def run_step(sb, step):
    """Run a command, and undo a risky one that fails."""
    before = await sb.checkpoint() if step.risky else None
    result = await sb.run(step.command, timeout="2m", merge_stderr=True, max_output="16K")
    outcome = f"`{step.command}` {result.describe()}"
    if before is not None and not result.ok:
        await sb.restore(before)
        outcome += ", and was rolled back"
    return f"{outcome}\n{result.stdout}"


async def try_each(sb, commands, check, owned):
    """Try each command in a fork. Return the sandbox to go on in, and what happened."""
    forks = [await owned.enter_async_context(fork) for fork in await sb.fork(len(commands))]
    passed = {}

    async def attempt(fork, command):
        await fork.run(command, timeout="2m")
        if (await fork.run(check, timeout="2m")).ok:
            passed[fork] = command

    async with trio.open_nursery() as nursery:
        for fork, command in zip(forks, commands, strict=True):
            nursery.start_soon(attempt, fork, command)

    kept = next((fork for fork in forks if fork in passed), sb)
    for other in (sb, *forks):
        if other is not kept:
            await other.destroy()
    return kept, f"{len(passed)} of {len(forks)} fixes passed; kept `{passed.get(kept, 'none')}`"


async def solve(host, task, model):
    async with (
        contextlib.AsyncExitStack() as owned
    ):  # Destroys the task's sandboxes, come what may.
        sb = await owned.enter_async_context(await host.create(labels={"task": task.name}))
        for path, text in task.files.items():
            await sb.files.write(path, text)

        history = []
        while True:
            await sb.sleep()  # No process and no RAM while the model thinks. Any call wakes it.
            match step := await model.next_step(history):
                case Run():
                    outcome = await run_step(sb, step)
                case TryEach(commands):
                    sb, outcome = await try_each(sb, commands, task.check, owned)
                case None:
                    break
            history.append((step, outcome))
            print(f"{task.name}: {qsbx.printable(outcome.splitlines()[0])}")

        solved = (await sb.run(task.check, timeout="2m")).ok
        print(f"{task.name}: {'solved' if solved else 'not solved'}")


async def main():
    task = Task("add", {"add.sh": "echo $(($1 - $2))\n"}, check="test $(sh add.sh 2 3) = 5")
    steps = [
        Run("sh add.sh 2 3"),
        Run("rm add.sh && sh regenerate.sh", risky=True),
        TryEach([f"sed -i 's/ - / {sign} /' add.sh" for sign in "*+%"]),
    ]
    print("The model is a scripted stand-in.")
    async with qsbx.open_host(max_running=8) as host:
        await solve(host, task, ScriptedModel(steps))


trio.run(main)
