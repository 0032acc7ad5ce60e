"""The calls that matter most on a GPU, compiled for one that is not there.

    python -m tests.support.gpu_shapes 90 [NAME ...] [86 NAME ...]

prints a line of JSON for each. Every input lies in memory that kills the process on access, so the host reads none.
"""

import json
import math
import mmap
import sys
from functools import partial
from unittest.mock import patch

import torch

import attnkit

BF16, INT8, INT32, FP8 = torch.bfloat16, torch.int8, torch.int32, torch.float8_e4m3fn


def sealed(*shape, dtype=BF16):
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, prot=0)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def prefill(head_size=128, value_size=None, dtype=BF16, **options):
    q, k, v = (sealed(4, 8192, 48, size, dtype=dtype) for size in (head_size, head_size, value_size or head_size))
    attnkit.flash_attn(q, k, v, **{"mask_mode": "causal"} | options)


def paged(page_size=128, heads=32, kv_heads=8, head_size=128, latent=None, stored=BF16, tokens=16, **options):
    pages = 16 * 4096 // page_size
    k, v = (sealed(pages, page_size, kv_heads, head_size // (8 if stored == INT32 else 1), dtype=stored) for _ in "kv")
    if stored != BF16:
        options |= {f"{side}_scale": sealed(pages, kv_heads, page_size, dtype=torch.float32) for side in "kv"}
        options |= {"k_quant_mode": 5, "v_quant_mode": 5}
    options |= {"block_table": sealed(16, pages // 16, dtype=INT32), "seqused_kv": sealed(16, dtype=INT32)}
    options |= {"layout_q": "TND", "cu_seqlens_q": sealed(17, dtype=INT32), "mask_mode": "causal"}
    attnkit.flash_attn(sealed(tokens, heads, head_size), k, k[..., :latent] if latent else v, **options)


def training(head_size=128, value_size=None, dtype=BF16, tokens=(4, 2048), heads=32, kv_heads=8, **options):
    """Both passes, with a gradient for every float tensor."""
    sizes = (heads, head_size), (kv_heads, head_size), (kv_heads, value_size or head_size)
    q, k, v = (sealed(*tokens, *size, dtype=dtype) for size in sizes)
    leaves = [x.requires_grad_() for x in (q, k, v, *options.values()) if torch.is_tensor(x) and x.is_floating_point()]
    out = attnkit.flash_attn(q, k, v, **{"mask_mode": "causal"} | options)
    torch.autograd.grad(out, leaves, sealed(*out.shape, dtype=dtype))


def training_with_dropout(head_size, **options):
    training(head_size, dropout_p=0.1, dropout_seed=sealed(1, dtype=torch.int64), **options)


def training_packed(head_size, sequences):
    starts = {f"cu_seqlens_{side}": sealed(sequences + 1, dtype=INT32) for side in ("q", "kv")}
    training(head_size, tokens=(8192,), layout_q="TND", **starts)


def training_with_every_option():
    per_head = {name: sealed(32, dtype=torch.float32) for name in ("sinks", "alibi_slopes")}
    rotary = {"q_rope": sealed(4, 64, 32, 32), "k_rope": sealed(4, 64, 8, 32)}
    masks = {"attn_mask": sealed(64, 64, dtype=torch.bool), "key_ranges": sealed(4, 64, 2, dtype=INT32)}
    scores = {"attn_bias": sealed(1, 1, 1, 64), "softcap": 30.0, "mask_mode": "band", "win_left": 15, "win_right": 0}
    training_with_dropout(32, tokens=(4, 64), **per_head, **rotary, **masks, **scores)


def documents(**options):
    """Both passes, under a mask that all heads and sequences share."""
    training(attn_mask=sealed(1, 2048, 2048, dtype=torch.bool), mask_mode="none", **options)


def indexer(tokens, heads=64, head_size=128, dtype=BF16, **options):
    """DeepSeek-V3.2's, over a paged cache. PyTorch really selects here, so the cache is short."""
    q, weights = sealed(2, tokens, heads, head_size, dtype=dtype), sealed(2, tokens, heads, dtype=torch.float32)
    options |= {"block_table": sealed(2, 64, dtype=INT32), "seqused_kv": sealed(2, dtype=INT32), "mask_mode": "causal"}
    attnkit.lightning_indexer(q, sealed(128, 64, 1, head_size, dtype=dtype), weights, topk=2048, **options)


def sparse_training(head_size=128, value_size=None, heads=32, kv_heads=2, **options):
    lists = sealed(1, 64, 1, 128, dtype=INT32)
    training(head_size, value_size, tokens=(1, 64), heads=heads, kv_heads=kv_heads, key_indices=lists, **options)


def compressed():
    """The mask is real, as PyTorch compares it here; on a GPU the device would."""
    q, mask = sealed(4, 2048, 32, 128), torch.zeros(2048, 2048, dtype=torch.bool)
    with patch("attnkit.ops.flash_attn.compressed_mask.checks_contents", return_value=False):
        attnkit.flash_attn(q, q, q, attn_mask=mask, mask_mode="causal")


def relay():
    lists = {
        f"{side}_{kind}": [sealed(2048, 8, 128)] * 4 for side in "kv" for kind in ("tensor_list", "share_tensor_list")
    }
    lengths = {"kv_seq_len": [3000] * 4, "kv_share_map": range(4), "kv_share_len": [2000] * 4}
    attnkit.unpad_flash_attention(sealed(4, 32, 128), type="relay", **lists, **lengths)


def add_norm(width=4096, **options):
    x, residual = sealed(16384, width), sealed(16384, width)
    attnkit.rms_norm(x, sealed(width), residual=residual, sum_out=residual, **options)


def realigned():
    weight, memory = sealed(4096), sealed(8 * 4096 + 1)
    for x in (memory[:-1], memory[1:], memory[:-1]):
        attnkit.rms_norm(x.view(8, 4096), weight)


def norm_backward(width=4096):
    rows = 16384
    attnkit.rms_norm_backward(
        sealed(rows, width), sealed(rows, width), sealed(rows, dtype=torch.float32), sealed(width)
    )


def cache_write(stored=BF16):
    scales = {f"{side}_scale": sealed(512, 8, 128, dtype=torch.float32) for side in "kv"}
    options = {} if stored == BF16 else scales | {"k_quant_mode": 5, "v_quant_mode": 5}
    caches = (sealed(512, 128, 8, 128, dtype=stored) for _ in "kv")
    attnkit.write_kv_cache(sealed(64, 8, 128), sealed(64, 8, 128), *caches, sealed(64, dtype=torch.int64), **options)


def rope(tokens=8192, rotary=128, by_position=False, **options):
    q, k = sealed(4, tokens, 32, 128), sealed(4, tokens, 8, 128)
    cos, sin = (sealed(8192 if by_position else tokens, rotary, dtype=torch.float32) for _ in range(2))
    attnkit.rope(q, k, cos, sin, positions=sealed(4, tokens, dtype=INT32) if by_position else None, **options)


def swiglu(activation="silu"):
    """Both passes."""
    gate, up = (half.requires_grad_() for half in sealed(4096, 2 * 11008).chunk(2, -1))
    torch.autograd.grad(attnkit.swiglu(gate, up, activation=activation), (gate, up), sealed(4096, 11008))


def mla_preprocess(tokens=16, stored=BF16):
    weights = {"w_down": sealed(2112, 7168, dtype=stored), "w_uq": sealed(16 * 192, 1536, dtype=stored)}
    weights |= {"input_norm_weight": sealed(7168), "q_norm_weight": sealed(1536), "kv_norm_weight": sealed(512)}
    if stored == INT8:
        weights |= {f"{name}_descale": sealed(n, dtype=torch.float32) for name, n in (("down", 2112), ("uq", 16 * 192))}
    attnkit.mla_preprocess(
        sealed(tokens, 7168),
        **weights,
        w_uk=sealed(16, 128, 512),
        cos=sealed(tokens, 64),
        sin=sealed(tokens, 64),
        kv_cache=sealed(64, 128, 1, 576),
        cache_mode="combined",
        slot_mapping=sealed(tokens, dtype=INT32),
        quant_mode="per_token_symm" if stored == INT8 else "none",
    )


def linear(tokens, stored, dtype=BF16, transposed=False, biased=True):
    channels = 4096 // (8 if stored == INT32 else 1)
    weight = sealed(channels, 11008, dtype=stored).T if transposed else sealed(11008, channels, dtype=stored)
    scale = sealed(11008, 128, dtype=dtype) if stored == INT32 else sealed(11008, dtype=torch.float32)
    bias = sealed(11008, dtype=dtype) if biased else None
    attnkit.linear(sealed(tokens, 4096, dtype=dtype), weight, bias, weight_scale=scale)


_latent = partial(paged, kv_heads=1, head_size=576, latent=512)
MAIN = {
    "prefill": prefill,
    "decode": paged,
    "MLA decode": partial(_latent, heads=16),
    "training": partial(training, tokens=(4, 8192), heads=48, kv_heads=48),  # its forward kernel is prefill's
    "add + RMSNorm": add_norm,
    "norm, aligned and not": realigned,
    "norm backward": norm_backward,
    "cache write": cache_write,
    "rope": rope,
    "swiglu": swiglu,
    "MLA preprocessing": mla_preprocess,
    "linear, int4, one row": partial(linear, 1, INT32),
    "linear, int8, many rows": partial(linear, 2048, INT8, biased=False),  # a bias is read an element at a time
}
SPARSE = {
    "prefill, mask": lambda: prefill(attn_mask=sealed(8192, 8192, dtype=torch.bool), mask_mode="none"),
    "sparse MLA decode": lambda: _latent(heads=16, key_indices=sealed(16, 1, 2048, dtype=INT32)),
    "indexer, decode": partial(indexer, 1),
    "training, mask": documents,
    "training, mask, D64": partial(documents, head_size=64),
    "training, mask, float32": partial(documents, head_size=64, dtype=torch.float32),
    "decode, mask": lambda: paged(attn_mask=sealed(16, 1, 4096, dtype=torch.bool)),
    "sparse decode": lambda: paged(key_indices=sealed(16, 8, 512, dtype=torch.int64)),
    "sparse MLA decode, 128 heads": lambda: _latent(heads=128, key_indices=sealed(16, 1, 2048, dtype=INT32)),
    "sparse training": sparse_training,
    "sparse training, bias": lambda: sparse_training(64, attn_bias=sealed(1, 1, 64, 64)),
    "sparse training, MLA": partial(sparse_training, 576, 512, heads=128, kv_heads=1),
    "indexer, prefill": partial(indexer, 256, return_scores=True),
    "indexer, 3 heads of 192": partial(indexer, 256, 3, 192),
    "indexer, float32": partial(indexer, 256, dtype=torch.float32),
}
FURTHER = {
    "compressed mask": compressed,
    "prefill, D64": partial(prefill, 64),
    "prefill, D72": partial(prefill, 72),
    "prefill, D192/128": partial(prefill, 192, 128),
    "prefill, D256": partial(prefill, 256),
    "prefill, window": partial(prefill, mask_mode="band", win_left=1023, win_right=0),
    "prefill, softcap": partial(prefill, softcap=30.0),
    "prefill, bias": lambda: prefill(attn_bias=sealed(1, 1, 8192, 8192)),
    "prefill, float32": partial(prefill, dtype=torch.float32),
    "prefill, paged": partial(paged, tokens=8192),
    "prefill, pages of 16": partial(paged, 16, tokens=8192),
    "prefill, int8 cache": partial(paged, stored=INT8, tokens=8192),
    "training, D64": partial(training, 64),
    "training, dropout": partial(training_with_dropout, 128),
    "training, D64, dropout": partial(training_with_dropout, 64, kv_heads=32, mask_mode="none"),
    "training, packed": partial(training_packed, 128, 8),
    "training, packed rows of 8": partial(training_packed, 64, 1024),
    "training, bias": lambda: training(64, attn_bias=sealed(1, 32, 512, 512), tokens=(4, 512)),
    "training, every option": training_with_every_option,
    "training, D192/128": partial(training, 192, 128),
    "training, D256": partial(training, 256),
    "training, D1024": partial(training, 1024, tokens=(1, 512)),
    "training, float32": partial(training, dtype=torch.float32),
    "prefill, D256, float32": partial(prefill, 256, dtype=torch.float32),
    "decode, D64": partial(paged, head_size=64),
    "decode, D256": partial(paged, head_size=256),
    "decode, D1024": partial(paged, head_size=1024),
    "decode, 16 queries": partial(paged, tokens=256),
    "decode, pages of 16": partial(paged, 16),
    "decode, int8": partial(paged, stored=INT8),
    "decode, int4": partial(paged, stored=INT32),
    "decode, fp8": partial(paged, stored=FP8),
    "decode, relay": relay,
    "MLA decode, 128 heads": partial(_latent, heads=128),
    "add + RMSNorm + int8": partial(add_norm, 7168, quant="dynamic_symmetric"),
    "add + RMSNorm, 16384": partial(add_norm, 16384),
    "norm backward, 8192": partial(norm_backward, 8192),
    "cache write, fp8": partial(cache_write, FP8),
    "rope, interleaved decode": partial(rope, 1, 32, by_position=True, interleaved=True, half_tables=True),
    "swiglu, GELU": partial(swiglu, "gelu"),
    "swiglu, GELU by tanh": partial(swiglu, "gelu_tanh"),
    "MLA preprocessing, 64 tokens": partial(mla_preprocess, 64),
    "MLA preprocessing, int8": partial(mla_preprocess, 1024, INT8),
    "linear, int8, one row": partial(linear, 1, INT8),
    "linear, int8, 64 rows": partial(linear, 64, INT8),
    "linear, int4, 64 rows": partial(linear, 64, INT32),
    "linear, int4, many rows": partial(linear, 2048, INT32),
    "linear, int8, transposed": partial(linear, 2048, INT8, transposed=True),
    "linear, int8, float32": partial(linear, 1, INT8, torch.float32),
    "linear, int4, float32": partial(linear, 2048, INT32, torch.float32),
}

if __name__ == "__main__":
    from tests.support.offline_gpu import install

    launched = install(int(sys.argv[1]))
    for name in sys.argv[2:] or MAIN:
        if name.isdigit():  # the calls after it are for another GPU
            launched = install(int(name))
            continue
        with attnkit.backend("triton"):
            (MAIN | SPARSE | FURTHER)[name]()
        print(json.dumps({"call": name, "kernels": [kernel.summary() for kernel in launched]}), flush=True)
        launched.clear()
