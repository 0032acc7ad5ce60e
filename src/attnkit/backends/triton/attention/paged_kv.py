"""Finding and loading a block of keys or values. The key at position j of sequence b is stored at

padded     [b, j]
packed     [0, starts[b] + j]
paged      [block_table[b, j // page_size], j % page_size]
segments   token j of a tensor of the sequence's own, or of a shared prefix, whose address is in a segment table
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.attention.mask import KeyRange
from attnkit.backends.triton.attention.row_block import ProgramRows
from attnkit.backends.triton.gpu import Gpu, Placeholder, power_of_two
from attnkit.backends.triton.numerics import ScaleParams, Stored, from_stored, scale_params, stored
from attnkit.backends.triton.strided import (
    TensorRef,
    TokenIndex,
    address,
    alignment,
    channel_offset,
    int64,
    load_clamped,
    strided,
    times,
)
from attnkit.backends.triton.tiles import LEAST_BLOCK
from attnkit.problem.attention import AttentionProblem, Segment, Storage
from attnkit.problem.view import Element, Operands, View

SEGMENT_TABLE = "segments"
_ENTRY_WORDS = tl.constexpr(4)  # an address, and the head, token and channel strides
_GEMM_DTYPES = {Element.FLOAT32: tl.float32, Element.FLOAT16: tl.float16}


class KVParams(NamedTuple):
    k: Stored
    v: Stored
    k_rope: Stored | None
    k_scales: ScaleParams | None
    v_scales: ScaleParams | None
    block_table: TensorRef | None
    pages: tl.tensor
    """The number of pages; like `block_table`, it is None unless the cache is paged."""
    page_size: tl.constexpr
    segment_table: tl.tensor | None
    """An entry for the keys and one for the values of each segment. Shared prefixes follow the sequences."""
    prefix_lengths: TensorRef | None
    prefix_chosen: TensorRef | None
    value_scales: TensorRef | None
    prob_steps: TensorRef | None
    """These two are those of `Int8Gemms`."""
    v_in_k: tl.constexpr
    """Whether the values are the first channels of the keys, as in MLA. A block is then loaded once."""
    quantised: tl.constexpr
    gemm_dtype: tl.constexpr
    BLOCK_N: tl.constexpr
    BLOCK_D: tl.constexpr
    BLOCK_D_TAIL: tl.constexpr
    BLOCK_D_ROPE: tl.constexpr
    BLOCK_DV: tl.constexpr


def kv_params(problem: AttentionProblem, block_n: int, v_in_k: bool, aligned: bool, gpu: Gpu) -> KVParams:
    storage, integers, quantised = problem.storage, problem.integers, is_quantised(problem)
    table, prefixes = storage.block_table, storage.prefixes
    k, v = stored(storage.k, gpu), stored(storage.v, gpu)
    if storage.segments:
        k, v = (x._replace(at=_common_layout(storage, side, aligned)) for side, x in enumerate((k, v)))
    dtype = _GEMM_DTYPES.get(storage.q.element, tl.bfloat16)
    dtype = tl.bfloat16 if quantised and dtype == tl.float16 else dtype
    block_d, block_d_tail, block_d_rope, block_dv = map(tl.constexpr, channel_blocks(storage))
    return KVParams(
        k=k,
        v=v,
        k_rope=stored(storage.k_rope, gpu),
        k_scales=scale_params(storage.k_scales),
        v_scales=scale_params(storage.v_scales),
        block_table=strided(table),
        pages=storage.k.shape.outer if table else None,
        page_size=tl.constexpr(storage.k.shape.token if table else 0),
        segment_table=Placeholder(SEGMENT_TABLE) if storage.segments else None,
        prefix_lengths=strided(prefixes.lengths) if prefixes else None,
        prefix_chosen=strided(prefixes.chosen) if prefixes else None,
        value_scales=strided(integers.value_scales) if integers else None,
        prob_steps=strided(integers.prob_steps) if integers else None,
        v_in_k=tl.constexpr(v_in_k),
        quantised=tl.constexpr(quantised),
        gemm_dtype=tl.constexpr(dtype),
        BLOCK_N=tl.constexpr(block_n),
        BLOCK_D=block_d,
        BLOCK_D_TAIL=block_d_tail,
        BLOCK_D_ROPE=block_d_rope,
        BLOCK_DV=block_dv,
    )


def is_quantised(problem: AttentionProblem) -> bool:
    return problem.storage.k_scales is not None or problem.integers is not None


def channel_blocks(storage: Storage) -> tuple[int, int, int, int]:
    """Return BLOCK_D, BLOCK_D_TAIL, BLOCK_D_ROPE and BLOCK_DV, with 0 for a block that is not needed.

    Blocks are powers of two, so a head of 192 or 576 channels is cut in two rather than padded.
    """
    least = LEAST_BLOCK if storage.k.element.dtype.itemsize > 1 else 2 * LEAST_BLOCK
    channels, whole = storage.k.channels, max(power_of_two(storage.k.channels), least)
    tail = max(power_of_two(channels - whole // 2), least)
    rope = max(power_of_two(storage.k_rope.channels), LEAST_BLOCK) if storage.k_rope else 0
    lead, tail = (whole // 2, tail) if tail < whole // 2 else (whole, 0)
    return lead, tail, rope, max(power_of_two(storage.v.channels), least)


class HeadSource(NamedTuple):
    """The address of one head of the keys or the values, and its strides."""

    pointer: tl.tensor
    token: tl.tensor
    channel: tl.tensor


class KVSource(NamedTuple):
    k: HeadSource
    v: HeadSource
    origin: tl.tensor
    """The token at which position 0 would be stored."""


@triton.jit
def own_source(kv: KVParams, rows: ProgramRows) -> KVSource:
    """Return where the sequence's own keys and values are stored."""
    if kv.segment_table is None:
        source = KVSource(head_source(kv.k, rows), head_source(kv.v, rows), rows.kv_span.start)
    else:
        source = segment_source(kv, rows, rows.sequence, 0)
    return source


