"""One good call of each operator, in which as many arguments as possible have an effect."""

import torch

from tests.compat.torch_npu import formulas as f
from tests.support import mla


def mla_arguments(call):
    """A call of `attnkit.mla_preprocess` as ATB's positional arguments and keywords. int8 weights become NZ."""
    names = "input gamma0 beta0 wdqkv descale0 gamma1 beta1 wuq descale1 gamma2 cos sin wuk kv_cache kv_cache_rope "
    names += "slotmapping quant_scale0 quant_offset0 bias0 quant_scale1 quant_offset1 bias1 ctkv_scale q_nope_scale"
    ours = "x input_norm_weight input_norm_bias w_down down_descale q_norm_weight q_norm_bias w_uq uq_descale "
    ours += "kv_norm_weight cos sin w_uk kv_cache rope_cache slot_mapping input_scale input_offset down_bias q_scale "
    ours += "q_offset uq_bias kv_cache_scale q_nope_scale"
    call = call | {name: mla.to_nz(call[name])[None] for name in ("w_down", "w_uq") if call[name].dtype == torch.int8}
    pairs = list(zip(names.split(), map(call.get, ours.split()), strict=True))
    return dict(pairs[:16]), dict(pairs[16:])


def samples():
    """By name; that of vllm-ascend's own operators begins with their namespace."""
    torch.manual_seed(0)
    kinds = _attention, _atb, _caches, _norms, _preprocess, _small, _products, _prologs, _sparse
    return {name: call for kind in kinds for name, call in kind().items()}


def _attention():
    q, (k, v) = torch.randn(4, 2, 16), torch.randn(2, 3, 4, 32)
    window = {"input_layout": "TND", "sparse_mode": 4, "atten_mask": f.TRIANGLE, "pre_tokens": 1, "next_tokens": 0}
    told = {"query": q, "value": v, "input_layout": "TND", "block_table": torch.tensor([[2, 0], [1, 1]])}
    v1_told, v2_told = told | {"num_heads": 2}, told | {"num_query_heads": 2}
    v1 = v1_told | window | {"key": k, "actual_seq_lengths": [3, 4], "actual_seq_lengths_kv": torch.tensor([6, 3])}
    v2 = v2_told | window | {"key": k, "actual_seq_qlen": (3, 4), "actual_seq_kvlen": [6, 3]}
    padded = {"query": k, "key": k, "value": v, "atten_mask": f.TRIANGLE, "sparse_mode": 4}
    training = padded | {"head_num": 2, "input_layout": "BSH", "pre_tockens": 1, "next_tockens": 0}
    pages = {"block_table": told["block_table"], "actual_seq_lengths": [6, 3]}
    return {
        "npu_fused_infer_attention_score": v1,
        "npu_fused_infer_attention_score_v2": v2,
        "_npu_fused_infer_attention_score_get_max_workspace": v1,
        "_npu_fused_infer_attention_score_v2_get_max_workspace": v2,
        "_npu_fused_infer_attention_score_infer_output": v1_told,
        "_npu_fused_infer_attention_score_v2_infer_output": v2_told,
        "npu_prompt_flash_attention": padded | {"pre_tokens": 1},
        "npu_incre_flash_attention": {"query": k[:2, :1], "key": k, "value": v} | pages,
        "npu_fusion_attention": training,
        "npu_fusion_attention_v3": training,
        "npu_attention_update": {"lse": [*torch.randn(3, 4)], "local_out": [*k], "update_type": 1},
    }


def _atb():
    (q, k, v), caches, lengths = torch.randn(3, 4, 2, 16), torch.randn(2, 3, 4, 2, 16), torch.tensor([3, 1])
    shared = {"query": q, "scale_value": 0.2, "num_heads": 2, "num_kv_heads": 2, "out": torch.zeros(4, 2, 16)}
    flash = shared | {"key": k, "value": v, "seq_len": lengths}
    paged = shared | {"key_cache": caches[0], "block_table": torch.tensor([[2], [0], [1], [1]])}
    decode = paged | {"context_lens": torch.tensor([4, 3, 2, 1])}
    chunks = {"value_cache": caches[1], "context_lens": lengths + 1, "mask": torch.randn(4, 4), "seq_len": lengths}
    ring = {"q_nope": q, "q_rope": v, "k_nope": k, "k_rope": q, "value": v, "mask": None, "seqlen": lengths}
    ring |= {
        "head_num": 2,
        "kv_head_num": 2,
        "pre_out": k,
        "prev_lse": torch.randn(2, 4),
        "calc_type": "calc_type_default",
    }
    return {
        "_npu_flash_attention": flash | {"mask": torch.randn(3, 3)},
        "_npu_flash_attention_unpad": flash,
        "_npu_paged_attention": decode | {"value_cache": caches[1]},
        "_npu_paged_attention_get_workspace": decode | {"value_cache": caches[1]},
        "_npu_paged_attention_mla": decode | {"mla_vheadsize": 16},
        "_npu_paged_attention_splitfuse": paged | chunks,
        "atb.npu_ring_mla": ring,
    }


