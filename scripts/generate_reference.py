"""Write docs/reference.md from the docstrings and the table of commands."""

import inspect
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import qsbx
from qsbx._model import options
from qsbx._model.events import EVENTS
from qsbx.cli import catalogue

PATH = Path(__file__).parents[1] / "docs/reference.md"

# Each class, and how a program comes by it.
HANDLES = {
    qsbx.Host: "host",
    qsbx.Sandbox: "sb",
    qsbx.Files: "sb.files",
    qsbx.Process: "process",
    qsbx.Shell: "shell",
    qsbx.Interpreter: "interpreter",
    qsbx.Sync: "sync",
    qsbx.Pool: "pool",
    qsbx.Images: "host.images",
    qsbx.Checkpoints: "host.checkpoints",
    qsbx.Volumes: "host.volumes",
    qsbx.Tokens: "host.tokens",
    qsbx.Audit: "host.audit",
}


def summary(thing: object) -> str:
    return " ".join((inspect.getdoc(thing) or "").partition("\n\n")[0].split())


def described_options() -> dict[str, str]:
    return dict(re.findall(r"(?m)^    (\w+): (.*)", inspect.getdoc(options.SandboxOptions) or ""))


def option_lines() -> Iterator[str]:
    yield " ".join((inspect.getdoc(options.SandboxOptions) or "").split("\n\n")[1].split())
    yield "`fork` takes those marked F, `update` U, and `pool` P.\n"
    calls = {"F": options.ForkOptions, "U": options.UpdateOptions, "P": options.PoolOptions}
    for name, text in described_options().items():
        marks = "".join(mark for mark, taken in calls.items() if name in taken.__annotations__)
        yield f"- `{name}`{marks and f' ({marks})'}: {text}"


def call_line(name: str, function: object) -> str:
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            words.append(str(each).partition(":")[0])
        elif each.name != "self":
            words.append(each.name if each.default is each.empty else f"{each.name}=")
    return f"- `{name}({', '.join(words)})`: {summary(function)}"


def class_lines(classes: Iterable[type]) -> Iterator[str]:
    for each in sorted(classes, key=lambda each: each.__name__):
        is_retryable = getattr(each, "retryable", False) is True
        yield f"- `{each.__name__}`: {summary(each)}{' Retryable.' if is_retryable else ''}"


def sections() -> Iterator[tuple[str, Iterable[str]]]:
    public = {name: getattr(qsbx, name) for name in qsbx.__all__}
    classes = [each for each in public.values() if inspect.isclass(each)]
    yield "Options", option_lines()
    yield "Functions", [call_line(n, f) for n, f in public.items() if inspect.isfunction(f)]
    for handle, variable in HANDLES.items():
        methods = ((n, f) for n, f in vars(handle).items() if inspect.isfunction(f) and n[0] != "_")
        yield handle.__name__, [call_line(f"{variable}.{name}", f) for name, f in methods]
    errors = (each for each in classes if issubclass(each, qsbx.Error | Warning))
    yield "Errors", class_lines(errors)
    yield "Events", class_lines(EVENTS.values())
    yield "Commands", ["```text", catalogue.describe().strip(), "```"]


def generate() -> str:
    head = (
        "# Reference\n\n`make generate` writes this page. `help()` on any name, "
        "and `--help` on any command, give the details.\n"
    )
    parts = (f"## {title}\n\n" + "\n".join(lines) + "\n" for title, lines in sections())
    return "\n".join([head, *parts])


if __name__ == "__main__":
    PATH.write_text(generate())
