"""What a run of the benchmark finds: the records, and then the tables that print them.

The names of the records' fields are the keys of the JSON that `--json` writes, so they must not change.
"""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from rich import box
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text
from torch import Tensor

from attnkit.bench.peers import ATTNKIT, PEERS
from attnkit.bench.workloads import Workload
from attnkit.samples import distance

_ALLOWED_ROUNDINGS = 3  # float32 scores cost little more than the result's own rounding; rounded scores, 4 to 10 times
_COUNTED_SECONDS, _COUNTED_SHARE, _SWEEP_TARGET = 1e-3, 0.8, 1.1
_INACCURATE = "†"
_CEILINGS = {"arithmetic": "FLOP", "read": "read", "read+write": "r+w"}


@dataclass(frozen=True)
class Timing:
    """One contender's time and error."""

    library: str
    form: str
    seconds: float
    """The median of `turns`."""
    turns: list[float]
    error: float | None
    """The relative L2 distance from float64 on sampled rows; None if the result is not finite."""
    accurate: bool

    @staticmethod
    def of(library: str, form: str, turns: list[float], error: float, allowed: float) -> "Timing":
        """Sum up a contender's turns. It is accurate if its error is at most `allowed`."""
        finite = error if math.isfinite(error) else None
        return Timing(library, form, statistics.median(turns), turns, finite, error <= allowed)


def judged(library: str, form: str, turns: list[float], error: float, workload: Workload, exact: Tensor) -> Timing:
    """Return a contender's timing, which is accurate if its error is within a few roundings of the exact result."""
    return Timing.of(library, form, turns, error, _ALLOWED_ROUNDINGS * distance(workload.rounded(exact), exact))


def fastest(timings: list[Timing]) -> Timing | None:
    """Return the fastest of the accurate timings, if there is one."""
    return min((timing for timing in timings if timing.accurate), key=lambda timing: timing.seconds, default=None)


@dataclass
class Comparison:
    """Every contender's timing of one workload, and how attnkit's best stands against the peers and the ceilings."""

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
    """The time of PyTorch's fastest form over ours."""
    bound: str = field(init=False)
    share_of_ceiling: float = field(init=False)

    def __post_init__(self) -> None:
        own = self.own_timings()
        self.ours = fastest(own) or own[0]
        self.fastest_peer = fastest([timing for timing in self.timings if timing.library != ATTNKIT.name])
        self.ratio = self.fastest_peer.seconds / self.ours.seconds if self.fastest_peer else None
        plain = fastest([timing for timing in self.timings if timing.library == PEERS["torch"].name])
        self.ratio_to_torch = plain.seconds / self.ours.seconds if plain else None
        self.bound = max(self.floor_seconds, key=self.floor_seconds.__getitem__)
        self.share_of_ceiling = self.floor_seconds[self.bound] / self.ours.seconds

    def own_timings(self) -> list[Timing]:
        return [timing for timing in self.timings if timing.library == ATTNKIT.name]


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
        self.counts = bool(peer and peer.seconds > _COUNTED_SECONDS and floor / peer.seconds < _COUNTED_SHARE)


@dataclass(frozen=True)
class PairResult:
    """attnkit's timings of a workload (`shape`) and of its baseline (`nearest`)."""

    phase: str
    shape: str
    nearest: str
    timing: Timing
    nearest_timing: Timing
    share: float
    """The workload's rate over the baseline's."""


@dataclass(frozen=True)
class MemoryResult:
    description: str
    result_bytes: int
    extra_bytes: int


@dataclass(frozen=True)
class TargetResult:
    """A ratio, which is the other's time over attnkit's, beside the least that it should be on this instruction set."""

    workload: str
    shape: str
    against: str
    ratio: float
    target: float


@dataclass(frozen=True)
class Skip:
    library: str
    reason: str


