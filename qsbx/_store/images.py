"""The images of a home, by each tenant's names. All calls block."""

import hashlib
from pathlib import Path

from .._model import references
from .._model.errors import InvalidOption
from .._model.names import check_name, is_name
from .._model.records import Image
from .folders import Folder
from .repository import Repository


class Images(Repository[Image]):
    """A tenant sees its own and the operator's. `name` is in the spelling of `parse_image_name`."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, Image, "image")

    def place(self, name: str, tenant: str | None) -> Folder:
        """A name that a file cannot have is hashed, with a "_" that starts no other."""
        key = name if is_name(name) else "_" + hashlib.sha256(name.encode()).hexdigest()[:32]
        suffix = "" if tenant is None else f"@{check_name(tenant, 'tenant')}"
        return Folder(self._path / (key + suffix))

    def folder_of(self, image: Image) -> Folder:
        return self.place(image.name, image.tenant)

    def of(self, tenant: str | None) -> list[Image]:
        """Return one tenant's own, or the operator's."""
        keys = (key for key in self.list_keys() if (key.partition("@")[2] or None) == tenant)
        return [image for _, image in self.items(among=keys)]

    def seen_by(self, tenant: str | None) -> list[Image]:
        return [image for owner in _owners(tenant) for image in self.of(owner)]

    def named(self, name: str, tenant: str | None) -> Image | None:
        """Return the image of exactly this name. This reads no other record."""
        found = (self.place(name, owner).read(Image) for owner in _owners(tenant))
        return next(filter(None, found), None)

    def matching(self, name: str, tenant: str | None) -> list[Image]:
        """Return the names of the one image that a name, short name, id or digest stands for."""
        if (image := self.named(name, tenant)) is not None:
            return [image]
        wanted, id = references.parse(name), references.as_id(name)

        def matches(image: Image) -> bool:
            own = references.parse(image.name)
            if wanted.digest is not None:
                return own.repository == wanted.repository and wanted.digest in image.all_digests()
            has_id = id is not None and any(each.startswith(id) for each in image.all_digests())
            return has_id or own.short_name == name

        for owner in _owners(tenant):
            if found := list(filter(matches, self.of(owner))):
                if any(
                    (x.digest, x.defaults) != (found[0].digest, found[0].defaults) for x in found
                ):
                    names = ", ".join(sorted(image.name for image in found)[:10])
                    raise InvalidOption(f"{name!r} stands for several images", hint=f"say {names}")
                return found
        return []


def _owners(tenant: str | None) -> list[str | None]:
    return [None] if tenant is None else [tenant, None]
