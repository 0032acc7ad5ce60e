"""Translation of torch_npu's attention arguments into keywords of `flash_attn`.

An adapter looks up its `input_layout`, gets the tensors and their lengths from `qkv_keywords`, and adds the mask from
`mask_keywords`. Tensors are only viewed in another layout, and never copied.
"""

from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from attnkit.compat._shared import top_left_band, unimplemented, wrong_shape
from attnkit.compat._torch_npu._operator import Lengths, as_tensor, as_tuple, first_rows
from attnkit.ops.checks import check_choice
from attnkit.ops.flash_attn.compressed_mask import COMPRESSED_MASK, differs_from_triangle

Keywords = dict[str, Any]
"""The keywords of a call to `flash_attn`."""

NAMES = {"q": "query", "k": "key", "v": "value", "q_rope": "query_rope", "k_rope": "key_rope"}
NAMES |= {"attn_mask": "atten_mask", "attn_bias": "pse_shift"}
"""What most of the adapters call the arguments of `flash_attn`."""
_TOKEN_AXIS = {"TND": 0, "BSND": 1, "BNSD": 2}
MASK_AND_WINDOW, MASK, TOP_LEFT, BOTTOM_RIGHT, BAND = _SPARSE_MODES = range(5)


class TensorLayout:
    """One of torch_npu's orders of axes, and the `native` layout in which `flash_attn` sees it. H is N * D."""

    def __init__(self, name: str, native: str) -> None:
        self.name, self.native, self._rank, self._flat = name, native, len(name), name[-1] == "H"
        split = name.replace("H", "ND")
        self.head_axis, self._permuted = split.index("N"), split != native and not native.startswith("PA_")
        if self._permuted:
            self._to_native, self._from_native = tuple(map(split.index, native)), tuple(map(native.index, split))

    def view(self, argument: str, tensor: Tensor, heads: int) -> Tensor:
        """View a tensor in the native layout, and check that it has the number of heads that the caller stated."""
        shape, axis = tensor.shape, self.head_axis
        if len(shape) != self._rank or heads < 1 or (shape[axis] % heads if self._flat else shape[axis] != heads):
            raise wrong_shape(argument, tensor, f"({', '.join(self.name)}) with {heads} heads")
        if self._flat:
            tensor = tensor.view(shape[0], shape[1], heads, shape[2] // heads)
        return tensor.permute(self._to_native) if self._permuted else tensor

    def result(self, out: Tensor) -> Tensor:
        """Bring a result from the native layout to this one."""
        out = out.permute(self._from_native).contiguous() if self._permuted else out
        return out.flatten(-2) if self._flat else out


class _Unbatched(TensorLayout):
    """NSD is one sequence, without a batch axis."""

    def __init__(self) -> None:
        super().__init__("NSD", "NSD")
        self.native = "BNSD"

    def view(self, argument: str, tensor: Tensor, heads: int) -> Tensor:
        return super().view(argument, tensor, heads)[None]

    def result(self, out: Tensor) -> Tensor:
        return out[0]


class InputLayout(NamedTuple):
    """An `input_layout` names the axes of the inputs and of the output: "X" for both, or "X_Y"."""

    inputs: TensorLayout
    output: TensorLayout


def _layouts(*names: str) -> dict[str, InputLayout]:
    layouts = {}
    for name in names:
        inputs, output = name.split("_")[0], name.split("_")[-1]
        native = "TND" if "T" in inputs else "BNSD" if inputs == "BNSD" else "BSND"
        layouts[name] = InputLayout(TensorLayout(inputs, native), TensorLayout(output, native))
    return layouts


INFERENCE = _layouts(
    *("BSH", "BSND", "BNSD", "TND", "NTD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD"),
    *("BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD", "NTD_TND"),
)
INFERENCE["NSD"] = InputLayout(_Unbatched(), _Unbatched())
TRAINING = _layouts("BSH", "SBH", "BSND", "BNSD", "TND")
PACKED = INFERENCE["TND"].inputs
PAGES = TensorLayout("BSND", "PA_BBND")
_FLAT_PAGES = TensorLayout("BSH", "PA_BBND")
_PAGE_AXES = {3: _FLAT_PAGES, 4: TensorLayout("BNSD", "PA_BNBD"), 5: TensorLayout("BNGSD", "PA_NZ")}


def layout_named(input_layout: str, layouts: dict[str, InputLayout]) -> InputLayout:
    if not isinstance(input_layout, str) or input_layout not in layouts:
        check_choice("input_layout", input_layout, layouts)
    return layouts[input_layout]


def page_axes(name: str, cache: Tensor) -> TensorLayout:
    """Return the axes of a paged cache, which its rank tells. B counts the pages, and S the slots in each."""
    if (axes := _PAGE_AXES.get(cache.dim())) is None:
        raise wrong_shape(name, cache, "(pages, rows, H), (pages, N, rows, D) or (pages, N, D / w, rows, w)")
    return axes


def qkv_keywords(
    axes: TensorLayout,
    tensors: tuple[Tensor, Tensor, Tensor],
    heads: tuple[int, int],
    lengths: tuple[Lengths, Lengths],
    ropes: tuple[Tensor | None, Tensor | None] = (None, None),
    block_table: Tensor | None = None,
    block_size: int = 0,
) -> Keywords:
    """Return the keywords for q, k, v and their lengths. In each pair, the queries' entry comes before the keys'."""
    (query, key, value), query_heads, key_heads = tensors, heads[0], heads[1] or heads[0]
    kv_axes, q = axes if block_table is None else page_axes("key", key), axes.view("query", query, query_heads)
    k_rope = ropes[1]
    # flash_attn finds the heads of flat pages itself, in less time than it takes to make their views.
    if kv_axes is not _FLAT_PAGES or key.shape[2] != key_heads * q.shape[-1]:
        key, value = kv_axes.view("key", key, key_heads), kv_axes.view("value", value, key_heads)
        k_rope = None if k_rope is None else kv_axes.view("key_rope", k_rope, key_heads)
    call: Keywords = {
        "q": q,
        "k": key,
        "v": value,
        "k_rope": k_rope,
        "layout_q": axes.native,
        "layout_kv": kv_axes.native,
    }
    if ropes[0] is not None:
        call["q_rope"] = axes.view("query_rope", ropes[0], query_heads)

    add_lengths = _add_packed_lengths if axes.native == "TND" else _add_padded_lengths
    batch = add_lengths(call, *lengths, paged=block_table is not None)
    if block_table is not None:
        call["block_table"] = first_rows(block_table, batch)
        if block_size and block_size != (rows := tensors[1].shape[-2]):
            raise ValueError(f"block_size is {block_size}, but the pages of key have {rows} rows")
    return call


def query_rows(call: Keywords) -> int:
    """Return the size of the queries' token axis: S, or T if they are packed."""
    return call["q"].shape[_TOKEN_AXIS[call["layout_q"]]]


def length_names(q_lengths: str, kv_lengths: str) -> dict[str, str]:
    """Return what errors should call the lengths of `flash_attn`, given the names of the adapter's two arguments."""
    starts = {"cu_seqlens_q": f"[0, *{q_lengths}]", "cu_seqlens_kv": f"[0, *{kv_lengths}]"}
    return starts | {"seqused_q": q_lengths, "seqused_kv": kv_lengths}


def _add_packed_lengths(call: Keywords, q_lengths: Lengths, kv_lengths: Lengths, paged: bool) -> int:
    """Add lengths that are cumulative, without the leading 0, but plain for paged keys. Return the batch size."""
    q, ends, keys = call["q"], as_tuple("seqused_q", q_lengths), as_tuple("seqused_kv", kv_lengths)
    _add_cu_seqlens(call, "q", ends, q)
    if paged:
        call["seqused_kv"] = as_tensor(keys, q)
    else:
        _add_cu_seqlens(call, "kv", keys, call["k"])
    return len(ends)


def _add_cu_seqlens(call: Keywords, side: str, ends: tuple[int, ...], tokens: Tensor) -> None:
    starts = (0, *ends)
    if ends and max(ends) == ends[-1] < tokens.shape[0]:  # the tokens after the last sequence become its padding
        call[f"seqused_{side}"] = as_tensor(tuple([end - start for start, end in pairwise(starts)]), tokens)
        starts = (*starts[:-1], tokens.shape[0])
    call[f"cu_seqlens_{side}"] = as_tensor(starts, tokens)


def _add_padded_lengths(call: Keywords, q_lengths: Lengths, kv_lengths: Lengths, paged: bool) -> int:
    """Add the lengths of padded sequences, and return the batch size."""
    batch = call["q"].shape[0]
    if q_lengths is not None and query_rows(call) != 1:
        call["seqused_q"] = _for_each("seqused_q", q_lengths, batch, call["q"])
    if kv_lengths is not None or paged:
        call["seqused_kv"] = _for_each("seqused_kv", kv_lengths, batch, call["q"])
    return batch


def _for_each(name: str, lengths: Lengths, batch: int, q: Tensor) -> Tensor:
    """Return a length for each sequence. A single one stands for all, and any beyond the batch are ignored."""
    values = as_tuple(name, lengths)
    return as_tensor(values * batch if len(values) == 1 else values[:batch], q)


def check_sparse_mode(mode: int) -> None:
    if mode not in _SPARSE_MODES:
        raise unimplemented("sparse_mode", mode)


def inference_mask_keywords(call: Keywords, mode: int, mask: Tensor | None, before: int, after: int) -> Keywords:
    """Return `mask_keywords`, with the special rules that the inference operators have for a single query."""
    check_sparse_mode(mode)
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
    return mask_keywords(call, mode, mask, before, after)


def mask_keywords(call: Keywords, mode: int, mask: Tensor, before: int, after: int) -> Keywords:
    """Return the keywords for a `sparse_mode`, its `atten_mask` and its window of `before` and `after` keys.

    Modes 0 and 1 take a dense mask. The others are closed forms, beside which Ascend wants the "compressed mask", a
    causal triangle of 2048 tokens.
    """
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


def _unless_triangle(call: Keywords, mask: Tensor) -> Keywords:
    """Return the compressed mask as `attn_mask` if the call is long enough for it to be a real dense mask."""
    if query_rows(call) < mask.shape[-1]:
        return {}
    if mask.dim() > 2:
        distinct = any(size > 1 and stride for size, stride in zip(mask.shape[:-2], mask.stride(), strict=False))
        if distinct and query_rows(call) == call["k"].shape[_TOKEN_AXIS[call["layout_q"]]] == mask.shape[-1]:
            return {"attn_mask": mask.bool() & differs_from_triangle(mask)}
        mask = mask[(0,) * (mask.dim() - 2)]
    return {"attn_mask": mask if mask.itemsize == 1 else mask != 0}


def _closed_form(call: Keywords, mode: int, before: int, after: int) -> Keywords:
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


def _lengths(call: Keywords, side: str, tensor: Tensor) -> Tensor:
    """Return the length of each sequence of the queries or the keys, or one length for all."""
    if f"seqused_{side}" in call:
        return call[f"seqused_{side}"]
    if f"cu_seqlens_{side}" in call:
        return call[f"cu_seqlens_{side}"].diff()
    return as_tensor((tensor.shape[_TOKEN_AXIS[call["layout_q"]]],), tensor)
