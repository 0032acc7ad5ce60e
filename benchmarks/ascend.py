"""What the Ascend adapters add to a small call: each is timed alternately with the attnkit calls that it makes."""

import statistics
import sys
import timeit
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, cast
from unittest import mock

import torch

import attnkit

OPERATORS = (
    "flash_attn",
    "unpad_flash_attention",
    "write_kv_cache",
    "merge_attention_states",
    "rms_norm",
    "mla_preprocess",
)
TURNS, CALLS = 40, 10
Timed = Callable[[], object]


def first_operator_call(adapter: Timed) -> Timed:
    """Return the adapter's first call of an operator, with its arguments bound. Further calls count as overhead."""
    calls = []

    def recorded(operator: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        calls.append(partial(operator, *arguments, **keywords))
        return calls[-1]()

    modules = [module for name, module in sys.modules.items() if name.startswith("attnkit.compat.")]
    operators = [getattr(attnkit, name) for name in OPERATORS]
    with ExitStack() as patches:
        for module in modules:
            for name, value in list(vars(module).items()):
                if any(value is operator for operator in operators):
                    patches.enter_context(mock.patch.object(module, name, partial(recorded, value)))
        adapter()
    return calls[0]


def microseconds(adapter: Timed, direct: Timed) -> tuple[float, float]:
    """Return the direct call's time, and what the adapter adds to it."""
    pairs = [[timeit.timeit(f, number=CALLS) / CALLS * 1e6 for f in (direct, adapter)] for _ in range(TURNS)]
    return statistics.median(a for a, _ in pairs), statistics.median(b - a for a, b in pairs)


def adapters(npu: Any) -> dict[str, Timed]:
    """Return a small call of each adapter, such as a decode step of 4 sequences."""
    (q, k, v, out), caches = torch.randn(4, 4, 2, 64).bfloat16(), torch.randn(2, 4, 16, 2, 64).bfloat16().unbind()
    table, slots, ones = torch.arange(4)[:, None], torch.arange(4), torch.ones(4, dtype=torch.int32)
    gamma, scales, lengths, padded = q[0, 0], torch.ones(64), ones * 9, q[:, None]
    flat, lse, parts = [cache.flatten(2) for cache in caches], [*torch.randn(2, 4)], [k[:, 0], v[:, 0]]
    nz = [cache.view(4, 8, 16, 16) for cache in caches]
    pages = {"input_layout": "TND", "block_table": table, "block_size": 16, "sparse_mode": 3}
    pages["atten_mask"] = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
    v1 = pages | {"num_heads": 2, "actual_seq_lengths": [1, 2, 3, 4], "actual_seq_lengths_kv": [9] * 4}
    v2 = pages | {"num_query_heads": 2, "actual_seq_qlen": [1, 2, 3, 4], "actual_seq_kvlen": [9] * 4}
    older = {"num_heads": 2, "input_layout": "BSND"}
    kv, latents = torch.randn(4, 1, 1, 128).bfloat16(), [cache[:, :, :1] for cache in caches]
    fused, paged = npu.npu_fused_infer_attention_score, (2, 2, 0.1, table, lengths)
    shapes = (64,), (64,), (192, 64), None, (64,), None, (160, 64), None, (64,), (4, 64), (4, 64), (2, 16, 64)
    weights = [shape and torch.randn(shape).bfloat16() for shape in shapes]
    return {
        "cann.flash_attn": partial(attnkit.compat.cann.flash_attn, padded, *caches),
        "npu_fused_infer_attention_score": partial(fused, q, *flat, **v1),
        "the same, with lse": partial(fused, q, *flat, **v1, softmax_lse_flag=True),
        "the same, .out": partial(fused.out, q, *flat, **v1, out=[out, scales]),
        "the same, by torch.ops": partial(torch.ops.npu.npu_fused_infer_attention_score, q, *flat, **v1),
        "npu_fused_infer_attention_score_v2": partial(npu.npu_fused_infer_attention_score_v2, q, *flat, **v2),
        "npu_prompt_flash_attention": partial(npu.npu_prompt_flash_attention, padded, *caches, **older),
        "npu_incre_flash_attention": partial(npu.npu_incre_flash_attention, padded, *caches, **older),
        "npu_fusion_attention": partial(npu.npu_fusion_attention, padded, *caches, 2, "BSND"),
        "npu_attention_update": partial(npu.npu_attention_update, lse, parts, 0),
        "_npu_flash_attention_unpad": partial(npu._npu_flash_attention_unpad, q, k, v, ones, 0.1, 2, 2, out),
        "_npu_paged_attention": partial(npu._npu_paged_attention, q, *caches, *paged, out),
        "atb.npu_ring_mla": partial(npu.atb.npu_ring_mla, q, q, k, k, v, None, ones, 2, 2),
        "atb.npu_mla_preprocess": partial(
            npu.atb.npu_mla_preprocess, q[:, 0], *weights, *latents, slots, quant_mode="no_quant"
        ),
        "_npu_reshape_and_cache": partial(npu._npu_reshape_and_cache, k, v, *caches, slots),
        "npu_scatter_pa_kv_cache": partial(npu.npu_scatter_pa_kv_cache, k, v, *nz, slots),
        "npu_kv_rmsnorm_rope_cache": partial(
            npu.npu_kv_rmsnorm_rope_cache, kv, gamma, gamma, gamma, slots, *latents, cache_mode="PA"
        ),
        "npu_rms_norm": partial(npu.npu_rms_norm, q, gamma),
        "npu_add_rms_norm": partial(npu.npu_add_rms_norm, q, k, gamma),
        "torch.ops.npu.npu_add_rms_norm": partial(torch.ops.npu.npu_add_rms_norm, q, k, gamma),
        "npu_add_rms_norm_quant": partial(npu.npu_add_rms_norm_quant, q, k, gamma, scales, None),
        "npu_add_rms_norm_dynamic_quant": partial(npu.npu_add_rms_norm_dynamic_quant, q, k, gamma),
    }


def latent_cache_calls() -> Timed:
    """Return the three calls whose work `npu_kv_rmsnorm_rope_cache` does. It launches their kernels itself."""
    (x, table), caches = torch.randn(2, 4, 1, 64).bfloat16(), torch.randn(2, 4, 16, 1, 64).bfloat16().unbind()
    gamma, slots = x[0, 0], torch.arange(4)

    def calls() -> None:
        latents, (keys, _) = attnkit.rms_norm(x, gamma), attnkit.rope(x, None, table, table, layout="TND")
        attnkit.write_kv_cache(keys, latents, *caches, slots)

    return calls


def main() -> None:
    attnkit.compat.install("torch_npu")
    timed = adapters(sys.modules["torch_npu"])
    qkv = cast(partial[Any], timed["npu_fusion_attention"]).args[:3]
    stand_ins = {"npu_kv_rmsnorm_rope_cache": latent_cache_calls()}
    stand_ins["npu_fusion_attention"] = partial(attnkit.flash_attn, *qkv, return_softmax_lse=True)
    for name, adapter in timed.items():
        calls = stand_ins.get(name) or first_operator_call(adapter)
        direct, added = microseconds(adapter, calls)
        print(f"{name:38}{added:6.1f} us on top of {direct:.0f}")


if __name__ == "__main__":
    main()
