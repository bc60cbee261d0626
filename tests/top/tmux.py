"""A real terminal, on a tmux server of its own."""

import contextlib
import os
import subprocess
import time

import trio


class Tmux:
    def __init__(self, folder):
        self._command = ["tmux", "-u", "-f", os.devnull, "-S", str(folder / "tmux")]

    def __call__(self, *args):
        env = {**os.environ, "LC_ALL": "C.UTF-8"}
        command = [*self._command, *map(str, args)]
        return subprocess.run(command, env=env, capture_output=True, check=True).stdout.decode()

    def press(self, *keys):
        self("send-keys", *keys)

    def show(self, pattern):
        return self("display-message", "-p", pattern).strip()

    async def until(self, *wanted, without=None, seconds=60):
        """Return the screen once it has all of `wanted`."""
        deadline = time.monotonic() + seconds
        while True:
            screen = self("capture-pane", "-p")
            if all(each in screen for each in wanted) and not (without and without in screen):
                return screen
            assert time.monotonic() < deadline, f"no {wanted} without {without} on:\n{screen}"
            await trio.sleep(0.1)

    def state(self):
        """Return what a program must leave as it found it."""
        modes = subprocess.check_output(["stty", "-g", "-F", self.show("#{pane_tty}")])
        return modes, self.show("#{alternate_on} #{cursor_flag} #{wrap_flag}")


@contextlib.asynccontextmanager
async def shell(folder):
    """Yield 80 by 24 characters with `sh` in them."""
    tmux = Tmux(folder)
    tmux("new-session", "-d", "-x", 80, "-y", 24, "PS1=prompt: sh", ";", "set", "status", "off")
    try:
        await tmux.until("prompt:")
        yield tmux
    finally:
        tmux("kill-server")
