"""An environment for Harbor: `harbor run --env qsbx.integrations.harbor:Qsbx`. Needs `harbor`."""

from ._environment import Qsbx

__all__ = ["Qsbx"]
