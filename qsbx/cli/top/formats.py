"""Formatting numbers and text for narrow columns. Guests supply many, so any value must work."""

import functools
import math
import time
from collections.abc import Sequence

import qsbx

NOTHING = "-"
_BARS = "▁▂▃▄▅▆▇█"
_MAX_LINE = 1000  # Characters. A longer line could not be read whole on a small screen.


@functools.lru_cache(maxsize=4096)
def line(text: str) -> str:
    """Return `text` as one line, with its control characters escaped."""
    shown = qsbx.printable(text[: _MAX_LINE + 1].replace("\n", r"\n")).expandtabs()
    return shown if len(shown) <= _MAX_LINE else shown[:_MAX_LINE] + "…"


def lines(text: str) -> list[str]:
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []


def size(count: float | None) -> str:
    """Return a number of bytes in four columns at most."""
    if count is not None and count >= 0:
        for unit in "BKMGTPE":
            if count < 999.5:
                return f"{count:.{int(count < 9.95 and unit != 'B')}f}{unit}"
            count /= 1024
    return NOTHING


def span(seconds: float | None) -> str:
    """Return a length of time in four columns at most, rounded down."""
    if seconds is not None and math.isfinite(seconds):
        if 7200 <= seconds < 36000:
            return f"{seconds // 360 / 10:.1f}h"
        for unit, length, most in (("s", 1, 120), ("m", 60, 120), ("h", 3600, 48)):
            if seconds < length * most:
                return f"{max(seconds, 0) // length:.0f}{unit}"
        return f"{seconds // 86400:.0f}d" if seconds < 86400_000 else ">2y"
    return NOTHING


def latency(seconds: float | None) -> str:
    if seconds is not None and 0 <= seconds < 9.95:
        return f"{seconds * 1000:.0f}ms" if seconds < 0.9995 else f"{seconds:.1f}s"
    return span(seconds)


def percent(share: float | None) -> str:
    return NOTHING if share is None else f"{share:.0%}"


def clock(at: float) -> str:
    try:
        return time.strftime("%H:%M:%S", time.localtime(at))
    except (OverflowError, ValueError, OSError):
        return NOTHING


def sparkline(shares: Sequence[float], width: int) -> str:
    """Draw the newest `width` of `shares`, each from 0 to 1, with the newest on the right."""
    newest = list(shares)[max(len(shares) - width, 0) :]
    return "".join(_BARS[round(share * (len(_BARS) - 1))] for share in newest).rjust(width)


def address(host: object, port: object) -> str:
    return f"[{host}]:{port}" if ":" in str(host) else f"{host}:{port}"


def error_text(error: qsbx.Error) -> str:
    return f"{error.message} ({error.hint})" if error.hint else error.message
