"""The attention function that transformers calls, once for each layer and step."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from attnkit.compat.modules import speed
from attnkit.compat.transformers import fallback, keywords, selection
from attnkit.compat.transformers.cache import GrowingKV
from attnkit.compat.transformers.families import MaskUse, layers_say_causal, mask_use
from attnkit.compat.transformers.int8_cache import Int8States, attend_to_int8, layer_behind
from attnkit.compat.transformers.latent import AbsorbsLatents
from attnkit.compat.transformers.mask import is_causal_marker, is_compact, unpack_compact
from attnkit.literals import Precision
from attnkit.ops.flash_attn import flash_attn
from attnkit.problem.attention import MAX_HEAD_SIZE
from attnkit.runtime.torch_internals import is_watched

PRECISION = "_attnkit_precision"
"""A module's attribute, if `patch` was given one."""
PACKED_ATTENTION = "attnkit_packed_attention"
"""The keyword in which the cache of continuous batching leaves the function that attends to it."""


class _LayerMask(NamedTuple):
    """Which keys each query sees. All parts apply."""

    causal: bool
    ranges: Tensor | None = None
    hidden_keys: Tensor | None = None
    dense: Tensor | None = None
    """As transformers has it: boolean, where True is visible, or added to the scores."""


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Attend over (B, N, S, D) tensors. Return (B, Sq, Nq, Dv), and the probabilities if `eager` served the call."""
    if PACKED_ATTENTION in options:
        given = {"scaling": scaling, "softcap": softcap, "s_aux": s_aux, "position_bias": position_bias}
        return _attend_packed(module, query, key, value, attention_mask, given, options), None
    lists: Tensor | None
    if selection.is_listing(listing := attention_mask) or selection.is_listing(listing := options.get("block_indices")):
        layer_mask, lists = _LayerMask(False), selection.unpack(listing)
        options.pop("block_indices", None)
    else:
        layer_mask = layer_mask_of(module, attention_mask, is_causal, query.shape[-2], key.shape[-2])
        lists = selection.lists_in(options["indices"], query) if "indices" in options else None
    is_plain = layer_mask.ranges is layer_mask.dense is lists is s_aux is position_bias is None
    if (
        is_plain
        and not (dropout or softcap)
        and query.requires_grad
        and _is_for_sdpa(module, query, key, value, options)
    ):
        out = functional.scaled_dot_product_attention(
            query, key, value, is_causal=layer_mask.causal, scale=scaling, enable_gqa=True
        )
        return out.transpose(1, 2).contiguous(), None
    if (texts := keywords.packed_ranges(module, query, key.shape[-2], layer_mask.ranges, options)) is not None:
        ranges = layer_mask.ranges
        layer_mask = layer_mask._replace(ranges=texts if ranges is None else texts.clamp(*ranges.split(1, dim=-1)))

    reason, needs_eager = keywords.obstacle(module, options) or (_obstacle(query, value), False)
    rate = dropout if dropout and getattr(module, "training", True) else 0.0  # some layers leave this to `eager`
    if lists is not None and (reason or rate or _prefers_mask(module, lists, query, key, value)):
        layer_mask, lists = _narrowed(layer_mask, lists, query, key), None
    if reason is None and not softcap and s_aux is lists is None and _stock_is_faster(module, query, query.shape[-2]):
        reason = "PyTorch's uses AMX for long bfloat16 prompts (`attnkit selftest` tells whether attnkit's should)"
    if reason is None:
        try:
            out = _fused(module, query, key, value, layer_mask, lists, rate, scaling, softcap, s_aux, position_bias)
            return out, None
        except fallback.REFUSALS as refusal:  # if the call is at fault, the stock function raises in its turn
            reason = str(refusal)

    fallback.warn(module, reason)
    scores = {"softcap": softcap, "s_aux": s_aux, "position_bias": position_bias}
    options.update({name: option for name, option in scores.items() if option is not None})
    stock, is_eager = fallback.stock_attention(module, bool(needs_eager or softcap or s_aux is not None))
    if isinstance(module, AbsorbsLatents):
        key, value = module.expand_now(key, value)
    if lists is not None:
        layer_mask = _narrowed(layer_mask, lists, query, key)
    mask = _stock_mask(layer_mask, query, key.shape[-2], is_eager)
    if not is_eager:
        options["is_causal"] = layer_mask.causal and mask is None
    return stock(module, query, key, value, mask, dropout=dropout, scaling=scaling, **options)


@torch.compiler.disable  # or each step's function would be compiled anew
def _attend_packed(*call: Any) -> Tensor:
    return call[-1].pop(PACKED_ATTENTION)(*call)


def attend_to_buffers(
    module: Any, query: Tensor, buffers: GrowingKV, mask: Tensor | None, softcap: float | None, options: dict[str, Any]
) -> Tensor | None:
    """Attend from (B, Sq, Nq, D) to a growing cache, or return None if it takes `attend`.

    The kernel is given the whole buffers, so the call is not lowered again at each length.
    """
    if module.training or not keywords.are_plain(module, options) or _stock_is_faster(module, query, query.shape[1]):
        return None
    try:
        causal, ranges, hidden, dense = layer_mask_of(module, mask, None, query.shape[1], buffers.filled[0].shape[2])
        if hidden is not None or dense is not None:  # they have an entry for each key
            return None
        key, value, lengths = buffers.for_attention()
        return flash_attn(
            query,
            key,
            value,
            seqused_kv=lengths,
            mask_mode="causal" if causal else "none",
            key_ranges=ranges,
            softmax_scale=module.scaling,
            softcap=softcap or 0.0,
            precision=precision_of(module, query, key, value),
        )
    except fallback.REFUSALS:
        return None


def precision_of(module: Any, *tensors: Tensor) -> Precision | None:
    """Return the precision that `patch` was given. A GPU has no kernel for it, and training keeps the default."""
    precision = getattr(module, "__dict__", {}).get(PRECISION)
    return precision if precision and all(x.is_cpu and not x.requires_grad for x in tensors) else None


def layer_mask_of(module: Any, mask: Tensor | None, is_causal: bool | None, queries: int, keys: int) -> _LayerMask:
    if mask is None:
        return _LayerMask(queries > 1 and _is_causal(module, is_causal))
    if not is_compact(mask):
        return _LayerMask(False, dense=mask)
    if is_causal_marker(mask):
        return _LayerMask(True)
    return _LayerMask(False, *unpack_compact(mask, queries, keys))


def _is_causal(module: Any, given: bool | None) -> bool:
    """Whether a layer that got no mask is causal."""
    config: Any = getattr(module, "config", None)
    if getattr(module, fallback.REPLACED, None) == "eager" and mask_use(config) is MaskUse.PASSES_ON:
        return given is not False and layers_say_causal(type(config))  # `eager` goes by the mask, which was left out
    causal = getattr(module, "is_causal", None) if given is None else given
    if causal is None:  # `sdpa` guesses yes and `eager` no, and there are models that rely on each
        return fallback.replaced_implementation(module) != "eager"
    return causal


def _obstacle(query: Tensor, value: Tensor) -> str | None:
    if query.shape[-1] > MAX_HEAD_SIZE or value.shape[-1] > MAX_HEAD_SIZE:
        return f"its heads have at most {MAX_HEAD_SIZE} channels"
    return fallback.why_not_for(query)


def _is_for_sdpa(module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> bool:
    """Whether this is self-attention, so small that `sdpa`, which the module had, is faster under autograd."""
    if is_watched() or getattr(module, "__dict__", {}).get(fallback.REPLACED) != "sdpa":
        return False
    (batch, _, queries, channels), shape = query.shape, key.shape
    if shape != value.shape or shape != (batch, shape[1], queries, channels) or isinstance(module, AbsorbsLatents):
        return False
    return speed.is_small_attention(query, queries) and keywords.are_plain(module, options)


def _stock_is_faster(module: Any, query: Tensor, queries: int) -> bool:
    return speed.attends_slower(query, queries) and fallback.replaced_implementation(module) == "sdpa"


def _prefers_mask(module: Any, lists: Tensor, query: Tensor, key: Tensor, value: Tensor) -> bool:
    if isinstance(module, AbsorbsLatents):
        group, widths = module.costs_of_lists(query, key.shape[-2])
    else:
        group, widths = query.shape[1] // key.shape[1], (query.shape[-1] + value.shape[-1],) * 2
    return selection.mask_is_faster(lists, query, key.shape[-2], group, widths)


def _narrowed(layer_mask: _LayerMask, lists: Tensor, query: Tensor, key: Tensor) -> _LayerMask:
    """Hide the keys that are not listed by a dense mask."""
    listed, dense = selection.as_mask(lists, query.shape[1], key.shape[-2]), layer_mask.dense
    if layer_mask.hidden_keys is not None:
        listed = listed & ~layer_mask.hidden_keys[:, None]
    dense = listed if dense is None else dense.where(listed, _hiding_value(dense.dtype))
    return layer_mask._replace(hidden_keys=None, dense=dense)


def _fused(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layer_mask: _LayerMask,
    lists: Tensor | None,
    dropout: float,
    scaling: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    if torch.is_autocast_enabled(device := query.device.type):  # rotary embedding leaves q and k wider than v
        query, key, value = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (query, key, value))
    if query.shape[0] != key.shape[0] and query.shape[0] == 1:  # learned queries, shared by the batch
        query = query.expand(key.shape[0], -1, -1, -1)
    queries, keys = query.shape[-2], key.shape[-2]
    causal, key_ranges, hidden, dense = layer_mask
    if bias is not None:
        bias = _per_pair("position_bias", bias, queries, keys)
    if dense is not None and dense.dtype == torch.bool:
        hidden = _per_pair("attention_mask", ~dense, queries, keys)
    elif dense is not None:
        dense = _per_pair("attention_mask", dense, queries, keys)
        bias = dense if bias is None else dense + bias
    attention = partial(
        flash_attn,
        layout_q="BNSD",
        layout_out="BSND",
        mask_mode="causal" if causal else "none",
        key_ranges=key_ranges,
        attn_mask=hidden,
        attn_bias=bias,
        softmax_scale=scaling,
        softcap=softcap or 0.0,
        sinks=None if sinks is None else sinks.float(),
        dropout_p=dropout,
        precision=None if dropout or lists is not None else precision_of(module, query, key, value),
    )
    if lists is not None:
        attention = partial(attention, key_indices=selection.as_key_indices(lists, keys))
    if isinstance(module, AbsorbsLatents):
        return module.attend_to_latents(
            attention, query, key, value, 0 if lists is None else min(lists.shape[-1], keys)
        )
    if not query.requires_grad and (layer := layer_behind(key, value)):
        return attend_to_int8(attention, query, layer)
    return attention(query, *(states.floats() if type(states) is Int8States else states for states in (key, value)))


def _per_pair(name: str, tensor: Tensor, queries: int, keys: int) -> Tensor:
    """Broadcast as against the scores. flash_attn would ignore excess rows and columns, which here are a mistake."""
    padded = tensor[(None,) * (4 - tensor.ndim)]
    if padded.ndim != 4 or padded.shape[2] not in (1, queries) or padded.shape[3] not in (1, keys):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, which does not broadcast to the scores")
    return padded.expand(-1, -1, -1, keys)


def _stock_mask(layer_mask: _LayerMask, query: Tensor, keys: int, additive: bool) -> Tensor | None:
    """The mask that `eager` takes if `additive`, and else that of `sdpa`, whose own `is_causal` is top left."""
    causal, ranges, hidden_keys, mask = layer_mask
    queries = query.shape[-2]
    if causal and queries > 1 and (additive or queries != keys or ranges is not None or mask is not None):
        earlier = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
        mask = earlier if mask is None else mask & earlier
    if ranges is not None:
        (first, end), columns = ranges[:, None].split(1, dim=-1), torch.arange(keys, device=query.device)
        visible = (first <= columns) & (columns < end)
        if hidden_keys is not None:
            visible = visible & ~hidden_keys[:, None]
        mask = visible if mask is None else mask.masked_fill(~visible, _hiding_value(mask.dtype))
    if additive and mask is not None and mask.dtype == torch.bool:
        return query.new_zeros(()).where(mask, _hiding_value(query.dtype))
    return mask


def _hiding_value(dtype: torch.dtype) -> Any:
    return False if dtype == torch.bool else torch.finfo(dtype).min
