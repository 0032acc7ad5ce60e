"""The MLA operators of `torch_npu.atb`: preprocessing, also as vllm-ascend spells it, and prefill in chunks."""

import math
from itertools import accumulate
from typing import Any

from torch import Tensor

from attnkit.compat._shared import top_left_band, unimplemented, wrong_shape
from attnkit.compat._torch_npu._inference import merged_lse
from attnkit.compat._torch_npu._operator import OPERATORS, Lengths, Written, as_tuple, check_target, fill, operator
from attnkit.compat._torch_npu._translate import PACKED, qkv_keywords, query_rows
from attnkit.ops.checks import check_choice
from attnkit.ops.flash_attn import flash_attn
from attnkit.ops.merge_attention_states import merge_attention_states
from attnkit.ops.mla_preprocess import mla_preprocess as preprocess

__all__ = ["npu_mla_preprocess", "npu_ring_mla"]


_CACHE_MODES = {None: "split", "krope_ctkv": "split", "nzcache": "nz", "int8_nzcache": "int8_nz"}
_QUANT_MODES = {None: "per_token_symm", "per_token_quant_symm": "per_token_symm"}
_QUANT_MODES |= {"per_tensor_quant_asymm": "per_tensor_asymm", "no_quant": "none"}
_NAMES = {"w_down": "wdqkv", "w_uq": "wuq", "w_uk": "wuk", "slot_mapping": "slotmapping", "kv_norm_weight": "gamma2"}
_NAMES |= {"input_norm_weight": "gamma0", "input_norm_bias": "beta0", "q_norm_weight": "gamma1", "q_norm_bias": "beta1"}
_NAMES |= {"input_scale": "quant_scale0", "input_offset": "quant_offset0", "down_descale": "descale0"}
_NAMES |= {"q_scale": "quant_scale1", "q_offset": "quant_offset1", "uq_descale": "descale1"}
_NAMES |= {"down_bias": "bias0", "uq_bias": "bias1", "rope_cache": "kv_cache_rope", "kv_cache_scale": "ctkv_scale"}
_NAMES |= {name: name for name in ("cos", "sin", "kv_cache", "q_nope_scale")}
"""What the adapters call each tensor of `attnkit.mla_preprocess` but x."""


