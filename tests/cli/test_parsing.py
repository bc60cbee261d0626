"""Help, completion, and how flags and files become options."""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, strategies

import qsbx
from qsbx.cli import app, catalogue, main, options, parsing
from qsbx.cli.command_flags import command_line
from qsbx.cli.jobs import last_lines

ROOT = Path(__file__).parents[2]
OTHERS = ("top", "bench")  # Their modules have tests of their own.
COMMANDS = [name for name in catalogue.summaries() if name not in OTHERS]


def parse(*words):
    return app.build_parser(app.command_in(words)).parse_args(words)


def given_options(*words):
    return options.sandbox_options(parse("create", *map(str, words)))


def parsers_under(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield child
                yield from parsers_under(child)


def test_help_lists_every_command_and_imports_nothing_heavy():
    argv = [sys.executable, "-X", "importtime", "-m", "qsbx", "--help"]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "qsbx.cli.app" in imported
    assert not imported & {"trio", "rich", "attrs", "msgpack", "qemu", "qsbx._public"}
    assert all(f"\n  {name} " in done.stdout for name in (*COMMANDS, *OTHERS))


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_has_examples_and_they_parse(command):
    for parser in parsers_under(app.build_parser(command)):
        examples = parser.format_help().partition("\nexamples:\n")[2].splitlines()
        assert examples, parser.prog
        for example in examples:
            words = shlex.split(example.replace("$(", "'").replace(")", "'"), comments=True)[1:]
            end = next((n for n, word in enumerate(words) if word in ("|", ">", "&&")), None)
            assert parse(*words[:end]).command is not None


def test_a_mistyped_command_gets_a_suggestion(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--home", "exec", "exce", "web"])
    assert "did you mean exec?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "argv"),
    [
        ("exec web ls -l --help", ["ls", "-l", "--help"]),
        ("exec -it web -- git log -- --h", ["git", "log", "--", "--h"]),
        ("exec web git log -- file", ["git", "log", "--", "file"]),
    ],
)
def test_a_commands_own_flags_are_left_to_it(words, argv):
    assert command_line(parse(*words.split())) == argv


def test_a_flag_may_come_between_arguments():
    args = parse("fork", "web", "-l", "a=b", "try")
    assert (args.sandbox, args.called, args.label) == ("web", "try", ["a=b"])
    assert parse("rm", "a", "-f", "b").sandbox == ["a", "b"]
    assert parse("checkpoint", "--name", "ready", "web").name == "ready"
    with pytest.raises(SystemExit):
        parse("logs", "web", "--no-such-flag")


def test_home_overrides_the_host_in_the_environment(monkeypatch):
    monkeypatch.setenv("QSBX_HOST", "wss://a.test")
    for words, host in ((["ls"], "wss://a.test"), (["--home", "x", "ls"], None)):
        parsing.apply_environment(args := parse(*words))
        assert args.host == host


DESCRIPTION = """\
name = "web"
Memory = "2G"
pause-after = "1m"
idle = "never"
allow = ["a.test"]
allow_files = "rules.txt"
ssh_keys = ["keys/friend.pub"]

[env]
PORT = 8000
MODE = "file"

[volumes]
"/models" = "models:ro"

[secrets]
KEY = ["a.test"]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_flags_add_to_a_file_however_it_was_saved(tmp_path, monkeypatch, encoding, newline):
    monkeypatch.setenv("KEY", "value")
    (file := tmp_path / "sandbox.toml").write_text(DESCRIPTION, encoding, newline=newline)
    (env := tmp_path / "env").write_text("# note\n\n A=b = c\nKEY\n", encoding, newline=newline)
    flags = ("-m", "4G", "--allow", "b.test", "-e", "MODE=flag", "--env-file", env)
    assert given_options("-f", file, *flags) == {
        "name": "web",
        "memory": "4G",
        "pause_after": "1m",
        "idle": None,
        "allow": ["a.test", tmp_path / "rules.txt", "b.test"],
        "ssh_keys": [tmp_path / "keys/friend.pub"],
        "env": {"PORT": "8000", "MODE": "flag", "A": "b = c", "KEY": "value"},
        "volumes": {"/models": qsbx.Mount("models", read_only=True)},
        "secrets": {"KEY": qsbx.Secret("value", hosts=["a.test"])},
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("memory = 2G", "is not TOML: .* line 1"),
        ('memroy = "2G"', "did you mean memory"),
        ('env = ["A=b"]', "must be a table"),
        ("env.PYTHON = 3.10", "put it in quotes"),
        ('extra_hosts.a.test = "127.0.0.1"', "a name with a dot"),
        ("allow = [1]", "must be a string"),
        ('secrets.HOME = "hunter2"', "never give the value"),
        ("cpus = 1\nCPUS = 2", "given twice"),
    ],
)
def test_a_fault_in_a_file_is_named(tmp_path, text, cause):
    (file := tmp_path / "sandbox.toml").write_text(text)
    with pytest.raises(qsbx.InvalidOption, match=cause) as caught:
        given_options("-f", file)
    assert str(file) in str(caught.value) and "hunter2" not in str(caught.value)


DOTENV = """\
export A=1
B="x y"
C=8080 # web

D='$HOME ${A}'
E=${A}
F="two
lines"
SET
UNSET
EMPTY=
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_an_env_file_is_read_as_dotenv_with_nothing_expanded(
    tmp_path, monkeypatch, encoding, newline
):
    monkeypatch.setenv("SET", "here")
    monkeypatch.delenv("UNSET", raising=False)
    (file := tmp_path / ".env").write_text(DOTENV, encoding, newline=newline)
    assert given_options("--env-file", file)["env"] == {
        "A": "1",
        "B": "x y",
        "C": "8080",
        "D": "$HOME ${A}",
        "E": "${A}",
        "F": "two\nlines",
        "SET": "here",
        "EMPTY": "",
    }


@pytest.mark.parametrize("line", ['A="hunter2', "A hunter2", "=hunter2"])
def test_a_faulty_line_of_an_env_file_is_named_and_not_quoted(tmp_path, line):
    (file := tmp_path / ".env").write_text(f"GOOD=1\n\n\n{line}\n")
    with pytest.raises(qsbx.InvalidOption, match=r"\.env, line 4") as caught:
        given_options("--env-file", file)
    assert "hunter2" not in str(caught.value)


def test_the_manuals_file_is_one_that_works(tmp_path, monkeypatch):
    monkeypatch.setenv("API_KEY", "value")
    text = (ROOT / "docs/cli.md").read_text().split("```toml")[1].split("```")[0]
    (file := tmp_path / "sandbox.toml").write_text(text)
    assert given_options("-f", file)["name"] == "web"


@given(
    strategies.lists(strategies.sampled_from([b"a", b"\n"])).map(b"".join),
    strategies.integers(0, 5),
)
def test_the_last_lines_are_those_of_tail(data, count):
    lines = data.splitlines(keepends=True)
    assert last_lines(data, count) == b"".join(lines[max(0, len(lines) - count) :])


def test_bash_completes_commands_flags_and_names(newcomer):
    newcomer.run("volume", "create", "cache", "--size", "16M")
    script = """
        eval "$(qsbx completion bash)"
        for COMP_LINE; do
            COMP_POINT=${#COMP_LINE}
            _python_argcomplete qsbx 2>/dev/null
            echo "${COMPREPLY[*]}"
        done
    """
    lines = ("qsbx ssh", "qsbx exec --det", "qsbx checkpoint l", "qsbx volume rm c")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    out = newcomer.run(*lines, command=["bash", "-c", script, "bash"], PATH=path)
    found = [line.split() for line in out.splitlines()]
    assert found == [["ssh", "ssh-config"], ["--detach"], ["ls", "list"], ["cache"]]


def test_systemd_accepts_the_unit(tmp_path):
    unit = (ROOT / "deploy/qsbx.service").read_text()
    installed = unit.replace("/opt/qsbx/bin", str(Path(sys.executable).parent))
    (file := tmp_path / "qsbx.service").write_text(installed)
    # It makes /run/systemd if that is missing, as in a container, which only root could.
    own_run = ["bwrap", "--dev-bind", "/", "/", "--tmpfs", "/run"]
    argv = [*own_run, "systemd-analyze", "verify", file]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (done.returncode, "qsbx.service" in done.stderr) == (0, False), done.stderr


def test_removing_images_goes_on_after_a_failure(newcomer):
    done = newcomer.attempt("image", "rm", "one", "two")
    assert done.returncode == 1
    assert b"'one'" in done.stderr and b"'two'" in done.stderr
    assert newcomer.run("image", "ls", "-q") == ""


def test_a_volume_goes_through_a_pipe_and_no_archive_is_typed(newcomer):
    newcomer.run("volume", "create", "cache", "--size", "16M")
    archive = newcomer.attempt("volume", "export", "cache").stdout
    assert newcomer.run("volume", "import", "-", "--name", "copy", stdin=archive) == "copy\n"
    for kind in ("volume", "checkpoint", "image"):
        with newcomer.terminal(kind, "import", "-") as terminal:
            terminal.expect("an archive is not typed")


@pytest.mark.parametrize(
    "words",
    [
        "drain --undo --wait",
        "fleet drain url --wait",
        "expose web 80 --ttl",
        "token create --ttl",
        "token create --max-ttl",
        "run --timeout",
    ],
)
def test_a_time_can_be_never(words):
    name = words.rpartition("--")[2].replace("-", "_")
    assert getattr(parse(*words.split(), "Never"), name) is None
    assert getattr(parse(*words.split(), "5m"), name) == "5m"
