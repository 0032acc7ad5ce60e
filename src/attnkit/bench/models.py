"""The benchmark of whole models after `patch`: against the stock model, against llama.cpp, and with quantised weights.

This is the main process's side. transformers' forms run in attnkit's worker, and llama.cpp in its own.
"""

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec

from torch import Tensor

from attnkit.bench.peers import ATTNKIT, LLAMA_CPP, PEERS
from attnkit.bench.report import PairResult, Skip, Timing, fastest
from attnkit.bench.session import Contender, Session
from attnkit.bench.worker import Runner
from attnkit.bench.workloads.model import PATCHED, STOCK, ModelWorkload
from attnkit.samples import distance

# As a relative L2 distance. Each layer adds its roundings, so these only tell the right model from a wrong one, which
# is at about 1.4. llama.cpp keeps a float32 model's keys and its GELU in float16.
_ALLOWED_ERROR = {"float32": 0.01, "float16": 0.03, "bfloat16": 0.1, "int8": 0.15, "int4": 0.7}


def measure(session: Session, name: str, work: ModelWorkload) -> None:
    """Time every form of a workload in turns, and add the speed-ups to the session's report."""
    report = session.report
    session.show(f"{name}: loading")
    if not find_spec("transformers"):
        report.skipped.append(Skip(name, "transformers is not installed"))
        return
    if reason := session.ours.ask(Runner.call, "load_model", work):
        report.skipped.append(Skip(name, reason))
        return
    quantised = [replace(work, weights="int8"), replace(work, weights="int4")] if work.quantised_too else []
    contenders = [contender for each in (work, *quantised) for contender in session.contenders(name, each)]
    measured = session.take_turns(name, contenders, Runner.prepare_model, Runner.model_turn)
    wanted, _ = measured[Contender(session.ours, work, STOCK)]
    timings: dict[ModelWorkload, list[Timing]] = {}
    for contender, (result, turns) in measured.items():
        timings.setdefault(contender.workload, []).append(_judged(contender, turns, result, wanted))
    report.speedups.extend(_speedups(name, timings))


def _judged(contender: Contender, turns: list[float], result: Tensor, wanted: Tensor) -> Timing:
    library = PEERS["torch"] if contender.form == STOCK else contender.worker.library
    allowed = _ALLOWED_ERROR[contender.workload.precision]
    return Timing.of(library.name, contender.form, turns, distance(result, wanted), allowed)


def _speedups(name: str, timings: dict[ModelWorkload, list[Timing]]) -> Iterator[PairResult]:
    """Hold each precision against llama.cpp's, and against the stock model or, if it is quantised, the patched one."""

    def best(work: ModelWorkload, library: str) -> Timing | None:
        forms = [timing for timing in timings[work] if timing.library == library]
        return fastest(forms) or next(iter(forms), None)

    for work in timings:
        ours, floats = best(work, ATTNKIT.name), replace(work, weights=None)
        assert ours
        others = {
            STOCK: best(work, PEERS["torch"].name),
            f"{PATCHED}, {floats.precision}": best(floats, ATTNKIT.name) if work.weights else None,
            LLAMA_CPP.name: best(work, LLAMA_CPP.name),
        }
        for title, other in others.items():
            if other:
                yield PairResult(name, work.description, title, ours, other, other.seconds / ours.seconds)
