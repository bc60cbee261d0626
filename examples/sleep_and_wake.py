"""Start a background process, put its sandbox to sleep, and wake it."""

import contextlib
import time

import trio

import qsbx


@contextlib.contextmanager
def timed(what):
    began = time.perf_counter()
    yield
    print(f"{(time.perf_counter() - began) * 1000:6.0f} ms  {what}")


async def main():
    async with qsbx.open_host() as host:
        print("The first sandbox of each size boots a template; the rest resume it.")
        await (await host.create()).destroy()

        with timed("create"):
            sb = await host.create()
        with timed("first command"):
            kernel = await sb.run(["uname", "-r"], check=True)
        info = await sb.info()
        print(f"           Linux {kernel.stdout.strip()}, under {info.accel}")
        print(f"           QEMU is confined by: {', '.join(info.confinement)}")

        await sb.spawn("for ((n = 1; ; n++)); do echo $n >>count; sleep 0.1; done")
        await sb.run("until [ -s count ]; do sleep 0.1; done")
        before = len((await sb.files.read_text("count")).split())

        with timed("sleep"):
            await sb.sleep()
        info = await sb.info()
        print(f"           it is {info.state}, and its QEMU process is {info.pid}")
        await trio.sleep(1)
        with timed("wake"):
            await sb.wake()

        after = await sb.run("sleep 0.5; tail -n 1 count", check=True)
        print(f"The background process counted on, from {before} to {after.stdout.strip()}.")


trio.run(main)
