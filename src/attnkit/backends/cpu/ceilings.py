"""Measures the most that this machine can do, on PyTorch's current number of threads."""

import ctypes
import time
from typing import Any

import numpy as np
import torch

from attnkit.backends import current_choice
from attnkit.backends.cpu.isa import select
from attnkit.backends.cpu.isa.dot import Dot
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.vector import LANES, splat
from attnkit.problem.view import Element
from attnkit.runtime import kernel, threads
from attnkit.runtime.instructions import address_of, fetch_add, prefetch
from attnkit.runtime.language import step
from attnkit.runtime.record import CACHE_LINE, Counter, Floats, Record, pointer_to

_ITERATIONS = 2_000_000
_READ_BYTES = 1 << 30  # far more than any cache holds
_PREFETCH_BYTES = 4096
_STREAMS = (1, 4, 8, 12) * 2  # one for each trial. Zen 2 reads far more from several than from one
_STAGGER_LINES = 11  # streams that lay a power of two apart would share their sets in the caches
_SHARE_FLOATS = 1024  # of memory for each thread's accumulators


class _Trial(Record):
    memory: Floats
    share: int
    """Floats for each thread."""
    streams: int
    """How many runs of memory each thread reads side by side."""
    threads_arrived: Counter
    work_done: Counter


@step
def _multiply(trial: _Trial, dot: Dot) -> None:
    memory = trial.memory + fetch_add(trial.threads_arrived, 1) * trial.share
    claimed = dot.claim()
    fetch_add(trial.work_done, dot.run_at_peak(memory, _ITERATIONS))
    dot.restore(claimed)


@step
def _read(trial: _Trial) -> None:
    memory, total = trial.memory + fetch_add(trial.threads_arrived, 1) * trial.share, splat(0.0)
    streams = trial.streams
    lines = trial.share // LANES // streams - _STAGGER_LINES
    for line in range(lines):
        for stream in range(streams):
            source = memory + (stream * lines + line) * LANES
            prefetch(address_of(source) + _PREFETCH_BYTES // streams)
            total += load(source)
    store(memory, total)
    fetch_add(trial.work_done, streams * lines * CACHE_LINE)


@step
def _update(trial: _Trial) -> None:
    memory = trial.memory + fetch_add(trial.threads_arrived, 1) * trial.share
    half = trial.share // LANES // 2 * LANES
    for line in range(half // LANES):  # two streams, as in a norm with a residual
        first, second = memory + line * LANES, memory + half + line * LANES
        prefetch(address_of(first) + _PREFETCH_BYTES)
        prefetch(address_of(second) + _PREFETCH_BYTES)
        store(first, load(first) + splat(1.0))
        store(second, load(second) + splat(1.0))
    fetch_add(trial.work_done, half // LANES * 4 * CACHE_LINE)


def _best_rate(trial_step: Any, *constants: Dot, share: int = 0, fill: float = 1.0) -> float:
    """Time a step, with `share` floats for each thread. By default they share `_READ_BYTES`."""
    team = threads.available()
    share = share or _READ_BYTES // 4 // team // LANES * LANES
    code = kernel.load(trial_step, select(current_choice().isa), *constants)
    memory = np.full(team * share, fill, dtype=np.float32)
    rates = []
    for streams in _STREAMS:
        trial = _Trial(memory=pointer_to(memory.ctypes.data), share=share, streams=streams)
        start = time.perf_counter()
        threads.launch(code, ctypes.addressof(trial), team)
        rates.append(trial.work_done[0] / (time.perf_counter() - start))
    return max(rates)


def arithmetic_rate(dtype: torch.dtype) -> float:
    """Return the FLOP/s of the instruction that multiplies inputs of this dtype."""
    dot = select(current_choice().isa).prefill(Element.of(dtype)).dot
    return _best_rate(_multiply, dot, share=_SHARE_FLOATS, fill=0.0)


def read_rate() -> float:
    """Return the bytes read per second from main memory."""
    return _best_rate(_read)


def update_rate() -> float:
    """Return the bytes read and written per second, when main memory is changed in place."""
    return _best_rate(_update)
