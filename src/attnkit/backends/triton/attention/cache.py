"""Finding and reading keys and values: padded, packed, paged, or in a tensor for each sequence."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkit.backends.triton.attention.rows import Rows
from attnkit.backends.triton.attention.visibility import Sweep
from attnkit.backends.triton.codes import Coded, decoded
from attnkit.backends.triton.scales import Place, Scales
from attnkit.backends.triton.strided import Strided, address, channel_offset, load_index, times, wide

SEGMENT_FIELDS = tl.constexpr(4)
"""A table has an address and then the head, token and channel strides, for the keys and the values of each segment."""


class Pages(NamedTuple):
    table: Strided
    total: int
    size: tl.constexpr


class Prefixes(NamedTuple):
    """Their segments follow those of the sequences."""

    lengths: Strided
    chosen: Strided


class Cache(NamedTuple):
    k: Coded
    v: Coded
    rope: Coded | None
    k_scales: Scales | None
    v_scales: Scales | None
    pages: Pages | None
    segments: tl.tensor | None
    prefixes: Prefixes | None
    v_in_k: tl.constexpr
    """Whether the values are the first channels of the keys, which are then read once."""
    factor: tl.constexpr
    """The type in which products take them."""
    tile_keys: tl.constexpr


class Source(NamedTuple):
    """One head of a tensor of keys or values."""

    pointer: tl.tensor
    token: tl.tensor
    channel: tl.tensor


class Run(NamedTuple):
    k: Source
    v: Source
    origin: tl.tensor
    """The token at which position 0 would be stored."""


@triton.jit
def source_of(tensor: Coded, rows: Rows) -> Source:
    return Source(address(tensor.at, 0, rows.kv_head, 0), wide(tensor.at.token), wide(tensor.at.channel))


@triton.jit
def segment_run(cache: Cache, rows: Rows, segment: tl.tensor, origin: tl.tensor) -> Run:
    k_entry = cache.segments + wide(segment) * 2 * SEGMENT_FIELDS
    return Run(_listed(cache.k, k_entry, rows), _listed(cache.v, k_entry + SEGMENT_FIELDS, rows), wide(origin))


@triton.jit
def _listed(like: Coded, entry: tl.tensor, rows: Rows) -> Source:
    """`like` has the alignment that all segments have, and a channel stride of 1 if they all do."""
    item_bytes: tl.constexpr = like.at.pointer.dtype.element_ty.primitive_bitwidth // 8
    pointer = (tl.load(entry) + rows.kv_head * tl.load(entry + 1) * item_bytes).to(like.at.pointer.dtype)
    channel = tl.load(entry + 3) if like.at.channel is None else wide(like.at.channel)
    return Source(tl.multiple_of(pointer, like.at.alignment * item_bytes), tl.load(entry + 2), channel)


@triton.jit
def place_of(cache: Cache, rows: Rows, run: Run, sweep: Sweep, start: tl.tensor, edge: tl.constexpr) -> tl.tuple:
    """Of a tile of keys, and the token of its first if they are consecutive."""
    offset = tl.arange(0, cache.tile_keys)
    position = start + offset
    exists = (position >= sweep.first) & (position < sweep.end) if edge else tl.full(offset.shape, True, tl.int1)
    outer, first = rows.sequence, run.origin + start
    if cache.pages is None:
        token = first + offset
    elif cache.pages.size % cache.tile_keys == 0:
        outer = load_index(address(cache.pages.table, outer, 0, start // cache.pages.size), 0, cache.pages.total - 1)
        first = start % cache.pages.size
        token = first + offset
    else:
        column = tl.minimum(position, sweep.end - 1) // cache.pages.size
        outer = load_index(address(cache.pages.table, outer, 0, column), 0, cache.pages.total - 1)
        token = position % cache.pages.size
    return Place(outer, token, rows.sequence, position, exists), first


@triton.jit
def read_tokens(tensor: Coded, source: Source, place: Place, first: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    """(tokens, `width` channels from `first`)"""
    starts = source.pointer + times(place.outer, tensor.at.outer, tensor.at.alignment)
    starts += times(place.token, source.token, tensor.at.alignment)
    return read_channels(tensor, starts, source.channel, place.exists, first, width)


@triton.jit
def read_channels(
    tensor: Coded, starts: tl.tensor, stride: tl.tensor, exists: tl.tensor, first: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    item = first // tensor.per_item + tl.arange(0, width // tensor.per_item)
    mask = exists[:, None]
    if first + width > tensor.channels:
        mask &= item < tensor.channels // tensor.per_item
    offset = wide(item) * stride if tensor.at.group is None else channel_offset(tensor.at, item)
    return decoded(tl.load(starts[:, None] + offset, mask, 0.0), tensor)


@triton.jit
def fetch(descriptor: tl.tensor_descriptor, rows: Rows, place: Place, token: tl.tensor) -> tl.tensor:
    """A whole tile, by the tensor memory accelerator. It takes no mask, so it cannot serve an edge."""
    outer = tl.minimum(place.outer, descriptor.shape[0] - 1).to(tl.int32)  # a packed tensor has one entry
    tile = descriptor.load([outer, rows.kv_head, token.to(tl.int32), 0])
    return tl.reshape(tile, (tile.shape[2], tile.shape[3]))
