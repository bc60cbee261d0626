"""A limit on a guest's waste: bytes that answer no request, which the host must still parse."""

from qsbx_agent import wire

from .._model.units import KiB, MiB, format_size

# An honest agent wastes only what was in flight when it was saved or changed owner: a few MiB.
MAX_WASTE = 64 * MiB
MAX_WASTE_PER_SECOND = 256 * KiB


class WasteLimit:
    """Follows `wire.Caller.waste` over one connection."""

    def __init__(self, total: int, now: float) -> None:
        self._total, self._checked_at = total, now
        self._level = 0.0

    def check(self, total: int, now: float) -> None:
        """Raise Violation if the total has grown too quickly."""
        forgiven = (now - self._checked_at) * MAX_WASTE_PER_SECOND
        self._level = max(0, self._level - forgiven) + total - self._total
        self._total, self._checked_at = total, now
        if self._level > MAX_WASTE:
            raise wire.Violation(
                "it keeps sending frames that are oversized, damaged, out of order or not asked "
                f"for, beyond the limit of {format_size(MAX_WASTE)}"
            )