@operator("atb", names=_NAMES | {"x": "input"})
def npu_mla_preprocess(
    input: Tensor,
    gamma0: Tensor,
    beta0: Tensor | None,
    wdqkv: Tensor,
    descale0: Tensor | None,
    gamma1: Tensor,
    beta1: Tensor | None,
    wuq: Tensor,
    descale1: Tensor | None,
    gamma2: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    wuk: Tensor,
    kv_cache: Written,
    kv_cache_rope: Written,
    slotmapping: Tensor,
    *,
    quant_scale0: Tensor | None = None,
    quant_offset0: Tensor | None = None,
    bias0: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    quant_offset1: Tensor | None = None,
    bias1: Tensor | None = None,
    ctkv_scale: Tensor | None = None,
    q_nope_scale: Tensor | None = None,
    cache_mode: str | None = None,
    quant_mode: str | None = None,
    q_out0: Written | None = None,
    kv_cache_out0: Written | None = None,
    q_out1: Written | None = None,
    kv_cache_out1: Written | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Run `attnkit.mla_preprocess`, and return `(q_nope, kv_cache, q_rope, kv_cache_rope)`."""
    q_nope, q_rope = _preprocess(input, locals(), eps=1e-5, with_inner=False)
    return q_nope, kv_cache, q_rope, kv_cache_rope


OPERATORS["atb", "npu_mla_preprocess.out"] = npu_mla_preprocess


@operator("_C_ascend", names=_NAMES | {"x": "hiddenState"})
def mla_preprocess(
    hiddenState: Tensor,
    wdqkv: Tensor,
    descale0: Tensor | None,
    gamma1: Tensor,
    beta1: Tensor | None,
    wuq: Tensor,
    descale1: Tensor | None,
    gamma2: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    wuk: Tensor,
    kv_cache: Written,
    kv_cache_rope: Written,
    slotmapping: Tensor,
    quant_scale0: Tensor | None,
    quant_offset0: Tensor | None,
    bias0: Tensor | None,
    quant_scale1: Tensor | None,
    quant_offset1: Tensor | None,
    bias1: Tensor | None,
    ctkv_scale: Tensor | None,
    q_nope_scale: Tensor | None,
    cache_mode: str | None,
    quant_mode: str | None,
    enable_inner_out: bool | None,
    q_out0: Written,
    kv_cache_out0: Written,
    q_out1: Written,
    kv_cache_out1: Written,
    inner_out: Written,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Run `attnkit.mla_preprocess` without an input norm. `inner_out` gets the queries' latent, if enabled."""
    _preprocess(hiddenState, locals(), eps=1e-6, with_inner=bool(enable_inner_out))
    return q_out0, kv_cache_out0, q_out1, kv_cache_out1, inner_out


def _preprocess(x: Tensor, given: dict[str, Any], eps: float, with_inner: bool) -> list[Tensor]:
    """Return the queries, in their targets if there are any. `given` holds all of an adapter's arguments."""
    check_choice("cache_mode", given["cache_mode"], _CACHE_MODES)
    check_choice("quant_mode", given["quant_mode"], _QUANT_MODES)
    for name, cache in (("kv_cache_out0", given["kv_cache"]), ("kv_cache_out1", given["kv_cache_rope"])):
        if given[name] is not None and given[name] is not cache and not given[name].is_set_to(cache):
            raise unimplemented(name, "not the cache itself")
    targets = _checked_targets(x, given, with_inner)
    call: dict[str, Any] = {ours: given.get(theirs) for ours, theirs in _NAMES.items()}
    call |= {"cache_mode": _CACHE_MODES[given["cache_mode"]], "quant_mode": _QUANT_MODES[given["quant_mode"]]}
    results = preprocess(x, **call, eps=eps, return_q_latent=with_inner)
    return [result if target is None else target.copy_(result) for target, result in zip(targets, results, strict=True)]


def _checked_targets(x: Tensor, given: dict[str, Any], with_inner: bool) -> list[Tensor | None]:
    """Check the targets against the shapes that the results will have, before the caches are written."""
    rows, latent = (*x.shape[:1], *given["wuk"].shape[:1]), given["gamma2"].numel()
    latent_page, rope_page = math.prod(given["kv_cache"].shape[1:]), math.prod(given["kv_cache_rope"].shape[1:])
    results = {
        "q_out0": ((*rows, latent), given["kv_cache"]),
        "q_out1": ((*rows, latent * rope_page // max(latent_page, 1)), x),
    }
    if with_inner:
        results["inner_out"] = (*x.shape[:1], given["gamma1"].numel()), x
    for name, (shape, like) in results.items():
        if given[name] is not None:
            check_target(name, given[name], shape, like)
    return [given[name] for name in results]


_RING = {"q": "q_nope", "query": "q_nope", "k": "k_nope", "key": "k_nope", "v": "value", "softmax_scale": "qk_scale"}
_RING |= {"query_rope": "q_rope", "key_rope": "k_rope", "outs": "(result, pre_out)", "lses": "(lse, prev_lse)"}
_RING |= {"cu_seqlens_q": "[0, *accumulate(seqlen)]", "cu_seqlens_kv": "[0, *accumulate(seqlen)]"}


@operator("atb", names=_RING)
def npu_ring_mla(
    q_nope: Tensor,
    q_rope: Tensor,
    k_nope: Tensor,
    k_rope: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seqlen: Tensor,
    head_num: int,
    kv_head_num: int,
    *,
    pre_out: Tensor | None = None,
    prev_lse: Tensor | None = None,
    qk_scale: float = 1,
    kernel_type: str | None = None,
    mask_type: str | None = None,
    input_layout: str | None = None,
    calc_type: str | None = None,
    output: Written | None = None,
    softmax_lse: Written | None = None,
) -> tuple[Tensor, Tensor]:
    """Run packed MLA prefill over one chunk of keys. "calc_type_default" merges that with the earlier chunks."""
    check_choice("mask_type", mask_type, (None, "no_mask", "mask_type_triu"))
    check_choice("calc_type", calc_type, (None, "calc_type_first_ring", "calc_type_default"))
    ends = _sequence_ends(seqlen)
    call = qkv_keywords(PACKED, (q_nope, k_nope, value), (head_num, kv_head_num), ends, (q_rope, k_rope))
    if mask_type == "mask_type_triu" and call["cu_seqlens_q"] is call["cu_seqlens_kv"]:  # equal lengths share a tensor
        call["mask_mode"] = "causal"  # the same, and quicker to say
    elif mask_type == "mask_type_triu":
        call["key_ranges"] = top_left_band(query_rows(call), q_nope.device)
    out, lse = flash_attn(**call, softmax_scale=qk_scale, return_softmax_lse=True)
    if calc_type == "calc_type_default":
        if pre_out is None or prev_lse is None:
            raise ValueError("pre_out and prev_lse are required when calc_type is 'calc_type_default'")
        out, lse = merge_attention_states([out, pre_out], [lse, prev_lse])
        lse = merged_lse(lse)
    if output is not None or softmax_lse is not None:
        out, lse = fill(output=(output, out), softmax_lse=(softmax_lse, lse))
    return out, lse


OPERATORS["atb", "npu_ring_mla.out"] = npu_ring_mla


def _sequence_ends(seqlen: Tensor) -> tuple[Lengths, Lengths]:
    """Return where each sequence of queries and of keys ends."""
    if not isinstance(seqlen, Tensor) or seqlen.dim() == 1:
        queries = keys = as_tuple("seqlen", seqlen)
    elif seqlen.shape[:-1] == (2,):
        queries, keys = seqlen.tolist()
    else:
        raise wrong_shape("seqlen", seqlen, "(B,), or (2, B) for queries and for keys")
    return list(accumulate(queries)), list(accumulate(keys))
