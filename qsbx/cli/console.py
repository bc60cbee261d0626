"""`qsbx console`: signing in to the web console."""

import argparse
import html
import os
import sys
import tempfile
import time
import urllib.parse
import webbrowser
from pathlib import Path

import trio

import qsbx

from .hosts import open_host
from .output import note, one_line
from .parsing import Commands, add_command

_EVERY_ADDRESS = ("0.0.0.0", "::")
_READ_SECONDS = 8  # For a browser to start.


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "console",
        _open,
        "Open the web console, starting the home's server if need be. The link signs in once.",
        ["console", "console --no-open"],
    )
    parser.add_argument("--no-open", action="store_true", help="only print the link")


async def _open(args: argparse.Namespace) -> None:
    async with open_host(args, server=True, progress=False) as host:
        link = _reachable(await host.console_link(), args.host)
    print(one_line(link), flush=True)
    has_screen = (
        os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} or sys.platform != "linux"
    )
    if args.no_open or not (has_screen and await trio.to_thread.run_sync(_browse, link)):
        note("open that link in a browser; it works once")


def _reachable(link: str, server: str | None) -> str:
    """Put a name that leads to the server in place of an address that stands for all of its own."""
    parts = urllib.parse.urlsplit(link)
    if parts.scheme not in ("http", "https"):
        raise qsbx.ProtocolError("the server's link is not a web address")
    if parts.hostname not in _EVERY_ADDRESS:
        return link
    name = urllib.parse.urlsplit(server or "").hostname or "localhost"
    host = f"[{name}]" if ":" in name else name
    return parts._replace(netloc=f"{host}:{parts.port}" if parts.port else host).geturl()


def _browse(link: str) -> bool:
    """Go by way of a private file, since every user can read a browser's arguments.

    It is in the user's own folder, which is all that a confined browser may read.
    """
    page = f'<meta http-equiv="refresh" content="0;url={html.escape(link)}">'
    with tempfile.NamedTemporaryFile("w", prefix="qsbx-", suffix=".html", dir=Path.home()) as file:
        print(page, file=file, flush=True)
        if is_open := webbrowser.open(Path(file.name).as_uri()):
            time.sleep(_READ_SECONDS)
    return is_open
