"""Whether to turn on an opt-in instruction set, such as `amx`: it must be right on this CPU, and faster.

The trial runs in a process of its own, since kernels that no such CPU has run might crash.
"""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import rich
import torch

import attnkit
from attnkit.backends import current_choice
from attnkit.backends.cpu import isa
from attnkit.bench.worker import RequestError, Runner, fresh_worker

WrongCalls = Callable[[str], list[str]]
"""Runs the self-test on an instruction set, and returns the names of the calls that fail."""
_ROUNDS = 15
_FASTER, _SLOWER = 1.1, 0.95  # between them, a ratio of times may be noise


class Trial(NamedTuple):
    wrong: list[str]
    speedups: dict[str, float]
    """For each timed call, the default instruction set's time over this one's."""


def advise(wrong_calls: WrongCalls, threads: int) -> None:
    """Try each opt-in instruction set that this CPU has, and print what to do about it."""
    console, default = rich.get_console(), isa.native_names()[0]
    for name in isa.opt_in_names():
        try:
            with console.status(f"trying {name} (a first trial compiles)"), fresh_worker(threads) as worker:
                worth_it, why = _verdict(worker.ask(_trial, name, default, wrong_calls), default)
        except RequestError as error:
            worth_it, why = False, f"It could not run: {error}."
        is_on = current_choice().isa == name
        if worth_it:
            action = "Keep it on." if is_on else f"Turn it on: set ATTNKIT_ISA={name}."
        else:
            action = "Turn it off: unset ATTNKIT_ISA." if is_on else "Leave it off."
        console.print(f"This CPU has {name}, which is opt-in. {why}\n{action}", highlight=False, markup=False)


def _verdict(trial: Trial, default: str) -> tuple[bool, str]:
    if trial.wrong:
        example = " ".join(trial.wrong[0].split())
        return False, f"It fails {len(trial.wrong)} of the self-test's calls, such as: {example}."
    ratios = trial.speedups.values()
    figures = ", ".join(f"{ratio:.2f}x for {call}" for call, ratio in trial.speedups.items())
    return max(ratios) >= _FASTER and min(ratios) >= _SLOWER, f"It is right. Its speed over {default}'s is {figures}."


def _trial(_: Runner, name: str, default: str, wrong_calls: WrongCalls) -> Trial:
    if wrong := wrong_calls(name):
        return Trial(wrong, {})
    return Trial([], {title: _speedup(call, name, default) for title, call in _timed_calls().items()})


def _timed_calls() -> dict[str, Callable[[], object]]:
    q, k, v = torch.randn(3, 1, 2048, 8, 128).bfloat16()
    x, weight = torch.randn(512, 4096).bfloat16(), torch.randn(4096, 4096).bfloat16()
    return {
        "prefill": partial(attnkit.flash_attn, q, k, v, mask_mode="causal"),
        "linear on 16 rows": partial(attnkit.linear, x[:16], weight),
        "linear on 512": partial(attnkit.linear, x, weight),
    }


def _speedup(call: Callable[[], object], name: str, default: str) -> float:
    """Time the two in turns, and compare the least times, which leaves out compiling and most noise."""
    least = dict.fromkeys((default, name), math.inf)
    for chosen in [*least] * _ROUNDS:
        with attnkit.backend("cpu", isa=chosen):
            start = time.perf_counter()
            call()
            least[chosen] = min(least[chosen], time.perf_counter() - start)
    return least[default] / least[name]
