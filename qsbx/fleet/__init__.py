"""Many servers as one, on a Ray cluster. This needs the extra `ray`; see docs/fleet.md."""

from ._fleet import Fleet, open_fleet
from ._joining import join
from ._members import NodeInfo

__all__ = ["Fleet", "NodeInfo", "join", "open_fleet"]
