"""Requests to the agent about Jupyter kernels, and its replies."""

import attrs

from .guest import EXEC, Command, GuestRequest
from .results import Exit
from .transport import Done, request


@attrs.frozen(kw_only=True)
class Death:
    """How a kernel ended, with its last output, and why if it was the agent that killed it."""

    exit: Exit
    output: bytes
    killed_for: str


@attrs.frozen(kw_only=True)
class OpenedKernel:
    kernel: str
    death: Death | None


@attrs.frozen(kw_only=True)
class CellOutput:
    """`data` is part of a stream of lines, each with a message's type, a space and its JSON."""

    epoch: str
    data: bytes
    last: bool
    timed_out: bool
    truncated: bool
    death: Death | None


@request("open_kernel", EXEC, audit="name language")
class OpenKernel(GuestRequest[OpenedKernel]):
    """The agent fills in `spec`'s words, if there is no kernel of that name and it starts one."""

    name: str
    language: str
    spec: Command


@request("run_cell", EXEC, audit="code")
class RunCell(GuestRequest[CellOutput]):
    """Run a cell and poll it. That gives up the last cell of the same `handle`."""

    kernel: str
    handle: str
    id: str
    code: str
    timeout: float | None
    eager: bool


@request("poll_cell", EXEC)
class PollCell(GuestRequest[CellOutput]):
    handle: str
    id: str
    offset: int


@request("interrupt_kernel", EXEC, audit="")
class InterruptKernel(GuestRequest[Done]):
    kernel: str


@request("kill_kernel", EXEC, audit="")
class KillKernel(GuestRequest[Done]):
    kernel: str
