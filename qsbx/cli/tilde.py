"""Reading `~` in a guest's path as its shell would. The library's own calls take it literally."""

from typing import TYPE_CHECKING, Any

import qsbx

if TYPE_CHECKING:
    import qsbx.aio

_PRINT_HOME = ["/bin/sh", "-c", 'printf %s "$HOME"']
_TIMEOUT_SECONDS = 60
# These decide the home folder, or let the probing sandbox share the real one's template.
_COPIED = ("image", "checkpoint", "user", "env", "cpus", "memory", "disk", "accel", "cpu_model")


def starts_at_home(path: object) -> bool:
    """Whether it is `~` or starts with `~/`. Any other name with a tilde is an ordinary one."""
    return isinstance(path, str) and path.partition("/")[0] == "~"


async def expand(
    sb: "qsbx.Sandbox | qsbx.aio.Sandbox",
    path: str,
    *,
    user: str | None = None,
    env: dict[str, str] | None = None,
) -> str:
    """Put the $HOME of a command that has this `user` and `env` in place of a leading `~`."""
    if not starts_at_home(path):
        return path
    found = await sb.run(
        _PRINT_HOME, cwd="/", user=user, env=env, timeout=_TIMEOUT_SECONDS, max_output="8K"
    )
    if not (found.ok and found.stdout.startswith("/")):
        why = f"$HOME is {found.stdout!r}" if found.ok else f"its /bin/sh {found.describe()}"
        raise qsbx.InvalidOption(
            f"cannot tell what ~ is in this sandbox: {why}", hint="give an absolute path"
        )
    return found.stdout.rstrip("/") + path[1:] or "/"


async def for_create(host: "qsbx.Host", options: dict[str, Any]) -> dict[str, Any]:
    """Expand the `workdir` of a sandbox that is yet to be made, by probing a temporary one."""
    if not starts_at_home(options.get("workdir")):
        return options
    async with await host.create(**{n: options[n] for n in _COPIED if n in options}) as sb:
        return {**options, "workdir": await expand(sb, options["workdir"])}
