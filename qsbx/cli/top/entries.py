"""Audit entries as short lines."""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from rich.text import Text

import qsbx

from . import formats

_PLAIN = re.compile(r"[\w./:@*+-]+")
_HIDDEN = {"id", "sandbox", "at", "allowed"}  # Of no use to someone who is watching one sandbox.


@functools.lru_cache(maxsize=2048)
def _data(entry: qsbx.AuditEntry) -> Mapping[str, Any]:
    return entry.data


def _value(value: object) -> str:
    """Quote a value unless it is plain, so that it cannot pass for another field."""
    if isinstance(value, str) and _PLAIN.fullmatch(value):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _pairs(data: Mapping[str, Any], *shown: str) -> str:
    return " ".join(
        f"{key}={_value(value)}"
        for key, value in data.items()
        if key not in _HIDDEN and key not in shown and value not in ("", "()", "{}", None, [], {})
    )


def _target(data: Mapping[str, Any]) -> str:
    if "host" in data:
        scheme = "udp://" * (data.get("protocol") == "udp")
        return scheme + formats.address(data["host"], data.get("port"))
    return str(data.get("name"))


def _summary(entry: qsbx.AuditEntry) -> tuple[str, str, str]:
    """Return a word for what happened, its style, and the rest."""
    data = _data(entry)
    match entry.type, data:
        case "StateChanged", {"state": state}:
            return str(state), "bright_blue", str(data.get("reason") or "")
        case "Requested", {"operation": operation, "details": dict(details)}:
            rest = f"{_pairs(details)} {_pairs(data, 'operation', 'details')}"
            return str(operation), "cyan", rest.lstrip()
        case "PolicyChanged", _:
            return "policy", "cyan", _pairs(data)
        case "RequestFailed", {"operation": operation, "error": error}:
            return "failed", "red", f"{operation}: {error}"
        case "CommandEnded", {"exit": {"exit_code": code} as ending, "command": command}:
            word = "timed out" if ending.get("timed_out") else f"exit {code}"
            return word, "green" if word == "exit 0" else "yellow", _value(command)
        case "ConnectionClosed", {"sent": int(sent), "received": int(received)}:
            traffic = f"sent {formats.size(sent)}, received {formats.size(received)}"
            return "closed", "", f"{_target(data)}  {traffic}  {data.get('reason', '')}"
        case (("Lookup" | "ConnectionOpened" | "ConnectionFailed" | "ConnectionDenied"), _):
            word = entry.type.removeprefix("Connection").lower()
            style = "yellow" if word == "failed" else ""
            rest = f"{_target(data)}  {data.get('reason', '')}"
            return "denied" if entry.denied else word, style, rest
    return entry.type, "", _pairs(data)


@functools.lru_cache(maxsize=2048)
def describe(entry: qsbx.AuditEntry) -> Text:
    """Return the entry's line, which is shared: copy it before changing it."""
    word, style, rest = _summary(entry)
    return Text.assemble(
        (formats.clock(entry.at), "dim"),
        (f" {formats.line(word):<10} ", "bold red" if entry.denied else style),
        formats.line(rest.rstrip()),
    )


def denials(entries: Iterable[qsbx.AuditEntry]) -> list[Text]:
    """Return a line for each destination that was denied, newest first."""
    found: dict[str, tuple[int, qsbx.AuditEntry]] = {}
    for entry in entries:
        target = _target(_data(entry))
        found[target] = (found.pop(target, (0,))[0] + 1, entry)
    # A host's denied connection replaces its denied lookup.
    connected = {str(_data(e)["host"]) for _, e in found.values() if "host" in _data(e)}
    lines = []
    for target, (count, entry) in reversed(found.items()):
        if target in connected:
            continue
        data = _data(entry)
        reason, rule = str(data.get("reason", "")), str(data.get("rule", ""))
        lines.append(
            Text.assemble(
                (formats.clock(entry.at), "dim"),
                (f" {'denied' + f' x{count}' * (count > 1):<10} ", "bold red"),
                formats.line(f"{target}  {reason}"),
                ("" if reason.endswith(rule) else formats.line(f"; allow {rule}"), "dim"),
            )
        )
    return lines
