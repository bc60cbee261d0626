"""Requests about a home's images. Each is the operator's, or with `tenant` that tenant's own."""

import re

import attrs

from .errors import InvalidOption
from .info import Checkpoint, ImageDetails, ImageInfo, SandboxInfo
from .options import Options
from .records import Defaults
from .requests import ADMIN, MANAGE, READ, TENANT, SandboxRequest
from .transport import Access, Done, Key, Request, refers_to, request
from .usage import Usage

MAX_OCI_LAYERS = 256  # Docker stops at about half of this.
MAX_DIGESTS = 16


@request("build_image", ADMIN, audit="name")
class BuildImage(Request[ImageInfo]):
    name: str
    force: bool


@request("list_images", READ, access=Access.ANY)
class ListImages(Request[tuple[ImageInfo, ...]]): ...


@request("inspect_image", MANAGE, audit="name tenant", access=TENANT)
class InspectImage(Request[ImageDetails]):
    """This needs as much as a create does, since the variables may hold a password."""

    name: str
    tenant: str | None = refers_to(Key.TENANT, default=None)


@request("remove_image", ADMIN, audit="name tenant", repeatable=False, access=TENANT)
class RemoveImage(Request[Done]):
    name: str
    tenant: str | None = refers_to(Key.TENANT, default=None)


@request("tag_image", ADMIN, audit="source name", access=TENANT)
class TagImage(Request[ImageInfo]):
    source: str
    name: str
    tenant: str | None = refers_to(Key.TENANT, default=None)
    room: int | None = refers_to(Key.ROOM, default=None)


@request("import_image", ADMIN, audit="name", repeatable=False)
class ImportImage(Request[ImageInfo]):
    """Import an export. No tenant may, since QEMU parses its layers and boots its kernel."""

    upload: str
    name: str | None


def _check_digests(digests: tuple[str, ...], most: int, what: str) -> None:
    if len(digests) > most:
        raise InvalidOption(f"the image has more than {most} {what}s")
    for id in digests:
        if not re.fullmatch("sha256:[0-9a-f]{64}", id):
            raise InvalidOption(f"a {what}'s id is {id[:80]!r}, which is not a SHA-256 digest")


def _check_diff_ids(_: object, __: object, diff_ids: tuple[str, ...]) -> None:
    _check_digests(diff_ids, MAX_OCI_LAYERS, "layer")


@attrs.frozen(kw_only=True)
class Platform:
    """What a host's guests can run. `level` is the 3 of x86-64-v3."""

    arch: str
    level: int


@attrs.frozen(kw_only=True)
class ImagePlan:
    """The host has the first `present` layers. The image will be `tenant`'s."""

    present: int
    platform: Platform
    tenant: str | None


@request("plan_image", ADMIN, access=TENANT)
class PlanImage(Request[ImagePlan]):
    """Check a name, if it is known yet, and say which of the layers with these digests to send."""

    name: str | None
    diff_ids: tuple[str, ...] = attrs.field(default=(), validator=_check_diff_ids)
    tenant: str | None = refers_to(Key.TENANT, default=None)


@request("assemble_image", ADMIN, audit="name id", repeatable=False, access=TENANT)
class AssembleImage(Request[ImageInfo]):
    """Make an image of OCI layers. Each has an upload, unless the plan had it as present.

    The first of `diff_ids` may be the digest of one of the host's images, and stands for all of it.
    """

    name: str
    arch: str
    defaults: Defaults
    diff_ids: tuple[str, ...] = attrs.field(validator=_check_diff_ids)
    uploads: tuple[str | None, ...] = refers_to(Key.UPLOAD)
    id: str | None = None
    digests: tuple[str, ...] = ()
    tenant: str | None = refers_to(Key.TENANT, default=None)
    room: int | None = refers_to(Key.ROOM, default=None)

    def __attrs_post_init__(self) -> None:
        if not self.diff_ids or len(self.uploads) != len(self.diff_ids):
            raise InvalidOption("the image lacks layers")
        _check_digests((*self.digests, *filter(None, [self.id])), MAX_DIGESTS, "manifest")
        Options(user=self.defaults.user, workdir=self.defaults.workdir, env=self.defaults.env)


@request("prepare_image", ADMIN, audit="options")
class PrepareImage(Request[Done]):
    options: Options


@request("commit", ADMIN, audit="name", repeatable=False, access=TENANT)
class CommitImage(SandboxRequest[ImageInfo]):
    name: str
    tenant: str | None = refers_to(Key.TENANT, default=None)

    def cost(self, sandbox: SandboxInfo | None, checkpoint: Checkpoint | None) -> Usage:
        assert sandbox is not None
        return Usage(disk=sandbox.disk)
