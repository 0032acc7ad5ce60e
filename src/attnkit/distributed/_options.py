"""Which keywords of `flash_attn` each function takes, and which of them the ranks must give alike."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from attnkit.distributed._agreement import Facts, content, form
from attnkit.ops.dispatch import check_tensors
from attnkit.ops.flash_attn import flash_attn
from attnkit.ops.flash_attn.options import checked_layouts
from attnkit.ops.flash_attn.schema import ENCODING, LENGTHS, SCORES

Options = dict[str, Any]

_DEFAULTS: Options = flash_attn.__kwdefaults__ or {}
HINTS = ("max_seqlen_q", "max_seqlen_kv")
_PER_PAIR = ("attn_mask", "attn_bias")

MASKS = ("mask_mode", "win_left", "win_right", "key_ranges")
RING = (
    *(*MASKS, *HINTS, "seqused_q", "seqused_kv", "sinks", "softmax_scale", "softcap", "q_rope", "k_rope"),
    *("layout_q", "layout_kv", "layout_out", "return_softmax_lse"),
)
HEAD_PARALLEL = (*RING, *_PER_PAIR, "alibi_slopes", "batch_invariant")
OF_THE_CACHE = ("block_table", "cu_seqlens_kv", "k_rope", "k_scale", "v_scale", "k_offset", "v_offset")
DECODE = (*RING, *OF_THE_CACHE, "cu_seqlens_q", "q_scale", "q_quant_mode", "k_quant_mode", "v_quant_mode", "out_dtype")


def taken(function: str, given: Options, names: Collection[str]) -> Options:
    """The options of these names, with their defaults. Any other must be left at its default."""
    for name, value in given.items():
        if name not in _DEFAULTS:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
        if name not in names and (isinstance(value, Tensor) or value != _DEFAULTS[name]):
            advice = ": give it to the Sharding" if name.startswith("cu_seqlens") else ""
            advice = ": head_parallel_attention does" if name in HEAD_PARALLEL else advice
            raise NotImplementedError(f"{function} does not take {name}{advice}")
    options = {name: given.get(name, _DEFAULTS[name]) for name in names}
    check_tensors({name: options[name] for name in (*LENGTHS, *SCORES, *ENCODING) if options.get(name) is not None})
    return options


def layouts_of(options: Options) -> tuple[str, str, str]:
    paged = options.get("block_table") is not None
    return checked_layouts(options["layout_q"], options["layout_kv"], options["layout_out"], paged)


def facts_of(options: Options, own: Collection[str]) -> Facts:
    """Of all but the options that are each rank's `own`. Dense masks are too large to read on every call."""
    return {
        name: form(value) if name in _PER_PAIR and value is not None else content(value)
        for name, value in options.items()
        if name not in own and name not in HINTS
    }
