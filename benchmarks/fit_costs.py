"""Fits the planner's cost model to the CPU kernels on this machine, and prints the table for `planner.COSTS`.

Run it on an idle machine. `ATTNKIT_ISA` picks the kernels.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import combinations, product
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

import attnkit
from attnkit.backends import current_choice
from attnkit.backends.cpu import isa
from attnkit.backends.cpu.planner import COSTS
from attnkit.backends.cpu.planner.blocks import MAX_DECODE_ROWS
from attnkit.backends.cpu.planner.records import Costs, KernelKind
from attnkit.ops.flash_attn import _prepare

ROWS = {KernelKind.PREFILL: (16, 32, 64, 128, 256), KernelKind.DECODE: (1, 2, 4, 8, 16, 32, MAX_DECODE_ROWS)}
HEAD_SIZES = (32, 64, 128, 256)
KEYS = (16, 128, 1024, 4096)
TIMINGS = 5
COLD_BYTES = 256 << 20
CALL_SECONDS = 4e-3  # the batch makes a call about this long, so that Python's share of it is small
FEMTOSECOND = 1e-15
PROHIBITIVE = Costs(score=10**13)


class Shape(NamedTuple):
    rows: int
    head_size: int
    keys: int

    def terms(self) -> list[int]:
        """What each field of `Costs` multiplies."""
        channels, pairs = 2 * self.head_size, self.rows * self.keys
        return [1, self.rows * channels, pairs * channels, pairs, self.keys * channels]


class ColdMemory:
    """Hands out stretches of a buffer in turn, so that each has left the CPU's caches before it comes round again."""

    def __init__(self) -> None:
        self._buffer, self._start = torch.randn(1 << 19).bfloat16().repeat(COLD_BYTES >> 20), 0

    def take(self, *shape: int) -> torch.Tensor:
        count = math.prod(shape)
        start = self._start if self._start + count <= len(self._buffer) else 0
        self._start = start + count
        return self._buffer[start : self._start].view(shape)


def timer(kernel: KernelKind, shape: Shape, memory: ColdMemory) -> Callable[[], float]:
    """A function that times one KV head of one sequence. A decode reads cold memory; a prefill's keys are shared."""
    rows, size, keys = shape
    kv_heads = min(MAX_DECODE_ROWS // rows, 4) if kernel is KernelKind.DECODE else 1
    guess = attnkit.plan(1, keys, num_heads=rows * kv_heads, num_kv_heads=kv_heads, head_dim=size, workers=1).loads[0]
    batch = math.ceil(CALL_SECONDS / guess)
    q = torch.randn(1, 1, rows * kv_heads, size).bfloat16().repeat(batch, 1, 1, 1)
    out, distinct = torch.empty_like(q), batch if rows <= MAX_DECODE_ROWS else 1

    def seconds() -> float:
        k, v = (memory.take(distinct, keys, kv_heads, size).expand(batch, -1, -1, -1) for _ in "kv")
        start = time.thread_time()
        attnkit.flash_attn(q, k, v, out=out)
        return (time.thread_time() - start) / (batch * kv_heads)

    others = {other: PROHIBITIVE for other in KernelKind if other is not kernel}
    by_costs_alone = replace(isa.select(current_choice().isa), decode_rows=0)
    with mock.patch.dict(COSTS, others), mock.patch.object(isa, "select", return_value=by_costs_alone):
        seconds()  # the first call of a shape settles its kernel
    return seconds


def non_negative_fit(terms: np.ndarray) -> np.ndarray:
    """The x >= 0 that brings terms @ x nearest to 1. It is the plain least-squares fit of some subset of the terms."""
    scales, count = np.linalg.norm(terms, axis=0), terms.shape[1]
    fits = []
    for subset in (list(chosen) for size in range(1, count + 1) for chosen in combinations(range(count), size)):
        fit = np.zeros(count)
        fit[subset] = np.linalg.lstsq((terms / scales)[:, subset], np.ones(len(terms)), rcond=None)[0]
        fits.append(fit / scales)
    return min((fit for fit in fits if fit.min() >= 0), key=lambda fit: np.linalg.norm(terms @ fit - 1))


def fit(kernel: KernelKind, memory: ColdMemory) -> tuple[np.ndarray, dict[Shape, float]]:
    """The coefficients, and their relative error on each shape."""
    _prepare.cache_clear()  # a shape that both kernels time must be lowered again
    shapes = [Shape(*numbers) for numbers in product(ROWS[kernel], HEAD_SIZES, KEYS)]
    timers = [timer(kernel, shape, memory) for shape in shapes]
    # In rounds, so that a burst of noise spoils one timing of many shapes rather than all of one.
    seconds = np.min([[timed() for timed in timers] for _ in range(TIMINGS)], axis=0)
    terms = np.array([shape.terms() for shape in shapes]) * FEMTOSECOND / seconds[:, None]
    coefficients = non_negative_fit(terms)
    return coefficients, dict(zip(shapes, abs(terms @ coefficients - 1), strict=True))


def main() -> None:
    torch.set_num_threads(1)
    memory = ColdMemory()
    fits = {kernel: fit(kernel, memory) for kernel in KernelKind}
    print("COSTS = {")
    for kernel, (coefficients, _) in fits.items():
        fields = (f"{name}={int(float(f'{x:.3g}')):_}" for name, x in zip(Costs.fields, coefficients, strict=True))
        print(f"    KernelKind.{kernel.name}: Costs({', '.join(fields)}),")
    print("}")
    for kernel, (_, errors) in fits.items():
        worst, median = max(errors, key=errors.__getitem__), np.median(list(errors.values()))
        print(f"# {kernel.name}: median error {median:.0%}, and at most {errors[worst]:.0%}, for {worst}")


if __name__ == "__main__":
    main()
