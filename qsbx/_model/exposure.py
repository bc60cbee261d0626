"""Requests about the guest ports that the HTTP gateway serves."""

from .address import parse_endpoint
from .checks import check_range
from .errors import InvalidOption
from .records import Exposure
from .requests import SandboxRequest
from .transport import Access, Done, Scope, request
from .units import parse_duration

MAX_ORIGINS = 64


def parse_origins(origins: object) -> tuple[str, ...]:
    listed = [origins] if isinstance(origins, str) else origins
    if not isinstance(listed, list | tuple) or len(listed) > MAX_ORIGINS:
        raise InvalidOption(f"embed must be a list of up to {MAX_ORIGINS} origins")
    parsed = (str(parse_endpoint(each, "embed", ("http", "https"))) for each in listed)
    return tuple(dict.fromkeys(parsed))


@request("expose", Scope.MANAGE, audit="port ttl embed", repeatable=False, access=Access.ANY)
class Expose(SandboxRequest[str]):
    port: int
    ttl: float | None
    embed: tuple[str, ...] = ()

    def __attrs_post_init__(self) -> None:
        check_range("port", "None" if self.port is None else self.port, 1, 65535)
        if self.ttl is not None:
            parse_duration(self.ttl, "ttl")
        if parse_origins(self.embed) != self.embed:
            raise InvalidOption("embed must have each origin in its plain form")


@request("list_exposures", Scope.READ)
class ListExposures(SandboxRequest[tuple[Exposure, ...]]): ...


@request("unexpose", Scope.MANAGE, audit="key", repeatable=False, access=Access.ANY)
class Unexpose(SandboxRequest[Done]):
    """`key` is an exposure's id or origin."""

    key: str