def _caches():
    (k, v), caches, slots = torch.randn(2, 3, 2, 16), torch.randn(2, 3, 4, 2, 16), torch.tensor([9, 0, 4])
    tensors = {"key": k, "value": v, "key_cache": caches[0], "value_cache": caches[1]}
    latents = {"kv": torch.randn(1, 1, 3, 24), "gamma": k[0, 0], "cos": v[:, 0, :8], "sin": v[:, 1, :8]}
    latents |= {"index": slots[None], "k_cache": torch.zeros(1, 1, 10, 8), "ckv_cache": torch.zeros(1, 1, 10, 16)}
    return {
        "_npu_reshape_and_cache": tensors | {"slot_indices": slots},
        "npu_scatter_pa_kv_cache": tensors | {"slot_mapping": slots, "cache_mode": "Norm"},
        "npu_gather_pa_kv_cache": tensors
        | {"block_tables": torch.tensor([[2], [0]]), "seq_lens": torch.tensor([2, 1])},
        "npu_kv_rmsnorm_rope_cache": latents,
        "npu_format_cast": {"self": k, "acl_format": 29},
    }


def _norms():
    (x1, x2), gamma = torch.randn(2, 3, 16), torch.randn(16)
    added = {"x1": x1, "x2": x2, "gamma": gamma}
    return {
        "npu_rms_norm": {"self": x1, "gamma": gamma},
        "npu_gemma_rms_norm": {"self": x1, "gamma": gamma},
        "npu_add_rms_norm": added,
        "npu_add_rms_norm_quant": added | {"scales1": gamma / 9, "zero_points1": None, "scales2": gamma / 30},
        "npu_add_rms_norm_dynamic_quant": added | {"smooth_scale1": gamma},
        "npu_dynamic_quant": {"input": x1, "dst_type": torch.quint4x2},
        "npu_rotary_mul": {"self": x1, "r1": x2, "r2": gamma},
        "npu_interleave_rope": {"x": x1, "cos": x2, "sin": gamma},
        "_C_ascend.npu_add_rms_norm_bias": added,
        "_C_ascend.npu_gemma_rms_norm": {"x": x1, "gamma": gamma},
    }


def _preprocess():
    arguments, keywords = mla_arguments(mla.make_call("per_tensor_asymm", "int8_nz"))
    call = arguments | keywords | {"cache_mode": "int8_nzcache", "quant_mode": "per_tensor_quant_asymm"}
    own = {"hiddenState": call["input"]} | dict(list(call.items())[3:]) | {"enable_inner_out": True}
    own |= {"kv_cache_out0": call["kv_cache"], "kv_cache_out1": call["kv_cache_rope"]}
    own |= {"q_out0": torch.zeros(9, 3, 64, dtype=torch.int8), "q_out1": torch.zeros(9, 3, 16).bfloat16()}
    return {
        "atb.npu_mla_preprocess": call,
        "_C_ascend.mla_preprocess": own | {"inner_out": torch.zeros(9, 64).bfloat16()},
    }


