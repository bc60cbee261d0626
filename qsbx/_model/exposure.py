"""Requests about the guest ports that the HTTP gateway serves."""

from .checks import check_range
from .records import Exposure
from .requests import SandboxRequest
from .transport import Access, Done, Scope, request
from .units import parse_duration


@request("expose", Scope.MANAGE, audit="port ttl", repeatable=False, access=Access.ANY)
class Expose(SandboxRequest[str]):
    port: int
    ttl: float | None

    def __attrs_post_init__(self) -> None:
        check_range("port", "None" if self.port is None else self.port, 1, 65535)
        if self.ttl is not None:
            parse_duration(self.ttl, "ttl")


@request("list_exposures", Scope.READ)
class ListExposures(SandboxRequest[tuple[Exposure, ...]]): ...


@request("unexpose", Scope.MANAGE, audit="key", repeatable=False, access=Access.ANY)
class Unexpose(SandboxRequest[Done]):
    """`key` is an exposure's id or origin."""

    key: str
