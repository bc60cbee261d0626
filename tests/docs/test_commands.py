"""Every `qsbx` command line in the docs is one that the real parser takes."""

import argparse
import json
import re
import shlex

import pytest

from qsbx.cli import app, catalogue

from . import blocks


def commands_in(line):
    """Yield the arguments of each `qsbx` in a line of shell, without its redirections."""
    lexer = shlex.shlex(line.removeprefix("$ "), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words = []
    for word in [*lexer, ";"]:
        if word not in ("|", "||", "&&", "&", ";"):
            words.append(word)
            continue
        if words[:1] == ["sudo"]:
            del words[: 3 if words[1] == "-u" else 1]
        if words and words[0].rpartition("/")[2] == "qsbx":
            end = next((n for n, each in enumerate(words) if each in (">", ">>", "<")), None)
            yield words[1:end]
        words = []


def documented():
    for block in blocks.written_in("sh", "bash", "console"):
        for line in block.text.replace("\\\n", "").splitlines():
            if "qsbx" in line:
                yield from (pytest.param(words, id=str(block)) for words in commands_in(line))
    for block in blocks.written_in("json"):
        for server in json.loads(block.text).get("mcpServers", {}).values():
            yield pytest.param(server["args"], id=str(block))


def flags_of(parser):
    for action in parser._actions:
        yield from action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from flags_of(child)


def test_a_line_is_split_into_its_commands():
    line = "sudo -u qsbx /bin/qsbx ls -q > out && ls qsbx | qsbx exec web 'a | b'  # qsbx no"
    assert list(commands_in(line)) == [["ls", "-q"], ["exec", "web", "a | b"]]


@pytest.mark.parametrize("words", list(documented()))
def test_a_command_line_parses(words):
    assert app.build_parser(app.command_in(words)).parse_args(words).command is not None


def is_known(command):
    return catalogue._MODULES.get(command) is not None or command in catalogue._entry_points()


@pytest.mark.parametrize("page", blocks.PAGES, ids=lambda page: page.name)
def test_the_commands_and_flags_that_prose_names_exist(page):
    for mention in re.findall(r"`qsbx ([^`]+)`", blocks.FENCED.sub("", page.read_text())):
        words = mention.partition(" -- ")[0].split()
        command = app.command_in(words)
        assert command is None or is_known(command), mention
        flags = {word.partition("=")[0] for word in words if re.match(r"--?[a-z]", word)}
        assert flags <= set(flags_of(app.build_parser(command))), mention
