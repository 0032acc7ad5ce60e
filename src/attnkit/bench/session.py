"""A run of the benchmark on the CPU. Contenders take turns, so that a machine whose speed drifts treats them alike."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnkit.bench.catalogue import SweepCase, WorkloadPair
from attnkit.bench.peers import ATTNKIT, PEERS, BenchLibrary
from attnkit.bench.report import BenchReport, Comparison, MemoryResult, PairResult, Skip, SweepResult, Timing, judged
from attnkit.bench.worker import RequestError, Runner, Worker, WorkerDiedError, fresh_worker
from attnkit.bench.workloads import Workload
from attnkit.bench.workloads.attention import AttentionWorkload
from attnkit.bench.workloads.reading import SUM, Reading
from attnkit.samples import distance, dtype_name


class Contender(NamedTuple):
    worker: Worker
    workload: Any
    """A `Workload`, or a whole model's."""
    form: str


class Session(ExitStack):
    """The workers of one run, and the measurements that they add to its report.

    A peer that fails is listed in the report as skipped, while a failure of attnkit is raised. Leaving its `with` block
    stops the workers.
    """

    def __init__(self, report: BenchReport, threads: int, rounds: int, show: Callable[[str], None]) -> None:
        super().__init__()
        self.report, self.threads, self.rounds, self.show = report, threads, rounds, show
        self._workers: list[Worker] = []

    def start(self, peers: Sequence[BenchLibrary]) -> None:
        """Start a worker for attnkit and for each peer that is installed."""
        for library in (ATTNKIT, *peers):
            try:
                self.report.versions[library.name] = metadata.version(library.distribution)
            except metadata.PackageNotFoundError:
                if library is not ATTNKIT:  # which may run from a checkout
                    self.report.skipped.append(Skip(library.name, f"{library.distribution} is not installed"))
                    continue
            self._workers.append(self.enter_context(closing(Worker(library, self.threads))))
        for worker in self._workers.copy():
            self.show(f"loading {worker.library.name}")
            with self._skipping(worker, "on loading", drop_after=RequestError):
                worker.ask(Runner.load, worker.library.module, self.threads)

    def compare(self, name: str, workload: Workload) -> None:
        self.report.comparisons.append(self._compared(name, workload)[0])

    def compare_with_reading(self, name: str, workload: Workload) -> None:
        """Compare as usual, with `torch.sum` over as many bytes among the turns, and hold each of our forms to that."""
        comparison, (reading,) = self._compared(name, workload, Reading(workload.streamed_bytes))
        self.report.comparisons.append(comparison)
        reading = replace(reading, library=PEERS["torch"].name)
        for ours in comparison.own_timings():
            self.report.speedups.append(PairResult(name, ours.form, SUM, ours, reading, reading.seconds / ours.seconds))

    def sweep(self, name: str, case: SweepCase) -> None:
        model, work = case
        comparison, _ = self._compared(name, work)
        self.report.sweep.append(SweepResult(model, dtype_name(work.dtype), work.page_size, comparison))

    def cliff(self, phase: str, cliff: WorkloadPair) -> None:
        self.report.cliffs.append(self._pair(phase, cliff, lambda work: work.streamed_bytes or work.flops))

    def speedup(self, group: str, pair: WorkloadPair) -> None:
        self.report.speedups.append(self._pair(group, pair, lambda work: work.flops))

    def memory(self, workload: AttentionWorkload) -> None:
        self.show("memory")
        with fresh_worker(self.threads) as fresh:  # no scratch is left in it from other workloads
            self.report.memory = MemoryResult(workload.description, *fresh.ask(Runner.memory, workload))

    @property
    def ours(self) -> Worker:
        return self._workers[0]

    def contenders(self, name: str, workload: Any) -> list[Contender]:
        """Return every form of the workload that any library offers."""
        found: list[Contender] = []
        for worker in self._workers.copy():
            with self._skipping(worker, f"in {name}"):
                found += [Contender(worker, workload, form) for form in worker.ask(Runner.form_names, workload)]
        return found

    def take_turns(
        self, name: str, contenders: list[Contender], prepare: Callable[..., np.ndarray], turn: Callable[..., float]
    ) -> dict[Contender, tuple[Tensor, list[float]]]:
        """Warm each contender up, and then time them in turns, in reverse order every other round.

        `prepare` and `turn` are methods of `Runner`. Return their answers for the contenders that came through.
        """
        samples: dict[Contender, Tensor] = {}
        turns: dict[Contender, list[float]] = {contender: [] for contender in contenders}
        for contender in self._living(contenders):
            worker, workload, form = contender
            self.show(f"{name}: warming up {worker.library.name}")
            with self._skipping(worker, f"in {name} ({form})"):
                samples[contender] = torch.from_numpy(worker.ask(prepare, workload, form))
        for index in range(self.rounds):
            self.show(f"{name}: round {index + 1} of {self.rounds}")
            for contender in self._living(list(samples)[:: -1 if index % 2 else 1]):
                worker, workload, form = contender
                with self._skipping(worker, f"in {name} ({form})", drop_after=RequestError):
                    turns[contender].append(worker.ask(turn, workload, form))
        for worker in self._workers.copy():
            with self._skipping(worker, f"after {name}"):
                worker.ask(Runner.release)
        return {contender: (samples[contender], turns[contender]) for contender in self._living(list(samples))}

    @contextmanager
    def _ours_on(self, threads: int | None) -> Iterator[Worker]:
        """Yield attnkit's usual worker, or a new one if a thread count is given."""
        if threads is None:
            yield self.ours
            return
        with fresh_worker(threads) as worker:
            self._workers.append(worker)
            yield worker
            self._workers.remove(worker)

    def _compared(self, name: str, workload: Workload, *yardsticks: Reading) -> tuple[Comparison, list[Timing]]:
        """Time every contender and yardstick, and measure the ceilings before and after."""
        contenders = [Contender(self.ours, each, SUM) for each in yardsticks] + self.contenders(name, workload)
        before = self.ours.ask(Runner.floors, workload)
        timings = self._alternate(name, contenders)
        after = self.ours.ask(Runner.floors, workload)
        floors = {ceiling: min(before[ceiling], after[ceiling]) for ceiling in before}
        sizes = workload.description, workload.flops, workload.streamed_bytes
        return Comparison(name, *sizes, floors, timings[len(yardsticks) :]), timings[: len(yardsticks)]

    def _pair(self, phase: str, pair: WorkloadPair, amount: Callable[[Workload], int]) -> PairResult:
        """Time attnkit's first form of both workloads, and compare their rates in `amount` per second."""
        with self._ours_on(pair.baseline_threads) as other:
            sides = (self.ours, pair.workload), (other, pair.baseline)
            contenders = [Contender(worker, work, worker.ask(Runner.form_names, work)[0]) for worker, work in sides]
            timing, baseline = self._alternate(f"{phase}, {pair.name}", contenders)
        share = (amount(pair.workload) / timing.seconds) / (amount(pair.baseline) / baseline.seconds)
        return PairResult(phase, pair.name, pair.baseline_name, timing, baseline, share)

    def _alternate(self, name: str, contenders: list[Contender]) -> list[Timing]:
        workloads = {contender.workload for contender in contenders}
        exact = {workload: torch.from_numpy(self.ours.ask(Runner.exact_sample, workload)) for workload in workloads}
        measured = self.take_turns(name, contenders, Runner.prepare, Runner.turn)
        return [
            judged(worker.library.name, form, turns, distance(sample, exact[work]), work, exact[work])
            for (worker, work, form), (sample, turns) in measured.items()
        ]

    def _living(self, contenders: list[Contender]) -> Iterator[Contender]:
        return (contender for contender in contenders if contender.worker in self._workers)

    @contextmanager
    def _skipping(self, worker: Worker, when: str, drop_after: type[Exception] = WorkerDiedError) -> Iterator[None]:
        """Record a peer's failure in the block as a skip, and stop its worker if the error is a `drop_after`."""
        try:
            yield
        except RequestError as error:
            if worker.library is ATTNKIT:
                raise RequestError(f"{error}, {when}") from None
            if dropped := isinstance(error, drop_after):
                self._workers.remove(worker)
                worker.close()
            reason = f"{error}, {when}{'; not run again' if dropped else ''}"
            self.report.skipped.append(Skip(worker.library.name, reason))
