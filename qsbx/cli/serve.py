"""`qsbx serve`: a long-lived host, for local and remote clients."""

import argparse
import contextlib
import json
import logging
import os
import socket
from typing import Any

import trio

import qsbx

from . import on_demand
from .output import note
from .parsing import Commands, add_command
from .server_settings import home_path

_SETTINGS = (
    *("listen", "http", "insecure_http"),
    *("tls_cert", "tls_key", "gateway", "gateway_domain", "public_ports", "grace"),
    *("max_running", "max_memory", "syslog", "bridges"),
    *("confinement", "cgroup", "disk_bandwidth", "disk_iops", "store", "store_interval"),
)


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "serve",
        _serve,
        "Run a server for the home, in place of any that a command started. It always listens on "
        "the home's Unix socket. When it is stopped, its persistent sandboxes go to sleep.",
        [
            "serve --listen ws://127.0.0.1:7070 --max-running 8",
            "serve --listen wss://0.0.0.0:7463 --tls-cert cert.pem --tls-key key.pem",
            "serve --http http://127.0.0.1:7080",
            "serve --pool 4 --pool 2,memory=2G,persistent=true",
            "serve --stop",
        ],
    )
    add = parser.add_argument
    add("--listen", action="append", metavar="URL", help="unix://, ws:// or wss://; repeatable")
    add("--http", metavar="URL", help="the http:// or https:// address of the HTTP API")
    text = "allow plain HTTP off loopback, as behind a proxy that ends TLS"
    add("--insecure-http", action="store_true", default=None, help=text)
    add("--tls-cert", metavar="FILE", help="the certificate chain for wss:// and https://")
    add("--tls-key", metavar="FILE", help="its private key")
    add("--gateway", metavar="URL", help="the http:// or https:// address for `qsbx expose`")
    add("--gateway-domain", metavar="DOMAIN", help="whose every subdomain leads to the gateway")
    text = "let sandboxes of E2B's API serve their ports with no token"
    add("--public-ports", action="store_true", default=None, help=text)
    add("--grace", metavar="TIME", help="how long a lost client's sandboxes last; default: 60s")
    add("--max-running", type=int, metavar="N", help="the most VMs at once; callers queue")
    add("--max-memory", metavar="SIZE", help="the most guest memory in all")
    text = "keep N spare VMs for the creates that agree with these options; repeatable"
    add("--pool", action="append", default=[], metavar="N[,OPTION=VALUE...]", help=text)
    add("--syslog", metavar="WHERE", help="copy the audit log there (default: $QSBX_SYSLOG)")
    add("--bridge", dest="bridges", action="append", metavar="NAME", help="let sandboxes join it")
    text = "of QEMU: auto, strict or off (default: $QSBX_CONFINEMENT, else auto)"
    add("--confinement", metavar="MODE", help=text)
    add("--cgroup", metavar="PATH", help="a delegated cgroup for the VMs (default: $QSBX_CGROUP)")
    add("--disk-bandwidth", metavar="SIZE", help="for each sandbox, in a second; default: 1G")
    add("--disk-iops", type=int, metavar="N", help="for each sandbox; default: 50000")
    add("--store", metavar="URL", help="s3://BUCKET/PREFIX to replicate to (default: $QSBX_STORE)")
    add("--store-interval", metavar="TIME", help="how often running ones are stored; default: 5m")
    add("--stop", action="store_true", help="only stop the server that a command started")
    add("--on-demand", action="store_true", help=argparse.SUPPRESS)
    parser.set_defaults(runs_until_stopped=True, is_local=True)


async def _serve(args: argparse.Namespace) -> int:
    home = home_path(args.home)
    settings = {name: value for name in _SETTINGS if (value := getattr(args, name)) is not None}
    pools = [_parse_pool(text) for text in args.pool]
    if args.stop:
        if settings or pools:
            raise qsbx.InvalidOption("--stop takes no other flag")
        if not await on_demand.stop(home):
            note("no server that a command started is running")
        return 0
    logging.basicConfig(format="qsbx: %(levelname)s: %(message)s")
    async with contextlib.AsyncExitStack() as stack:
        while True:
            try:
                opening = qsbx.open_server(home, proxy=args.proxy, **settings)
                server = await stack.enter_async_context(opening)
                break
            except qsbx.AlreadyExists:
                if args.on_demand:
                    return on_demand.ALREADY_SERVED
                if not await on_demand.stop(home):
                    raise
                note("stopped the server that a command had started")
        for count, options in pools:
            await stack.enter_async_context(server.host.pool(count, **options))
        if args.on_demand:
            on_demand.detach(home, args.proxy)
            await on_demand.wait_until_unneeded(server, home)
        else:
            urls = filter(None, [*server.urls, server.http_url])
            print(*(f"listening on {url}" for url in urls), sep="\n", flush=True)
            _tell_systemd("READY=1")
            stack.callback(_tell_systemd, "STOPPING=1")
            await trio.sleep_forever()
    return 0


def _parse_pool(text: str) -> tuple[int, dict[str, Any]]:
    count, *pairs = (part.strip() for part in text.split(","))
    known = qsbx.PoolOptions.__annotations__
    hint = f"give N,OPTION=VALUE,... with any of {', '.join(known)}"
    if not (count.isascii() and count.isdecimal() and len(count) < 9):
        raise qsbx.InvalidOption(f"--pool {text!r} does not start with a number", hint=hint)
    options: dict[str, Any] = {}
    for pair in pairs:
        name, _, value = pair.partition("=")
        if (name := name.strip().lower().replace("-", "_")) not in known or not value:
            raise qsbx.InvalidOption(f"--pool does not take {pair!r}", hint=hint)
        options[name] = value.strip()
        if known[name] in (int, bool):
            with contextlib.suppress(ValueError):  # The check below says what is wrong.
                options[name] = json.loads(value.lower())
    qsbx.check_options(**options)
    return int(count), options


def _tell_systemd(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto(state.encode(), "\0" + address[1:] if address[0] == "@" else address)
