"""What a run of the bench finds. Written out, these records are its JSON."""

import math
import statistics
from dataclasses import dataclass, field

from torch import Tensor

from attnkit.cli.bench.libraries import ATTNKIT, PEERS
from attnkit.cli.bench.workload import Workload

_ALLOWED_ROUNDINGS = 3  # float32 scores cost little more than the result's own rounding; rounded scores, 4 to 10 times
COUNTED_SECONDS, COUNTED_SHARE, SWEEP_TARGET = 1e-3, 0.8, 1.1


@dataclass(frozen=True)
class Timing:
    library: str
    form: str
    seconds: float
    """The median of `turns`."""
    turns: list[float]
    error: float | None
    """The relative L2 distance from float64 on sampled rows; None if the result is not finite."""
    accurate: bool


def judged(library: str, form: str, turns: list[float], error: float, workload: Workload, exact: Tensor) -> Timing:
    accurate = error <= _ALLOWED_ROUNDINGS * distance(workload.rounded(exact), exact)
    return Timing(library, form, statistics.median(turns), turns, error if math.isfinite(error) else None, accurate)


def distance(result: Tensor, exact: Tensor) -> float:
    return ((result - exact).norm() / exact.norm()).item()


def fastest(timings: list[Timing]) -> Timing | None:
    """Inaccurate results do not count."""
    return min((timing for timing in timings if timing.accurate), key=lambda timing: timing.seconds, default=None)


@dataclass
class Comparison:
    workload: str
    description: str
    flops: int
    streamed_bytes: int
    floor_seconds: dict[str, float]
    """The time that the workload would take at each ceiling."""
    timings: list[Timing]
    ours: Timing = field(init=False)
    fastest_peer: Timing | None = field(init=False)
    ratio: float | None = field(init=False)
    """The fastest peer's time over ours."""
    ratio_to_torch: float | None = field(init=False)
    """The same for PyTorch's fastest form."""
    bound: str = field(init=False)
    share_of_ceiling: float = field(init=False)

    def __post_init__(self) -> None:
        own = [timing for timing in self.timings if timing.library == ATTNKIT.name]
        self.ours = fastest(own) or own[0]
        self.fastest_peer = fastest([timing for timing in self.timings if timing.library != ATTNKIT.name])
        self.ratio = self.fastest_peer.seconds / self.ours.seconds if self.fastest_peer else None
        plain = fastest([timing for timing in self.timings if timing.library == PEERS["torch"].name])
        self.ratio_to_torch = plain.seconds / self.ours.seconds if plain else None
        self.bound = max(self.floor_seconds, key=self.floor_seconds.__getitem__)
        self.share_of_ceiling = self.floor_seconds[self.bound] / self.ours.seconds


@dataclass
class SweepResult:
    model: str
    dtype: str
    page_size: int | None
    comparison: Comparison
    peer_share_of_ceiling: float | None = field(init=False)
    counts: bool = field(init=False)
    """Whether there is room to beat the peers: the call is not tiny, and the fastest is well short of the ceiling."""

    def __post_init__(self) -> None:
        peer, floor = self.comparison.fastest_peer, max(self.comparison.floor_seconds.values())
        self.peer_share_of_ceiling = floor / peer.seconds if peer else None
        self.counts = bool(peer and peer.seconds > COUNTED_SECONDS and floor / peer.seconds < COUNTED_SHARE)


@dataclass(frozen=True)
class CliffResult:
    phase: str
    shape: str
    nearest: str
    timing: Timing
    nearest_timing: Timing
    share: float
    """The shape's rate over that of the nearest round one."""


@dataclass(frozen=True)
class MemoryResult:
    description: str
    result_bytes: int
    extra_bytes: int


@dataclass(frozen=True)
class Skip:
    library: str
    reason: str


@dataclass
class Report:
    machine: dict[str, str | int]
    versions: dict[str, str] = field(default_factory=dict)
    comparisons: list[Comparison] = field(default_factory=list)
    sweep: list[SweepResult] = field(default_factory=list)
    cliffs: list[CliffResult] = field(default_factory=list)
    speedups: list[CliffResult] = field(default_factory=list)
    """Their `phase` is the name of their group, and their rates are keys per second."""
    memory: MemoryResult | None = None
    skipped: list[Skip] = field(default_factory=list)

    def ours_are_accurate(self) -> bool:
        comparisons = self.comparisons + [case.comparison for case in self.sweep]
        timings = [timing for comparison in comparisons for timing in comparison.timings]
        timings += [timing for pair in self.cliffs + self.speedups for timing in (pair.timing, pair.nearest_timing)]
        return all(timing.accurate for timing in timings if timing.library == ATTNKIT.name)
