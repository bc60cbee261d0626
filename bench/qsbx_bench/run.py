"""Running scenarios one after another, so that the failure of one costs no other its results."""

import contextlib
from collections.abc import Iterable
from typing import Any

import attrs

import qsbx
from qsbx._tasks import first_error
from qsbx.cli.output import complain, note

from . import machine
from .bench import Bench, Unavailable
from .peer import Peer
from .report import Report
from .scenarios import SCENARIOS
from .settings import Settings


@attrs.frozen(kw_only=True)
class Run:
    """`url` is the host's, or None for a local home."""

    host: qsbx.Host
    url: str | None
    shape: dict[str, Any]
    peer: Peer | None

    async def begin(self, command: list[str], settings: Settings) -> Report:
        """Return an empty report. Any build and template boot happen here."""
        local = self.url is None
        async with await self.host.create(**self.shape) as sb:
            setup = await machine.describe(sb, local=local)
            qemu = await machine.qemu_command(sb) if local else None
        if self.peer is not None:
            self.peer.shape = {"cpus": setup.cpus, "memory": setup.memory, "accel": setup.accel}
            setup = attrs.evolve(setup, peer=self.peer.name)
        return Report(command=command, settings=settings, setup=setup, qemu_command=qemu)

    async def measure(self, names: Iterable[str], report: Report) -> None:
        """Add each scenario to the report as it ends. One that does not end well adds no rows."""
        for name in names:
            note(f"measuring {name}")
            try:
                await self._one(name, report)
            except Unavailable as error:
                _add_note(report, f"{name} is left out: {error}")
            except Exception as error:
                _fail(report, name, error)
            except BaseException:
                report.failures[name] = "it was interrupted"
                raise
            if self.peer and self.peer.failure and "peer" not in report.failures:
                _fail(report, "peer", self.peer.failure)

    async def _one(self, name: str, report: Report) -> None:
        bench = Bench(
            scenario=name,
            host=self.host,
            shape=self.shape,
            settings=report.settings,
            setup=report.setup,
            on_this_machine=self.url is None or self.url.startswith("unix://"),
            peer=self.peer,
        )
        async with contextlib.aclosing(bench):
            await SCENARIOS[name](bench)
        report.rows += bench.rows.values()
        for text in bench.notes:
            _add_note(report, text)


def _add_note(report: Report, text: str) -> None:
    if text not in report.notes:
        report.notes.append(text)
        note(text)


def _fail(report: Report, name: str, error: BaseException) -> None:
    error = first_error(error) if isinstance(error, BaseExceptionGroup) else error
    report.failures[name] = str(error) if isinstance(error, qsbx.Error) else repr(error)
    complain("error", f"{name} failed: {report.failures[name]}")
