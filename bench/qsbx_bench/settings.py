"""How much a run measures. The defaults are the sizes that the targets are set for."""

import attrs

import qsbx

FEW_SLEEPERS = 10
FORK_MEMORY = "512M"  # A running guest reserves its size on the home's disk, and 100 of them run.

_LIMITS = {
    "samples": (1, 1000),
    "transfer_mib": (1, 1 << 16),
    "tree_files": (1, 500_000),
    "heavy_mib": (1, 1 << 16),
    "clones": (2, 256),
    "forks": (2, 256),
    "sleepers": (FEW_SLEEPERS + 1, 50_000),  # They link to one file, and ext4 allows 65,000 links.
    "scale": (2, 10_000),
    "concurrency": (1, 256),
}


@attrs.frozen(kw_only=True)
class Settings:
    samples: int = 15
    transfer_mib: int = 128
    tree_files: int = 10_000
    heavy_mib: int = 2048
    clones: int = 10
    forks: int = 100
    sleepers: int = 10_000
    scale: int = 100
    concurrency: tuple[int, ...] = (1, 2, 4, 8)

    def __attrs_post_init__(self) -> None:
        for name, (low, high) in _LIMITS.items():
            given = getattr(self, name)
            for value in given if isinstance(given, tuple) else [given]:
                if not low <= value <= high:
                    flag = "--" + name.replace("_", "-")
                    raise qsbx.InvalidOption(f"{flag} must be from {low} to {high}, not {value}")

    @property
    def few_samples(self) -> int:
        """For what takes seconds."""
        return -(-self.samples // 3)

    @property
    def boots(self) -> int:
        """For what takes as long as a boot."""
        return -(-self.samples // 5)

    @property
    def checkpoint_mib(self) -> int:
        return min(self.heavy_mib, 600)

    @property
    def rewrite_mib(self) -> int:
        return min(self.heavy_mib, 256)

    @property
    def crowds(self) -> tuple["Crowd", "Crowd"]:
        """The small and the large host of the scenario `scale`."""
        return Crowd(max(1, self.scale // 10), self.scale), Crowd(self.scale, 10 * self.scale)


@attrs.frozen
class Crowd:
    running: int
    asleep: int

    def __str__(self) -> str:
        return f"{self.running:,} running and {self.asleep:,} asleep"
