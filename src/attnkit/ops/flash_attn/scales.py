"""Checks the dtypes of q, k and v together with their scales."""

import torch

from attnkit.ops.checks import FLOATS, HALVES, Specs, check_dtype, check_shape, one_of
from attnkit.ops.flash_attn.options import Options
from attnkit.ops.layouts import LAYOUTS
from attnkit.ops.quantisation import (
    QUANTISED_ELEMENTS,
    ScaleMode,
    check_unquantised,
    lower_scales,
    required_scale,
    view_of_shape,
)
from attnkit.problem.view import Addressing, Element, Quantisation, Varies, View

_QUERY_CODES = (torch.int8, torch.float8_e4m3fn)
_BLOCK_QUERIES = 128
_BLOCK_HEAD_SIZE = 128


def result_dtype(specs: Specs, options: Options) -> torch.dtype:
    q, asked = specs["q"], options.out_dtype
    check_dtype(q, (*FLOATS, *_QUERY_CODES))
    quantised = f", like q, or quantised as {one_of(QUANTISED_ELEMENTS)}" if q.dtype in HALVES else ", like q"
    if not (q.dtype in HALVES and specs["k"].dtype in QUANTISED_ELEMENTS):
        check_dtype(specs["k"], [q.dtype], quantised)
    check_dtype(specs["v"], [specs["k"].dtype], ", like k")
    allowed = (torch.bfloat16, torch.float16) if q.dtype in _QUERY_CODES else (q.dtype,)
    if asked is not None and asked not in allowed:
        raise ValueError(f"out_dtype is {one_of([asked])}, but must be {one_of(allowed)} when q is {one_of([q.dtype])}")
    return asked or allowed[0]


def lower_all_scales(
    specs: Specs, q: View, k: View, v: View, options: Options, batch: int, dtype: torch.dtype
) -> list[Quantisation | None]:
    """For q, k and v."""
    modes = options.k_quant_mode, options.v_quant_mode
    if specs["q"].dtype not in _QUERY_CODES:
        check_unquantised(specs, "q", options.q_quant_mode, "q")
        if options.k_quant_mode == ScaleMode.BLOCK:
            raise ValueError(f"k_quant_mode is 7, which needs a quantised q, but q is {q.element.name.lower()}")
        return [None, *lower_scales(specs, (k, v), modes, batch, dtype)]
    query_scales = _query_scales(specs, q, options, dtype)
    for side, mode, cache in zip("kv", modes, (k, v), strict=True):
        _check_recipe(specs, side, mode, cache, options.q_quant_mode)
    return [query_scales, *lower_scales(specs, (k, v), modes, batch, dtype)]


def _check_recipe(specs: Specs, side: str, mode: int, cache: View, q_mode: int) -> None:
    """Beside a quantised q, keys and values have one scale, or one for each block if q has."""
    wanted = ScaleMode.BLOCK if q_mode == ScaleMode.BLOCK else ScaleMode.CHANNEL
    if mode != wanted:
        raise ValueError(f"{side}_quant_mode is {mode}, but must be {wanted:d} when q is quantised in mode {q_mode}")
    if f"{side}_offset" in specs:
        raise ValueError(f"{side}_offset is given, but must be None when q is quantised")
    if wanted is ScaleMode.CHANNEL:
        check_shape(required_scale(specs, side, cache), (1,), why=" when q is quantised")


def _query_scales(specs: Specs, q: View, options: Options, dtype: torch.dtype) -> Quantisation:
    scale, mode = required_scale(specs, "q", q), options.q_quant_mode
    why = f" in mode {mode}"
    check_dtype(scale, (torch.float32, dtype))
    if mode == ScaleMode.CHANNEL:
        return Quantisation(Varies.BY_CHANNEL, view_of_shape(scale, "1", (1,), why))
    if mode == ScaleMode.TOKEN_HEAD:
        view = view_of_shape(scale, LAYOUTS[options.layout_q].axes[:-1], tuple(specs["q"].shape[:-1]), why)
        return Quantisation(Varies.BY_TOKEN, view._replace(addressing=q.addressing))
    if mode != ScaleMode.BLOCK or q.element is not Element.FLOAT8_E4M3FN or q.addressing is Addressing.PACKED:
        raise ValueError(f"q_quant_mode is {mode}, but must be 0 or 3, or 7 for a float8_e4m3fn q that is not TND")
    if q.channels > _BLOCK_HEAD_SIZE:
        raise ValueError(f"q has head size {q.channels}, but mode 7 is defined only up to {_BLOCK_HEAD_SIZE}")
    sizes = (q.shape.outer, q.shape.head, (q.shape.token + _BLOCK_QUERIES - 1) // _BLOCK_QUERIES, 1)
    return Quantisation(Varies.BY_TOKEN, view_of_shape(scale, "BNS1", sizes, why), tokens_per_scale=_BLOCK_QUERIES)
