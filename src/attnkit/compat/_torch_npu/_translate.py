"""torch_npu's layouts, as views in those of `flash_attn`."""

from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from attnkit.compat._shared import top_left_band, unimplemented
from attnkit.compat._torch_npu._operator import Lengths, check_choice, first_rows, integers, listed, wrong_shape
from attnkit.ops.flash_attn.compressed_mask import COMPRESSED_MASK, differs_from_triangle


class Axes:
    """An order of axes, in which H stands for N and D together, and the layout in which `flash_attn` sees it."""

    def __init__(self, name: str, native: str) -> None:
        self.name, self.native, self._rank, self._flat = name, native, len(name), name[-1] == "H"
        split = name.replace("H", "ND")
        self.head_axis, self._permuted = split.index("N"), split != native and not native.startswith("PA_")
        if self._permuted:
            self._to_native, self._from_native = tuple(map(split.index, native)), tuple(map(native.index, split))

    def view(self, argument: str, tensor: Tensor, heads: int) -> Tensor:
        """Also checks the count of heads, which every operator is told."""
        shape, axis = tensor.shape, self.head_axis
        if len(shape) != self._rank or heads < 1 or (shape[axis] % heads if self._flat else shape[axis] != heads):
            raise wrong_shape(argument, tensor, f"({', '.join(self.name)}) with {heads} heads")
        if self._flat:
            tensor = tensor.view(shape[0], shape[1], heads, shape[2] // heads)
        return tensor.permute(self._to_native) if self._permuted else tensor

    def result(self, out: Tensor) -> Tensor:
        out = out.permute(self._from_native).contiguous() if self._permuted else out
        return out.flatten(-2) if self._flat else out


class _Unbatched(Axes):
    """NSD: one sequence, without a batch axis."""

    def __init__(self) -> None:
        super().__init__("NSD", "NSD")
        self.native = "BNSD"

    def view(self, argument: str, tensor: Tensor, heads: int) -> Tensor:
        return super().view(argument, tensor, heads)[None]

    def result(self, out: Tensor) -> Tensor:
        return out[0]


class Layout(NamedTuple):
    inputs: Axes
    output: Axes


def _layouts(*names: str) -> dict[str, Layout]:
    """`X_Y` has inputs in X and its result in Y."""
    layouts = {}
    for name in names:
        inputs, output = name.split("_")[0], name.split("_")[-1]
        native = "TND" if "T" in inputs else "BNSD" if inputs == "BNSD" else "BSND"
        layouts[name] = Layout(Axes(inputs, native), Axes(output, native))
    return layouts


INFERENCE = _layouts(
    *("BSH", "BSND", "BNSD", "TND", "NTD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD"),
    *("BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD", "NTD_TND"),
)
INFERENCE["NSD"] = Layout(_Unbatched(), _Unbatched())
TRAINING = _layouts("BSH", "SBH", "BSND", "BNSD", "TND")
PACKED = INFERENCE["TND"].inputs
ROWS_FIRST = Axes("BSND", "PA_BBND")
FLAT_PAGES = Axes("BSH", "PA_BBND")
_PAGES = {3: FLAT_PAGES, 4: Axes("BNSD", "PA_BNBD"), 5: Axes("BNGSD", "PA_NZ")}


def layout_named(input_layout: str, layouts: dict[str, Layout]) -> Layout:
    if not isinstance(input_layout, str) or input_layout not in layouts:
        check_choice("input_layout", input_layout, layouts)
    return layouts[input_layout]


def page_axes(name: str, cache: Tensor) -> Axes:
    """A paged cache's rank tells its layout. B counts the pages, and S their rows."""
    if (axes := _PAGES.get(cache.dim())) is None:
        raise wrong_shape(name, cache, "(pages, rows, H), (pages, N, rows, D) or (pages, N, D / w, rows, w)")
    return axes


Call = dict[str, Any]
"""Keywords for `flash_attn`."""

NAMES = {"q": "query", "k": "key", "v": "value", "q_rope": "query_rope", "k_rope": "key_rope"}
NAMES |= {"attn_mask": "atten_mask", "attn_bias": "pse_shift"}
TOKEN_AXIS = {"TND": 0, "BSND": 1, "BNSD": 2}


def length_names(of_queries: str, of_keys: str) -> dict[str, str]:
    totals = {"cu_seqlens_q": f"[0, *{of_queries}]", "cu_seqlens_kv": f"[0, *{of_keys}]"}
    return totals | {"seqused_q": of_queries, "seqused_kv": of_keys}


def storage(
    axes: Axes,
    tensors: tuple[Tensor, Tensor, Tensor],
    heads: tuple[int, int],
    lengths: tuple[Lengths, Lengths],
    ropes: tuple[Tensor | None, Tensor | None] = (None, None),
    block_table: Tensor | None = None,
    block_size: int = 0,
) -> Call:
    """Each pair is that of the queries and that of the keys."""
    (query, key, value), query_heads, key_heads = tensors, heads[0], heads[1] or heads[0]
    kv_axes, q = axes if block_table is None else page_axes("key", key), axes.view("query", query, query_heads)
    k_rope = ropes[1]
    # flash_attn finds the heads of flat pages itself, in less time than it takes to make their views.
    if kv_axes is not FLAT_PAGES or key.shape[2] != key_heads * q.shape[-1]:
        key, value = kv_axes.view("key", key, key_heads), kv_axes.view("value", value, key_heads)
        k_rope = None if k_rope is None else kv_axes.view("key_rope", k_rope, key_heads)
    call: Call = {"q": q, "k": key, "v": value, "k_rope": k_rope, "layout_q": axes.native, "layout_kv": kv_axes.native}
    if ropes[0] is not None:
        call["q_rope"] = axes.view("query_rope", ropes[0], query_heads)

    add_lengths = _add_packed_lengths if axes.native == "TND" else _add_padded_lengths
    batch = add_lengths(call, *lengths, paged=block_table is not None)
    if block_table is not None:
        call["block_table"] = first_rows(block_table, batch)
        if block_size and block_size != (rows := tensors[1].shape[-2]):
            raise ValueError(f"block_size is {block_size}, but the pages of key have {rows} rows")
    return call


def query_rows(call: Call) -> int:
    """S, or T if the queries are packed."""
    return call["q"].shape[TOKEN_AXIS[call["layout_q"]]]


def _add_packed_lengths(call: Call, of_queries: Lengths, of_keys: Lengths, paged: bool) -> int:
    """Running totals without the leading 0, except that paged keys have plain lengths. Returns the batch size."""
    q, totals, keys = call["q"], listed("seqused_q", of_queries), listed("seqused_kv", of_keys)
    _add_totals(call, "q", totals, q)
    if paged:
        call["seqused_kv"] = integers(keys, q)
    else:
        _add_totals(call, "kv", keys, call["k"])
    return len(totals)


def _add_totals(call: Call, side: str, totals: tuple[int, ...], tokens: Tensor) -> None:
    starts = (0, *totals)
    if totals and max(totals) == totals[-1] < tokens.shape[0]:  # the tokens after the last sequence become its padding
        call[f"seqused_{side}"] = integers(tuple([end - start for start, end in pairwise(starts)]), tokens)
        starts = (*starts[:-1], tokens.shape[0])
    call[f"cu_seqlens_{side}"] = integers(starts, tokens)


def _add_padded_lengths(call: Call, of_queries: Lengths, of_keys: Lengths, paged: bool) -> int:
    batch = call["q"].shape[0]
    if of_queries is not None and query_rows(call) != 1:
        call["seqused_q"] = _for_each("seqused_q", of_queries, batch, call["q"])
    if of_keys is not None or paged:
        call["seqused_kv"] = _for_each("seqused_kv", of_keys, batch, call["q"])
    return batch


def _for_each(name: str, lengths: Lengths, batch: int, q: Tensor) -> Tensor:
    values = listed(name, lengths)
    return integers(values * batch if len(values) == 1 else values[:batch], q)


MASK_AND_WINDOW, MASK, TOP_LEFT, BOTTOM_RIGHT, BAND = _SPARSE_MODES = range(5)


def check_mode(mode: int) -> None:
    if mode not in _SPARSE_MODES:
        raise unimplemented("sparse_mode", mode)


def inference_visibility(call: Call, mode: int, mask: Tensor | None, before: int, after: int) -> Call:
    check_mode(mode)
    one_query = call["layout_q"] != "TND" and query_rows(call) == 1
    if one_query and "q_rope" not in call:  # Ascend decodes with a kernel that knows only full masks
        if mask is None or (mode > MASK and _is_compressed(mask)):
            return {}
        mode = MASK
    if mask is None:
        if mode != MASK_AND_WINDOW:
            raise ValueError(f"atten_mask is None, but is required when sparse_mode is {mode}")
        return {}
    has_row_for_each_sequence = one_query and mask.dim() == 2 and mask.shape[0] >= call["q"].shape[0]
    if has_row_for_each_sequence and mode <= MASK and not _is_compressed(mask):
        mask = mask.unsqueeze(1)
    return visibility(call, mode, mask, before, after)


def visibility(call: Call, mode: int, mask: Tensor, before: int, after: int) -> Call:
    rows, device = query_rows(call), call["q"].device
    if mode <= MASK:
        if mask.dim() > 2 and call["layout_q"] != "TND":
            mask = first_rows(mask, call["q"].shape[0])
        if mode == MASK or (before >= rows and mask.dim() and after >= mask.shape[-1]):
            return {"attn_mask": mask}
        return {"attn_mask": mask, "key_ranges": top_left_band(rows, device, before, after)}
    if not _is_compressed(mask):
        raise wrong_shape("atten_mask", mask, f"{COMPRESSED_MASK} when sparse_mode is {mode}")
    # A band without bounds hides nothing, but lets flash_attn tell the triangle from a mask of 2048 tokens.
    return {"mask_mode": "band"} | _closed_form(call, mode, before, after) | _unless_triangle(call, mask)


def _unless_triangle(call: Call, mask: Tensor) -> Call:
    if query_rows(call) < mask.shape[-1]:
        return {}
    if mask.dim() > 2:
        distinct = any(size > 1 and stride for size, stride in zip(mask.shape[:-2], mask.stride(), strict=False))
        if distinct and query_rows(call) == call["k"].shape[TOKEN_AXIS[call["layout_q"]]] == mask.shape[-1]:
            return {"attn_mask": mask.bool() & differs_from_triangle(mask)}
        mask = mask[(0,) * (mask.dim() - 2)]
    return {"attn_mask": mask if mask.itemsize == 1 else mask != 0}


def _closed_form(call: Call, mode: int, before: int, after: int) -> Call:
    rows, device = query_rows(call), call["q"].device
    if mode == BOTTOM_RIGHT:
        return {"mask_mode": "causal"}
    if mode == TOP_LEFT:
        return {"key_ranges": top_left_band(rows, device)}
    if before >= 0 and after >= 0:
        return {"win_left": before, "win_right": after}
    # A band that misses the diagonal is none of flash_attn's.
    diagonals = _lengths(call, "kv", call["k"]) - _lengths(call, "q", call["q"])
    return {"key_ranges": top_left_band(rows, device, before, after) + diagonals.view(-1, 1, 1)}


def _is_compressed(mask: Tensor) -> bool:
    return mask.shape == COMPRESSED_MASK or mask.shape[-2:] == COMPRESSED_MASK  # slicing a shape is slow


def _lengths(call: Call, side: str, tensor: Tensor) -> Tensor:
    if f"seqused_{side}" in call:
        return call[f"seqused_{side}"]
    if f"cu_seqlens_{side}" in call:
        return call[f"cu_seqlens_{side}"].diff()
    return integers((tensor.shape[TOKEN_AXIS[call["layout_q"]]],), tensor)
