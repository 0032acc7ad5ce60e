"""What a traced value stands for: one number, or a table of them.

A program has only numbers. So a table is a rule that builds the entry at any index, and it adds nothing to the program
until it is indexed down to one number, or reduced.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from attnkit.problem.program import BOOL, FLOAT, INT, Builder, Term

DEFAULT_DTYPES = {BOOL: torch.bool, INT: torch.int64, FLOAT: torch.float32}
DTYPES = {
    BOOL: (torch.bool,),
    INT: (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    FLOAT: (torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
"""What a captured tensor may hold, and a cast may give."""
MAX_REDUCED = 64
"""A reduction is unrolled, so its compile time grows with its length."""


def kind_of(dtype: torch.dtype) -> str:
    for kind, dtypes in DTYPES.items():
        if dtype in dtypes:
            return kind
    raise TypeError(f"it does not know {dtype}")


class Number(NamedTuple):
    """What a tensor of no dimensions stands for. A Python number is `weak`: only its kind counts in a promotion."""

    term: Term
    dtype: torch.dtype
    weak: bool = False


@dataclass(frozen=True)
class Table:
    """A captured tensor, a part of one, or an elementwise result of those."""

    builder: Builder
    dtype: torch.dtype
    shape: tuple[int, ...]
    entry: Callable[..., Number]
    """It takes a term for each axis."""

    @staticmethod
    def captured(builder: Builder, slot: int, dtype: torch.dtype, shape: Sequence[int]) -> Table:
        def load(*indices: Term) -> Number:
            return Number(builder.node("load", kind_of(dtype), *indices, detail=slot), dtype)

        return Table(builder, dtype, tuple(map(int, shape)), load)

    def at(self, *indices: int) -> Number:
        return self.entry(*(self.builder.constant(index, INT) for index in indices))


def _has_several(x: Any) -> bool:
    return isinstance(x, Table) and math.prod(x.shape) != 1


def number(x: Any) -> Any:
    """Take the one entry that is left of a table. Anything else stays as it is."""
    if _has_several(x):
        raise TypeError(f"it is given a tensor of shape {x.shape}, which must first be indexed down to one number")
    return x.at(*[0] * len(x.shape)) if isinstance(x, Table) else x


def entries(x: Any) -> list[Number]:
    """Return all the numbers of a vector, for a reduction."""
    if not _has_several(x):
        return [number(x)]
    if len(x.shape) > 1 or not 0 < x.shape[0] <= MAX_REDUCED:
        raise TypeError(f"it is given a tensor of shape {x.shape}, but takes a vector of 1 to {MAX_REDUCED} entries")
    return [x.at(index) for index in range(x.shape[0])]


def broadcasting(operate: Callable[..., Number]) -> Callable[..., Number | Table]:
    """Extend an operation on numbers to tables."""

    def extended(*args: Any, **keywords: Any) -> Number | Table:
        tables = [x for x in (*args, *keywords.values()) if _has_several(x)]
        if not tables:
            return operate(*map(number, args), **{name: number(x) for name, x in keywords.items()})
        zero = tables[0].builder.constant(0, INT)

        def entry_of(x: Any, indices: tuple[Term, ...]) -> Any:
            if _has_several(x):
                own = zip(indices[-len(x.shape) :], x.shape, strict=True)
                return x.entry(*(zero if size == 1 else index for index, size in own))
            return number(x)._replace(weak=True) if isinstance(x, Number | Table) else x  # as beside any vector

        @cache
        def entry(*indices: Term) -> Number:
            named = {name: entry_of(x, indices) for name, x in keywords.items()}
            return operate(*(entry_of(x, indices) for x in args), **named)

        shape = np.broadcast_shapes(*(x.shape for x in tables))
        return Table(tables[0].builder, entry(*[zero] * len(shape)).dtype, shape, entry)

    return extended


def indexed(table: Number | Table, picks: Any) -> Number | Table:
    """Return `table[picks]`."""
    if isinstance(table, Number):  # what an operation makes of a table with one entry
        return table
    picks = list(picks) if type(picks) is tuple else [picks]
    if (rest := len(table.shape) - sum(pick is not ... and pick is not None for pick in picks)) < 0:
        raise IndexError(f"too many indices for a captured tensor of shape {table.shape}")
    at = picks.index(...) if ... in picks else len(picks)
    picks, sizes = [*picks[:at], *[slice(None)] * rest, *picks[at + 1 :]], iter(table.shape)
    axes = [_axis(pick, 1 if pick is None else next(sizes)) for pick in picks]

    def entry(*indices: Term) -> Number:
        given, terms = iter(indices), []
        for axis in axes:
            terms.append(axis if isinstance(axis, Term) else _place(next(given), *axis))
        return table.entry(*itertools.compress(terms, (pick is not None for pick in picks)))

    return Table(table.builder, table.dtype, tuple(len(axis[0]) for axis in axes if type(axis) is tuple), entry)


def _axis(pick: Any, size: int) -> Term | tuple[range, int]:
    """Return the index that ends an axis, or else the entries that are kept, and of how many."""
    if pick is None or isinstance(pick, slice):
        return range(size)[pick or slice(None)], size
    if not isinstance(pick := number(pick), Number) or pick.term.kind != INT:
        raise TypeError("an index must be an integer, a slice, an ellipsis or None")
    return pick.term


def _place(index: Term, kept: range, size: int) -> Term:
    """Take an index into a slice to one into its axis. A whole axis is clamped by the load, whatever its size."""
    if kept == range(size):
        return index
    within = (index < 0).where(index + len(kept), index).apply("maximum", 0).apply("minimum", len(kept) - 1)
    return within * kept.step + kept.start


def squeezed(x: Any, dim: Any = None) -> Any:
    if not isinstance(x, Table) or not x.shape:
        return x
    axes = range(len(x.shape))
    dropped = axes if dim is None else [axes[dim]]
    zero = Number(x.builder.constant(0, INT), torch.int64)
    return indexed(x, tuple(zero if axis in dropped and x.shape[axis] == 1 else slice(None) for axis in axes))
