"""Hosts on which bubblewrap is no use."""

import os
from pathlib import Path


def path_without(folder, names=("bwrap",)):
    """Return a PATH that has all the programs of this one but `names`, as links in `folder`."""
    folder.mkdir()
    for place in os.get_exec_path():
        for program in Path(place).absolute().glob("*"):
            if program.name not in names and not (folder / program.name).is_symlink():
                (folder / program.name).symlink_to(program)
    return str(folder)


def path_with_broken(folder):
    """Return a PATH whose bwrap fails, as where user namespaces are denied."""
    folder.mkdir()
    (folder / "bwrap").write_text("#!/bin/sh\necho 'No permissions' >&2; exit 1\n")
    (folder / "bwrap").chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"
