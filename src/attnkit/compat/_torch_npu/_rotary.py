"""torch_npu's rotary embeddings. Their results are rounded once."""

import torch
from torch import Tensor

from attnkit.compat._shared import have_kernels, wrong_shape
from attnkit.compat._torch_npu._operator import Lengths, Written, as_tensor, as_tuple, can_read, fill, operator, widened
from attnkit.literals import Layout
from attnkit.ops.checks import INDICES, check_choice, integer, one_of
from attnkit.ops.rope import rope
from attnkit.problem.rope import Pairing

_CACHED_NAMES = {"q": "query", "k": "key"}


@operator("npu", names={"x": "self", "cos": "r1", "sin": "r2"})
def npu_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """Return x * r1 + rot(x) * r2, where rot rotates the two halves or adjacent pairs, or is x @ `rotate`."""
    check_choice("rotary_mode", rotary_mode, ("half", "interleave"))
    check_rotation(self, r1, r2, paired=rotate is None)
    if rotate is None:
        return _rotated(self, r1, r2, interleaved=rotary_mode == "interleave")
    if rotate.shape != (self.shape[-1],) * 2:
        raise wrong_shape("rotate", rotate, (self.shape[-1],) * 2)
    x = widened(self)
    return torch.addcmul(x * r1, x @ rotate.to(x.dtype), r2).to(self.dtype)


@operator("npu")
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Put the even channels before the odd ones, and rotate those two halves, which stay in that order."""
    check_rotation(x, cos, sin, paired=True)
    *rows, channels = x.shape
    return _rotated(x.view(*rows, channels // 2, 2).mT.flatten(-2), cos, sin, interleaved=False)


@operator("npu")
def npu_apply_rotary_pos_emb(
    query: Written, key: Written, cos: Tensor, sin: Tensor, layout: str = "BSND", rotary_mode: str = "half"
) -> tuple[Tensor, Tensor]:
    """Rotate both in place, as `npu_rotary_mul` does, and return them. Mode "quarter" takes each half on its own."""
    check_choice("layout", layout, ("BSND", "SBND", "BNSD", "TND"))
    check_choice("rotary_mode", rotary_mode, ("half", "interleave", "quarter"))
    for name, x in (("query", query), ("key", key)):
        if x.dim() != len(layout) or (rotary_mode == "quarter" and x.shape[-1] % 4):
            raise wrong_shape(name, x, f"({', '.join(layout)}), where D is a multiple of 4 in mode 'quarter'")
        check_rotation(x, cos, sin, paired=True, called=name)

    def rotated(x: Tensor) -> Tensor:
        if rotary_mode != "quarter":
            return _rotated(x, cos, sin, interleaved=rotary_mode == "interleave")
        halves = [each.unflatten(-1, (2, x.shape[-1] // 2)) for each in (x, cos, sin)]
        return _rotated(halves[0], halves[1], halves[2], interleaved=False).flatten(-2)

    fill(query=(query, rotated(query)), key=(key, rotated(key)))
    return query, key


@operator("atb", names=_CACHED_NAMES)
def _npu_rotary_embedding(
    positions: Tensor, query: Written, key: Written, head_size: int, cos_sin_cache: Tensor, is_neox_style: bool
) -> None:
    """Rotate (T, N * D) in place. A row of the cache has a cosine for each pair of channels, and then the sines."""
    q, k = _rotated_by_cache(positions, query, key, head_size, cos_sin_cache, interleaved=not is_neox_style)
    fill(query=(query, q), key=(key, k))


@operator("npu", names=_CACHED_NAMES)
def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: Lengths = None,
    rotary_mode: str = "half",
    cache_mode: str = "default",
) -> tuple[Tensor, Tensor]:
    """Return what `_npu_rotary_embedding` writes. With sections, each pair takes one of several rows of `positions`."""
    check_choice("rotary_mode", rotary_mode, ("half", "interleave", "interleaved"))
    check_choice("cache_mode", cache_mode, ("default", "interleave"))
    sections = () if mrope_section is None else as_tuple("mrope_section", mrope_section)
    if not any(sections):
        return _rotated_by_cache(positions, query, key, head_size, cos_sin_cache, rotary_mode != "half")
    tables = _tables_by_section(positions, cos_sin_cache, sections, take_turns=cache_mode == "interleave")
    if positions.shape[1:] != query.shape[:1]:
        raise wrong_shape("positions", positions, f"({len(sections)}, T), and query has shape {tuple(query.shape)}")
    return _rotated_by_cache(None, query, key, head_size, tables, rotary_mode != "half")


def _tables_by_section(positions: Tensor, cache: Tensor, sections: tuple[int, ...], take_turns: bool) -> Tensor:
    """Return a row like the cache's for each token."""
    pairs, counts = _pairs_in(cache), (3,) if take_turns else (3, 4)
    if len(sections) not in counts or sum(sections) != pairs or min(sections) < 0:
        raise ValueError(f"mrope_section is {list(sections)}, but must be {one_of(counts)} sizes that sum to {pairs}")
    if positions.dim() != 2 or positions.shape[0] != len(sections) or positions.dtype not in INDICES:
        raise wrong_shape("positions", positions, f"int32 or int64 of ({len(sections)}, T)")
    if can_read(positions) and ((positions < 0) | (positions >= len(cache))).any():
        raise ValueError(f"positions must be from 0 to {len(cache) - 1}, as cos_sin_cache has {len(cache)} rows")
    if take_turns:
        rows = [pair % 3 if pair < 3 * sections[1] else 0 for pair in range(pairs)]
    else:
        rows = [row for row, size in enumerate(sections) for _ in range(size)]
    return cache.gather(0, positions.long().index_select(0, as_tensor(tuple(rows * 2), positions)).T)


