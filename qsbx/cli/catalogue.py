"""Every command's name, module and summary, so that listing them imports none of them.

A module has `register(commands)`, which adds its parsers and sets `command` on each to an async
function of the parsed arguments. Other packages name theirs in the `qsbx.commands` entry points.
"""

import functools
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_GROUPS: dict[str, list[tuple[str, str | None, str]]] = {
    "sandboxes": [
        ("run", "run", "run a command in a new sandbox, and destroy it"),
        ("create", "create", "make a sandbox that stays until it is removed"),
        ("ls", "ls", "list the sandboxes"),
        ("inspect", "ls", "describe sandboxes in JSON"),
        ("top", "top", "watch and control the sandboxes, live"),
        ("console", "console", "do the same in a browser"),
        ("update", "create", "change a sandbox's settings"),
        ("rm", "states", "destroy sandboxes"),
    ],
    "inside a sandbox": [
        ("exec", "exec", "run a command"),
        ("shell", "exec", "open a shell"),
        ("cp", "cp", "copy files in or out"),
        ("sync", "sync", "keep a folder in step with a local one"),
        ("jobs", "jobs", "list the background commands"),
        ("logs", "jobs", "show a background command's output, or the console"),
        ("kill", "jobs", "end or signal a background command"),
        ("wait", "services", "wait for one of its ports, or until it is healthy"),
        ("health", "services", "run its image's HEALTHCHECK"),
        ("forward", "ports", "reach its ports from this machine"),
        ("expose", "ports", "give one of its ports an authenticated URL"),
        ("ssh", "ssh", "connect with ssh"),
        ("ssh-config", "ssh", "make `ssh agent@NAME.qsbx` work"),
    ],
    "states": [
        ("pause", "states", "stop the CPUs, and keep the process"),
        ("sleep", "states", "save everything, and end the process"),
        ("wake", "states", "run now, rather than at the next use"),
        ("stop", "states", "end every command, and keep only the disks"),
        ("start", "states", "boot from the disk"),
        ("reboot", "states", "stop, then start"),
    ],
    "copies": [
        ("checkpoint", "checkpoints", "take, list, remove, export and import checkpoints"),
        ("restore", "checkpoints", "roll a sandbox back to a checkpoint"),
        ("fork", "create", "copy a sandbox, with its running processes"),
        ("export", "archives", "write a sandbox to one file"),
        ("import", "archives", "make a sandbox from such a file"),
        ("persist", "store", "put a sandbox's present state in the replicated store"),
        ("recover", "store", "take a sandbox from that store, when its host is gone"),
    ],
    "the host": [
        ("image", "images", "manage images"),
        ("volume", "volumes", "manage named volumes"),
        ("store", "store", "list what the replicated store holds"),
        ("serve", "serve", "run a server"),
        ("migrate", "migrate", "move a sandbox to another server, as it runs"),
        ("drain", "migrate", "move every sandbox away, and take no new one"),
        ("mcp", ".integrations._mcp.cli", "give an MCP client a sandbox, over stdin and stdout"),
        ("fleet", "fleet", "join, list and drain the nodes of a fleet on Ray"),
        ("tofu", "tofu", "install the OpenTofu provider"),
        ("token", "tokens", "manage a server's tokens"),
        ("audit", "audit", "show, follow or verify the audit log"),
        ("doctor", "doctor", "check QEMU, KVM, the builder's tools and disk space"),
        ("df", "df", "show what takes the disk"),
        ("gc", "gc", "remove what nothing refers to"),
        ("bench", None, "measure latency and throughput"),
        ("completion", "completion", "print the script that completes qsbx in a shell"),
    ],
}
_UNLISTED = {
    **dict.fromkeys(("ps", "list"), "ls"),
    **dict.fromkeys(("destroy", "restart", "unpause"), "states"),
    "ssh-proxy": "ssh",
}
_MODULES = {name: module for rows in _GROUPS.values() for name, module, _ in rows} | _UNLISTED


@functools.cache
def _entry_points() -> dict[str, "EntryPoint"]:
    from importlib import metadata

    return {entry.name: entry for entry in metadata.entry_points(group="qsbx.commands")}


def load(name: str) -> Any:
    """Import a command, and return its `register`, or None if there is no such command."""
    if module := _MODULES.get(name):
        return importlib.import_module(f".{module}", __package__).register
    return _entry_points()[name].load() if name in _entry_points() else None


def _groups() -> dict[str, dict[str, str]]:
    groups = {title: {name: text for name, _, text in rows} for title, rows in _GROUPS.items()}
    added = {n: f"from {e.module}" for n, e in _entry_points().items() if n not in _MODULES}
    return {**groups, "other packages": added} if added else groups


def summaries() -> dict[str, str]:
    return {name: text for group in _groups().values() for name, text in group.items()}


def describe() -> str:
    return "\n".join(
        f"{title}:\n" + "".join(f"  {name:<12}{text}\n" for name, text in group.items())
        for title, group in _groups().items()
    )