@dataclass
class BenchReport:
    """Everything that one run measured, and the machine that it ran on."""

    machine: dict[str, str | int]
    versions: dict[str, str] = field(default_factory=dict)
    comparisons: list[Comparison] = field(default_factory=list)
    sweep: list[SweepResult] = field(default_factory=list)
    cliffs: list[PairResult] = field(default_factory=list)
    speedups: list[PairResult] = field(default_factory=list)
    """Their `phase` is the name of their group, and the rates of attention are keys per second."""
    memory: MemoryResult | None = None
    skipped: list[Skip] = field(default_factory=list)
    targets: list[TargetResult] = field(default_factory=list)

    def ours_are_accurate(self) -> bool:
        comparisons = self.comparisons + [case.comparison for case in self.sweep]
        timings = [timing for comparison in comparisons for timing in comparison.timings]
        timings += [timing for pair in self.cliffs + self.speedups for timing in (pair.timing, pair.nearest_timing)]
        return all(timing.accurate for timing in timings if timing.library == ATTNKIT.name)


def rendered(report: BenchReport) -> Iterator[RenderableType]:
    """Yield the report as tables and lines of text, at most 100 columns wide."""
    cpu, gpu = "{cpu}; backend {backend}, ISA {isa}, threads {threads}", "{gpu}; backend triton"
    yield Text((gpu if "gpu" in report.machine else cpu).format(**report.machine), style="bold")
    yield Text(" ".join(f"{library}=={version}" for library, version in report.versions.items()) + "\n")
    if report.comparisons:
        yield _contenders(report.comparisons)
        yield _summary(report.comparisons)
    if len(report.sweep) == 1:
        yield _contenders([report.sweep[0].comparison])
    if report.sweep:
        yield _sweep(report.sweep)
        yield _verdict(report.sweep)
    if report.cliffs:
        table = _table("Cliffs", ["", "Shape", "Nearest round shape"], ["Time", "Its time", "Share of its rate"])
        table.caption = "Rates are FLOP/s in prefill and bytes/s in decode and norm"
        yield _with_pairs(table, report.cliffs, ".0%")
    if report.speedups:
        table = _table("Speed-ups", ["", "Workload", "Against"], ["Time", "Its time", "Speed-up"])
        table.caption = "Speed-up: the other's time over the workload's; in attention, per visible key"
        yield _with_pairs(table, report.speedups, ".2f")
    if memory := report.memory:
        table = _table("Peak resident memory", ["Shape"], ["Result", "Beyond the result"])
        table.add_row(memory.description, *(f"{n / 2**20:.2f} MiB" for n in (memory.result_bytes, memory.extra_bytes)))
        yield table
    if report.targets:
        yield _targets(report.targets)
    for skip in report.skipped:
        yield Text(f"Skipped {skip.library}: {skip.reason}", style="yellow")


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} µs"
    return f"{seconds * 1e3:.{2 if seconds < 0.01 else 1}f} ms"


def _contenders(comparisons: list[Comparison]) -> Table:
    table = _table("Every contender", ["", "Library", "Form"], ["Time", "Spread", "GFLOP/s", "GB/s", "Error"])
    if not all(timing.accurate for comparison in comparisons for timing in comparison.timings):
        table.caption = f"{_INACCURATE} inaccurate, so not counted as the fastest"
    for comparison in comparisons:
        for index, timing in enumerate(sorted(comparison.timings, key=lambda timing: timing.seconds)):
            table.add_row(
                "" if index else comparison.workload,
                timing.library,
                timing.form,
                _time(timing),
                f"{(max(timing.turns) - min(timing.turns)) / timing.seconds:.0%}",
                f"{comparison.flops / timing.seconds / 1e9:.0f}",
                f"{comparison.streamed_bytes / timing.seconds / 1e9:.1f}" if comparison.streamed_bytes else "",
                "not finite" if timing.error is None else f"{timing.error:.0e}",
                style="bold" if timing is comparison.ours else None if timing.accurate else "dim",
            )
        table.add_section()
    return table


