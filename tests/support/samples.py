"""A call of every public operator and of every threaded kernel, at any length."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import attnkit
from attnkit.ops.flash_attn.backward import _backward_operator
from attnkit.ops.flash_attn.options import CAUSAL, FlashAttnOptions, to_arguments
from tests.support import mla
from tests.support.norms import full_call

THREADED = 256
"""At this length, threads share every call."""
_CAUSAL_WITH_DROPOUT = FlashAttnOptions(CAUSAL, -1, -1, *["BSND"] * 3, None, 0.0, False, False, 0, 0, 0, None, 0.25)
_WRITTEN = ("k_cache", "v_cache", "kv_cache", "rope_cache", "out")


class Sample(NamedTuple):
    function: Callable
    make: Callable
    """The keyword arguments for a length."""
    differentiable: bool = False
    takes_functions: bool = False
    """Such a call is a graph break, and on a GPU it is PyTorch's."""

    def run(self, call):
        """The results, and then the arguments that were written."""
        results = self.function(**call)
        results = results if isinstance(results, tuple) else () if results is None else (results,)
        return *results, *(call[name] for name in _WRITTEN if name in call)


def with_fresh_targets(call):
    return {name: torch.zeros_like(x) if name in _WRITTEN else x for name, x in call.items()}


def inputs_of(call):
    """The floating-point tensors that are only read, by name and by place in a list."""
    listed = {name: x if isinstance(x, list) else [x] for name, x in call.items() if name not in _WRITTEN}
    tensors = {(name, index): x for name, items in listed.items() for index, x in enumerate(items)}
    return {place: x for place, x in tensors.items() if torch.is_tensor(x) and x.is_floating_point()}


def _attention(queries, keys, heads, kv_heads, batch=1, **options):
    k, v = (torch.randn(batch, keys, kv_heads, 48) for _ in "kv")
    q = torch.randn(batch, heads, queries, 48).transpose(1, 2)
    return {"q": q, "k": k, "v": v, "return_softmax_lse": True, **options}


def _prefill(length):
    options = {"sinks": torch.randn(4), "alibi_slopes": torch.rand(4), "attn_bias": torch.randn(1, 1, 1, length)}
    dropout = {"dropout_p": 0.25, "dropout_seed": torch.tensor([3])}
    return _attention(length, length, 4, 2, mask_mode="causal", **options, **dropout)


def _listed(length):
    lists = torch.randint(length + 9, (1, length, 1, 40), dtype=torch.int32)
    return _attention(length, length + 9, 4, 2, mask_mode="causal", key_indices=lists)


