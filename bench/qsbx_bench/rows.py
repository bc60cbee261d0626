"""The samples of one measurement."""

import attrs

Key = tuple[str, str]


@attrs.define(kw_only=True)
class Row:
    """Rows of one scenario are interleaved, so ratios are fair only within a scenario.

    Attributes:
        phases: Milliseconds, by operation and then by phase, as the host's `Timed` events gave.
    """

    scenario: str
    name: str
    unit: str
    values: list[float] = attrs.Factory(list)
    phases: dict[str, dict[str, list[float]]] = attrs.Factory(dict)

    @property
    def key(self) -> Key:
        return self.scenario, self.name

    @property
    def more_is_better(self) -> bool:
        return self.unit.endswith("/s")
