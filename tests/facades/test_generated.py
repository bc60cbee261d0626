"""The generator of `qsbx.sync` and `qsbx.aio`."""

import contextlib
import inspect
import types
from collections.abc import AsyncIterator

import pytest
import trio
import trio.testing

import qsbx
import qsbx.aio
import qsbx.fleet
import qsbx.sync
from scripts import generate_facades as generator


@pytest.mark.parametrize("flavour", generator.FLAVOURS, ids=lambda flavour: flavour.module)
@pytest.mark.parametrize("package", [qsbx, qsbx.fleet], ids=["qsbx", "fleet"])
def test_the_committed_facades_are_up_to_date(package, flavour):
    committed = generator.path_of(package, flavour).read_text()
    assert committed == generator.generate(package, flavour), "run scripts/generate_facades.py"


@pytest.mark.parametrize("facades", [qsbx.sync, qsbx.aio])
def test_a_facade_has_every_public_name_with_the_same_parameters(facades):
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(each.name, each.kind, each.default) for each in found]

    for name in qsbx.__all__:
        original, facade = getattr(qsbx, name), getattr(facades, name)
        if facade is not original and inspect.isclass(original):
            for key, method in inspect.getmembers(original, inspect.isfunction):
                if not key.startswith("_"):
                    key = "close" if key == "aclose" and facades is qsbx.sync else key
                    assert parameters(getattr(facade, key)) == parameters(method)
        elif facade is not original:
            assert parameters(facade) == parameters(original)


class Novel:
    """A handle with shapes that the generator must cope with unaided."""

    async def connect(self) -> trio.abc.HalfCloseableStream:
        return trio.StapledStream(*trio.testing.memory_stream_one_way_pair())

    async def same(self, other: "Novel") -> bool:
        return other is self

    async def count(self, stop: int) -> AsyncIterator[int]:
        for number in range(stop):
            yield number

    @contextlib.asynccontextmanager
    async def serve(self, *, fail: bool = False) -> AsyncIterator[tuple[str, int]]:
        async with trio.open_nursery():
            yield "here", 1
        if fail:
            raise ZeroDivisionError


def test_a_new_handle_needs_only_another_run(monkeypatch):
    monkeypatch.setattr(qsbx, "Novel", Novel, raising=False)
    monkeypatch.setattr(qsbx, "__all__", [*qsbx.__all__, "Novel"])
    module = types.ModuleType("qsbx.regenerated")
    module.__package__ = "qsbx"
    exec(generator.generate(qsbx, generator.FLAVOURS[0]), vars(module))
    novel = module.Novel(Novel())
    with novel.connect() as stream:
        stream.send_all(b"echo")
        stream.send_eof()
        assert list(stream) == [b"echo"]
    assert novel.same(novel)
    assert list(novel.count(3)) == [0, 1, 2]
    with pytest.raises(ZeroDivisionError), novel.serve(fail=True) as address:
        assert address == ("here", 1)
