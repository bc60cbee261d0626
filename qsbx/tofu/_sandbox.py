"""The resource `qsbx_sandbox`."""

import contextlib
import functools
import math
import posixpath
import time
from typing import Any, ClassVar

from tf.types import Unknown

import qsbx

from ._resource import TEXT_MAP, TEXTS, Resource, Values, attribute, is_known, size_text

_SHAPE = ("name", "image", "cpus", "memory", "disk")
_EMPTY: Values = {"allow": [], "ssh_keys": [], "labels": {}, "volumes": {}}
_IN_PLACE = ("allow", "ssh_keys", "labels", "idle", "ttl")
_DEFAULT_IDLE = "5m"
_NEVER = "never"


def _option(name: str, value: Any) -> Any:
    """Return an argument as `Host.create` takes it."""
    value = _EMPTY.get(name) if value is None else value
    if name in ("idle", "ttl") and value is not None and value.strip().lower() == _NEVER:
        return None
    if name == "volumes":
        return {path: _mount(text or "") for path, text in value.items()}
    return value


def _mount(text: str) -> qsbx.Mount:
    read_only = text.lower().endswith(":ro")
    return qsbx.Mount(text[:-3] if read_only else text, read_only=read_only)


def _normalise(name: str, value: Any) -> object:
    if name == "idle" and value is None:
        return None
    options: Values = {name: _option(name, value)}
    held = qsbx.check_options(**options)[name]
    if name == "volumes":
        return {posixpath.normpath(path): mount for path, mount in held.items()}
    return set(held) if name in ("allow", "ssh_keys") else held


def _argument(name: str, description: str, wire: object = "string", **flags: bool) -> Any:
    return attribute(
        name,
        description,
        wire,
        functools.partial(_normalise, name),
        optional=True,
        computed=name in _SHAPE,
        requires_replace=name not in _IN_PLACE,
        **flags,
    )


def _idle(state: Values) -> str:
    return str(state["idle"] or (_NEVER if state["bridge"] else _DEFAULT_IDLE))


def _observed(info: qsbx.SandboxInfo) -> Values:
    volumes = {m.path: m.volume + ":ro" * m.read_only for m in info.volumes if m.volume}
    return {
        "name": info.name,
        "image": info.image,
        "cpus": info.cpus,
        "memory": size_text(info.memory),
        "disk": size_text(info.disk),
        "allow": list(info.allow) or None,
        "ssh_keys": list(info.ssh_keys) or None,
        "labels": info.labels or None,
        "volumes": volumes or None,
        "private_network": info.private_network,
        "bridge": info.bridge and info.bridge.name,
    }


def _merged(state: Values, info: qsbx.SandboxInfo) -> Values:
    """Update the state from the host, keeping the user's spelling of values that are equal."""
    merged = {**state, "id": info.id, "expires_at": _timestamp(info.expires_at)}
    for name, value in _observed(info).items():
        if name == "image" and state[name] and is_known(state[name]):
            continue  # It may be a short name or a digest, and a difference would replace it.
        if not is_known(state[name]) or _normalise(name, state[name]) != _normalise(name, value):
            merged[name] = value
    if _normalise("idle", _idle(state)) != (info.idle or math.inf):
        merged["idle"] = _NEVER if info.idle is None else f"{info.idle:f}".rstrip("0").rstrip(".")
    if info.expires_at is None:
        merged["ttl"] = state["ttl"] if _option("ttl", state["ttl"]) is None else None
    elif _option("ttl", state["ttl"]) is None:
        merged["ttl"] = f"{max(1, round(info.expires_at - time.time()))}s"
    return merged


def _timestamp(when: float | None) -> str | None:
    return None if when is None else time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(when))


class Sandbox(Resource):
    """A persistent sandbox."""

    NAME = "sandbox"
    ATTRIBUTES: ClassVar[list[Any]] = [
        attribute("id", "Its id.", computed=True),
        attribute("expires_at", "When its TTL ends, in RFC 3339 form.", computed=True),
        _argument("name", "Unique on the host, and the guest's hostname."),
        _argument("image", "The name of an image."),
        _argument("cpus", "How many CPUs it has.", "number"),
        _argument("memory", "A size, such as 2G."),
        _argument("disk", "The size of the root disk."),
        _argument("user_data", "For cloud-init.", sensitive=True),
        _argument("volumes", "For each path, a volume's id, with :ro for read-only.", TEXT_MAP),
        _argument("private_network", "The private network to join."),
        _argument("bridge", "The host's bridge to join, with an address from DHCP."),
        _argument("allow", "The rules for what it may connect to.", TEXTS),
        _argument("ssh_keys", "The public keys that may log in.", TEXTS),
        _argument("labels", "Text to list it by.", TEXT_MAP),
        _argument("idle", "How long it may be unused before it sleeps, or never."),
        _argument("ttl", "How long it lasts, from the apply that sets this."),
    ]

    def check(self, name: str, value: Any) -> None:
        if name not in ("id", "expires_at"):
            _normalise(name, value)

    def plan(self, context: Any, state: Values, planned: Values) -> Values:
        return {**planned, "expires_at": Unknown} if "ttl" in context.changed_fields else planned

    async def make(self, host: qsbx.Host, planned: Values) -> Values:
        given = {k: _option(k, v) for k, v in planned.items() if v is not None and is_known(v)}
        options = {name: value for name, value in given.items() if value not in ([], {})}
        sb = await host.create(persistent=True, **options)
        return _merged(planned, await sb.info())

    async def refresh(self, host: qsbx.Host, state: Values) -> Values | None:
        try:
            return _merged(state, await (await host.get(state["id"])).info())
        except (qsbx.NotFound, qsbx.SandboxGone):
            return None

    async def change(self, host: qsbx.Host, state: Values, planned: Values) -> Values:
        before, after = ({**each, "idle": _idle(each)} for each in (state, planned))
        changed = [k for k in _IN_PLACE if _normalise(k, before[k]) != _normalise(k, after[k])]
        sb = await host.get(state["id"])
        if changed:
            await sb.update(**{name: _option(name, after[name]) for name in changed})
        if is_known(planned["expires_at"]):
            return planned
        return {**planned, "expires_at": _timestamp((await sb.info()).expires_at)}

    async def remove(self, host: qsbx.Host, state: Values) -> None:
        with contextlib.suppress(qsbx.NotFound):
            await (await host.get(state["id"])).destroy()

    async def adopt(self, host: qsbx.Host, key: str) -> Values:
        info = await (await host.get(key)).info()
        if not info.persistent:
            raise qsbx.InvalidOption(
                f"the sandbox {info.name} is not persistent, so it ends with its maker",
                hint=f"import a copy from `qsbx fork {info.name}`",
            )
        return _merged(self.blank() | _observed(info), info)
