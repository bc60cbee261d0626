"""The tabs that show the selected sandbox."""

from collections.abc import Callable

import attrs
from rich.text import Text

import qsbx

from . import entries, formats
from .board import Detail, Row, Tab

_MAX_CONSOLE_LINES = 1000


@attrs.frozen
class Pane:
    """A tab's lines. With `tail` the last ones show by default. `empty` shows if there are none."""

    lines: list[Text]
    empty: str = ""
    heading: Text | None = None
    tail: bool = False


def pane(tab: Tab, row: Row, detail: Detail, now: float, room: int | None) -> Pane:
    """Return a tab, abridged to `room` lines where that keeps more of it in sight."""
    if tab is Tab.INFO:
        return _info(row, now)
    made = _commands(row, detail, now, room) if tab is Tab.COMMANDS else _PANES[tab](row, detail)
    if detail.problem:
        return attrs.evolve(made, heading=Text(formats.line(detail.problem), "yellow"), empty="")
    return made if detail.loaded else attrs.evolve(made, empty="…")


def _why_no_data(row: Row) -> str:
    name, state = row.info.name, row.info.state
    if state in ("asleep", "paused"):
        return f"{name} is {state}, and looking does not wake it. Press w to wake it."
    if state in ("stopped", "failed"):
        why = f": {row.info.reason}" if row.info.reason else ""
        return f"{name} has {state}{why}. Press w to boot it."
    return f"{name} is not answering." if state == "running" else f"{name} is being made."


def _processes(row: Row, detail: Detail) -> Pane:
    if detail.peek is None or row.info.state != "running":
        return Pane([], _why_no_data(row))
    cpu = detail.process_cpu
    lines = [
        Text.assemble(
            (f"{each.pid:>7} ", "dim"),
            f"{formats.line(each.user)[:10]:<10} {formats.percent(cpu.get(each.pid)):>5} ",
            f"{formats.size(each.memory):>5} {formats.span(each.cpu_seconds):>5}  ",
            formats.line(each.command),
        )
        for each in sorted(detail.peek.processes, key=lambda each: -round(cpu.get(each.pid, 0), 2))
    ]
    heading = Text(f"{'PID':>7} {'USER':<10} {'CPU':>5} {'MEM':>5} {'TIME':>5}  COMMAND", "bold")
    return Pane(lines, "No processes.", heading if lines else None)


def _commands(row: Row, detail: Detail, now: float, room: int | None) -> Pane:
    if detail.peek is None or row.info.state != "running":
        return Pane([], _why_no_data(row))
    commands, lines = detail.peek.commands, []
    outputs = [
        (_output(each.stdout, "│ ", ""), _output(each.stderr, "! ", "red")) for each in commands
    ]
    shares = _share([len(stream) for pair in outputs for stream in pair], room, len(commands))
    for each, pair in zip(commands, outputs, strict=True):
        about = f"{each.name + ', ' if each.name else ''}pid {each.pid}"
        lines.append(
            Text.assemble(
                (formats.line(f"{about}, {formats.span(now - each.started_at)} "), "cyan"),
                (f"$ {formats.line(each.command)}", "bold"),
            )
        )
        for stream in pair:
            lines += stream[len(stream) - shares.pop(0) :]
    return Pane(lines, "No command is running.")


def _output(data: bytes, mark: str, style: str) -> list[Text]:
    return [
        Text.assemble((f"  {mark}", style or "dim"), formats.line(each))
        for each in formats.lines(data.decode(errors="replace"))
    ]


def _share(wants: list[int], room: int | None, taken: int) -> list[int]:
    """Divide what is left of `room` evenly, giving no stream more lines than it has."""
    if room is None:
        return wants
    shares, left = [0] * len(wants), max(room - taken, 0)
    for done, index in enumerate(sorted(range(len(wants)), key=wants.__getitem__)):
        shares[index] = min(wants[index], left // (len(wants) - done))
        left -= shares[index]
    return shares


def _network(row: Row, detail: Detail) -> Pane:
    connections = row.stats.connections if row.stats and row.info.state.has_process else ()
    lines = [
        Text.assemble(
            ("now     ", "dim"),
            (f" {'open':<10} ", "green"),
            formats.line(formats.address(each.host, each.port)),
            f"  sent {formats.size(each.sent)}, received {formats.size(each.received)}",
        )
        for each in connections
    ]
    lines += entries.denials(detail.denials)
    lines += map(entries.describe, reversed(detail.entries))
    allowed = formats.line(", ".join(row.info.allow) or "nothing")
    return Pane(lines, "No connections or denials.", Text.assemble(("Allowed: ", "bold"), allowed))


def _audit(row: Row, detail: Detail) -> Pane:
    return Pane([*map(entries.describe, detail.entries)], "No entries.", tail=True)


def _console(row: Row, detail: Detail) -> Pane:
    lines = [
        Text(formats.line(each)) for each in formats.lines(detail.console)[-_MAX_CONSOLE_LINES:]
    ]
    return Pane(lines, "The kernel has printed nothing since the sandbox last woke.", tail=True)


def _replica(info: qsbx.SandboxInfo, now: float) -> str:
    age = f"as it was {formats.span(now - info.stored_at)} ago" if info.stored_at else ""
    state = "up to date" if info.is_stored else age
    return "; ".join(
        filter(None, (state, "evicted from this host" * info.evicted, info.store_problem))
    )


def _info(row: Row, now: float) -> Pane:
    info, stats, size = row.info, row.stats, qsbx.format_size
    life = [f"created {formats.span(now - info.created_at)} ago"]
    life.append("persistent" if info.persistent else "ends with the program that made it")
    if info.expires_at is not None:
        life.append(f"expires in {formats.span(info.expires_at - now)}")
    idling = {"pauses": info.pause_after, "sleeps": info.idle}
    facts = {
        "state": ": ".join(filter(None, (info.state, info.reason))),
        "trouble": row.problem,
        "id": info.id,
        "machine": f"{info.cpus} CPU{'s' * (info.cpus > 1)}, {size(info.memory)} of memory, "
        f"{size(info.disk)} of disk, {info.accel}",
        "image": f"{info.image}, as {info.user} in {info.workdir}",
        "life": ", ".join(life),
        "when idle": ", ".join(f"{k} after {formats.latency(v)}" for k, v in idling.items() if v),
        "awake for": stats and "; ".join(stats.kept_awake_by),
        "last wake": stats
        and stats.woke_at
        and f"{formats.span(now - stats.woke_at)} ago, in {formats.latency(stats.wake_seconds)}",
        "stored": stats and f"{size(stats.stored)} of the host's disk",
        "replica": _replica(info, now),
        "labels": ", ".join(f"{key}={value}" for key, value in info.labels.items()),
        "volumes": ", ".join(
            f"{each.volume or 'a copy'} at {each.path}{' (read-only)' * each.read_only}"
            for each in info.volumes
        ),
        "secrets": ", ".join(info.secrets),
        "network": info.private_network,
        "tenant": info.tenant,
    }
    return Pane(
        [Text.assemble((f"{k:<10} ", "dim"), formats.line(str(v))) for k, v in facts.items() if v]
    )


_PANES: dict[Tab, Callable[[Row, Detail], Pane]] = {
    Tab.PROCESSES: _processes,
    Tab.NETWORK: _network,
    Tab.AUDIT: _audit,
    Tab.CONSOLE: _console,
}
