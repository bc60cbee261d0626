"""An environment for Harbor: `harbor run --env qsbx.integrations.harbor:Qsbx`. Needs `harbor`."""

from qsbx import _extras

with _extras.importing("harbor"):
    from ._environment import Qsbx

__all__ = ["Qsbx"]
