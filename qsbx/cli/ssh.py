"""`qsbx ssh` and `qsbx ssh-config`, and the `qsbx ssh-proxy` that they have ssh run."""

import argparse
import contextlib
import os
import re
import shutil
import zlib
from pathlib import Path

import trio

import qsbx

from . import attached, on_demand, ssh_files, sshd, stdio
from .hosts import open_named
from .output import note
from .parsing import Commands, add_command, add_sandbox
from .server_settings import home_path

_HANG_UP_SECONDS = 5


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "ssh",
        _connect,
        "Connect to a sandbox with ssh, as its own user. Nothing needs setting up, and "
        "~/.ssh/config is neither read nor changed. What follows the sandbox's name is ssh's.",
        ["ssh web", "ssh root@web uptime", "ssh web -L 8080:localhost:80"],
        usage="qsbx ssh [USER@]SANDBOX [OPTION ...] [COMMAND ...]",
    )
    add_sandbox(parser)
    parser.add_argument("rest", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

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


def _own_folder() -> Path:
    return Path.home().absolute() / ".ssh" / "qsbx"


async def _settings(args: argparse.Namespace, folder: Path) -> str:
    """Return ssh's settings, having made the key that they name."""
    command = [*on_demand.QSBX, *_host_flags(args), "ssh-proxy", "--keys", str(folder)]
    settings = ssh_files.settings(folder, command)
    for each in (folder.parent, folder):
        each.mkdir(0o700, exist_ok=True)
    await ssh_files.ensure_key(folder)
    return settings


async def _connect(args: argparse.Namespace) -> None:
    user, _, name = args.sandbox.rpartition("@")
    async with open_named(args, name) as sb:
        user = user or (await sb.info()).user.partition(":")[0]
        if user.isdecimal():  # ssh goes by name.
            found = await sb.run(["id", "-un", user], cwd="/", max_output="1K")
            if not found.ok:
                hint = f"use `qsbx shell {name}`, or root@{name}"
                raise qsbx.InvalidOption(f"the user {user} has no name, which ssh needs", hint=hint)
            user = found.stdout.strip()
    if not re.fullmatch(r"\w[\w.@-]*\$?", user):
        raise qsbx.InvalidOption(f"ssh cannot log in as {user!r}")
    if (program := shutil.which("ssh")) is None:
        raise qsbx.NotFound("ssh is not on the PATH", hint="sudo apt-get install openssh-client")
    settings = os.fsencode(await _settings(args, folder := _own_folder()))
    ssh_files.replace(config := folder / f"config-{zlib.crc32(settings):08x}", settings)
    # The terminal, its signals and the exit status are then ssh's alone.
    os.execv(program, ["ssh", "-F", str(config), "-l", user, sb.id + ssh_files.SUFFIX, *args.rest])


async def _configure(args: argparse.Namespace) -> None:
    config = (folder := _own_folder()).parent / "config"
    if args.remove:
        ssh_files.include(config, folder / "config", wanted=False)
        return
    settings = await _settings(args, folder)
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
