"""The program that OpenTofu starts. It finds its host as the commands do."""

import argparse
import signal
from contextlib import AbstractAsyncContextManager
from typing import Any

import qsbx
from qsbx.tofu._provider import serve

from .hosts import fleet_address, open_host
from .parsing import apply_environment


def _open(settings: dict[str, Any]) -> AbstractAsyncContextManager[qsbx.Host]:
    apply_environment(args := argparse.Namespace(proxy=None, **settings))
    if fleet_address(args.host) is not None:
        raise qsbx.InvalidOption("the provider cannot use a fleet", hint="give one server's URL")
    return open_host(args, server=True, progress=False)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, lambda *_: None)  # OpenTofu gets it too, and says when to stop.
    serve(_open)