def _all_listed(length):
    """With one head for each key, the CPU makes a dense mask of the lists."""
    lists = torch.rand(1, length, 1, length + 9).argsort()[..., : length // 2 + 1]
    return _attention(length, length + 9, 2, 2, key_indices=lists)


def _documents(length):
    """Threads also share the scan of its mask."""
    queries, keys = torch.arange(length) // 45, torch.arange(4 * length + 9) // 190
    return _attention(length, len(keys), 2, 1, attn_mask=queries[:, None] != keys)


def _backward(dout, **tensors):
    """The operator that autograd calls. It gives the gradients of q, k, v and the bias."""
    none = dout.new_empty(0)
    found = _backward_operator(dout, none, none, [False, False, True], *to_arguments(tensors, _CAUSAL_WITH_DROPOUT))
    return *found[:3], found[-1]


def _before_backward(length):
    """With one KV head, so that threads share its gradients."""
    q, dout, k, v = (torch.randn(1, length, heads, 16) for heads in (2, 2, 1, 1))
    options = {"attn_bias": torch.randn(1, 1, 1, length), "dropout_seed": torch.tensor([3])}
    return {"dout": dout, "q": q, "k": k, "v": v, **options}


def _with_metadata(**call):
    plan = attnkit.flash_attn_metadata(4, 2, 48, max_seqlen_q=1, seqused_kv=call["seqused_kv"])
    return attnkit.flash_attn(**call, metadata=plan)


def _ragged_decode(length):
    return _attention(1, 8 * length, 4, 2, batch=3, seqused_kv=torch.tensor([8 * length, 1, length]))


def _planned(length):
    plan = attnkit.plan(1, [8 * length, 1, length], num_heads=4, num_kv_heads=2, head_dim=48, workers=3)
    return _ragged_decode(length) | {"metadata": plan}


def _indexer(queries, keys):
    call = {
        "q": torch.randn(1, queries, 6, 48),
        "k": torch.randn(1, keys, 1, 48),
        "weights": torch.randn(1, queries, 6),
    }
    return call | {"topk": 20, "mask_mode": "causal", "return_scores": True}


def _sdpa(length):
    """In bfloat16, which autocast leaves alone."""
    return {name: torch.randn(1, 2, length, 48).bfloat16() for name in ("query", "key", "value")} | {"is_causal": True}


def _flex(query, key, value, table):
    def score_mod(score, b, h, q_idx, kv_idx):
        return score + table[h, q_idx - kv_idx + 20]

    return attnkit.flex_attention(query, key, value, score_mod, return_lse=True)


def _with_table(length):
    """In bfloat16, which autocast leaves alone."""
    tokens = {name: torch.randn(1, 2, length, 48).bfloat16() for name in ("query", "key", "value")}
    return tokens | {"table": torch.randn(2, 41)}


def _encoder(length):
    return {name: torch.randn(length + 9, 2, 48) for name in "qkv"} | {"kv_seq_len": [length, 9]}


def _relay(length):
    call = {"type": "relay", "q": torch.randn(3, 8, 48), "kv_share_map": [0, -1, 0], "kv_share_len": [9 * length]}
    for side in "kv":
        call[f"{side}_tensor_list"] = [torch.randn(own, 1, 48) for own in (6, 7, 11)]
        call[f"{side}_share_tensor_list"] = [torch.randn(9 * length, 1, 48)]
    return call | {"kv_seq_len": [9 * length + 6, 7, 9 * length + 11]}


def _merge(length):
    outs, lses = [torch.randn(length, 4, 48) for _ in range(3)], [torch.randn(4, length) for _ in range(3)]
    return {"outs": outs, "lses": lses, "out": torch.zeros(length, 4, 48)}


def _write(length):
    call = {side: torch.randn(length, 2, 160) for side in "kv"} | {"slots": torch.randperm(length)}
    return call | {f"{side}_cache": torch.zeros(length // 16 + 8, 16, 2, 160) for side in "kv"}


def _rope(length):
    call = {"q": torch.randn(2, length, 4, 48), "k": torch.randn(2, length, 2, 48)}
    return call | {"cos": torch.randn(50, 40), "sin": torch.randn(50, 40), "positions": torch.randint(50, (2, length))}


def _swiglu(length):
    return {name: torch.randn(length, 160) for name in ("gate", "up")}


def _mla(length):
    return mla.without_ignored(mla.make_call(dtype=torch.float32, tokens=length // 2 + 9))


def _rows(name, quant=None):
    return lambda length: full_call(name, (2 * length, 96), quant=quant)


def _flags(length):
    flags = {"norm_type": "rms_norm", "in_gamma": True, "in_beta": True, "is_dynamic_quant": True}
    return {"inputs": [torch.randn(length, 160), torch.randn(160), None], **flags}


def _linear(stored, tokens):
    """In bfloat16, which autocast leaves alone."""

    def make(length):
        x, weight, bias = (torch.randn(shape).bfloat16() for shape in [(tokens, 256), (length + 9, 256), (length + 9,)])
        weight, scale = attnkit.quantise_weight(weight, stored) if stored else (weight, None)
        return {"x": x, "weight": weight, "bias": bias} | ({"weight_scale": scale} if stored else {})

    return make


SAMPLES = {
    "flash_attn, prefill": Sample(attnkit.flash_attn, _prefill, True),
    "flash_attn, decode": Sample(attnkit.flash_attn, lambda length: _attention(1, length, 8, 4, batch=6), True),
    "flash_attn, prefill, split-KV": Sample(attnkit.flash_attn, lambda length: _attention(7, 9 * length, 4, 1), True),
    "flash_attn, decode, split-KV": Sample(attnkit.flash_attn, lambda length: _attention(1, 24 * length, 4, 1), True),
    "flash_attn, key_indices": Sample(attnkit.flash_attn, _listed, True),
    "flash_attn, key_indices as a mask": Sample(attnkit.flash_attn, _all_listed, True),
    "flash_attn, block map": Sample(attnkit.flash_attn, _documents, True),
    "flash_attn, backward": Sample(_backward, _before_backward, True),
    "flash_attn_metadata": Sample(_with_metadata, _ragged_decode, True),
    "plan": Sample(attnkit.flash_attn, _planned, True),
    "scaled_dot_product_attention": Sample(attnkit.scaled_dot_product_attention, _sdpa, True),
    "flex_attention": Sample(_flex, _with_table, True, takes_functions=True),
    "unpad_flash_attention": Sample(attnkit.unpad_flash_attention, _encoder),
    "unpad_flash_attention, relay": Sample(attnkit.unpad_flash_attention, _relay),
    "lightning_indexer": Sample(attnkit.lightning_indexer, lambda length: _indexer(length, length + 9)),
    "lightning_indexer, split-KV": Sample(attnkit.lightning_indexer, lambda length: _indexer(1, 24 * length)),
    "merge_attention_states": Sample(attnkit.merge_attention_states, _merge),
    "write_kv_cache": Sample(attnkit.write_kv_cache, _write),
    "linear": Sample(attnkit.linear, _linear(None, 45), True),
    "linear, int4": Sample(attnkit.linear, _linear("int4", 2), True),
    "rope": Sample(attnkit.rope, _rope, True),
    "swiglu": Sample(attnkit.swiglu, _swiglu, True),
    "mla_preprocess": Sample(attnkit.mla_preprocess, _mla),
    "rms_norm": Sample(attnkit.rms_norm, _rows("rms_norm"), True),
    "layer_norm": Sample(attnkit.layer_norm, _rows("layer_norm"), True),
    "layer_norm, quantised": Sample(attnkit.layer_norm, _rows("layer_norm", "static")),
    "layer_norm, shared rows": Sample(attnkit.layer_norm, lambda length: {"x": torch.randn(2, 80 * length)}, True),
    "ada_layer_norm": Sample(attnkit.ada_layer_norm, _rows("ada_layer_norm")),
    "gather_pre_rms_norm": Sample(attnkit.gather_pre_rms_norm, _rows("gather_pre_rms_norm")),
    "rms_norm_backward": Sample(attnkit.rms_norm_backward, _rows("rms_norm_backward"), True),
    "norm": Sample(attnkit.norm, _flags),
}