def _small():
    (q, k), (cos, sin), row = torch.randn(2, 3, 2, 16), torch.randn(2, 3, 1, 16), torch.randn(16)
    cached = {"query": q.flatten(1), "key": k.flatten(1), "head_size": 16, "cos_sin_cache": torch.randn(9, 16)}
    return {
        "npu_swiglu": {"self": q},
        "npu_geglu": {"self": q},
        "npu_gelu": {"self": q},
        "npu_fast_gelu": {"self": q},
        "npu_apply_rotary_pos_emb": {"query": q, "key": k, "cos": cos, "sin": sin, "layout": "TND"},
        "_npu_rotary_embedding": cached | {"positions": torch.tensor([8, 0, 3]), "is_neox_style": True},
        "npu_mrope": cached | {"positions": torch.arange(9).view(3, 3), "mrope_section": [4, 2, 2]},
        "npu_quantize": {"self": q, "scales": row / 9, "zero_points": row, "dtype": torch.quint8, "axis": 2},
        "npu_trans_quant_param": {"scale": row},
        "npu_convert_weight_to_int4pack": {"weight": torch.randint(-8, 8, (4, 16), dtype=torch.int32)},
        "npu_scatter_nd_update_": {"self": q, "indices": torch.tensor([[2], [-1], [0]]), "updates": k},
        "npu_top_k_top_p": {"logits": q[0], "p": torch.tensor([0.5, 0.9]), "k": torch.tensor([9, 3])},
        "get_npu_format": {"tensor": q},
    }


def _products():
    x, weight = torch.randint(-9, 9, (2, 16, 16), dtype=torch.int8)
    a, b, scale = torch.randn(2, 3, 16), torch.randn(2, 16, 4), torch.rand(16) / 9
    into = {"tensor_a": a.transpose(0, 1), "tensor_b": b, "tensor_c": torch.zeros(3, 2, 4)}
    return {
        "npu_quant_matmul": {"x1": x, "x2": weight, "scale": scale},
        "npu_weight_quant_batchmatmul": {"x": x.repeat(1, 8).float(), "weight": weight.repeat(8, 1)}
        | {"antiquant_scale": scale},
        "npu_transpose_batchmatmul": {"input": a, "weight": b},
        "_C_ascend.batch_matmul_transpose": into,
    }


def prolog_arguments(*rows):
    """For 2 heads with 8 + 16 channels, a query rank of 24, and latents of 32."""
    shapes = {"token_x": (*rows, 40), "weight_dq": (40, 24), "weight_uq_qr": (24, 48), "weight_uk": (2, 8, 32)}
    shapes |= {"weight_dkv_kr": (40, 48), "rmsnorm_gamma_cq": (24,), "rmsnorm_gamma_ckv": (32,)}
    shapes |= {"rope_sin": (*rows, 16), "rope_cos": (*rows, 16)}
    return {name: torch.randn(shape) / 2 for name, shape in shapes.items()}


def _prologs():
    call = prolog_arguments(3) | {"cache_index": torch.tensor([5, 0, 2])}
    call |= {"kv_cache": torch.zeros(2, 4, 1, 32), "kr_cache": torch.zeros(2, 4, 1, 16)}
    return {f"npu_mla_prolog{version}": call for version in ("", "_v2", "_v3")}


def _sparse():
    q, k, lengths = torch.randn(4, 2, 16), torch.randn(3, 4, 1, 16), torch.tensor([6, 3]).int()
    both = {"query": q, "key": k, "layout_query": "TND", "actual_seq_lengths_query": torch.tensor([3, 4]).int()}
    both["block_table"] = torch.tensor([[2, 0], [1, 1]]).int()
    indexer = both | {"weights": torch.randn(4, 2), "layout_key": "PA_BSND", "actual_seq_lengths_key": lengths}
    attention = both | {"value": -k, "layout_kv": "PA_BSND", "actual_seq_lengths_kv": lengths, "scale_value": 0.2}
    attention["sparse_indices"] = torch.tensor([2, 0, -1]).int().repeat(4, 1, 1)
    calls = {"npu_lightning_indexer": indexer | {"sparse_count": 3}, "npu_sparse_flash_attention": attention}
    return calls | {f"_C_ascend.{name}": call for name, call in calls.items()}


def outcome(operator, call):
    """The results and the tensor arguments after a call on copies. Of a result left unfilled, only its shape."""
    copies = {id(x): x.clone() for x in call.values() if torch.is_tensor(x) and x is not f.TRIANGLE}
    result = operator(**{name: copies.get(id(x), x) for name, x in call.items()})
    if "infer_output" in operator.__name__:
        result = [torch.zeros_like(x) for x in result]
    if isinstance(result, int):  # `assert_close` takes no enum
        result = int(result)
    return result, {name: copies[id(x)] for name, x in call.items() if id(x) in copies}
