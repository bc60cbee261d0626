"""What callers leave behind in a guest: commands that go on, and things that they hold open."""

from .._model.errors import Error
from .._model.events import CommandEnded
from .._model.results import Exit
from .._model.transport import Migrated, Principal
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


def end_session(machine: Machine, principal: Principal) -> None:
    """Release a client's holds, unless it has another session that uses this sandbox."""
    if principal in machine.clients:
        machine.clients.remove(principal)
        if all(other.client != principal.client for other in machine.clients):
            release(machine, principal.client)


def release(machine: Machine, client: str) -> None:
    """Let go of all that a client holds open, when the guest next runs."""
    if machine.state.has_memory:
        machine.channel.post("release", {"prefix": client})
    cut_relayed(machine, client)


def cut_relayed(machine: Machine, client: str | None = None) -> None:
    """Reset the connections that earlier hosts carry, or those of one."""
    for id in [id for id, carrier in machine.relayed.items() if client in (None, carrier)]:
        del machine.relayed[id]
        if machine.state.has_memory:
            machine.channel.post("disconnect", {"id": id, "reset": True, "sent": 0, "received": 0})
