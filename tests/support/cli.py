"""Running the `qsbx` command."""

import subprocess
import sys

QSBX = [sys.executable, "-m", "qsbx"]


def qsbx(*args, stdin=b"", command=QSBX, **options):
    """Run it to its end. Whatever happens, it must not show a traceback."""
    done = subprocess.run([*command, *map(str, args)], input=stdin, capture_output=True, **options)
    assert b"Traceback" not in done.stderr, done.stderr.decode()
    return done
