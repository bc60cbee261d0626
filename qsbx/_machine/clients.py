"""What callers leave behind in a guest: commands that go on, and things that they hold open."""

from .._model.errors import Error
from .._model.events import CommandEnded
from .._model.results import Exit
from .._model.seam import Migrated
from .machine import Machine


def follow_command(machine: Machine, id: str, command: str, exit: Exit | None = None) -> None:
    """Tell of a command's end, now or when it comes, whether or not its caller still listens."""
    emit, sandbox = machine.context.emit, machine.manifest.id

    def ended(outcome: Exit | Error | OSError) -> None:
        machine.commands.pop(id, None)
        if isinstance(outcome, Exit):
            emit(CommandEnded(sandbox=sandbox, id=id, command=command, exit=outcome))
        elif not isinstance(outcome, Migrated):  # The next host tells of it.
            why = getattr(outcome, "message", str(outcome))
            emit(CommandEnded(sandbox=sandbox, id=id, command=command, exit=None, unknown=why))

    if id not in machine.commands and exit is not None:
        ended(exit)
    elif id not in machine.commands:
        machine.commands[id] = command
        machine.channel.post_for_reply("wait", {"id": id}, Exit, ended)


def release(machine: Machine, client: str) -> None:
    """Let go of all that a client holds open, when the guest next runs."""
    if client in machine.clients or client in machine.expected:
        machine.clients.discard(client)
        machine.expected.discard(client)
        if machine.state.has_memory:
            machine.channel.post("release", {"prefix": client})
        cut_relayed(machine, client)


def cut_relayed(machine: Machine, client: str | None = None) -> None:
    """Reset the connections that earlier hosts carry, or those of one."""
    for id in [id for id, carrier in machine.relayed.items() if client in (None, carrier)]:
        del machine.relayed[id]
        if machine.state.has_memory:
            machine.channel.post("disconnect_peer", {"id": id, "reset": True})
