"""The benchmark behind `attnkit bench`, which times attnkit beside other libraries and checks every result.

A *workload* (`workloads`, named in `catalogue`) is an operator with its sizes. A *library* (`peers`) is attnkit or a
peer, and offers one or more *forms* of a workload: ways to run it, such as layouts. A library with one form of one
workload is a *contender*. Each library runs in a `worker` process, and a `session` has the contenders take turns.
The measurements go into a `report`, which `plot` can draw, and are held against their `targets`. `models` and
`generation` time whole models, and `gpu` a GPU.
"""

from collections.abc import Callable
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from attnkit.bench import catalogue, generation, models, targets
from attnkit.bench.peers import LLAMA_CPP, BenchLibrary
from attnkit.bench.report import BenchReport
from attnkit.bench.session import Session

_CLIFFS, MEMORY = "cliffs", "memory"
NAMES = (
    *catalogue.WORKLOADS,
    catalogue.SWEEP,
    _CLIFFS,
    *catalogue.SPEEDUPS,
    *catalogue.MODELS,
    generation.NAME,
    MEMORY,
)


def measure(
    report: BenchReport, names: list[str], peers: list[BenchLibrary], threads: int, rounds: int, seed: int
) -> None:
    """Time the named workloads on the CPU, and add the results to the report. `seed` chooses the sweep's cases."""
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    # Drawn only between turns: a thread that refreshed it would compete with the contenders.
    progress = Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True)
    task = progress.add_task("starting")
    session = Session(report, threads, rounds, lambda doing: progress.update(task, description=doing, refresh=True))
    has_models = any(name in catalogue.MODELS for name in names)
    has_operators = any(name in catalogue.WORKLOADS or catalogue.is_sweep_case(name) for name in names)
    with progress, session:
        session.start([peer for peer in peers if (has_models if peer is LLAMA_CPP else has_operators)])
        steps = [step for name in names for step in _steps(session, name, seed)]
        for done, step in enumerate(steps):
            progress.update(task, completed=done, total=len(steps))
            step()
    report.targets += targets.standings(report)


def _steps(session: Session, name: str, seed: int) -> list[Callable[[], None]]:
    if catalogue.is_sweep_case(name):
        return [partial(session.sweep, name, catalogue.sweep_case(name, seed))]
    if name == _CLIFFS:
        return [partial(session.cliff, phase, cliff) for phase, cliffs in catalogue.CLIFFS.items() for cliff in cliffs]
    if name in catalogue.SPEEDUPS:
        return [partial(session.speedup, name, pair) for pair in catalogue.SPEEDUPS[name]]
    if name in catalogue.MODELS:
        return [partial(models.measure, session, name, catalogue.MODELS[name])]
    if name == generation.NAME:
        return [partial(generation.measure, session)]
    if name == MEMORY:
        return [partial(session.memory, catalogue.LONG_PREFILL)]
    compare = session.compare_with_reading if name in catalogue.GROUPS["DECODE"] else session.compare
    return [partial(compare, name, catalogue.WORKLOADS[name])]
