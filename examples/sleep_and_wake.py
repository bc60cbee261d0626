"""Start a background process, put its sandbox to sleep, and wake it."""

import contextlib
import time
import warnings

import trio

import qsbx


@contextlib.contextmanager
def timed(what):
    began = time.perf_counter()
    yield
    print(f"{(time.perf_counter() - began) * 1000:6.0f} ms  {what}")


async def main():
    warnings.simplefilter("ignore", qsbx.EmulationWarning)  # It is said below.
    async with qsbx.open_host() as host:
        print("Getting ready. The first time, this boots Linux; sandboxes then resume that boot.")
        await (await host.create()).destroy()

        with timed("made a sandbox"):
            sb = await host.create()
        with timed("ran a command in it"):
            kernel = await sb.run(["uname", "-r"], check=True)
        info = await sb.info()
        print(f"           It has its own kernel, Linux {kernel.stdout.strip()}.")
        print(f"           Its VM is confined by: {', '.join(info.confinement) or 'nothing'}")
        if info.accel != "kvm":
            print("           With no KVM here it is emulated: slow, and no security boundary.")

        await sb.spawn("for ((n = 1; ; n++)); do echo $n >>count; sleep 0.1; done")
        await sb.run("until [ -s count ]; do sleep 0.1; done")
        before = len((await sb.files.read_text("count")).split())

        with timed("put it to sleep, while a process in it was counting"):
            await sb.sleep()
        print("           Asleep, it has no process and takes no memory.")
        await trio.sleep(1)
        with timed("woke it"):
            await sb.wake()

        after = await sb.run("sleep 0.5; tail -n 1 count", check=True)
        print(f"The background process counted on, from {before} to {after.stdout.strip()}.")


trio.run(main)
