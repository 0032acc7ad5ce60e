"""Turns PyTorch's `BlockMask` into a `BlockMap`'s tiles. Its lists may change in place, so each call reads them."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnkit.ops.checks import INDICES, bad_shape, check_dtype, check_stored, is_integer
from attnkit.ops.dispatch import check_tensors, define, needs_dispatcher
from attnkit.problem.attention import Tile
from attnkit.problem.program import SMALL
from attnkit.problem.view import Spec

_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
_NAMES = tuple(f"block_mask.{name}" for name in _LISTS)
_UNBOUNDED = 1 << 30  # PyTorch's size for a block that fits any length
_REMEMBERED_ENTRIES = 1 << 16
_HOST = torch.device("cpu")


def tiles_of(block_mask: Any, query: Tensor, key: Tensor) -> tuple[Tensor, int, int]:
    """Return the tiles, as (B or 1, H or 1, tiles of queries, tiles of keys), and the queries and keys in each."""
    sizes, (batch, heads, queries, _), keys = block_mask.BLOCK_SIZE, query.shape, key.shape[2]
    if len(sizes) != 2 or not all(is_integer(size) and size > 0 for size in sizes):
        raise ValueError(f"block_mask.BLOCK_SIZE is {sizes!r}, but must be two integers above 0")
    if min(sizes) < _UNBOUNDED and tuple(block_mask.seq_lengths) != (queries, keys):
        which = "smaller" if queries > block_mask.seq_lengths[0] or keys > block_mask.seq_lengths[1] else "larger"
        is_transposed = heads == block_mask.seq_lengths[0] != queries
        remedy = "create a new block mask" + (", or transpose the tensors to (B, H, L, E)" if is_transposed else "")
        raise ValueError(
            f"block_mask was created for block_mask.shape={block_mask.shape} but got q_len={queries} and "
            f"kv_len={keys}. As it was created for a {which} length than you're using it for, {remedy}"
        )
    named = {
        name: x for name, field in zip(_NAMES, _LISTS, strict=True) if (x := getattr(block_mask, field)) is not None
    }
    height, width = min(int(sizes[0]), SMALL), min(int(sizes[1]), SMALL)
    arguments = list(named.values()), [batch, heads, -(-queries // height), -(-keys // width)]
    for name, tensor in named.items():
        if isinstance(tensor, Tensor) and tensor.device != query.device:
            raise ValueError(f"{name} is on {tensor.device}, but query is on {query.device}")
    if needs_dispatcher(named):
        check_tensors(named)
        return _operator(*arguments), height, width
    return _real(*arguments), height, width


def _shape_of_tiles(needed: tuple[int, ...], *lists: tuple[torch.dtype, torch.Size]) -> tuple[int, ...]:
    """Check the lists' dtypes and shapes. As in PyTorch, a mask may have more sequences and heads than the call."""
    if len(lists) not in (2, 4):
        raise ValueError(f"block_mask has {len(lists)} tensors, but must have the first two or all of {_LISTS}")
    specs, shape = [Spec(name, *x, (), _HOST) for name, x in zip(_NAMES, lists, strict=False)], [1, 1]
    for counts, indices in zip(specs[::2], specs[1::2], strict=True):
        check_dtype(counts, INDICES)
        check_dtype(indices, INDICES)
        given = (1, 1, *counts.shape)[-3:]
        fits = 0 < len(counts.shape) <= 3 and given[2] >= needed[2]
        if not (fits and all(size == 1 or size >= least for size, least in zip(given, needed[:2], strict=False))):
            raise bad_shape(counts, "({} or 1, {} or 1, {})".format(*needed))
        if tuple(indices.shape[:-1]) != tuple(counts.shape):
            raise bad_shape(indices, f"that of {counts.name}, {tuple(counts.shape)}, with one more axis")
        shape = [own if size == 1 else least for own, size, least in zip(shape, given, needed, strict=False)]
    return *shape, *needed[2:]


_checked_shape = lru_cache(64)(_shape_of_tiles)


def _real(lists: list[Tensor], needed: list[int]) -> Tensor:
    shape = _checked_shape(tuple(needed), *[(x.dtype, x.shape) for x in lists])
    for name, tensor in zip(_NAMES, lists, strict=False):
        check_stored(name, tensor)
    arrays = [x.numpy() if x.is_cpu else x.numpy(force=True) for x in lists]
    if arrays[1].size + arrays[-1].size > _REMEMBERED_ENTRIES:
        tiles = _marked(shape, arrays)
    else:
        tiles = _remembered(shape, *[(x.shape, x.dtype, x.tobytes()) for x in arrays]).copy()
    return torch.from_numpy(tiles) if lists[0].is_cpu else torch.from_numpy(tiles).to(lists[0].device)


@lru_cache(16)
def _remembered(shape: tuple[int, ...], *contents: tuple[Any, Any, bytes]) -> np.ndarray:
    return _marked(shape, [np.ndarray(*array) for array in contents])


def _marked(shape: tuple[int, ...], arrays: list[np.ndarray]) -> np.ndarray:
    batch, heads, rows, columns = shape
    room = max(columns, arrays[1].shape[-1])  # blocks past the last key hold nothing
    tiles, listed = np.zeros((batch, heads, rows, room), np.uint8), 0
    for at, kind in zip(range(0, len(arrays), 2), (Tile.EDGE, Tile.WHOLE), strict=False):
        counts, indices = (
            np.broadcast_to(x.reshape((1, 1, *x.shape)[-4:])[:batch, :heads, :rows], (batch, heads, rows, x.shape[-1]))
            for x in (arrays[at][..., None], arrays[at + 1])
        )
        _check_range(_NAMES[at], counts, indices.shape[-1])
        used = np.arange(indices.shape[-1]) < counts
        _check_range(_NAMES[at + 1], blocks := indices[used], room - 1)
        tiles[(*used.nonzero()[:3], blocks)] = kind
        if np.count_nonzero(tiles) != (listed := listed + len(blocks)):
            raise ValueError(f"{_NAMES[at + 1]} repeats a block, but each row must list a block only once")
    return np.ascontiguousarray(tiles[..., :columns])


def _check_range(name: str, numbers: np.ndarray, most: int) -> None:
    if (bad := numbers[(numbers < 0) | (numbers > most)]).size:
        raise ValueError(f"{name} holds {bad[0]}, but must hold numbers from 0 to {most}")


def _fake(lists: list[Tensor], needed: list[int]) -> Tensor:
    return lists[0].new_empty(_shape_of_tiles(tuple(needed), *[(x.dtype, x.shape) for x in lists]), dtype=torch.uint8)


_operator = define("_block_mask_tiles", "(Tensor[] lists, SymInt[] needed) -> Tensor", _real, _fake)
