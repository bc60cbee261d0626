"""All that a user can depend on, one thing to a line. Run this to rewrite tests/surface.txt."""

import argparse
import ast
import enum
import inspect
import re
import typing
from pathlib import Path

import attrs

import qsbx
import qsbx.fleet
from qsbx._model.options import KeptOptions
from qsbx._model.transport import REQUESTS
from qsbx._server.metrics import Metrics
from qsbx.cli import app, catalogue

ROOT = Path(__file__).parents[2]
PINNED = ROOT / "tests" / "surface.txt"


def signature(function):
    """Annotations are left out, since each version of Python prints them in its own way."""
    found = inspect.signature(function)
    given = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(given))


def of_function(name, function):
    opens = inspect.isasyncgenfunction(inspect.unwrap(function))
    kind = "async with" if opens else "await" if inspect.iscoroutinefunction(function) else "call"
    return f"{name}{signature(function)}: {kind}"


def of_class(name, kind):
    if typing.is_typeddict(kind):
        yield from (f"{name}[{key!r}]" for key in sorted(kind.__annotations__))
        return
    public = [base for base in kind.__bases__ if base not in (object, KeptOptions)]
    bases = [base.__name__ for base in public]
    yield f"{name}: class({', '.join(bases)})" + " retryable" * getattr(kind, "retryable", False)
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{each.name} = {each.value!r}" for each in kind)
    if attrs.has(kind):
        fields = [each for each in attrs.fields(kind) if not (each.inherited and public)]
        yield from (f"{name}.{each.name}" for each in fields if not each.name.startswith("_"))
        if not all(each.kw_only for each in attrs.fields(kind)):
            yield of_function(name, kind)
    elif inspect.isfunction(init := vars(kind).get("__init__")):
        assigned = re.findall(r"(?m)^ +self\.([a-z]\w*)(?::[^=]+)? = ", inspect.getsource(init))
        yield from (f"{name}.{each}" for each in sorted(assigned))
    else:
        yield from (
            f"{name}.{each}" for each in inspect.get_annotations(kind) if each != "retryable"
        )
    for key, member in sorted(vars(kind).items()):
        if isinstance(member, property) and not key.startswith("_"):
            yield f"{name}.{key}"
        elif inspect.isfunction(member) and (key == "__aenter__" or not key.startswith("_")):
            yield of_function(f"{name}.{key}", member)


def library():
    for module in (qsbx, qsbx.fleet):
        for key in sorted(module.__all__):
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            yield from (
                of_class(name, value) if inspect.isclass(value) else [of_function(name, value)]
            )


def integrations():
    """These are read, not imported, as each needs its framework."""
    for path in sorted(ROOT.glob("qsbx/integrations/[a-z]*.py")):
        (names,) = re.findall(r"(?m)^__all__ = (\[[^\]]*\])", path.read_text())
        yield from (f"qsbx.integrations.{path.stem}.{name}" for name in ast.literal_eval(names))


def of_parser(name, parser):
    yield name
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for verb, child in action.choices.items() if name != "qsbx" else ():
                yield from of_verb(name, verb, child)
        elif action.help != argparse.SUPPRESS and not isinstance(action, argparse._HelpAction):
            yield f"{name} {describe_argument(action)}"


def of_verb(parent, verb, parser):
    if verb == (own := parser.prog.split()[-1]):
        yield from of_parser(f"{parent} {verb}", parser)
    else:
        yield f"{parent} {verb} = {own}"


def describe_argument(action):
    value = "|".join(action.choices) if action.choices else action.metavar or action.dest.upper()
    if not action.option_strings:
        return {"?": "[{}]", "*": "[{}...]", "+": "{}..."}.get(action.nargs, "{}").format(value)
    flags = ", ".join(action.option_strings) + ("" if action.nargs == 0 else f" {value}")
    return flags + " (repeatable)" * isinstance(action, argparse._AppendAction)


def parser_of(command):
    actions = app.build_parser(command)._actions
    (commands,) = (each for each in actions if isinstance(each, argparse._SubParsersAction))
    return commands.choices[command]


def command_line():
    yield from of_parser("qsbx", app.build_parser(None))
    for command in sorted(catalogue._MODULES):
        yield from of_verb("qsbx", command, parser_of(command))


def environment():
    table = (ROOT / "docs" / "cli.md").read_text()
    yield from (f"${name}" for name in sorted(re.findall(r"(?m)^\| `(QSBX_\w+)`", table)))


def server():
    pages = re.findall(r'path [!=]= "(/\w+)"', (ROOT / "qsbx/_server/authenticator.py").read_text())
    yield from (f"GET {page}" for page in pages)
    metrics = re.findall(r"# TYPE (.*)", Metrics().render([], 0, 0))
    yield from (f"metric {each}" for each in sorted(metrics))
    for op, request in sorted(REQUESTS.items()):
        fields = ", ".join(each.name for each in attrs.fields(request))
        yield f"{'stream' if request.stream else 'call'} {op}({fields}): {request.scope}"


def describe():
    parts = (library, integrations, command_line, environment, server)
    return [line for part in parts for line in part()]


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in describe()))
