"""The arguments of the registered operators."""

from typing import Any

from torch import Tensor

from attnkit.ops.dispatch import present

LENGTHS = ("block_table", "cu_seqlens_q", "cu_seqlens_kv", "seqused_q", "seqused_kv")
SCORES = ("sinks", "attn_mask", "alibi_slopes", "attn_bias", "key_ranges")
ENCODING = ("q_scale", "k_scale", "v_scale", "k_offset", "v_offset", "q_rope", "k_rope")
TENSORS = ("q", "k", "v", *LENGTHS, *SCORES, *ENCODING, "metadata")
ARGUMENTS = (
    f"Tensor q, Tensor k, Tensor v, {', '.join(f'Tensor? {name}' for name in TENSORS[3:])}, "
    "int mask_mode, SymInt win_left, SymInt win_right, str layout_q, str layout_kv, str layout_out, "
    "float? softmax_scale, float softcap, bool return_softmax_lse, bool batch_invariant, "
    "int q_quant_mode, int k_quant_mode, int v_quant_mode, ScalarType? out_dtype"
)


def split(arguments: tuple[Any, ...]) -> tuple[dict[str, Tensor], tuple[Any, ...]]:
    """The tensors that are given, and the options."""
    return present(TENSORS, arguments), arguments[len(TENSORS) :]
