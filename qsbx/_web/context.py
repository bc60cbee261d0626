"""What a route is given: the caller's host, and the sandbox that its path names."""

import contextlib
from collections.abc import AsyncIterator
from typing import Annotated, Any

import pydantic
from fastapi import APIRouter, Depends, Path, Query, Request
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute

from .._api.host import Host
from .._api.sandbox import Sandbox
from .._model.errors import InvalidOption
from .replies import DEFAULT_PAGE, MAX_PAGE, Paging

Time = Annotated[float | str, pydantic.Field(description='Seconds, or a text such as "5m".')]
Size = Annotated[str, pydantic.Field(description='Such as "512M" or "2 GiB".')]
Key = Annotated[
    str,
    Path(description="Its name or id."),
    pydantic.AfterValidator(lambda key: key.replace("%2F", "/")),
]


class Body(pydantic.BaseModel):
    """No field is ignored, and none is converted from another type."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    def given(self) -> dict[str, Any]:
        """Return the fields that were sent, so that the library's defaults hold for the rest."""
        return {name: getattr(self, name) for name in self.model_fields_set}


async def _host(request: Request) -> Host:
    host: Host = request.scope["qsbx.host"]
    return host


async def _sandbox(request: Request, sandbox: Key) -> Sandbox:
    return await (await _host(request)).get(sandbox)


async def _paging(
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = DEFAULT_PAGE,
    cursor: Annotated[str, Query(description="The `next` of the page before.")] = "",
) -> Paging:
    return Paging(limit, cursor)


async def _body(request: Request) -> AsyncIterator[AsyncIterator[bytes]]:
    async with contextlib.aclosing(request.stream()) as body:
        yield body


OwnHost = Annotated[Host, Depends(_host)]
Named = Annotated[Sandbox, Depends(_sandbox)]
Paged = Annotated[Paging, Depends(_paging)]
Upload = Annotated[AsyncIterator[bytes], Depends(_body)]


def _query_names(dependant: Dependant) -> set[str]:
    own = {each.alias for each in dependant.query_params}
    return own.union(*map(_query_names, dependant.dependencies))


async def _refuse_unknown_query(request: Request) -> None:
    if unknown := request.query_params.keys() - _query_names(request.scope["route"].dependant):
        raise InvalidOption(f"the route takes no {min(unknown)[:200]!r} in its query")


def router(tag: str, prefix: str = "") -> APIRouter:
    def name_of(route: APIRoute) -> str:
        return route.name

    return APIRouter(
        prefix=f"/v1{prefix}",
        tags=[tag],
        generate_unique_id_function=name_of,
        dependencies=[Depends(_refuse_unknown_query)],
    )
