"""Whom a call in a guest acts as, and where its paths lead."""

import base64
import contextlib
import os
import pathlib
import posixpath
import stat
from typing import Annotated, Any

import attrs
from fastapi import Depends, Request

from qsbx_images import RECIPES

from ..._api.host import Host
from ..._api.sandbox import Sandbox
from ..._model.errors import NotFound
from ..._model.info import SandboxInfo
from ..._model.results import FileInfo
from ..._model.tokens import TokenInfo
from . import lifetime
from .lifetime import Lifetime
from .wire import Refused, gone, timestamp

_USER, _HOME = "user", "/home/user"
# It takes the number of the image's own user, so the two share their files.
_ADD_USER = f"""set -e
[ -d {_HOME} ] && exit
cp -a /home/agent {_HOME}
sed -i '/^agent:/{{h;s,agent,{_USER},g;G}}' /etc/passwd /etc/shadow /etc/group
echo '{_USER} ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/{_USER}
"""
_METADATA = "e2b."
_TABLE_BYTES = 256 << 10
_TYPES = {"dir": "FILE_TYPE_DIRECTORY", "symlink": "FILE_TYPE_SYMLINK"}
_FORMATS = {"dir": stat.S_IFDIR, "symlink": stat.S_IFLNK, "fifo": stat.S_IFIFO}


def _has_user(info: SandboxInfo) -> bool:
    return info.image in RECIPES and Lifetime.of(info).template is not None


async def add_user(sb: Sandbox, info: SandboxInfo) -> None:
    """Programs for E2B count on its account. An image that is not ours keeps its own."""
    if _has_user(info):
        await sb.run(["sh", "-c", _ADD_USER], user="root", check=True)


@attrs.define
class Guest:
    sb: Sandbox
    info: SandboxInfo
    asked_user: str | None
    _names: dict[str, dict[str, str]] = attrs.Factory(dict)

    @property
    def user(self) -> str | None:
        return self.asked_user or (_USER if _has_user(self.info) else None)

    async def _table(self, name: str) -> list[list[str]]:
        """Return the rows at the start of a table of accounts, which the guest could make huge."""
        try:
            data = await self.sb.files.read_bytes(f"/etc/{name}", length=_TABLE_BYTES)
        except FileNotFoundError:
            return []
        rows = (line.split(":") for line in data.decode(errors="replace").splitlines())
        return [row for row in rows if len(row) > 2]

    async def _name(self, table: str, id: int) -> str:
        if table not in self._names:
            self._names[table] = {
                row[2]: row[0][:256] for row in reversed(await self._table(table))
            }
        return self._names[table].get(str(id), str(id))

    async def home(self) -> str:
        if self.user is None:
            return self.info.workdir
        if self.user == _USER and _has_user(self.info):
            return _HOME
        for row in await self._table("passwd"):
            if row[0] == self.user and len(row) > 5:
                return row[5]
        raise Refused(401, f"the guest has no user {self.user[:200]!r}")

    async def path(self, given: str) -> str:
        if not given.startswith("/"):
            given = posixpath.join(
                await self.home(), given.removeprefix("~/") if given != "~" else ""
            )
        return str(pathlib.PurePosixPath(given))

    async def stat(self, path: str) -> dict[str, Any]:
        found = await self.sb.files.stat(path, follow_symlinks=False, user=self.user)
        return await self.entry(path, found)

    async def entry(self, path: str, found: FileInfo) -> dict[str, Any]:
        """A link has the type of what it leads to, if that is there."""
        kind, link = found.kind, {}
        if found.target is not None:
            target = posixpath.normpath(posixpath.join(posixpath.dirname(path), found.target))
            link = {"symlinkTarget": valid_text(target)}
            with contextlib.suppress(OSError):
                kind = (await self.sb.files.stat(path, user=self.user)).kind
        return {
            "name": valid_text(posixpath.basename(path) or "/"),
            "path": valid_text(path),
            "type": _TYPES.get(kind, "FILE_TYPE_FILE"),
            "size": str(found.size),
            "mode": found.mode & 0o777,
            "permissions": stat.filemode(_FORMATS.get(found.kind, stat.S_IFREG) | found.mode),
            "owner": await self._name("passwd", found.uid),
            "group": await self._name("group", found.gid),
            "modifiedTime": timestamp(found.mtime),
            "metadata": metadata(found),
            **link,
        }

    async def set_metadata(self, path: str, wanted: dict[str, str]) -> None:
        """A write keeps a file's attributes, and in E2B it replaces the metadata."""
        old = (await self.sb.files.stat(path, user=self.user)).attributes
        changes: dict[str, str | None] = {x: None for x in old if x.startswith(_METADATA)}
        if changes := changes | {_METADATA + name: value for name, value in wanted.items()}:
            await self.sb.files.set_attributes(path, changes, user=self.user)


def metadata(found: FileInfo) -> dict[str, str]:
    ours = ((name, value) for name, value in found.attributes.items() if name.startswith(_METADATA))
    return {valid_text(name.removeprefix(_METADATA)): valid_text(value) for name, value in ours}


def valid_text(name: str) -> str:
    """The protocol's text is UTF-8, and a file's name need not be."""
    return os.fsencode(name).decode(errors="replace")


def _asked_user(request: Request) -> str | None:
    scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return request.query_params.get("username")
    try:
        return base64.b64decode(encoded).decode().partition(":")[0]
    except ValueError:
        raise Refused(401, "the user's name is not in base64") from None


async def running(host: Host, id: str, token: TokenInfo) -> tuple[Sandbox, SandboxInfo]:
    """Find a sandbox, and resume it if use is to do that."""
    try:
        sb = await host.get(id)
        info = await sb.info()
    except NotFound:
        raise gone() from None
    if sb.id != id:  # Another has taken the id as its name.
        raise gone()
    if (kept := Lifetime.of(info)).is_paused or lifetime.is_off(info):
        if not kept.auto_resume:
            raise gone("is paused")
        await lifetime.resume(sb, token, None, reboot=False)
    return sb, info


async def _guest(request: Request) -> Guest:
    host, token = request.scope["qsbx.host"], request.scope["qsbx.credentials"].token
    sb, info = await running(host, request.headers["e2b-sandbox-id"], token)
    return Guest(sb, info, _asked_user(request))


OwnGuest = Annotated[Guest, Depends(_guest)]
