"""The benchmark of a whole language model after `patch`, against the stock one and a tuned one in plain PyTorch.

This is the main process's side. The three models run in one worker, in `peers.transformers`.
"""

import math
from collections.abc import Iterator
from importlib.util import find_spec
from typing import NamedTuple

import torch

from attnkit.bench.peers import ATTNKIT, PEERS
from attnkit.bench.report import PairResult, Skip, Timing
from attnkit.bench.session import Session
from attnkit.bench.worker import Runner, fresh_worker
from attnkit.bench.workloads.model import PATCHED, SMOLLM2, STOCK
from attnkit.samples import dtype_name

NAME = "smollm2"
PLAIN = "plain PyTorch"
_ADAPTER = "attnkit.bench.peers.transformers"
_SHORT_PROMPT = 20


class GenerationWorkload(NamedTuple):
    """A model that reads a prompt of so many tokens, and then decodes for so many steps."""

    model: str
    dtype: torch.dtype
    prompt: int
    steps: int = 32


class GenerationTurn(NamedTuple):
    """One model's times in seconds, and its error, in one round."""

    first_token: float
    decode: float
    """The mean seconds of a step, so that a cache's rare copies count."""
    error: float
    """The relative L2 distance of the logits from the stock model's."""


def measure(session: Session) -> None:
    """Time the first token and the decode steps, and add the speed-ups to the session's report."""
    report = session.report
    if not find_spec("transformers"):
        report.skipped.append(Skip(NAME, "transformers is not installed"))
        return
    with fresh_worker(session.threads, _ADAPTER) as worker:  # its own, so that the model's memory is given back
        for work in workloads(str(report.machine["isa"])):
            session.show(f"{NAME}: warming up")
            if reason := worker.ask(Runner.call, "prepare", work):
                report.skipped.append(Skip(NAME, reason))
                return
            rounds = []
            for index in range(session.rounds):
                session.show(f"{NAME}, {work.prompt} tokens: round {index + 1} of {session.rounds}")
                rounds.append(worker.ask(Runner.call, "one_round", work, bool(index % 2)))
            report.speedups.extend(_speedups(work, rounds))


def workloads(isa: str) -> list[GenerationWorkload]:
    """Return a long and a short prompt, in bfloat16 only where the CPU has instructions for it.

    Elsewhere the linear layers would take nearly all of a bfloat16 model's time.
    """
    dtype, prompt = (torch.bfloat16, 8000) if isa in ("avx512bf16", "amx") else (torch.float32, 4000)
    return [GenerationWorkload(SMOLLM2, dtype, prompt), GenerationWorkload(SMOLLM2, dtype, _SHORT_PROMPT)]


def _speedups(work: GenerationWorkload, rounds: list[dict[str, GenerationTurn]]) -> Iterator[PairResult]:
    def timing(form: str, phase: str) -> Timing:
        turns, error = [getattr(each[form], phase) for each in rounds], rounds[0][form].error
        allowed = math.sqrt(torch.finfo(work.dtype).eps)  # half the digits: each layer adds its roundings
        library = (ATTNKIT if form == PATCHED else PEERS["torch"]).name
        return Timing.of(library, form, turns, error, allowed)

    for phase in ("first_token", "decode"):
        shape = f"{phase.replace('_', ' ')}, {work.prompt} tokens, {dtype_name(work.dtype)}"
        ours = timing(PATCHED, phase)
        for other in (timing(STOCK, phase), timing(PLAIN, phase)):
            yield PairResult(NAME, shape, other.form, ours, other, other.seconds / ours.seconds)
