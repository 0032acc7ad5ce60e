"""Reading `key_indices`, the list of keys that each query attends to. A row block then holds heads of one query.

Nothing checks the entries on a GPU. Any negative one ends a list, and one beyond the sequence names no key.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.attention.row_block import ProgramRows
from attnkit.backends.triton.strided import TensorRef, TokenIndex, address, channel_offset, strided
from attnkit.problem.view import View

_ENTRIES_AT_ONCE = tl.constexpr(1024)


class IndexParams(NamedTuple):
    at: TensorRef
    topk: int


def index_params(view: View | None) -> IndexParams | None:
    return IndexParams(strided(view), view.channels) if view else None


@triton.jit
def find_list(indices: IndexParams, rows: ProgramRows, is_read: tl.tensor) -> tl.tuple:
    """Return the address of the row block's list, and its length, which is 0 unless it `is_read`."""
    entries = address(indices.at, rows.sequence, rows.kv_head, rows.q_span.start + tl.min(rows.position))
    most = tl.where(is_read, indices.topk, 0)
    end = tl.zeros((_ENTRIES_AT_ONCE,), tl.int32) + most
    for first in range(0, most, _ENTRIES_AT_ONCE):
        entry = first + tl.arange(0, _ENTRIES_AT_ONCE)
        index = tl.load(entries + channel_offset(indices.at, entry), entry < most, 0)
        end = tl.where(index < 0, tl.minimum(end, entry), end)
    return entries, tl.min(end)


@triton.jit
def times_listed(indices: IndexParams, rows: ProgramRows, keys: TokenIndex) -> tl.tensor:
    """Count how often each row's list names each key, for rows of different queries."""
    entries = address(indices.at, rows.sequence, rows.kv_head, rows.q_span.start + rows.position)
    counts, goes_on = tl.zeros((rows.used.shape[0], keys.position.shape[0]), tl.int32), rows.used
    for entry in range(indices.topk):
        index = tl.load(entries + channel_offset(indices.at, entry), goes_on, -1)
        goes_on &= index >= 0
        counts += (index[:, None] == keys.position).to(tl.int32)
    return counts
