"""From a program's sums to its rows of the result, or of its layer of a workspace."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.attention.cache import Cache
from attnkit.backends.triton.attention.rows import Rows, per_head, token_address
from attnkit.backends.triton.attention.softmax import Partial, with_sink
from attnkit.backends.triton.attention.values import Values, dequantised
from attnkit.backends.triton.merge import Stack
from attnkit.backends.triton.numbers import INFINITY, divide
from attnkit.backends.triton.strided import Strided, channel_offset


class Results(NamedTuple):
    stack: Stack
    layer_size: int
    """On the outer axis."""
    packed: tl.constexpr
    sinks: Strided | None


@triton.jit
def finish(results: Results, values: Values, cache: Cache, rows: Rows, partial: Partial, scale: tl.tensor) -> None:
    peak = partial.peak if scale is None else partial.peak * scale
    total = tl.where(rows.used[:, None], partial.total, 0.0)
    has_keys = total != 0
    out = dequantised(values, cache, rows, partial.sums * divide(1.0, total))
    if results.sinks is not None:
        counts = rows.used & (rows.keys.length > 0) & (tl.program_id(1) == 0)
        sink = tl.where(counts, per_head(results.sinks, rows), -INFINITY)[:, None]
        peak, total, share = with_sink(tl.where(has_keys, peak, -INFINITY), total, sink)
        out *= share

    outer = tl.program_id(1) * results.layer_size + (0 if results.packed else rows.sequence)
    channel, stored = tl.arange(0, values.width), rows.stored[:, None]
    pointers = token_address(results.stack.out, rows, outer)[:, None] + channel_offset(results.stack.out, channel)
    tl.store(pointers, tl.where(has_keys, out, 0.0), stored & (channel < cache.v.channels))
    if results.stack.lse is not None:
        pointers = token_address(results.stack.lse, rows, outer)[:, None]
        if results.stack.in_two:
            tl.store(pointers, tl.where(total == 0, INFINITY, tl.where(total == total, peak, total)), stored)
            tl.store(pointers + 1, total, stored)
        else:
            tl.store(pointers, tl.where(total == 0, INFINITY, peak + tl.log(total)), stored)
