"""The image's users, and acting as one. For worker threads."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from . import linux
from .calls import Refusal


class User(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str
    shell: str


ROOT = User("root", 0, 0, (0,), "/root", "/bin/sh")


class _Table:
    """/etc/passwd or /etc/group. If the file goes, its last contents still hold."""

    def __init__(self, path: str, columns: int) -> None:
        self._path = path
        self._columns = columns
        self._stamp: object = None
        self._rows: list[list[str]] = []

    def rows(self) -> list[list[str]]:
        try:
            stat = os.stat(self._path)
            if (stamp := (stat.st_ino, stat.st_ctime_ns, stat.st_size)) != self._stamp:
                with open(self._path, "rb") as file:
                    lines = os.fsdecode(file.read()).splitlines()
                rows = ((line.strip() + "::::::").split(":")[: self._columns] for line in lines)
                self._rows = [row for row in rows if row[2].isdecimal() and row[0][:1] != "#"]
                self._stamp = stamp
        except OSError:
            pass
        return self._rows


_passwd, _group = _Table("/etc/passwd", 7), _Table("/etc/group", 4)
_found: dict[str, tuple[object, object, User]] = {}


def find(spec: str) -> User:
    """Return the user for a name or number, with an optional `:group`."""
    users, groups = _passwd.rows(), _group.rows()
    known = _found.get(spec)
    if known is not None and known[0] is users and known[1] is groups:
        return known[2]
    name, _, group = spec.partition(":")
    user = _find_user(name, users, groups)
    if group:
        gid = next((row[2] for row in groups if row[0] == group), group)
        if not _is_id(gid):
            raise Refusal("invalid", f"the guest has no group named {group!r}")
        user = user._replace(gid=int(gid), groups=(int(gid),))
    if len(_found) > 64:
        _found.clear()
    _found[spec] = (users, groups, user)
    return user


def _find_user(name: str, users: list[list[str]], groups: list[list[str]]) -> User:
    for login, _, uid, gid, _, home, shell in users:
        if name in (login, uid) and gid.isdecimal():
            extra = (int(row[2]) for row in groups if login in row[3].split(","))
            return User(login, int(uid), int(gid), (int(gid), *extra), home or "/", shell)
    if name in ("root", "0"):
        return ROOT
    if _is_id(name):
        return User(name, int(name), 0, (0,), "/", "/bin/sh")  # In root's group, as in Docker.
    raise Refusal("invalid", f"the guest has no user named {name!r}")


def _is_id(text: str) -> bool:
    return text.isdecimal() and int(text) < 1 << 31


@contextlib.contextmanager
def acting_as(user: User, *, real: bool = False) -> Iterator[None]:
    """Give this thread the user's permissions; or with `real`, just the user's real ids."""
    uid, gid = ((user.uid, 0), (user.gid, 0)) if real else ((0, user.uid), (0, user.gid))
    linux.set_thread_groups(user.groups)
    linux.set_thread_gid(*gid)
    linux.set_thread_uid(*uid)
    try:
        yield
    finally:
        linux.set_thread_uid(0, 0)
        linux.set_thread_gid(0, 0)
