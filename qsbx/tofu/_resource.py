"""What the resources share: attribute types, and answering the framework's blocking calls."""

import json
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar

import msgpack
import trio
from tf.schema import Attribute, Schema
from tf.types import Unknown

import qsbx
from qsbx._tasks import first_error

Values = dict[str, Any]

TEXTS = ["list", "string"]
TEXT_MAP = ["map", "string"]
Opener = Callable[[Values], AbstractAsyncContextManager[qsbx.Host]]

_POLL_SECONDS = 0.1


def is_known(value: object) -> bool:
    """Whether a value is known before apply. One that is only partly known is an ExtType."""
    if value is Unknown or isinstance(value, msgpack.ExtType):
        return False
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return all(map(is_known, items))


class AttributeType:
    """Replaces the framework's types, which mistake a partly known value for a list."""

    def __init__(self, wire: object, normalise: Callable[[Any], object]) -> None:
        self._wire = wire
        self._normalise = normalise

    def tf_type(self) -> bytes:
        return json.dumps(self._wire).encode()

    def encode(self, value: object) -> object:
        return value

    decode = encode

    def semantically_equal(self, first: object, second: object) -> bool:
        if first == second or not (is_known(first) and is_known(second)):
            return first == second
        try:
            return self._normalise(first) == self._normalise(second)
        except qsbx.InvalidOption:
            return False


def attribute(
    name: str,
    description: str,
    wire: object = "string",
    normalise: Callable[[Any], object] = lambda value: value,
    **flags: bool,
) -> Any:
    return Attribute(name, AttributeType(wire, normalise), description, **flags)


def size_text(size: int) -> str:
    return f"{size >> 30}G" if size % (1 << 30) == 0 else f"{size >> 20}M"


def whole_mib(text: str | None) -> int | None:
    return None if text is None else -(-qsbx.parse_size(text) >> 20)


class Connector:
    """Reaches the host that the provider's block names, once for each operation."""

    def __init__(self, opener: Opener) -> None:
        self._opener = opener
        self.settings: Values = {}
        self.stopped = threading.Event()

    def run(
        self, context: Any, work: Callable[[qsbx.Host], Awaitable[Values | None]], failed: Any
    ) -> Values | None:
        """Return what `work` does, or else report its error and return `failed`."""
        result = failed

        async def main() -> None:
            nonlocal result
            if not is_known(self.settings):
                raise qsbx.InvalidOption("the provider's settings are not known until apply")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._cancel_when_stopped)
                async with self._opener(self.settings) as host:
                    result = await work(host)
                nursery.cancel_scope.cancel()

        try:
            trio.run(main)
        except* (qsbx.Error, OSError) as group:
            report(context.diagnostics, first_error(group))
        return result  # type: ignore[no-any-return]

    async def _cancel_when_stopped(self) -> None:
        """Cancel the work, so that no sandbox is made that OpenTofu's state would lack."""
        while not self.stopped.is_set():
            await trio.sleep(_POLL_SECONDS)
        raise qsbx.Error("interrupted")


def report(diagnostics: Any, error: BaseException, attribute: str | None = None) -> None:
    summary, _, detail = qsbx.printable(str(error)).partition("\n")
    diagnostics.add_error(summary, detail, [attribute] if attribute else None)


class Block:
    """A resource or a data source."""

    NAME: ClassVar[str]
    ATTRIBUTES: ClassVar[list[Any]]

    def __init__(self, connector: Connector) -> None:
        self._connector = connector

    @classmethod
    def get_name(cls) -> str:
        return cls.NAME

    @classmethod
    def get_schema(cls) -> Any:
        return Schema(cls.ATTRIBUTES, version=1, description=cls.__doc__)

    def validate(self, diagnostics: Any, type_name: str, config: Values) -> None:
        """Find faults before a replacement has destroyed anything."""
        for name, value in config.items():
            if value is not None and is_known(value):
                try:
                    self.check(name, value)
                except qsbx.InvalidOption as error:
                    report(diagnostics, error, name)

    def check(self, name: str, value: Any) -> None:
        """Raise InvalidOption if an argument cannot have this value."""


class Resource(Block):
    """A subclass has `make`, `refresh`, `change`, `remove` and `adopt`."""

    async def make(self, host: qsbx.Host, planned: Values) -> Values:
        raise NotImplementedError

    async def refresh(self, host: qsbx.Host, state: Values) -> Values | None:
        """Return the state with what has changed outside, or None if the thing has gone."""
        raise NotImplementedError

    async def change(self, host: qsbx.Host, state: Values, planned: Values) -> Values:
        raise NotImplementedError

    async def remove(self, host: qsbx.Host, state: Values) -> None:
        raise NotImplementedError

    async def adopt(self, host: qsbx.Host, key: str) -> Values:
        raise NotImplementedError

    def blank(self) -> Values:
        return {attribute.name: None for attribute in self.ATTRIBUTES}

    def create(self, context: Any, planned: Values) -> Values | None:
        async def make(host: qsbx.Host) -> Values:
            try:
                return await self.make(host, planned)
            except qsbx.AlreadyExists as error:
                hint = f"to manage that one: tofu import qsbx_{self.NAME}.LABEL {planned['name']}"
                raise qsbx.AlreadyExists(error.message, hint=hint) from None

        return self._connector.run(context, make, None)

    def read(self, context: Any, state: Values) -> Values | None:
        return self._connector.run(context, lambda host: self.refresh(host, state), state)

    def update(self, context: Any, state: Values, planned: Values) -> Values | None:
        return self._connector.run(context, lambda host: self.change(host, state, planned), state)

    def delete(self, context: Any, state: Values) -> Values | None:
        return self._connector.run(context, lambda host: self.remove(host, state), state)

    def import_(self, context: Any, key: str) -> Values | None:
        return self._connector.run(context, lambda host: self.adopt(host, key), None)
