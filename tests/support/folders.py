"""Folders for tests of a sync: filling, describing, and changing them at random."""

import os
import stat
import subprocess

GIT_ENV = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_SYSTEM": os.devnull}
_PATHS = ("a", "b", "d", "d/a", "d/b", "d/e", "d/e/a", "f/a")


def fill(top, files):
    for path, text in files.items():
        (top / path).parent.mkdir(parents=True, exist_ok=True)
        (top / path).write_text(text)
    return top


def describe(top):
    """Return each file's text, each link's target after "->", and None for each folder."""
    found = {}
    for parent, folders, files in os.walk(top):
        folders[:] = [name for name in folders if name != ".git"]
        for path in (os.path.join(parent, name) for name in folders + files):
            mode, text = os.lstat(path).st_mode, None
            if stat.S_ISLNK(mode):
                text = f"->{os.readlink(path)}"
            elif stat.S_ISREG(mode):
                with open(path, errors="replace") as file:
                    text = file.read()
            found[os.path.relpath(path, top)] = text
    return found


def texts(top):
    return {path: text for path, text in describe(top).items() if text is not None}


def git(top, *words, stdin=""):
    command, env = ["git", "-C", top, *words], os.environ | GIT_ENV
    return subprocess.run(command, input=stdin, capture_output=True, text=True, env=env).stdout


def random_change(chance, token):
    """Return a script for one change, which is given a folder to move things to as $1.

    It prints "+" and the token if it has written that. It replaces nothing unseen: what it moves
    away it prints, so that those tokens are known to have been given up.
    """
    path, other = chance.choice(_PATHS), chance.choice(_PATHS)
    parent = f"mkdir -p {os.path.dirname(path) or '.'}"
    remove = f'mv -T {path} "$1/{token}" && grep -rh . "$1/{token}"'
    return chance.choice(
        [
            *[f"{parent} && echo {token} >>{path} && echo +{token}"] * 3,
            *[f"{remove}; set -C; {parent} && echo {token} >{path} && echo +{token}"] * 2,
            remove,
            f"{remove}; mkdir -p {path}",
            f"mv -nT {path} {other}",
            f"test -f {path} && chmod u{chance.choice('+-')}x {path}",
        ]
    )


class Tokens:
    """The tokens that random changes have written, and have not given up."""

    def __init__(self):
        self.owed, self.checked = set(), 0

    def note(self, output):
        self.owed |= {word[1:] for word in output.split() if word[0] == "+"}
        self.owed -= set(output.split())

    def lost_from(self, *tops):
        self.checked += len(self.owed)
        return self.owed - {word for top in tops for word in " ".join(texts(top).values()).split()}
