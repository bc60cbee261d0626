"""Real Linux VMs for AI agents. Start with `open_sandbox`, `open_host` or `connect`."""

import importlib as _importlib
import typing as _typing

__version__ = "0.1.0"

if _typing.TYPE_CHECKING:
    from ._public import *  # noqa: F403
else:
    # The names load on first use, so that `qsbx --help` and completion answer at once.

    def __getattr__(name):
        is_module = name in ("aio", "cli", "fleet", "integrations", "sync", "tofu")
        if name == "local_url":  # `qsbx exec` needs this, and none of the rest.
            return _importlib.import_module("._store.location", __name__).local_url
        if name == "__all__" or not (is_module or name.startswith("_")):
            public = vars(_importlib.import_module("._public", __name__))
            exports = {key: value for key, value in public.items() if not key.startswith("_")}
            globals().update(exports, __all__=sorted(exports))
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return sorted({*__getattr__("__all__"), *globals()})
