"""The provider's interface to the `tf` framework."""

from typing import Any

from tf.runner import run_provider
from tf.schema import Schema

from ._install import SOURCE
from ._resource import Block, Connector, Opener, Values, attribute
from ._sandbox import Sandbox
from ._stored import Image, Volume

_SETTINGS = {
    "home": "The home on this machine to use.",
    "host": "The URL of a server to use instead.",
    "token_file": "A file that has the server's token.",
    "ca_certs": "A PEM file that verifies the server.",
}


class _Provider:
    def __init__(self, connector: Connector) -> None:
        self._connector = connector

    def full_name(self) -> str:
        return SOURCE

    def get_model_prefix(self) -> str:
        return "qsbx_"

    def get_provider_schema(self, diagnostics: Any) -> Any:
        return Schema([attribute(name, text, optional=True) for name, text in _SETTINGS.items()])

    def validate_config(self, diagnostics: Any, config: Values) -> None:
        if config["home"] and config["host"]:
            diagnostics.add_error("home and host cannot both be given")

    def configure_provider(self, diagnostics: Any, config: Values) -> None:
        self._connector.settings = config

    def get_resources(self) -> list[type[Block]]:
        return [Sandbox, Volume]

    def get_data_sources(self) -> list[type[Block]]:
        return [Image]

    def get_functions(self) -> list[type]:
        return []

    def new_resource(self, kind: type[Block]) -> Block:
        return kind(self._connector)

    new_data_source = new_resource


def serve(opener: Opener) -> None:
    """Answer the `tofu` that started this process. `opener` gets the provider block's settings."""
    connector = Connector(opener)
    try:
        run_provider(_Provider(connector))
    finally:
        connector.stopped.set()
