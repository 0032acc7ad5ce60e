"""The speeds that attnkit aims at, and how a run stands against them. Each is the other's time over attnkit's."""

from collections.abc import Iterator
from typing import NamedTuple

from attnkit import samples
from attnkit.bench.catalogue import GROUPS, MODELS, WORKLOADS
from attnkit.bench.report import BenchReport, Comparison, PairResult, TargetResult
from attnkit.bench.workloads.linear import LinearWorkload
from attnkit.bench.workloads.model import PATCHED, STOCK
from attnkit.bench.workloads.reading import SUM


class Target(NamedTuple):
    avx512bf16: float
    others: float

    def on(self, isa: str) -> float:
        return self.avx512bf16 if isa == "avx512bf16" else self.others


_LEVEL, _OF_READING = Target(1, 1), Target(0.85, 0.85)
_TRAINING = {
    **dict.fromkeys(("T1", "T2", "T3", "T4"), Target(1.4, 1.4)),
    **dict.fromkeys(("T5", "T6", "T7"), Target(1.1, 1.1)),
    **dict.fromkeys(("T8", "T9"), Target(3, 3)),
    **dict.fromkeys(("T10", "T11", "T12"), _LEVEL),
}
_AGAINST_PEERS = {
    **dict.fromkeys(("P1", "P2"), Target(1.35, 1.6)),
    "P3": Target(1.35, 1.2),
    "P4": Target(1.5, 1.7),
    "D2": Target(2, 3),
    "D3a": Target(1.6, 1.7),
    "D4": Target(0.5, 0.8),
    **{name: _TRAINING[name.removesuffix("-bf16")] for name in GROUPS["TRAINING"]},
    **dict.fromkeys(("T1-bf16", "T2-bf16", "T3-bf16", "T4-bf16"), Target(2, 1.4)),
    **dict.fromkeys(GROUPS["LINEAR"] + GROUPS["SDPA"], _LEVEL),
    **dict.fromkeys(GROUPS["DECODE"], Target(1.15, 1.15)),
    **dict.fromkeys(GROUPS["FLEX"], Target(2, 2)),
    "D1": Target(1.7, 2.5),
}
_AGAINST_STOCK = {
    **dict.fromkeys(MODELS, _LEVEL),
    "decode-smollm2": Target(2.5, 2.2),
    "decode-qwen": Target(2.5, 1.8),
    "first-token": Target(1.3, 5),
    "minilm": Target(1.4, 1.15),
}
_QUANTISED_QWEN = {"int8": Target(1.5, 1.5), "int4": Target(2, 2)}
_QUANTISED_CACHES = {
    samples.INT8_BY_TOKEN.name: Target(1.6, 1.4),
    samples.INT4.name: Target(1.8, 1.4),
    samples.FLOAT8_BY_TOKEN.name: Target(1.3, 1),
    samples.FLOAT4.name: Target(1.2, 1),
}
_SPARSE = {"documents, float32": Target(3, 3), "nothing hidden, float32": Target(0.91, 0.91)}
_SPARSE |= {
    f"key lists, {phase}, {heads} heads": Target(0.77, 0.77)
    for phase in ("decode", "paged decode")
    for heads in (128, 16)
}


def standings(report: BenchReport) -> Iterator[TargetResult]:
    """Yield a result for each measurement of the report that has a target."""
    isa = str(report.machine["isa"])
    for comparison in report.comparisons:
        for shape, against, ratio, target in _of_comparison(comparison, report.speedups):
            yield TargetResult(comparison.workload, shape, against, ratio, target.on(isa))
    for pair in report.speedups:
        if aim := _of_pair(pair):
            yield TargetResult(pair.phase, pair.shape, pair.nearest, pair.share, aim.on(isa))


def _of_comparison(comparison: Comparison, speedups: list[PairResult]) -> Iterator[tuple[str, str, float, Target]]:
    """Judge our slowest form, since a caller's layout is not ours to choose."""
    name, own = comparison.workload, comparison.own_timings()
    ours = max(own, key=lambda timing: timing.seconds)
    shape = f"{comparison.description}, {ours.form}" if len(own) > 1 else comparison.description
    if name in _AGAINST_PEERS and (peer := comparison.fastest_peer):
        yield shape, peer.library, peer.seconds / ours.seconds, _AGAINST_PEERS[name]
    if shares := [pair.share for pair in speedups if (pair.phase, pair.nearest) == (name, SUM)]:
        yield shape, SUM, min(shares), _OF_READING
    if isinstance(work := WORKLOADS[name], LinearWorkload) and work.rows == 1 and not work.quantised:
        yield shape, "read ceiling", comparison.floor_seconds["read"] / ours.seconds, _OF_READING


def _of_pair(pair: PairResult) -> Target | None:
    stored_as = pair.shape.rpartition(", ")[2]
    if pair.phase == "caches":
        return _QUANTISED_CACHES.get(stored_as)
    if pair.phase == "sparse":
        return _SPARSE.get(pair.shape)
    if pair.phase == "precision":
        return Target(1.4, 1.2)
    if pair.phase == "decode-qwen" and pair.nearest.startswith(PATCHED):
        return _QUANTISED_QWEN[stored_as]
    return _AGAINST_STOCK.get(pair.phase) if pair.nearest == STOCK else None
