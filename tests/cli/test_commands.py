import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import homes, processes
from tests.support.cli import QSBX, qsbx

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_run_passes_stdin_output_and_the_exit_status(home):
    data = os.urandom(300_000)
    done = qsbx("run", "-e", "A=b", "--", "sh", "-c", "cat; echo $A >&2; exit 3", stdin=data)
    assert (done.returncode, done.stdout) == (3, data)
    assert done.stderr.endswith(b"b\n")
    assert homes.leftovers(home) == []


def test_run_gives_one_word_with_spaces_to_a_shell_and_reports_a_timeout(home):
    done = qsbx("run", "--timeout", "3s", "echo began; sleep 1000")
    assert (done.returncode, done.stdout) == (124, b"began\n")
    assert b"timed out" in done.stderr


@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_run_streams_and_cleans_up_when_cut_short(home, ending):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*QSBX, "run", "--", "yes"], **pipes) as process:
        assert process.stdout.readline() == b"y\n"
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert process.wait() == (130 if ending == "interrupt" else 141)
        assert b"Traceback" not in process.stderr.read()
    assert homes.leftovers(home) == processes.vms_in(home) == []


@pytest.mark.parametrize(
    ("args", "env", "cause"),
    [
        (["--image", "ubuntu"], {}, "no image named 'ubuntu'"),
        (["--memory", "lots"], {}, "memory='lots' is not a size"),
        (["--name", "../x"], {}, "not a valid sandbox name"),
        (["--volume", "/home:/home"], {}, "is not NAME:PATH"),
        ([], {"QSBX_QEMU": "/no/qemu"}, "QSBX_QEMU names /no/qemu"),
        ([], {"QSBX_QEMU": "/bin/false"}, "exited with status 1"),
        ([], {"QSBX_HOME": "/proc/qsbx"}, "cannot use /proc/qsbx as the qsbx home"),
    ],
)
def test_bad_input_gets_one_error_with_a_hint(home, args, env, cause):
    done = qsbx("run", *args, "--", "true", env={**os.environ, **env})
    text = done.stderr.decode()
    assert (done.returncode, done.stdout) == (125, b"")
    assert (text.count("qsbx: error:"), text.count("hint:")) == (1, 1)
    assert cause in text


def test_doctor_passes_here_and_gives_the_fix_for_what_is_missing(home):
    done = qsbx("doctor", "--json")
    assert done.returncode == 0
    names = list(dict.fromkeys(check["name"] for check in json.loads(done.stdout)))
    assert names == ["QEMU", "KVM", "Confinement", "Image builder", "Home", "Disk space"]

    done = qsbx("doctor", env={"PATH": "/nowhere", "QSBX_HOME": str(home)})
    assert done.returncode == 1
    assert b"fix: sudo apt-get install qemu-system" in done.stdout
    assert b"fix: sudo apt-get install mmdebstrap" in done.stdout


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["doctor"], b"takes no --host"),
        (["serve"], b"takes no --host"),
        (["--proxy", "http://proxy.test", "ls"], b"--proxy has no effect"),
    ],
)
def test_a_global_flag_that_would_have_no_effect_is_refused(home, scratch, words, said):
    done = qsbx("--host", f"unix://{scratch}/socket", *words)
    assert (done.returncode, done.stdout) == (2, b"")
    assert said in done.stderr


def test_doctor_ignores_the_server_that_the_environment_names(home, scratch):
    assert qsbx("doctor", env={**os.environ, "QSBX_HOST": f"unix://{scratch}/no"}).returncode == 0


@pytest.mark.slow
def test_an_image_goes_through_a_pipe_into_an_empty_home_and_runs_with_no_builder(home, scratch):
    other = scratch / "other"
    with subprocess.Popen(
        [*QSBX, "image", "export", "base", "-"], stdout=subprocess.PIPE
    ) as source:
        subprocess.run(
            [*QSBX, "--home", other, "image", "import", "-"], stdin=source.stdout, check=True
        )
    (original,), (copy,) = (
        json.loads(qsbx("--home", each, "image", "list", "--json").stdout) for each in (home, other)
    )
    assert copy == original
    assert qsbx("--home", other, "run", "--", "id", "-un").stdout == b"agent\n"
    assert list(other.glob("runtimes/*")) == []

    assert b"base" in qsbx("--home", other, "image", "ls").stdout
    assert qsbx("--home", other, "image", "rm", "base").returncode == 0
    assert list(other.glob("images/*")) == []
    left = [json.loads(each.read_text()) for each in other.glob("templates/*/record.json")]
    assert [each["image"] for each in left] == [""]  # A blank, which serves any image.


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["image", "rm", "nothing"], "no image named 'nothing'"),
        (["image", "build", "nothing"], "no recipe"),
        (["image", "import", "/no/such/file"], "No such file"),
        (["image", "import", __file__], "neither a tar archive nor an export"),
        (["image", "export", "base", "/proc/out"], "cannot use the local path"),
        (["gc", "--template-limit", "5"], "is not a size"),
    ],
)
def test_other_commands_name_the_cause(home, args, cause):
    done = qsbx(*args)
    assert done.returncode == 1
    assert cause in done.stderr.decode()


def test_gc_reports_what_it_removed(home):
    assert b"removed template of base" in qsbx("gc", "--template-limit", "0B").stdout


def test_the_readmes_program_runs(home):
    program = (EXAMPLES.parent / "README.md").read_text().split("```python")[1].split("```")[0]
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "42"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("sleep_and_wake", "The background process counted on"), ("try_three_ways", "+ 1 works")],
)
def test_the_examples_run(home, name, expected):
    assert expected in subprocess.check_output([sys.executable, EXAMPLES / f"{name}.py"], text=True)
