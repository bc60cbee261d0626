"""Giving a command its host: a fleet, a remote server, the home's own server, or this process."""

import argparse
import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, cast

import trio

import qsbx

from . import on_demand
from .progress import follow
from .texts import read_token

if TYPE_CHECKING:
    from qsbx.fleet import Fleet


@contextlib.asynccontextmanager
async def open_host(
    args: argparse.Namespace, *, server: bool = False, progress: bool = True
) -> AsyncIterator[qsbx.Host]:
    """Open the server or fleet that `--host` names, or else the home.

    Args:
        server: Reach the home through its server, which is started if need be. A command that
            makes or uses a persistent sandbox needs this, or the sandbox sleeps when it ends.
        progress: Show the host's builds and boots on stderr.
    """
    if fleet_address(args.host) is not None:
        from .fleet_host import FleetAsHost

        async with open_fleet(args) as fleet:
            yield cast(qsbx.Host, FleetAsHost(fleet))
        return
    if args.host:
        token = read_token(args.token_file, "QSBX_TOKEN")
        opening = qsbx.connect(args.host, token, ca_certs=args.ca_certs and Path(args.ca_certs))
    elif server or os.environ.get("QSBX_STORE"):  # So that no command waits for the store.
        opening = on_demand.connect(args.home, args.proxy)
    else:
        opening = qsbx.open_host(args.home, proxy=args.proxy)
    async with opening as host, trio.open_nursery() as nursery:
        if progress:
            await nursery.start(follow, host)
        yield host
        nursery.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def open_named(args: argparse.Namespace, name: str) -> AsyncIterator[qsbx.Sandbox]:
    """Yield an existing sandbox, which is not destroyed on exit."""
    async with open_host(args, server=True, progress=False) as host:
        yield await host.get(name)


def fleet_address(url: str | None) -> str | None:
    """Return the HOST:PORT of a fleet:// URL, or None for any other."""
    scheme, _, rest = (url or "").strip().partition("://")
    return rest.removesuffix("/") if scheme.lower() == "fleet" else None


def open_fleet(args: argparse.Namespace) -> contextlib.AbstractAsyncContextManager["Fleet"]:
    from qsbx import fleet

    if (address := fleet_address(args.host)) is None:
        raise qsbx.InvalidOption("no fleet is named", hint="give --host fleet://HOST:PORT")
    keep_signals_from_ray()
    return fleet.open_fleet(address)


def keep_signals_from_ray() -> None:
    """Ray would treat SIGTERM as a crash, and print a stack."""
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
