"""The clients of one sandbox, and the commands and connections that they have open in it."""

from typing import Protocol

from .._channel.channel import Channel
from .._model.errors import Error
from .._model.events import CommandEnded, Emit
from .._model.migration import Carried
from .._model.records import Manifest
from .._model.results import Exit
from .._model.transport import Migrated, Principal


class Guest(Protocol):
    @property
    def channel(self) -> Channel: ...

    @property
    def manifest(self) -> Manifest: ...


class Clients:
    """A client is known by its id, and has a `Principal` for each of its sessions."""

    def __init__(self, guest: Guest, emit: Emit) -> None:
        self._guest = guest
        self._emit = emit
        self._sessions: set[Principal] = set()
        self._expected: set[str] = set()  # Clients of its last host that have yet to follow it.
        self._bound_to: str | None = None  # The client with which the sandbox is to end.
        self._relayed: dict[str, str] = {}  # By connection, the earlier host that relays it.
        self._commands: dict[str, str] = {}  # By id, those whose end is not yet logged.
        self._last_outbound = 0

    @property
    def are_expected(self) -> bool:
        return bool(self._expected)

    @property
    def last_outbound(self) -> int:
        """The number of the guest's newest lookup or connection that has been dealt with."""
        return self._last_outbound

    def note_outbound(self, number: int) -> None:
        self._last_outbound = number

    def add(self, session: Principal) -> None:
        self._sessions.add(session)
        self._expected.discard(session.client)

    def bind_to(self, client: str) -> None:
        self._bound_to = client

    def end_session(self, session: Principal) -> None:
        """Let go of what its client holds open, unless that has another session here."""
        if session in self._sessions:
            self._sessions.remove(session)
            if all(other.client != session.client for other in self._sessions):
                self._release(session.client)

    def give_up_on_expected(self) -> bool:
        """Release the clients that never followed. Return whether it is bound to one of them."""
        missing, self._expected = self._expected, set()
        for client in missing:
            self._release(client)
        return self._bound_to in missing

    def forget_relayed(self, connection: str) -> None:
        self._relayed.pop(connection, None)

    def reset_relayed(self, client: str | None = None) -> None:
        """Reset the connections that earlier hosts carry, or those of one."""
        for id in [id for id, carrier in self._relayed.items() if client in (None, carrier)]:
            del self._relayed[id]
            self._post("disconnect", {"id": id, "reset": True, "sent": 0, "received": 0})

    def follow_command(self, id: str, command: str, exit: Exit | None = None) -> None:
        """Emit CommandEnded now or when the command ends, even if its caller has gone."""
        sandbox = self._guest.manifest.id

        def ended(outcome: Exit | Error | OSError) -> None:
            self._commands.pop(id, None)
            if isinstance(outcome, Exit):
                self._emit(CommandEnded(sandbox=sandbox, id=id, command=command, exit=outcome))
            elif not isinstance(outcome, Migrated):  # The next host emits it.
                why = outcome.message if isinstance(outcome, Error) else str(outcome)
                self._emit(
                    CommandEnded(sandbox=sandbox, id=id, command=command, exit=None, unknown=why)
                )

        if id not in self._commands and exit is not None:
            ended(exit)
        elif id not in self._commands:
            self._commands[id] = command
            self._guest.channel.post_for_reply("wait", {"id": id}, Exit, ended)

    def export(
        self, secrets: dict[str, str], timeouts: dict[str, float] | None, relayed: dict[str, str]
    ) -> Carried:
        return Carried(
            secrets=secrets,
            owner=self._guest.channel.owner,
            timeouts=timeouts,
            last_wish=self._last_outbound,
            clients=tuple({each.client for each in self._sessions} | self._expected),
            tied_to=self._bound_to,
            relayed=self._relayed | relayed,
            commands=self._commands,
        )

    def take_over(self, carried: Carried) -> None:
        self._last_outbound, self._bound_to = carried.last_wish, carried.tied_to
        self._relayed = dict(carried.relayed)
        self._expected = {
            *carried.clients,
            *carried.relayed.values(),
            *filter(None, [carried.tied_to]),
        }
        for id, command in carried.commands.items():
            self.follow_command(id, command)

    def _release(self, client: str) -> None:
        self._post("release", {"prefix": client})
        self.reset_relayed(client)

    def _post(self, op: str, args: object) -> None:
        if self._guest.manifest.state.has_memory:
            self._guest.channel.post(op, args)
