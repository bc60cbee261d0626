"""Requests about a home's images."""

import re

import attrs

from .errors import InvalidOption
from .info import ImageInfo
from .options import Options
from .records import Defaults
from .requests import ADMIN, READ, SandboxRequest
from .transport import Access, Done, Request, request

MAX_OCI_LAYERS = 256  # Docker stops at about half of this.


@request("build_image", ADMIN, audit="name")
class BuildImage(Request[ImageInfo]):
    name: str
    force: bool


@request("list_images", READ, access=Access.ANY)
class ListImages(Request[tuple[ImageInfo, ...]]): ...


@request("remove_image", ADMIN, audit="name", repeatable=False)
class RemoveImage(Request[Done]):
    name: str


@request("import_image", ADMIN, audit="name", repeatable=False)
class ImportImage(Request[ImageInfo]):
    upload: str
    name: str | None


def _check_diff_ids(_: object, __: object, diff_ids: tuple[str, ...]) -> None:
    if len(diff_ids) > MAX_OCI_LAYERS:
        raise InvalidOption(f"the image has more than {MAX_OCI_LAYERS} layers")
    for id in diff_ids:
        if not re.fullmatch("sha256:[0-9a-f]{64}", id):
            raise InvalidOption(f"a layer's id is {id[:80]!r}, which is not a SHA-256 digest")


@attrs.frozen(kw_only=True)
class ImagePlan:
    """The host has the first `present` layers."""

    present: int


@request("plan_image", ADMIN)
class PlanImage(Request[ImagePlan]):
    """Check that a name is free for the OCI layers with these digests, and say which to send."""

    name: str
    diff_ids: tuple[str, ...] = attrs.field(validator=_check_diff_ids)


@request("assemble_image", ADMIN, audit="name", repeatable=False)
class AssembleImage(Request[ImageInfo]):
    """Make an image of OCI layers. Each has an upload, unless the plan had it as present."""

    name: str
    arch: str
    defaults: Defaults
    diff_ids: tuple[str, ...] = attrs.field(validator=_check_diff_ids)
    uploads: tuple[str | None, ...]

    def __attrs_post_init__(self) -> None:
        if not self.diff_ids or len(self.uploads) != len(self.diff_ids):
            raise InvalidOption("the image lacks layers")
        Options(user=self.defaults.user, workdir=self.defaults.workdir, env=self.defaults.env)


@request("prepare_image", ADMIN, audit="options")
class PrepareImage(Request[Done]):
    options: Options


@request("commit", ADMIN, audit="name", repeatable=False)
class CommitImage(SandboxRequest[ImageInfo]):
    name: str
