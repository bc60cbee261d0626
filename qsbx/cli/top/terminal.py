"""The terminal: taking it over, reading keys, drawing, and giving it back."""

import contextlib
import os
import select
import signal
import sys
import termios
from collections.abc import Iterator
from typing import Any

import trio
from rich.console import Console
from rich.text import Text

from .. import stdio
from .keys import Decoder, Key

# Alternate screen, no cursor, bracketed paste, and no wrapping: a character that the terminal
# finds wider than rich does must not push the screen up.
_ENTER = "\x1b[?1049h\x1b[?25l\x1b[?2004h\x1b[?7l"
_ENTER += "\x1b[r\x1b[?1000l\x1b[?1002l\x1b[?1003l"  # A shell may leave margins or the mouse on.
# Cleared first: after a resize, tmux spills the alternate screen into the main one.
_LEAVE = "\x1b[0m\x1b[H\x1b[2J\x1b[?7h\x1b[?2004l\x1b[?25h\x1b[?1049l"
_ESCAPE_SECONDS = 0.05
_ASCII = str.maketrans("▁▂▃▄▅▆▇█▸─│…↑↓←→", "_.,-=+*#>-|~^v<>")


def is_usable() -> bool:
    return os.isatty(0) and os.isatty(1) and os.environ.get("TERM") not in ("dumb", "unknown")


class Terminal:
    def __init__(self) -> None:
        self._console = Console(force_terminal=True, soft_wrap=True)
        self._decoder = Decoder()
        self._drawn: list[Text] = []
        self._modes: list[Any] | None = None

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        try:
            self._take()
            yield
        finally:
            self._release()

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Put the terminal as it was found for the block, in which `draw` does nothing."""
        self._release()
        yield
        self._take()

    def suspend(self) -> None:
        with self.released():
            os.kill(0, signal.SIGTSTP)

    def invalidate(self) -> None:
        """Have the next `draw` write every line."""
        self._drawn = []

    def draw(self, lines: list[Text]) -> None:
        """Write the lines that differ from those on the screen."""
        if self._modes is None:
            return
        parts = []
        for number, line in enumerate(lines):
            old = self._drawn[number] if number < len(self._drawn) else None
            if old is None or (old, old.style) != (line, line.style):
                with self._console.capture() as captured:
                    self._console.print(line, end="")
                parts.append(f"\x1b[{number + 1}H\x1b[2K{captured.get()}")
        self._drawn = lines
        self._write("".join(parts))

    async def keys(self) -> list[Key]:
        """Wait for input. A terminal that has gone reads as Ctrl-C."""
        with trio.move_on_after(_ESCAPE_SECONDS if self._decoder.undecided else float("inf")):
            await trio.lowlevel.wait_readable(0)
        if not select.select([0], [], [], 0)[0]:
            return self._decoder.flush()
        with contextlib.suppress(OSError):
            if data := os.read(0, 4096):
                return self._decoder.feed(data)
        return ["ctrl-c"]

    def _take(self) -> None:
        with contextlib.suppress(termios.error):
            self._modes, modes = termios.tcgetattr(0), termios.tcgetattr(0)
            modes[0] &= ~(termios.IXON | termios.ICRNL)
            modes[3] &= ~(termios.ECHO | termios.ICANON | termios.ISIG | termios.IEXTEN)
            modes[6][termios.VMIN], modes[6][termios.VTIME] = 1, 0
            # What was typed ahead was not meant for this screen, where letters act.
            termios.tcsetattr(0, termios.TCSAFLUSH, modes)
        self._decoder = Decoder()
        self.invalidate()
        self._write(_ENTER)

    def _release(self) -> None:
        modes, self._modes = self._modes, None
        if modes is not None:
            self._write(_LEAVE)
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, modes)

    def _write(self, text: str) -> None:
        encoding = sys.stdout.encoding
        if not encoding.lower().startswith("utf"):
            text = text.translate(_ASCII)
        with contextlib.suppress(OSError):  # The terminal has gone, which `keys` reports.
            stdio.write_all(1, text.encode(encoding, errors="replace"))
