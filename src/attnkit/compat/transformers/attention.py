"""The attention function that transformers calls, once for each layer and step."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.utils.output_capturing import _active_collector

from attnkit.compat.transformers import compact
from attnkit.compat.transformers.latent import AbsorbsLatents
from attnkit.compat.transformers.mixins import Mixin
from attnkit.ops.flash_attn import flash_attn

_UNSERVED = {
    "output_attentions": "never holds the attention weights",
    "sinks": "has a sink per head, not per token",
    "block_indices": "has no block-sparse attention",
}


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
) -> tuple[Tensor, None]:
    """(B, N, S, D) tensors in, (B, Sq, Nq, Dv) out. The mask already holds the `sliding_window` among the options."""
    causal = attention_mask is None and _is_causal(module, is_causal)
    _check_options(options, dropout, attention_mask, causal)
    if torch.is_autocast_enabled(device := query.device.type):  # rotary embedding leaves q and k wider than v
        query, key, value = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (query, key, value))
    if query.shape[0] != key.shape[0] and query.shape[0] == 1:  # learned queries, shared by the batch
        query = query.expand(key.shape[0], -1, -1, -1)

    queries, keys = query.shape[2], key.shape[2]
    key_ranges, hidden, bias = _lower_mask(attention_mask, queries, keys)
    if position_bias is not None:
        position_bias = _per_pair("position_bias", position_bias, queries, keys)
        bias = position_bias if bias is None else bias + position_bias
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
        sinks=None if s_aux is None else s_aux.float(),
    )
    if isinstance(module, AbsorbsLatents):
        return module.attend_to_latents(attention, query, key, value), None
    return attention(query, key, value), None


class WarnsOfWeights(Mixin):
    """For a model that collects attention weights by hand, and so never tells `attend` that they are wanted."""

    config: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("output_attentions") and self.config._attn_implementation == "attnkit":
            _warn_of_weights()
        return super().__call__(*args, **kwargs)  # type: ignore[misc]


def _is_causal(module: torch.nn.Module, given: bool | None) -> bool:
    causal = getattr(module, "is_causal", None) if given is None else given
    if causal is None:  # `sdpa` guesses yes and `eager` no, and there are models that rely on each
        raise NotImplementedError(f"{type(module).__name__} has no mask, and no is_causal to say what its queries see")
    return causal


def _check_options(options: dict[str, Any], dropout: float, mask: Tensor | None, causal: bool) -> None:
    if dropout:
        raise NotImplementedError(f"dropout is {dropout}, but attnkit has none: call model.eval(), or set it to 0")
    for name, reason in _UNSERVED.items():
        if (given := options.get(name)) is not None and given is not False:
            raise NotImplementedError(f'{name} is set, but attnkit {reason}: use attn_implementation="eager"')
    # Some models do not pass `output_attentions` on, and collect the weights by hooks. Dynamo cannot trace this look.
    if not torch.compiler.is_compiling() and "attentions" in (_active_collector.get() or ()):
        _warn_of_weights()
    # The mask normally repeats what these two say.
    if options.get("indices") is not None and (mask is None or compact.is_compact(mask)):
        raise NotImplementedError("indices selects keys, but attnkit needs the selection as a dense attention_mask")
    if causal and (starts := options.get("cu_seq_lens_q")) is not None and len(starts) > 2:
        raise NotImplementedError(
            f"cu_seq_lens_q packs {len(starts) - 1} sequences, but transformers masks them only when it is given "
            "position_ids, use_cache=False and no attention_mask"
        )


def _warn_of_weights() -> None:
    """Not an error: such a model runs without them, as it does with `sdpa`, and callers rely on that."""
    if not torch.compiler.is_compiling():
        warnings.warn('output_attentions is set, but attnkit returns no weights: use "eager" attention', stacklevel=1)


def _lower_mask(mask: Tensor | None, queries: int, keys: int) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The `key_ranges`, `attn_mask` and `attn_bias` that say the same as `mask`."""
    if mask is None:
        return None, None, None
    if compact.is_compact(mask):
        return *compact.unpack(mask, queries, keys), None
    if mask.dtype == torch.bool:  # True is visible here, and hidden for flash_attn
        return None, _per_pair("attention_mask", ~mask, queries, keys), None
    if mask.is_floating_point():
        return None, None, _per_pair("attention_mask", mask, queries, keys)
    raise ValueError(f"attention_mask has dtype {mask.dtype}, but must be boolean, or floating point to be added")


def _per_pair(name: str, tensor: Tensor, queries: int, keys: int) -> Tensor:
    """Broadcast as against the scores. flash_attn would ignore excess rows and columns, which here are a mistake."""
    padded = tensor[(None,) * (4 - tensor.ndim)]
    if padded.ndim != 4 or padded.shape[2] not in (1, queries) or padded.shape[3] not in (1, keys):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must broadcast to (B, N, {queries}, {keys})")
    return padded.expand(-1, -1, -1, keys)
