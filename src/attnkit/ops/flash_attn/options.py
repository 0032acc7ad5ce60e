"""The names of the tensors of `flash_attn`, and its other arguments with their checks."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from attnkit.literals import Precision
from attnkit.ops.checks import check_choice, dtype_named, finite, flag, integer, probability
from attnkit.ops.layouts import PAGED, UNPAGED, layout_name
from attnkit.problem.attention import MAX_LENGTH, RowOrder

NO_MASK, CAUSAL, BAND = 0, 3, 4
_MASK_MODES = {"none": NO_MASK, "causal": CAUSAL, "band": BAND}
PRECISIONS = (None, *get_args(Precision))
LENGTHS = ("block_table", "cu_seqlens_q", "cu_seqlens_kv", "seqused_q", "seqused_kv")
SCORES = ("sinks", "attn_mask", "alibi_slopes", "attn_bias", "key_ranges")
ENCODING = ("q_scale", "k_scale", "v_scale", "k_offset", "v_offset", "q_rope", "k_rope")
EXTRAS = ("sinks", "alibi_slopes", "attn_bias")
"""The score options that have gradients, which are found only if they are wanted."""
TOKENS = ("q", "k", "v", "q_rope", "k_rope")
DIFFERENTIABLE = (*TOKENS, *EXTRAS)
"""The backward operator returns the gradients of these. Those not found are empty, as `vmap` cannot take a list."""
_FIRST = ("q", "k", "v", *LENGTHS, *SCORES, *ENCODING, "metadata")
ARGUMENTS = (
    f"Tensor q, Tensor k, Tensor v, {', '.join(f'Tensor? {name}' for name in _FIRST[3:])}, "
    "int mask_mode, SymInt win_left, SymInt win_right, str layout_q, str layout_kv, str layout_out, "
    "float? softmax_scale, float softcap, bool return_softmax_lse, bool batch_invariant, "
    "int q_quant_mode, int k_quant_mode, int v_quant_mode, ScalarType? out_dtype, "
    "float dropout_p=0., Tensor? dropout_seed=None, str? precision=None, bool max_and_sum=False, "
    "Tensor? key_indices=None"
)


class FlashAttnOptions(NamedTuple):
    """The options of a call, checked and with the defaults filled in, in the order of the operator's schema."""

    mask_mode: int = NO_MASK
    win_left: int = -1
    win_right: int = -1
    layout_q: str = "BSND"
    layout_kv: str = "BSND"
    layout_out: str = "BSND"
    softmax_scale: float | None = None
    softcap: float = 0.0
    return_softmax_lse: bool = False
    batch_invariant: bool = False
    q_quant_mode: int = 0
    k_quant_mode: int = 0
    v_quant_mode: int = 0
    out_dtype: torch.dtype | None = None
    dropout_p: float = 0.0
    precision: str | None = None
    max_and_sum: bool = False
    """Return `row_max` and `row_sum` in place of the lse. Only `flash_attn_with_statistics` asks for that."""


NAMES = tuple(argument.split()[1].partition("=")[0] for argument in ARGUMENTS.split(", "))
"""The registered operator's arguments. New ones go at the end, so tensors and options alternate."""
TENSORS = tuple(name for name in NAMES if name not in FlashAttnOptions._fields)


def checked_options(given: tuple[Any, ...], paged: bool) -> FlashAttnOptions:
    """Check what the caller passed for the fields of `FlashAttnOptions`."""
    raw = FlashAttnOptions(*given)
    check_choice("precision", raw.precision, PRECISIONS)
    return FlashAttnOptions(
        *checked_mask(raw.mask_mode, raw.win_left, raw.win_right),
        *checked_layouts(raw.layout_q, raw.layout_kv, raw.layout_out, paged),
        softmax_scale=None if raw.softmax_scale is None else finite("softmax_scale", raw.softmax_scale),
        softcap=finite("softcap", raw.softcap, least=0),
        return_softmax_lse=flag("return_softmax_lse", raw.return_softmax_lse),
        batch_invariant=flag("batch_invariant", raw.batch_invariant),
        q_quant_mode=integer("q_quant_mode", raw.q_quant_mode, 0, 7),
        k_quant_mode=integer("k_quant_mode", raw.k_quant_mode, 0, 7),
        v_quant_mode=integer("v_quant_mode", raw.v_quant_mode, 0, 7),
        out_dtype=None if raw.out_dtype is None else dtype_named("out_dtype", raw.out_dtype),
        dropout_p=probability("dropout_p", raw.dropout_p),
        precision=raw.precision,
        max_and_sum=raw.max_and_sum,
    )


def to_arguments(tensors: Mapping[str, Tensor], options: FlashAttnOptions) -> list[Any]:
    """Return the registered operator's arguments."""
    return [tensors.get(name) if name in TENSORS else getattr(options, name) for name in NAMES]


def from_arguments(arguments: Sequence[Any]) -> tuple[dict[str, Tensor], FlashAttnOptions]:
    """Undo `to_arguments`. The dispatcher leaves out the last arguments if they have their defaults."""
    given = dict(zip(NAMES, arguments, strict=False))
    tensors = {name: given[name] for name in TENSORS if given.get(name) is not None}
    return tensors, FlashAttnOptions(*[given[name] for name in FlashAttnOptions._fields if name in given])


def checked_mask(mask_mode: Any, win_left: Any, win_right: Any) -> tuple[int, int, int]:
    mode = _MASK_MODES.get(mask_mode.lower()) if isinstance(mask_mode, str) else mask_mode
    if not isinstance(mode, (int, Integral)) or mode not in (NO_MASK, CAUSAL, BAND):
        raise ValueError(f"mask_mode is {mask_mode!r}, but must be 0 ('none'), 3 ('causal') or 4 ('band')")
    reaches = []
    for name, reach in (("win_left", win_left), ("win_right", win_right)):
        reaches.append(min(integer(name, reach, least=-1), MAX_LENGTH))
        if mode != BAND and -1 < reaches[-1] < MAX_LENGTH:  # a longer one, as Ascend's 2**31 - 1, bounds nothing
            raise ValueError(f"{name} is {reach}, but must be -1 unless mask_mode is 4 ('band')")
    return int(mode), reaches[0], reaches[1]


def checked_layouts(layout_q: Any, layout_kv: Any, layout_out: Any, paged: bool) -> tuple[str, str, str]:
    q = layout_name("layout_q", layout_q, UNPAGED)
    if layout_kv is None:
        layout_kv = "PA_BBND" if paged else q
    why = f" when layout_q is {q}"
    kv = layout_name("layout_kv", layout_kv, (q, *PAGED), why)
    out = layout_name("layout_out", q if layout_out is None else layout_out, (q, "BSND") if q == "BNSD" else (q,), why)
    return q, kv, out


def reaches(mask_mode: int, win_left: int, win_right: int) -> tuple[int, int]:
    """Return how far a query sees to the left and to the right of its diagonal."""
    left, right = (MAX_LENGTH if reach == -1 else reach for reach in (win_left, win_right))
    return left, 0 if mask_mode == CAUSAL else right


def row_order(layout_q: str) -> RowOrder:
    return RowOrder.HEAD_MAJOR if layout_q == "BNSD" else RowOrder.POSITION_MAJOR
