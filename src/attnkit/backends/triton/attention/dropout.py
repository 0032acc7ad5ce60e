"""Dropout's mask, as problem/dropout.py defines it. Both passes draw it a tile at a time, and nothing stores it."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.attention.row_block import ProgramRows
from attnkit.backends.triton.strided import TensorRef, strided
from attnkit.problem.dropout import DRAW_BITS, KEYS_PER_COUNTER, ROUNDS, Dropout

_DRAW_BITS, _KEYS_PER_COUNTER, _ROUNDS = map(tl.constexpr, (DRAW_BITS, KEYS_PER_COUNTER, ROUNDS))


class DropoutParams(NamedTuple):
    seed: TensorRef
    threshold: int
    factor: float


def dropout_params(dropout: Dropout | None) -> DropoutParams | None:
    return DropoutParams(strided(dropout.seed), dropout.threshold, dropout.factor) if dropout else None


@triton.jit
def kept_keys(dropout: DropoutParams, rows: ProgramRows, start: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Tell which keys of the block at `start`, a multiple of BLOCK_N, each row keeps."""
    zeros = tl.zeros((rows.used.shape[0], BLOCK_N // _KEYS_PER_COUNTER), tl.uint32)
    eighth = zeros + (start // _KEYS_PER_COUNTER + tl.arange(0, BLOCK_N // _KEYS_PER_COUNTER)).to(tl.uint32)
    query, head = zeros + rows.position.to(tl.uint32)[:, None], zeros + rows.head.to(tl.uint32)[:, None]
    sequence = zeros + tl.cast(rows.sequence, tl.uint32)
    first, second, third, fourth = tl.philox(tl.load(dropout.seed.pointer), eighth, query, head, sequence, _ROUNDS)
    words = tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth))
    low, high = (words & (2**_DRAW_BITS - 1)).to(tl.int32), (words >> _DRAW_BITS).to(tl.int32)
    return tl.interleave(low >= dropout.threshold, high >= dropout.threshold)