def _summary(comparisons: list[Comparison]) -> Table:
    figures = ["Its time", "attnkit", "Ratio", "Torch", "Of ceiling"]
    table = _table("attnkit and the fastest peer", ["", "Shape", "Peer"], figures)
    table.caption = "Ratio: the peer's time over attnkit's. Torch: PyTorch's time over attnkit's"
    for comparison in comparisons:
        peer = comparison.fastest_peer
        table.add_row(
            comparison.workload,
            comparison.description,
            peer.library if peer else "none",
            _time(peer) if peer else "",
            _time(comparison.ours),
            _ratio(comparison.ratio),
            _ratio(comparison.ratio_to_torch),
            f"{comparison.share_of_ceiling:.0%} {_CEILINGS[comparison.bound]}",
        )
    return table


def _sweep(cases: list[SweepResult]) -> Table:
    table = _table("Sweep", ["", "Model", "Shape", "Peer"], ["Of ceiling", "attnkit", "Ratio"])
    table.caption = (
        f"A case counts if its fastest peer takes over {duration(_COUNTED_SECONDS)} and is below {_COUNTED_SHARE:.0%} "
        f"of the ceiling. The others' ratios are in brackets"
    )
    for case in cases:
        comparison, pages = case.comparison, f", pages of {case.page_size}" if case.page_size else ""
        table.add_row(
            comparison.workload,
            case.model,
            f"{comparison.description}, {case.dtype}{pages}",
            comparison.fastest_peer.library if comparison.fastest_peer else "none",
            f"{case.peer_share_of_ceiling:.0%}" if case.peer_share_of_ceiling else "",
            _time(comparison.ours),
            f"({comparison.ratio:.2f})" if comparison.ratio and not case.counts else _ratio(comparison.ratio),
        )
    return table


def _verdict(cases: list[SweepResult]) -> Text:
    """Sum up the cases of the sweep that count: how many reached the target, the median and the worst."""
    ratios = {case.comparison.workload: ratio for case in cases if case.counts and (ratio := case.comparison.ratio)}
    if not ratios:
        return Text("No case counts.\n")
    worst, reached = min(ratios, key=ratios.__getitem__), sum(ratio >= _SWEEP_TARGET for ratio in ratios.values())
    return Text(
        f"Counted {len(ratios)} of {len(cases)} cases, and {reached} reached {_SWEEP_TARGET}. "
        f"The median is {statistics.median(ratios.values()):.2f}, and the worst is {worst} at {ratios[worst]:.2f}.\n"
    )


def _targets(results: list[TargetResult]) -> Table:
    table = _table("Targets", ["", "Workload", "Against"], ["Ratio", "Target", ""])
    table.caption = f"Met {sum(each.ratio >= each.target for each in results)} of {len(results)}"
    for each in results:
        verdict = Text("met", "green") if each.ratio >= each.target else Text("missed", "red")
        table.add_row(each.workload, each.shape, each.against, f"{each.ratio:.2f}", f"{each.target:.2f}", verdict)
    return table


def _with_pairs(table: Table, pairs: list[PairResult], share_format: str) -> Table:
    for pair in pairs:
        times = _time(pair.timing), _time(pair.nearest_timing)
        table.add_row(pair.phase, pair.shape, pair.nearest, *times, format(pair.share, share_format))
    return table


def _ratio(ratio: float | None) -> Text:
    return Text(f"{ratio:.2f}", style="green" if ratio >= 1 else "red") if ratio else Text()


def _time(timing: Timing) -> str:
    return duration(timing.seconds) if timing.accurate else f"{_INACCURATE} {duration(timing.seconds)}"


def _table(title: str, words: list[str], figures: list[str]) -> Table:
    """Return an empty table whose columns of words are aligned left, and whose columns of figures right."""
    columns = [*map(Column, words), *(Column(header, justify="right") for header in figures)]
    return Table(*columns, title=title, box=box.SIMPLE, collapse_padding=True, pad_edge=False)
