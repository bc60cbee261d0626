"""The resource `qsbx_volume` and the data source `qsbx_image`."""

import contextlib
from typing import Any, ClassVar

import qsbx

from ._resource import Block, Resource, Values, attribute, is_known, report, size_text, whole_mib


class Volume(Resource):
    """A named volume."""

    NAME = "volume"
    ATTRIBUTES: ClassVar[list[Any]] = [
        attribute("id", "What a sandbox's volumes refer to.", computed=True),
        attribute("name", "Unique on the host.", required=True, requires_replace=True),
        attribute(
            "size",
            "A size, such as 20G.",
            normalise=whole_mib,
            optional=True,
            computed=True,
            requires_replace=True,
        ),
        attribute("keep", "Unless false, a destroy leaves it on the host.", "bool", optional=True),
    ]

    def check(self, name: str, value: Any) -> None:
        if name == "name":
            qsbx.Mount(value)
        elif name == "size":
            qsbx.check_options(disk=size_text((whole_mib(value) or 0) << 20))

    def plan(self, context: Any, state: Values, planned: Values) -> Values:
        if context.changed_fields & {"name", "size"} == {"size"} and state["keep"] is not False:
            error = qsbx.InvalidOption(
                f"the volume {state['name']} is kept, and its size cannot change",
                hint="give it a new name too; or to lose its data, first apply keep = false",
            )
            report(context.diagnostics, error, "size")
        return planned

    async def make(self, host: qsbx.Host, planned: Values) -> Values:
        size = {"size": planned["size"]} if is_known(planned["size"]) else {}
        info = await host.volumes.create(planned["name"], **size)
        return {**planned, "id": info.name, "size": size_text(info.size), **size}

    async def refresh(self, host: qsbx.Host, state: Values) -> Values | None:
        # The operator's own comes before a tenant's of the same name.
        for info in sorted(await host.volumes.list(), key=lambda info: info.tenant is not None):
            if info.name == state["id"]:
                same = whole_mib(state["size"]) == info.size >> 20
                return state if same else {**state, "size": size_text(info.size)}
        return None

    async def change(self, host: qsbx.Host, state: Values, planned: Values) -> Values:
        return planned

    async def remove(self, host: qsbx.Host, state: Values) -> None:
        if state["keep"] is False:
            with contextlib.suppress(qsbx.NotFound):
                await host.volumes.remove(state["id"])

    async def adopt(self, host: qsbx.Host, key: str) -> Values:
        if (state := await self.refresh(host, self.blank() | {"id": key, "name": key})) is None:
            raise qsbx.NotFound(f"there is no volume named {key!r}")
        return state


class Image(Block):
    """An image that the host has."""

    NAME = "image"
    ATTRIBUTES: ClassVar[list[Any]] = [
        attribute("name", "Its name.", required=True),
        attribute("digest", "The digest of its root filesystem.", computed=True),
        attribute("arch", "Its architecture.", computed=True),
        attribute("size", "Its size in bytes.", "number", computed=True),
    ]

    def read(self, context: Any, config: Values) -> Values | None:
        async def find(host: qsbx.Host) -> Values:
            image = await host.images.inspect(config["name"])
            found = {each.name: getattr(image, each.name) for each in self.ATTRIBUTES}
            return {**found, "name": config["name"]}

        return self._connector.run(context, find, None)