@triton.jit
def head_source(tensor: Stored, rows: ProgramRows) -> HeadSource:
    return HeadSource(address(tensor.at, 0, rows.kv_head, 0), int64(tensor.at.token), int64(tensor.at.channel))


@triton.jit
def locate_keys(
    kv: KVParams, rows: ProgramRows, source: KVSource, needed: KeyRange, start: tl.tensor, masked: tl.constexpr
) -> tl.tuple:
    """Return the index of the BLOCK_N keys from position `start`, and the first one's token if they are consecutive."""
    offset = tl.arange(0, kv.BLOCK_N)
    position = start + offset
    exists = (position >= needed.first) & (position < needed.end) if masked else tl.full(offset.shape, True, tl.int1)
    outer, first = rows.sequence, source.origin + start
    if kv.block_table is None:
        token = first + offset
    elif kv.page_size % kv.BLOCK_N == 0:  # the block lies in one page
        outer = load_clamped(address(kv.block_table, outer, 0, start // kv.page_size), 0, kv.pages - 1)
        first = start % kv.page_size
        token = first + offset
    else:
        outer, token = _pages_of(kv, rows, needed, position)
    return TokenIndex(outer, token, rows.sequence, position, exists), first


@triton.jit
def gather_keys(
    kv: KVParams, rows: ProgramRows, source: KVSource, needed: KeyRange, position: tl.tensor, exists: tl.tensor
) -> TokenIndex:
    """Return the index of keys at any positions."""
    if kv.block_table is None:
        outer, token = rows.sequence, source.origin + position
    else:
        outer, token = _pages_of(kv, rows, needed, position)
    return TokenIndex(outer, token, rows.sequence, position, exists)


@triton.jit
def _pages_of(kv: KVParams, rows: ProgramRows, needed: KeyRange, position: tl.tensor) -> tl.tuple:
    """Look up each key's page, and its place in that."""
    column = tl.minimum(position, needed.end - 1) // kv.page_size
    return load_clamped(address(kv.block_table, rows.sequence, 0, column), 0, kv.pages - 1), position % kv.page_size


@triton.jit
def load_block(
    tensor: Stored,
    source: HeadSource,
    descriptor: tl.tensor_descriptor,
    rows: ProgramRows,
    keys: TokenIndex,
    first_token: tl.tensor,
    width: tl.constexpr,
    masked: tl.constexpr,
) -> tl.tensor:
    """Load (BLOCK_N, width) keys or values, by TMA if there is a descriptor. TMA cannot serve a masked block."""
    if masked or descriptor is None:
        block = load_tokens(tensor, source, keys, 0, width)
    else:
        outer = tl.minimum(keys.outer, descriptor.shape[0] - 1).to(tl.int32)  # a packed tensor has one entry
        block = descriptor.load([outer, rows.kv_head, first_token.to(tl.int32), 0])
        block = tl.reshape(block, (block.shape[2], block.shape[3]))
    return block


@triton.jit
def load_tokens(
    tensor: Stored, source: HeadSource, keys: TokenIndex, first: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    """Load channels [first, first + width) of each key or value."""
    starts = source.pointer + times(keys.outer, tensor.at.outer, tensor.at.alignment)
    starts += times(keys.token, source.token, tensor.at.alignment)
    return load_channels(tensor, starts, source.channel, keys.exists, first, width)


@triton.jit
def load_channels(
    tensor: Stored, starts: tl.tensor, stride: tl.tensor, exists: tl.tensor, first: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    """Load channels [first, first + width) from each of `starts`, with zeros for whatever does not exist."""
    item = first // tensor.per_item + tl.arange(0, width // tensor.per_item)
    mask = exists[:, None]
    if first + width > tensor.channels:
        mask &= item < tensor.channels // tensor.per_item
    offset = int64(item) * stride if tensor.at.group is None else channel_offset(tensor.at, item)
    return from_stored(tl.load(starts[:, None] + offset, mask, 0.0), tensor)


# Segments: tensor lists and shared prefixes. The host writes their table at each call, and the kernel reads it.


def all_segments(storage: Storage) -> tuple[Segment, ...]:
    """Return every pair of tensors that holds keys and values of the call, even if there is only one."""
    return storage.segments if storage.listed else (Segment(storage.k, storage.v), *storage.segments)


def _common_layout(storage: Storage, side: int, aligned: bool) -> TensorRef:
    """Return what the compiler may assume of every segment's keys (side 0) or values (1). The table has the rest."""
    views = [segment[side] for segment in all_segments(storage)]
    views = [view for view in views if view.shape.token] or views  # an empty tensor may have any dtype
    strides = [stride for view in views for stride in view.strides[:3]] if aligned else [1]
    channel = 1 if all(view.strides.channel == 1 for view in views) else None
    return TensorRef(Placeholder(views[0].name), 0, 0, 0, channel, None, None, alignment(strides))


def segment_entries(problem: AttentionProblem) -> list[tuple[View, int]]:
    """List the table's entries, each as a view and an index on its outer axis."""
    storage = problem.storage
    entries = [(view, 0) for segment in storage.segments for view in segment]
    if storage.prefixes and not storage.listed:  # each sequence of a padded cache then becomes a segment
        return [(view, sequence) for sequence in range(problem.batch) for view in (storage.k, storage.v)] + entries
    return entries


def entry_words(view: View, outer: int, operands: Operands) -> tuple[int, int, int, int]:
    start = operands[view.name].data_ptr() + outer * view.strides.outer * view.element.size
    return start, view.strides.head, view.strides.token, view.strides.channel


@triton.jit
def segment_source(kv: KVParams, rows: ProgramRows, segment: tl.tensor, origin: tl.tensor) -> KVSource:
    entry = kv.segment_table + int64(segment) * 2 * _ENTRY_WORDS
    return KVSource(_read_entry(kv.k, entry, rows), _read_entry(kv.v, entry + _ENTRY_WORDS, rows), int64(origin))


@triton.jit
def _read_entry(common: Stored, entry: tl.tensor, rows: ProgramRows) -> HeadSource:
    item_bytes: tl.constexpr = common.at.pointer.dtype.element_ty.primitive_bitwidth // 8
    pointer = (tl.load(entry) + rows.kv_head * tl.load(entry + 1) * item_bytes).to(common.at.pointer.dtype)
    channel = tl.load(entry + 3) if common.at.channel is None else int64(common.at.channel)
    return HeadSource(tl.multiple_of(pointer, common.at.alignment * item_bytes), tl.load(entry + 2), channel)


@triton.jit
def shared_prefix(kv: KVParams, rows: ProgramRows) -> tl.tuple:
    """Return which shared prefix the sequence begins with, and its length: -1 and 0 if it has none."""
    chosen, length = -1, 0
    if kv.prefix_lengths is not None:
        chosen = tl.load(address(kv.prefix_chosen, rows.sequence, 0, 0))
        length = tl.load(address(kv.prefix_lengths, chosen, 0, 0), chosen >= 0, 0).to(tl.int32)
    return chosen, length
