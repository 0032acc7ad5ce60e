"""What each mask type means for visibility and scores. A closed form never looks at the mask."""

from dataclasses import replace

import torch

from attnkit.ops.checks import FLOATS, Specs, bad_shape, check_dtype, check_shape, expect
from attnkit.ops.layouts import per_pair_view
from attnkit.ops.unpad_flash_attention.enums import DECODERS, WINDOWS, Cache, Mask, Type, setting
from attnkit.ops.unpad_flash_attention.options import RAZOR_TILE, Options
from attnkit.problem.attention import MAX_LENGTH, Alibi, Frames, Scores, Visibility
from attnkit.problem.view import Addressing, View

COMPRESSED_COLUMNS = 128
_DENSE_AXES = {Mask.NORM: ("SD", "BSD", "BNSD"), Mask.ALIBI: ("NSD", "BNSD"), Mask.LOOK_AHEAD: ("SD",)}
_ALIBI_FORMS = {
    Mask.ALIBI_COMPRESS: (1, False),
    Mask.ALIBI_COMPRESS_SQRT: (1, True),
    Mask.ALIBI_COMPRESS_LEFT_ALIGN: (-1, False),  # c * j and -c * (p - j) differ by a constant in each row
}
"""The sign of the coefficients, and whether they multiply the distance's square root."""
_FLOAT16_FLAGS = (Type.FP32, Type.MLA_HIGH_PRECISION)


def mask_form(specs: Specs, options: Options, long_keys: bool) -> Mask:
    """The mask type that flags and shapes select. `long_keys` tells whether a sequence passes `COMPRESSED_COLUMNS`."""
    asked, shape = Mask(options.mask_type), specs["mask"].shape if "mask" in specs else None
    compressed = bool(long_keys and shape and shape[-1] == COMPRESSED_COLUMNS)
    if asked is Mask.ALIBI and compressed and shape and len(shape) == 3:
        return Mask.ALIBI_COMPRESS_128
    if asked is Mask.ALIBI and "alibi_coeff" in specs and (shape is None or len(shape) == 2):
        if options.alibi_left_align:
            return Mask.ALIBI_COMPRESS_LEFT_ALIGN
        return Mask.ALIBI_COMPRESS_SQRT if options.is_alibi_mask_sqrt else Mask.ALIBI_COMPRESS
    if asked is Mask.NORM and options.is_triu_mask and (shape is None or compressed):
        return Mask.CAUSAL_MASK
    return asked


def is_ring(options: Options) -> bool:
    """A ring's slots are all inside the window, in an order that does not matter. So it is only a shorter sequence."""
    return options.cache_type == Cache.CYCLE and options.type in DECODERS and options.mask_type in WINDOWS


def row_addressing(options: Options) -> Addressing:
    """Of a dense mask, and of logn."""
    return Addressing.DIAGONAL if options.type == Type.PREFIX_CACHE else Addressing.PADDED


def lower_visibility(form: Mask, options: Options) -> Visibility:
    if options.type == Type.RAZOR_FUSION and options.razor_len and options.tile_q and options.tile_kv:
        before, after = (reach // RAZOR_TILE - 1 for reach in (options.pre_tokens, options.next_tokens))
        return Visibility(frames=Frames(options.razor_len, RAZOR_TILE, before, after, options.tile_q, options.tile_kv))
    causal = options.is_triu_mask or form not in (Mask.NONE, *_DENSE_AXES)
    return Visibility(options.window_size - 1 if form in WINDOWS else MAX_LENGTH, 0 if causal else MAX_LENGTH)


def with_mask(scores: Scores, form: Mask, specs: Specs, options: Options, batch: int, heads: int) -> Scores:
    why = setting("mask_type", options.mask_type)
    if form in _ALIBI_FORMS:
        expect(specs, "alibi_coeff", True, why)
        check_dtype(specs["alibi_coeff"], [torch.float32])
        check_shape(specs["alibi_coeff"], (heads,))
        return replace(scores, alibi=Alibi(View.of(specs["alibi_coeff"], "N"), *_ALIBI_FORMS[form]))
    if form not in (*_DENSE_AXES, Mask.ALIBI_COMPRESS_128):
        return scores

    expect(specs, "mask", True, why + (", unless alibi_coeff is given" if form is Mask.ALIBI else ""))
    mask = specs["mask"]
    check_dtype(mask, (*FLOATS, torch.bool) if form in (Mask.NORM, Mask.LOOK_AHEAD) else FLOATS, f" when {why}")
    if form is Mask.ALIBI_COMPRESS_128:
        table = per_pair_view(mask, ("NSD",), batch, heads, "rows")
        if table.channels != COMPRESSED_COLUMNS:
            raise bad_shape(mask, f"({heads} or 1, rows, {COMPRESSED_COLUMNS}) when {why}")
        first_column = table._replace(shape=table.shape._replace(channel=1), strides=table.strides._replace(channel=0))
        return replace(scores, distance_bias=first_column)
    addressing = Addressing.PACKED if form is Mask.LOOK_AHEAD else row_addressing(options)
    view = per_pair_view(mask, _DENSE_AXES[form], batch, heads, "rows")._replace(addressing=addressing)
    flags = (torch.bool, torch.bfloat16, *([torch.float16] if options.type in _FLOAT16_FLAGS else []))
    hides = mask.dtype in flags and form is not Mask.ALIBI
    return replace(scores, hidden=view) if hides else replace(scores, bias=view)
