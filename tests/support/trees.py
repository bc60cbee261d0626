"""Random trees, random changes to them, and all that can be said of one."""

import os
import shutil
import stat

from tests.support.commands import MiB, sha256

NAMES = [*"abcdef", ".hidden", "with space", "a\nb", "é", os.fsdecode(b"\xff"), "x" * 255]
# Few, so that files often differ in nothing but their contents.
TIMES = [0, -1_500_000_000, 499_162_500_000_000_000, 1_700_000_000_123_456_789]
SIZES = [0, 1, 7, 7, 7, 5000, 256 << 10, (256 << 10) + 1]


def describe(top):
    """Return each entry's kind, mode, time, attributes, contents and other names."""
    found, names = {}, {}
    for path in sorted([str(top), *_all_in(top)]):
        info, value, xattrs = os.lstat(path), None, None
        if stat.S_ISLNK(info.st_mode):
            value = os.readlink(path)
        else:
            xattrs = {name: os.getxattr(path, name) for name in os.listxattr(path)}
        if stat.S_ISREG(info.st_mode):
            with open(path, "rb") as file:
                value = sha256(file.read())
        name = os.path.relpath(path, top)
        first = names.setdefault(info.st_ino, name)
        found[name] = (stat.filemode(info.st_mode), info.st_mtime_ns, xattrs, value, first)
    return found


def _all_in(top):
    return [os.path.join(at, name) for at, *lists in os.walk(top) for xs in lists for name in xs]


def change(top, chance, count):
    """Make `count` changes. Each puts a new entry, or nothing, in the place of what was there."""
    top = str(top)
    for folder in (folders := [top, *filter(_is_folder, _all_in(top))]):
        os.chmod(folder, stat.S_IMODE(os.stat(folder).st_mode) | 0o700)
    for _ in range(count):
        entries = sorted(_all_in(top))
        folders = [top, *filter(_is_folder, entries)]
        path = os.path.join(chance.choice(folders), chance.choice(NAMES))
        if entries and chance.random() < 0.3:
            path = chance.choice(entries)
        if _is_folder(path):
            shutil.rmtree(path)
        elif os.path.lexists(path):
            os.unlink(path)
        _make(path, chance, [each for each in entries if _is_linkable(each)])
    for folder in sorted(filter(_is_folder, _all_in(top)), reverse=True):
        if chance.random() < 0.3:
            os.chmod(folder, chance.choice([0o755, 0o700, 0o555, 0o750]))
            os.utime(folder, ns=(0, chance.choice(TIMES)))


def _is_folder(path):
    return os.path.isdir(path) and not os.path.islink(path)


def _is_linkable(path):
    return os.path.lexists(path) and not _is_folder(path)


def _make(path, chance, linkable):
    kinds = {"file": 10, "folder": 5, "symlink": 2, "link": 3, "large": 0.5, "nothing": 2}
    (kind,) = chance.choices(list(kinds), list(kinds.values()))
    if kind == "nothing":
        return
    if kind == "link" and linkable:
        os.link(chance.choice(linkable), path, follow_symlinks=False)
        return
    if kind == "symlink":
        os.symlink(chance.choice(["a", "..", "/no/where", *NAMES[-3:]]), path)
    elif kind == "folder":
        os.mkdir(path)
    else:
        with open(path, "wb") as file:
            file.seek(chance.choice([0, 3 * MiB]) * (kind == "large"))
            file.write(chance.randbytes(MiB + 5 if kind == "large" else chance.choice(SIZES)))
            file.truncate(file.tell() + chance.choice([0, 2 * MiB]) * (kind == "large"))
    if kind != "symlink" and chance.random() < 0.15:
        os.setxattr(path, chance.choice(["user.a", "user.b"]), chance.randbytes(3))
    if kind not in ("symlink", "folder"):
        os.chmod(path, chance.choice([0o644, 0o644, 0o644, 0o755, 0o600, 0o444]))
    os.utime(path, ns=(0, chance.choice(TIMES)), follow_symlinks=False)
