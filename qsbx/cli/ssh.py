"""`qsbx ssh-config`, and the `qsbx ssh-proxy` that it has ssh run."""

import argparse
import contextlib
import os
from pathlib import Path

import trio

import qsbx

from . import attached, on_demand, ssh_files, sshd, stdio
from .hosts import open_named
from .output import note
from .parsing import Commands, add_command
from .server_settings import home_path

_HANG_UP_SECONDS = 5


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "ssh-config",
        _configure,
        "Make ssh, scp, sftp and rsync reach each sandbox of this home, or of --host, as "
        "NAME.qsbx. This writes a key and settings to ~/.ssh/qsbx, and one line to ~/.ssh/config.",
        ["ssh-config && ssh agent@web.qsbx", "ssh-config --print > config    # for ssh -F"],
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--print", action="store_true", help="print the settings, and leave ~/.ssh/config alone")
    add("--remove", action="store_true", help="take the line out of ~/.ssh/config")

    parser = add_command(
        commands,
        "ssh-proxy",
        _proxy,
        "Carry one SSH connection to a sandbox, as ssh's ProxyCommand.",
        ["ssh-proxy --keys ~/.ssh/qsbx web.qsbx"],
    )
    parser.add_argument("--keys", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("target", metavar="NAME.qsbx")


def _host_flags(args: argparse.Namespace) -> list[str]:
    """Return the global flags that lead to this same host from any folder and environment."""
    if not args.host:
        return ["--home", str(home_path(args.home))]
    flags = ["--host", args.host]
    for flag, file in (("--token-file", args.token_file), ("--ca-certs", args.ca_certs)):
        if file:
            os.stat(file)
            flags += [flag, os.path.abspath(file)]
    return flags


async def _configure(args: argparse.Namespace) -> None:
    dot_ssh = Path.home().absolute() / ".ssh"
    folder, config = dot_ssh / "qsbx", dot_ssh / "config"
    if args.remove:
        ssh_files.include(config, folder / "config", wanted=False)
        return
    command = [*on_demand.QSBX, *_host_flags(args), "ssh-proxy", "--keys", str(folder)]
    settings = ssh_files.settings(folder, command)
    for each in (dot_ssh, folder):
        each.mkdir(0o700, exist_ok=True)
    await ssh_files.ensure_key(folder)
    if args.print:
        print(settings, end="")
    else:
        ssh_files.replace(folder / "config", os.fsencode(settings))
        ssh_files.include(config, folder / "config", wanted=True)
        note(f"{config} now leads NAME.qsbx to the sandboxes of {_host_flags(args)[1]}")
    if args.host and not args.token_file and not args.host.startswith("unix:"):
        note("ssh will need QSBX_TOKEN in its environment, unless you give --token-file here")


async def _proxy(args: argparse.Namespace) -> None:
    if not args.target.lower().endswith(ssh_files.SUFFIX):
        raise qsbx.InvalidOption(f"{args.target!r} does not end in {ssh_files.SUFFIX}")
    own_key = ssh_files.own_key(args.keys)
    async with open_named(args, args.target[: -len(ssh_files.SUFFIX)]) as sb:
        info = await sb.info()
        server = await sshd.start(sb, (own_key, *info.ssh_keys))
        try:
            # ssh reads its known hosts after the server's first bytes, so the pin is in time.
            host_key, first = await sshd.read_host_key(sb, server)
            ssh_files.pin(args.keys, args.target, host_key)
            if not (first := first or await server.stdout.receive_some()):
                message = f"sshd did not start in {sb.name}"
                raise qsbx.Error(message, stderr=await sshd.read_stderr(server))
            await stdio.write(1, first)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(attached.feed, server)
                nursery.start_soon(_explain_unknown_user, server, info)
                while data := await server.stdout.receive_some():
                    await stdio.write(1, data)
                nursery.cancel_scope.cancel()
        finally:
            # Not a kill, which would also end what the session left running under nohup.
            with trio.move_on_after(_HANG_UP_SECONDS, shield=True), contextlib.suppress(qsbx.Error):
                await server.stdout.aclose()
                await server.stdin.aclose()


async def _explain_unknown_user(server: qsbx.Process, info: qsbx.SandboxInfo) -> None:
    """ssh itself would only say that the key was refused."""
    if b"Invalid user " in (await server.read(stream="stderr", wait=True)).data:
        user = info.user.partition(":")[0]
        note(f"{info.name} has no such user; its own is {user}@{info.name}{ssh_files.SUFFIX}")
