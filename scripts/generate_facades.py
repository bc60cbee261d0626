"""Write the modules `sync` and `aio` of qsbx and qsbx.fleet. With --check, only compare.

A handle is a public class with async methods, or such a class that one of its methods returns.
Signatures and docstrings are copied from the source; what each call does is in qsbx/_portal.
"""

import argparse
import ast
import builtins
import collections.abc
import contextlib
import copy
import functools
import inspect
import itertools
import re
import subprocess
import sys
import textwrap
import types
from pathlib import Path
from typing import Any, NamedTuple

import trio

import qsbx
import qsbx.fleet
from qsbx._api.migrating import Destination

PACKAGE = Path(qsbx.__file__).parent
Function = ast.FunctionDef | ast.AsyncFunctionDef

ITERATORS = (collections.abc.AsyncIterator, collections.abc.AsyncGenerator)


class Flavour(NamedTuple):
    module: str
    summary: str
    driver: str
    extras: tuple[str, ...]
    is_async: bool

    def pick(self, blocking: str, awaiting: str) -> str:
        return awaiting if self.is_async else blocking


FLAVOURS = (
    Flavour("sync", "for code that blocks.", "blocking", ("fail_after",), is_async=False),
    Flavour("aio", "for asyncio.", "awaiting", (), is_async=True),
)


class Unsupported(Exception):
    """A handle has a shape that this script has yet to learn."""


def is_async(value: object) -> bool:
    if not inspect.isfunction(value):
        return False
    inner = inspect.unwrap(value)
    return inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner)


def members(cls: type) -> dict[str, Any]:
    """Return a class's attributes in the order of their definition, inherited ones last."""
    found: dict[str, Any] = {}
    for base in cls.__mro__[:-1]:
        for name, value in vars(base).items():
            found.setdefault(name, value)
    return found


def is_handle(value: object) -> bool:
    return isinstance(value, type) and any(
        is_async(member) and not name.startswith("_") and value not in ITERATORS
        for name, member in members(value).items()
    )


def parse(function: Any) -> tuple[Function, types.ModuleType]:
    function = inspect.unwrap(function)
    node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(node, Function)
    return node, sys.modules[function.__globals__["__name__"]]


def evaluate(node: ast.expr, module: types.ModuleType) -> object:
    """Return what a plain or dotted name means in `module`, and None for anything else."""
    if isinstance(node, ast.Name):
        return vars(module).get(node.id, getattr(builtins, node.id, None))
    if isinstance(node, ast.Attribute):
        found = getattr(evaluate(node.value, module), node.attr, None)
        return qsbx.Host if found is Destination else found  # Only a Host implements it.
    return None


def arguments_of(node: ast.Subscript) -> list[ast.expr]:
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


def unquote(node: ast.expr) -> ast.expr:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return ast.parse(node.value, mode="eval").body
    return node