def _pairs_in(cache: Tensor) -> int:
    if cache.dim() != 2 or cache.shape[1] % 2:
        raise wrong_shape("cos_sin_cache", cache, "(positions, an even number of channels)")
    return cache.shape[1] // 2


def _rotated_by_cache(
    positions: Tensor | None, query: Tensor, key: Tensor, head_size: int, cache: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    cos, sin = cache.split_with_sizes([_pairs_in(cache)] * 2, 1)
    integer("head_size", head_size, cache.shape[1] or 1)

    def by_head(name: str, x: Tensor) -> Tensor:
        if x.dim() == 3 and x.shape[2] == head_size:
            return x
        if x.dim() != 2 or x.shape[1] % head_size:
            raise wrong_shape(name, x, f"(T, N * {head_size})")
        return x.view(x.shape[0], x.shape[1] // head_size, head_size)

    q, k = by_head("query", query), by_head("key", key)
    q, k = rope(q, k, cos, sin, interleaved=interleaved, layout="TND", positions=positions, half_tables=True)
    return q.view(query.shape), k.view(key.shape)


def check_rotation(x: Tensor, cos: Tensor, sin: Tensor, paired: bool, called: str = "x") -> None:
    shape = x.shape
    if not x.is_floating_point() or not shape or (paired and shape[-1] % 2):
        raise wrong_shape(called, x, "a float tensor with an even number of channels")
    for name, table in (("cos", cos), ("sin", sin))[: 1 if cos.shape == sin.shape else 2]:
        sizes = table.shape
        broadcasts = all(size in (1, full) for size, full in zip(reversed(sizes), reversed(shape), strict=False))
        if not broadcasts or not 0 < len(sizes) <= len(shape) or sizes[-1] != shape[-1]:
            raise wrong_shape(name, table, f"{tuple(shape)}, or broadcast to that but for its last axis")


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate a checked x of any rank, by tables that broadcast as in PyTorch."""
    if not have_kernels(x, cos, sin):
        return Pairing(interleaved).rotated(widened(x), cos, sin).to(x.dtype)
    if x.dim() > 4 or cos.shape != sin.shape:
        shape = (x.shape[:-3].numel(), *(1, 1, *x.shape)[-3:])
        flat, cos, sin = (each.expand(x.shape).reshape(shape) for each in (x, cos, sin))
        return _rotated(flat, cos, sin, interleaved).view(x.shape)
    if cos.dim() == x.dim() == 3:
        return rope(x, None, cos, sin, interleaved=interleaved, layout="TND")[0]
    if cos.dim() < 4:
        padded, cos, sin = (each[(None,) * (4 - each.dim())] for each in (x, cos, sin))
        return _rotated(padded, cos, sin, interleaved).view(x.shape)
    # Either layout gives the same numbers. The kernel is faster where the heads share the tables.
    layout: Layout = "BSND" if cos.shape[2] == 1 or not cos.stride(2) else "BNSD"
    return rope(x, None, cos, sin, interleaved=interleaved, layout=layout)[0]
