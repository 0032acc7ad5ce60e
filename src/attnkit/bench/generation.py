"""A whole language model after `patch`, against the stock one and against what plain PyTorch can do for it."""

import math
import statistics
from collections.abc import Iterator
from contextlib import closing
from importlib.util import find_spec
from typing import NamedTuple

import torch

from attnkit.bench.peers import ATTNKIT, PEERS
from attnkit.bench.report import PairResult, Skip, Timing
from attnkit.bench.session import Session
from attnkit.bench.worker import Runner, Worker

NAME = "smollm2"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATCHED, STOCK, PLAIN = "patch", "stock sdpa", "plain PyTorch"
_SHORT_PROMPT = 20


class GenerationWorkload(NamedTuple):
    model: str
    dtype: torch.dtype
    prompt: int
    steps: int = 32


class GenerationTurn(NamedTuple):
    first_token: float
    decode: float
    """The mean seconds of a step, so that a cache's rare copies count."""
    error: float
    """The relative L2 distance of the logits from the stock model's."""


def workloads(isa: str) -> list[GenerationWorkload]:
    """Without bfloat16 instructions, the linear layers would take nearly all of a bfloat16 model's time."""
    dtype, prompt = (torch.bfloat16, 8000) if isa == "avx512bf16" else (torch.float32, 4000)
    return [GenerationWorkload(MODEL, dtype, prompt), GenerationWorkload(MODEL, dtype, _SHORT_PROMPT)]


def measure(session: Session) -> None:
    report = session.report
    if not find_spec("transformers"):
        report.skipped.append(Skip(NAME, "transformers is not installed"))
        return
    with closing(Worker(ATTNKIT, session.threads)) as worker:  # its own, so that the model's memory is given back
        worker.ask(Runner.load, f"{__package__}.peers.transformers", session.threads)
        for work in workloads(str(report.machine["isa"])):
            session.show(f"{NAME}: warming up")
            if reason := worker.ask(_prepare, work):
                report.skipped.append(Skip(NAME, reason))
                return
            rounds = []
            for index in range(session.rounds):
                session.show(f"{NAME}, {work.prompt} tokens: round {index + 1} of {session.rounds}")
                rounds.append(worker.ask(_round, work, bool(index % 2)))
            report.speedups.extend(_speedups(work, rounds))


def _prepare(runner: Runner, work: GenerationWorkload) -> str | None:
    return runner.library.prepare(work)


def _round(runner: Runner, work: GenerationWorkload, backwards: bool) -> dict[str, GenerationTurn]:
    return runner.library.one_round(work, backwards)


def _speedups(work: GenerationWorkload, rounds: list[dict[str, GenerationTurn]]) -> Iterator[PairResult]:
    def timing(form: str, phase: str) -> Timing:
        turns, error = [getattr(each[form], phase) for each in rounds], rounds[0][form].error
        accurate = error <= math.sqrt(torch.finfo(work.dtype).eps)  # half the digits: each layer adds its roundings
        library = (ATTNKIT if form == PATCHED else PEERS["torch"]).name
        return Timing(library, form, statistics.median(turns), turns, error if math.isfinite(error) else None, accurate)

    for phase in ("first_token", "decode"):
        shape = f"{phase.replace('_', ' ')}, {work.prompt} tokens, {str(work.dtype).removeprefix('torch.')}"
        ours = timing(PATCHED, phase)
        for other in (timing(STOCK, phase), timing(PLAIN, phase)):
            yield PairResult(NAME, shape, other.form, ours, other, other.seconds / ours.seconds)