@functools.cache
def imports_of(module: types.ModuleType) -> dict[str, str]:
    """Return, for each name that `module` imports, a statement that imports the same."""
    found: dict[str, str] = {}
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(node, ast.Import):
            found |= {a.asname or a.name: f"import {ast.unparse(a)}" for a in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = module.__name__.split(".")[: -node.level] if node.level else []
            source = relative(".".join([*base, *filter(None, [node.module])]))
            found |= {
                a.asname or a.name: f"from {source} import {ast.unparse(a)}" for a in node.names
            }
    return found


def relative(module: str) -> str:
    return "." + module.partition(".")[2] if module.split(".")[0] == "qsbx" else module


def _from_qsbx(found: re.Match[str]) -> str:
    return f"from qsbx.{found[1]}" if found[1] else "from qsbx"


def docstring(value: Any) -> list[str]:
    if not value.__doc__ or not value.__module__.startswith("qsbx"):
        return []
    text = inspect.cleandoc(value.__doc__).replace("\\", "\\\\")
    return [f'"""{text}\n"""' if "\n" in text else f'"""{text}"""']


def block(header: str, body: list[str]) -> str:
    return header + "\n" + textwrap.indent("\n".join(body), "    ")


class Writer:
    """Its imports are relative to qsbx, whichever package it writes for."""

    def __init__(self, package: types.ModuleType, flavour: Flavour) -> None:
        self.package, self.flavour = package, flavour
        self.handles: list[type] = []
        self.imports = {
            "import functools",
            "from collections.abc import AsyncIterator, Iterator",
            "from contextlib import AbstractAsyncContextManager, AbstractContextManager",
            "from typing import Self",
            f"from ._portal import {flavour.driver} as _portal",
            "from ._portal.facades import Facade, Reads, undo_like_create, unwrap",
            *(f"from ._portal.{flavour.driver} import {name}" for name in flavour.extras),
        }

    def module(self) -> str:
        parts, top = [], relative(self.package.__name__)
        for name in self.package.__all__:
            value = getattr(self.package, name)
            if is_handle(value):
                self.facade(value)
            elif is_async(value):
                self.imports.add(f"from {top} import {name} as _{name}")
                parts.append(self.function(name, value, f"_{name}"))
            else:
                self.imports.add(f"from {top} import {name}")
        parts += [self.handle(cls) for cls in self.handles]  # The list grows as this goes.
        exported = {*self.package.__all__, *self.flavour.extras}
        exported |= {cls.__name__ for cls in self.handles}
        imports = sorted(self.imports)
        if self.package is qsbx.fleet:
            imports = [re.sub(r"^from \.(\w?)", _from_qsbx, line) for line in imports]
            parts.append("undo_like_create(_Fleet.create)")
        summary = f"{self.package.__name__} {self.flavour.summary}"
        return "\n".join(
            [
                f'"""{summary} See docs/sync-and-asyncio.md."""\n',
                "# Generated by scripts/generate_facades.py. Edit the handles, and run it again.\n",
                "from __future__ import annotations",
                *imports,
                f"__all__ = {sorted(exported)}",
                *parts,
            ]
        )

    def facade(self, cls: Any) -> str:
        """Return the name of a handle's facade, and see that it gets written."""
        if self.package is not qsbx and getattr(qsbx, cls.__name__, None) is cls:
            self.imports.add(f"from .{self.flavour.module} import {cls.__name__}")
        elif cls not in self.handles:
            self.handles.append(cls)
        return str(cls.__name__)

    def handle(self, cls: type) -> str:
        name, found, pick = cls.__name__, members(cls), self.flavour.pick
        source = "." if getattr(qsbx, name, None) is cls else relative(cls.__module__)
        self.imports.add(f"from {source} import {name} as _{name}")
        body = [*docstring(cls), *self.attributes(cls)]
        for key, member in found.items():
            if key.startswith("_"):
                continue
            if isinstance(member, property):
                node, module = parse(member.fget)
                body.append(self.attribute(cls, key, node.returns, module, docstring(member.fget)))
            elif inspect.isfunction(member):
                owner = "_reads" if key == "receive_some" else "_handle"
                body.append(self.function(key, member, f"self.{owner}.{key}"))
        define, wait = pick("def", "async def"), pick("", "await ")
        if "__aenter__" in found:
            enter = [f"{wait}_portal.finish(self._handle.__aenter__)", "return self"]
            leave = [f"{wait}_portal.finish(self._handle.__aexit__, None, None, None)"]
            prefix = f"{define} __{pick('', 'a')}"
            body.append(block(f"{prefix}enter__(self) -> Self:", enter))
            body.append(block(f"{prefix}exit__(self, *exc_info: object) -> None:", leave))
        if issubclass(cls, trio.abc.ReceiveStream):
            header = pick("__iter__(self) -> Iterator", "__aiter__(self) -> AsyncIterator")
            body.append(
                block(f"def {header}[bytes]:", ["return _portal.Items(bytes, self._reads)"])
            )
        elif "__aiter__" in found:
            raise Unsupported(f"{name} is iterable: return an AsyncIterator from a method instead")
        return block(f"class {name}(Facade[_{name}]):", body)

    def attributes(self, cls: type) -> list[str]:
        """Return a property for each public attribute that `__init__` sets."""
        if not cls.__module__.startswith("qsbx") or "__init__" not in members(cls):
            return []
        init, module = parse(members(cls)["__init__"])
        annotations = {n.target: n.annotation for n in ast.walk(init) if type(n) is ast.AnnAssign}
        return [
            self.attribute(cls, node.attr, annotations.get(node), module, [])
            for node in ast.walk(init)
            if isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and ast.unparse(node.value) == "self"
            and not node.attr.startswith("_")
        ]

    def attribute(
        self, cls: type, name: str, kind: ast.expr | None, module: types.ModuleType, doc: list[str]
    ) -> str:
        if kind is None:
            raise Unsupported(f"{cls.__name__}.{name} needs an annotation")
        value = self.wrapped(f"self._handle.{name}", kind, module)
        # A facade holds what a cancelled read got, so each handle must have just one.
        decorator = "functools.cached_property" if is_handle(evaluate(kind, module)) else "property"
        if name == "offset" and issubclass(cls, trio.abc.ReceiveStream):
            value += " - self._reads.unclaimed_bytes"
        header = f"@{decorator}\ndef {name}(self) -> {self.result_type(kind, module)}:"
        return block(header, [*doc, f"return {value}"])

    def function(self, name: str, function: Any, target: str) -> str:
        node, module = parse(function)
        if node.returns is None:
            raise Unsupported(f"{name} needs a return annotation")
        pick, kind = self.flavour.pick, unquote(node.returns)
        parameters, passed = self.signature(node.args, module)
        head = evaluate(kind.value, module) if isinstance(kind, ast.Subscript) else None
        decorated = hasattr(function, "__wrapped__") and head in ITERATORS
        define, returns = "def", self.result_type(kind, module)
        if decorated or head is contextlib.AbstractAsyncContextManager:
            assert isinstance(kind, ast.Subscript)
            if "Call" in parameters:
                raise Unsupported(f"{name} is a context manager, and so cannot take a callback")
            inner = arguments_of(kind)[0]
            manager = pick("AbstractContextManager", "AbstractAsyncContextManager")
            returns = f"{manager}[{self.result_type(inner, module)}]"
            value = f"_portal.Context({self.wrapper(inner, module)}, {target}, {passed})"
        elif inspect.iscoroutinefunction(function):
            how = "finish" if name == "aclose" else "call"
            define, name = pick("def", "async def"), pick(name.replace("aclose", "close"), name)
            value = f"{pick('', 'await ')}_portal.{how}({target}, {passed})"
            value = self.wrapped(value, kind, module)
            returns = "bytes" if name == "receive_some" else returns
        else:
            value = self.wrapped(f"{target}({passed})", kind, module)
        body = [*docstring(function), value if returns == "None" else f"return {value}"]
        return block(f"{define} {name}({parameters}) -> {returns}:", body).replace(", )", ")")

    def signature(self, args: ast.arguments, module: types.ModuleType) -> tuple[str, str]:
        """Return a facade's parameters, and the arguments that pass them on."""
        args, passed = copy.deepcopy(args), []
        if args.kwonlyargs and args.kwonlyargs[-1].arg == "task_status":  # It is trio's.
            del args.kwonlyargs[-1], args.kw_defaults[-1]
        for default in filter(None, [*args.defaults, *args.kw_defaults]):
            self.import_names(default, module)
        groups: list[tuple[str, collections.abc.Sequence[ast.arg | None]]] = [
            ("{value}", [*args.posonlyargs, *args.args]),
            ("*{each}", [args.vararg]),
            ("{name}={value}", args.kwonlyargs),
            ("**{name}", [args.kwarg]),
        ]
        for template, group in groups:
            for arg in filter(None, group):
                if arg.annotation is not None:
                    value = f"unwrap({arg.arg})" if self.has_handle(arg.annotation, module) else ""
                    each = f"map(unwrap, {arg.arg})" if value else arg.arg
                    passed.append(template.format(name=arg.arg, value=value or arg.arg, each=each))
                    arg.annotation = self.translate(arg.annotation, module)
        return ast.unparse(args), ", ".join(passed)

    def result_type(self, node: ast.expr, module: types.ModuleType) -> str:
        node = unquote(node)
        if isinstance(node, ast.Subscript) and evaluate(node.value, module) in ITERATORS:
            item = self.result_type(arguments_of(node)[0], module)
            return f"{self.flavour.pick('Iterator', 'AsyncIterator')}[{item}]"
        return ast.unparse(self.translate(node, module))

    def translate(self, node: ast.expr, module: types.ModuleType) -> ast.expr:
        """Return an annotation with facades in place of handles, and import what it needs."""
        node = unquote(node)
        if is_handle(value := evaluate(node, module)):
            return ast.Name(self.facade(value))
        if isinstance(node, ast.BinOp):
            left, right = self.translate(node.left, module), self.translate(node.right, module)
            return ast.BinOp(left, node.op, right)
        if isinstance(node, ast.Subscript) and not ast.unparse(node.value).endswith("Literal"):
            self.import_names(node.value, module)
            inner = [self.translate(each, module) for each in arguments_of(node)]
            return ast.Subscript(node.value, ast.Tuple(inner) if inner[1:] else inner[0])
        self.import_names(node, module)
        return node

    def has_handle(self, node: ast.expr, module: types.ModuleType) -> bool:
        translated = ast.walk(self.translate(node, module))
        names = [each.id for each in translated if isinstance(each, ast.Name)]
        return any(cls.__name__ in names for cls in self.handles)

    def import_names(self, node: ast.expr, module: types.ModuleType) -> None:
        for name in (each.id for each in ast.walk(node) if isinstance(each, ast.Name)):
            if name in self.package.__all__ or name == "Self":
                continue
            if name in imports_of(module):
                self.imports.add(imports_of(module)[name])
            elif name in vars(module):
                self.imports.add(f"from {relative(module.__name__)} import {name}")

    def wrapped(self, value: str, kind: ast.expr, module: types.ModuleType) -> str:
        """Return code that turns `value`, a handle's result, into the facade's."""
        kind = unquote(kind)
        if is_handle(cls := evaluate(kind, module)):
            return f"{self.facade(cls)}({value})"
        if isinstance(kind, ast.Subscript):
            head, item = evaluate(kind.value, module), arguments_of(kind)[0]
            if head in ITERATORS:
                return f"_portal.Items({self.wrapper(item, module)}, Reads({value}))"
            if head is list and self.has_handle(item, module):
                return f"[{self.wrapped('each', item, module)} for each in {value}]"
        if self.has_handle(kind, module):
            raise Unsupported(f"cannot wrap the handles in {ast.unparse(kind)}")
        return value

    def wrapper(self, kind: ast.expr, module: types.ModuleType) -> str:
        code = self.wrapped("value", kind, module)
        return code.removesuffix("(value)") if code.endswith("(value)") else f"lambda value: {code}"


def path_of(package: types.ModuleType, flavour: Flavour) -> Path:
    return Path(package.__path__[0], f"{flavour.module}.py")


def generate(package: types.ModuleType, flavour: Flavour) -> str:
    """Return a facade module's source, with its imports pruned and sorted, and formatted."""
    source = Writer(package, flavour).module()
    for action in (["check", "--select=F401,F811,I,RUF022", "--fix-only"], ["format"]):
        name = f"--stdin-filename={path_of(package, flavour)}"
        command = [sys.executable, "-m", "ruff", *action, "--quiet", name]
        source = subprocess.check_output(command, input=source, text=True, cwd=PACKAGE.parent)
    return source


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a file is out of date")
    check = parser.parse_args().check
    for package, flavour in itertools.product((qsbx, qsbx.fleet), FLAVOURS):
        path, source = path_of(package, flavour), generate(package, flavour)
        if not check:
            path.write_text(source)
        elif not path.exists() or path.read_text() != source:
            print(f"{path} is out of date: run scripts/generate_facades.py", file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
