"""Requests about a home's images."""

from .info import ImageInfo
from .requests import ADMIN, READ, SandboxRequest
from .seam import Done, R, Request, request, request_base


@request_base
class ImageRequest(Request[R]):
    """A request about the catalogue, which all tenants share."""


@request("build_image", ADMIN, audit="name")
class BuildImage(ImageRequest[ImageInfo]):
    name: str
    force: bool


@request("list_images", READ)
class ListImages(ImageRequest[tuple[ImageInfo, ...]]): ...


@request("remove_image", ADMIN, audit="name", repeatable=False)
class RemoveImage(ImageRequest[Done]):
    name: str


@request("import_image", ADMIN, audit="name", repeatable=False)
class ImportImage(ImageRequest[ImageInfo]):
    upload: str
    name: str | None


@request("commit", ADMIN, audit="name", repeatable=False)
class CommitImage(SandboxRequest[ImageInfo]):
    name: str
