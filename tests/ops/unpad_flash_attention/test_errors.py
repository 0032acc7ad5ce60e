"""Each bad call is a ValueError that names the argument."""

import pytest
import torch

import attnkit
from tests.support.unpad import batch_of, razor_call

ENCODER = batch_of("encoder")
CALLS = {
    kind: batch_of(kind).call for kind in ("encoder", "nd", "alibi", "decoder", "relay", "mla", "prefix_cache")
} | {
    "flat": batch_of("encoder", flat=True).call,
    "bnsd": batch_of("nd", bnsd=True).call,
    "layers": batch_of("nd", storage="layers").call,
    "list": batch_of("nd", storage="list").call,
    "no keys": lambda: CALLS["list"]() | dict.fromkeys(("k_tensor_list", "v_tensor_list"), [ones(0)] * 3),
    "per head": batch_of("prefix_cache", keys=(70, 41, 3, 9, 21, 21)).call,
    "razor": lambda: razor_call(130, (1, 1), (3, 2), (128, 128)),
    "int8": lambda: ENCODER.call(dtype=torch.int8) | ENCODER.int8("qkv_offline"),
    "dequant": lambda: ENCODER.call(cache_dtype=torch.int8) | ENCODER.dequant_fusion(),
}
ones = torch.ones

# The call, what is changed in it (a function gets the old value), and what the message says.
ERRORS = [
    ("encoder", {"q": None}, "q is of type NoneType"),
    ("encoder", {"k": None}, "k is None"),
    ("encoder", {"v": None}, "v is None"),
    ("encoder", {"kv_seq_len": None}, "kv_seq_len is None"),
    ("encoder", {"type": "decode"}, "type is 'decode', but must be 'nd' \\(1\\)"),
    ("encoder", {"type": 10.0}, "type is 10.0"),
    ("encoder", {"mask_type": 11}, "mask_type is 11"),
    ("encoder", {"scale_type": ["tor"]}, "scale_type is"),
    ("encoder", {"quant_type": 4}, "quant_type is 4"),
    ("encoder", {"cache_type": "ring"}, "cache_type is"),
    ("encoder", {"data_shape_type": "tnd"}, "data_shape_type is"),
    ("encoder", {"tor": float("nan")}, "tor is nan"),
    ("encoder", {"is_clamp": 2}, "is_clamp is 2"),
    ("encoder", {"is_clamp": True, "clamp_min": 1.0}, "clamp_min is 1.0, but must not be above clamp_max"),
    ("encoder", {"head_size": 3}, "q has shape .*head_size"),
    ("encoder", {"kv_head": 4}, "k has shape .*kv_head"),
    ("encoder", {"head_dim_v": 24}, "v has shape .*head_dim_v"),
    (
        "encoder",
        {"q": lambda q: q[:, :3], "head_size": 0, "kv_head": 0},
        "k has 2 heads \\(kv_head\\), which must divide the 3",
    ),
    ("encoder", {"q": lambda q: q.double()}, "q has dtype float64"),
    ("encoder", {"q": lambda q: q[None]}, "q has shape"),
    ("encoder", {"k": lambda k: k.half()}, "k has dtype float16"),
    ("encoder", {"k": lambda k: k[..., 1:]}, "k has shape"),
    ("encoder", {"v": lambda v: v[1:]}, "v has shape"),
    ("encoder", {"v": lambda v: v.to("meta")}, "v is on meta"),
    ("encoder", {"q_seq_len": [37, 0, 20]}, "q_seq_len.* adds up to 57 tokens, but q has 58"),
    ("encoder", {"q_seq_len": [38, -1, 21]}, "q_seq_len\\[1\\] is -1"),
    ("encoder", {"q_seq_len": [37, 0.0, 21]}, "q_seq_len\\[1\\] is 0.0"),
    ("encoder", {"q_seq_len": 58}, "q_seq_len is 58"),
    ("encoder", {"kv_seq_len": [70, 9, 22]}, "kv_seq_len.* adds up to 101 tokens, but k has 100"),
    ("encoder", {"kv_seq_len": [70, 30]}, "kv_seq_len has 2 entries"),
    ("encoder", {"kv_seq_len": [70, 9, 2**70]}, "kv_seq_len\\[2\\]"),
    ("encoder", {"kv_seq_len": [9] * 6, "compress_head": True}, "kv_seq_len has 6 entries.*compress_head"),
    ("encoder", {"batch_run_status": [1, 1]}, "batch_run_status has 2 entries"),
    ("encoder", {"block_table": ones(3, 1).int()}, "block_table is a tensor"),
    ("encoder", {"k_tensor_list": [ones(1, 48)]}, "k_tensor_list"),
    ("encoder", {"kv_share_map": [-1] * 3}, "kv_share_map is given"),
    ("encoder", {"mask_type": "norm"}, "mask is None"),
    ("encoder", {"mask_type": "look_ahead"}, "mask is None"),
    ("encoder", {"mask_type": "alibi_compress_128"}, "mask is None"),
    ("encoder", {"mask_type": "alibi_compress"}, "alibi_coeff is None"),
    ("encoder", {"mask_type": "alibi_compress", "alibi_coeff": ones(2)}, "alibi_coeff has shape"),
    ("encoder", {"mask_type": "none", "mask": ones(70, 70)}, "mask is given"),
    ("encoder", {"mask_type": "causal_mask", "mask": ones(70, 70)}, "mask is given"),
    ("encoder", {"is_triu_mask": True}, "is_triu_mask is True"),
    ("encoder", {"mask": ones(36, 70)}, "mask has 36 rows"),
    ("encoder", {"mask": ones(1, 70)}, "mask has 1 rows"),
    ("encoder", {"mask": ones(37, 69)}, "mask has 37 rows of 69 keys"),
    ("encoder", {"mask": ones(2, 70, 70)}, "mask has shape"),
    ("encoder", {"mask": ones(70, 70).int()}, "mask has dtype int32"),
    ("encoder", {"mask_type": "alibi", "mask": ones(70, 70)}, "mask has shape"),
    ("encoder", {"mask_type": "alibi", "mask": ones(4, 70, 70).bool()}, "mask has dtype bool"),
    ("encoder", {"mask_type": "look_ahead", "mask": ones(57, 70)}, "mask has 57 rows"),
    ("encoder", {"mask_type": "alibi_compress_128", "mask": ones(4, 69, 128)}, "mask has 69 rows"),
    ("encoder", {"mask_type": "alibi_compress_128", "mask": ones(4, 70, 70)}, "mask has shape"),
    ("encoder", {"mask_type": "swa_norm"}, "window_size is 0"),
    ("encoder", {"window_size": 8}, "window_size is 8"),
    ("encoder", {"is_alibi_mask_sqrt": True, "alibi_left_align": True}, "is_alibi_mask_sqrt and alibi_left_align"),
    ("encoder", {"scale_type": "logn"}, "logn is None"),
    ("encoder", {"scale_type": "logn_fp32", "logn": ones(37).half()}, "logn has dtype"),
    ("encoder", {"scale_type": "logn_fp32", "logn": ones(36)}, "logn has 36 factors"),
    ("encoder", {"quant_type": "qkv_online"}, "q has dtype float32.*quant_type"),
    ("encoder", {"quant_type": "dequant_fusion"}, "k has dtype float32.*quant_type"),
    ("flat", {"head_size": 0}, "head_size is 0"),
    ("flat", {"head_size": 5}, "q has shape .*head_size"),
    ("flat", {"k": lambda k: k[:, 1:], "kv_head": 0}, "k has shape"),
    ("nd", {"kv_seq_len": [70, 9, 73]}, "kv_seq_len\\[2\\] needs 73 keys, but k has room for 72"),
    ("nd", {"kv_seq_len": [9] * 6}, "kv_seq_len has 6 entries"),
    ("nd", {"k": lambda k: k[:2], "v": lambda v: v[:2]}, "k has shape .*3 sequences"),
    ("nd", {"k": lambda k: k[0]}, "k has shape"),
    ("nd", {"k_tensor_list": [ones(1, 48)]}, "k is a tensor"),
    ("alibi", {}, "mask is None"),
    ("bnsd", {"q_seq_len": [40, 0, 1]}, "q_seq_len\\[0\\] is 40, but q has room for 39"),
    ("layers", {"layer_id": 3}, "layer_id is 3"),
    ("layers", {"layer_id": torch.tensor([-1])}, "layer_id is -1"),
    ("layers", {"layer_id": torch.tensor([0, 1])}, "layer_id is"),
    ("layers", {"v": lambda v: v[:2]}, "v has shape"),
    ("list", {"k_tensor_list": ones(3, 70, 48)}, "k_tensor_list is of type Tensor"),
    ("list", {"k_tensor_list": lambda x: [*x[:2], None]}, "k_tensor_list\\[2\\] is of type NoneType"),
    ("list", {"v_tensor_list": None}, "v_tensor_list has 0 tensors"),
    ("list", {"k_tensor_list": lambda x: x[:2], "v_tensor_list": lambda x: x[:2]}, "k_tensor_list has 2 tensors"),
    ("list", {"v_tensor_list": lambda x: [*x[:2], x[2][..., 1:]]}, "v_tensor_list\\[2\\] has shape"),
    ("list", {"k_tensor_list": lambda x: [*x[:2], x[2].half()]}, "k_tensor_list\\[2\\] has dtype"),
    ("list", {"kv_seq_len": [70, 11, 21]}, "kv_seq_len\\[1\\] needs 11 keys, but k_tensor_list\\[1\\] has room for 10"),
    ("list", {"k_share_tensor_list": [ones(1, 48)]}, "k_share_tensor_list"),
    ("list", {"v_share_tensor_list": [ones(1, 32)]}, "v_share_tensor_list"),
    ("no keys", {"kv_seq_len": [0] * 3, "kv_head": 3}, "kv_head is 3, which must divide"),
    ("no keys", {"kv_seq_len": [0] * 3, "head_dim_v": 1025}, "head_dim_v is 1025"),
    ("per head", {"kv_seq_len": [70, 41, 3, 9, 21, 25]}, "block_table\\[2, 1\\] is -1"),
    ("encoder", {"kv_seq_len": ones(3, device="meta").int()}, "kv_seq_len is a"),
    ("encoder", {"kv_seq_len": [70, 9, 2**70], "q": lambda q: q.requires_grad_()}, "kv_seq_len\\[2\\] is 1180"),
    ("decoder", {"q_seq_len": [2, 0, 1]}, "q_seq_len\\[0\\] is 2, but must be 1"),
    ("decoder", {"scale_type": "logn_fp32", "logn": ones(2)}, "logn has shape"),
    ("decoder", {"kv_seq_len": [99] * 3, "cache_type": 1, "mask_type": 4, "window_size": 80}, "kv_seq_len\\[0\\]"),
    ("relay", {"q_seq_len": [1, 0, 2]}, "q_seq_len\\[1\\] is 0"),
    ("relay", {"kv_seq_len": [70, 9, 34]}, "kv_seq_len\\[2\\] is 34, but must count the 35 shared keys"),
    ("relay", {"kv_seq_len": [71, 9, 35]}, "kv_seq_len\\[0\\] needs 71 keys"),
    ("relay", {"kv_share_map": [3, -1, 0]}, "kv_share_map\\[0\\] is 3"),
    ("relay", {"kv_share_map": [2, -2, 0]}, "kv_share_map\\[1\\] is -2"),
    ("relay", {"kv_share_map": None}, "kv_share_map has 0 entries"),
    ("relay", {"kv_share_len": [19, 0]}, "kv_share_len has 2 entries"),
    ("relay", {"kv_share_len": [22, 0, 35]}, "kv_share_len\\[0\\] is 22"),
    ("relay", {"v_share_tensor_list": None}, "v_share_tensor_list has 0 tensors"),
    ("relay", {"k_share_tensor_list": None, "v_share_tensor_list": None}, "k_share_tensor_list"),
    ("mla", {"head_dim_v": 25}, "head_dim_v is 25"),
    ("mla", {"v": ones(100, 2, 16)}, "v is a tensor"),
    ("prefix_cache", {"block_table": None}, "block_table is None"),
    ("prefix_cache", {"block_table": lambda table: table[:2]}, "block_table has shape"),
    ("prefix_cache", {"block_table": lambda table: table[:, :2]}, "block_table has room for 48"),
    ("prefix_cache", {"block_table": lambda table: table + 1}, "block_table\\[0, 0\\] is 9"),
    ("prefix_cache", {"kv_seq_len": [70, 9, 25]}, "block_table\\[2, 1\\] is -1"),
    ("prefix_cache", {"kv_seq_len": [70, 9, 20]}, "q_seq_len\\[2\\] is 21, but must not pass kv_seq_len\\[2\\]"),
    ("prefix_cache", {"mask": ones(69, 70)}, "mask has 69 rows"),
    ("prefix_cache", {"data_shape_type": "bnsd"}, "data_shape_type is 'bnsd'"),
    ("razor", {"pre_tokens": 100}, "pre_tokens is 100, but must be a multiple of 128"),
    ("razor", {"next_tokens": -128}, "next_tokens is -128"),
    ("razor", {"razor_len": -1}, "razor_len is -1"),
    ("razor", {"text_q_len": 4}, "q has shape .*text_q_len"),
    ("razor", {"tile_kv": 2}, "kv_seq_len.* adds up to 262"),
    ("razor", {"kv_seq_len": [131]}, "kv_seq_len\\[0\\] is 131, but must be 132"),
    ("razor", {"mask_type": "causal_mask"}, "mask_type is 'causal_mask'"),
    ("razor", {"mask": ones(133, 132)}, "mask_type is 'norm'"),
    ("int8", {"quant_type": "undefined"}, "q has dtype int8.*quant_type"),
    ("int8", {"qk_descale": None}, "qk_descale is None"),
    ("int8", {"p_scale": None}, "p_scale is None"),
    ("int8", {"pv_descale": ones(2)}, "pv_descale has shape"),
    ("int8", {"qk_offset": ones(4).int()}, "qk_offset is a tensor"),
    ("int8", {"out_data_type": "float32"}, "out_data_type is 'float32'"),
    ("dequant", {"quant_type": "undefined"}, "k has dtype int8.*quant_type"),
    ("dequant", {"pv_descale": None}, "pv_descale is None"),
    ("dequant", {"qk_descale": ones(4)}, "qk_descale has shape"),
    ("dequant", {"pv_offset": ones(32)}, "pv_offset has dtype"),
]


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize(("base", "changes", "message"), ERRORS, ids=[f"{base}: {text}" for base, _, text in ERRORS])
def test_a_bad_call_names_the_argument(name, base, changes, message):
    call = CALLS[base]()
    call |= {argument: new(call[argument]) if callable(new) else new for argument, new in changes.items()}
    with attnkit.backend(name), pytest.raises(ValueError, match=message):
        attnkit.unpad_flash_attention(**call)


def test_a_cached_call_does_not_excuse_an_option_that_only_compares_equal():
    call = ENCODER.call() | {"type": 10}
    attnkit.unpad_flash_attention(**call)
    with pytest.raises(ValueError, match=r"type is 10\.0"):
        attnkit.unpad_flash_attention(**call | {"type": 10.0})


@pytest.mark.parametrize("name", ["layer_id", "q_seq_len", "kv_seq_len", "batch_run_status"])
def test_integers_on_meta_do_not_leave_a_real_result_unwritten(name):
    call = ENCODER.call() | {name: ones(3, device="meta").int()}
    with torch.device("cpu"), pytest.raises(ValueError, match=f"{name} is on meta, but q is on cpu"):
        attnkit.unpad_flash_attention(**call)
