"""Defaults, and the spellings of enums and lengths."""

import numpy as np
import pytest
import torch

import attnkit
from attnkit.ops.unpad_flash_attention.options import number_of
from tests.support.accuracy import assert_identical
from tests.support.unpad import Batch, batch_of, check_unpad, starts

MASK_TYPES = "none norm alibi look_ahead swa_norm swa_compress alibi_compress alibi_compress_sqrt"
MASK_TYPES += " alibi_compress_left_align alibi_compress_128 causal_mask"
SPELLINGS = [
    ("type", "nd", 1, "unpad_flash_attention_nd"),
    ("type", "dynamic_batch", 4, "unpad_dynamic_batch_flash_attention"),
    ("type", "encoder", 10, "unpad_flash_attention_encoder_nd"),
    ("type", "alibi", 11, "unpad_alibi_flash_attention_nd"),
    ("type", "decoder", 12, "unpad_flash_attention_decoder_nd"),
    ("type", "dynamic_batch_decoder", 13, "unpad_dynamic_batch_flash_attention_decoder"),
    ("type", "relay", 14, "relay_attention_decoder_nd"),
    ("type", "fp32", 2001, "unpad_flash_attention_fp32_nd"),
    ("type", "mla", 2008, "multi_latent_attention_combine_cache"),
    ("type", "mla_high_precision", 2010, "multi_latent_attention_high_precision_combine_cache"),
    ("type", "prefix_cache", 2012, "unpad_flash_attention_encoder_prefix_cache_nd"),
    ("type", "razor_fusion", 2014, "unpad_flash_attention_razor_fusion"),
    *(("mask_type", name, number, f"mask_type_{name}") for number, name in enumerate(MASK_TYPES.split())),
    *(("scale_type", name, number, f"scale_{name}") for number, name in enumerate(("tor", "logn", "logn_fp32"))),
    ("quant_type", "undefined", 0, "type_quant_undefined"),
    ("quant_type", "dequant_fusion", 1, "type_dequant_fusion"),
    ("quant_type", "qkv_offline", 2, "type_quant_qkv_offline"),
    ("quant_type", "qkv_online", 3, "type_quant_qkv_online"),
    ("cache_type", "norm", 0, "cache_type_norm"),
    ("cache_type", "cycle", 1, "cache_type_cycle"),
    ("data_shape_type", "bsnd", 0, "type_bsnd"),
    ("data_shape_type", "bnsd", 1, "type_bnsd"),
]


@pytest.mark.parametrize(("argument", "ours", "number", "upstream"), SPELLINGS)
def test_an_enum_has_three_spellings(argument, ours, number, upstream):
    assert {number_of(argument, given) for given in (ours, number, np.int32(number), upstream)} == {number}


def test_a_call_takes_numbers_for_enums_and_flags():
    batch = batch_of("decoder", bnsd=True)
    call = batch.call() | batch.logn() | {"mask_type": "swa_norm", "window_size": 9, "cache_type": "cycle"}
    numbers = {"type": 12, "mask_type": 4, "scale_type": 2, "cache_type": 1, "data_shape_type": 1, "is_triu_mask": 1}
    assert_identical(attnkit.unpad_flash_attention(**call | numbers), check_unpad(call))


@pytest.mark.parametrize("convert", [tuple, np.array, torch.tensor, lambda x: torch.tensor(x, dtype=torch.int32)])
def test_lengths_come_in_any_sequence(convert):
    call = batch_of("relay").call() | {"batch_run_status": [1, 0, 1]}
    converted = {name: convert(x) for name, x in call.items() if isinstance(x, list) and "list" not in name}
    assert_identical(attnkit.unpad_flash_attention(**call | converted), check_unpad(call))


@pytest.mark.parametrize("batch", [Batch("encoder", (5, 9), (5, 9)), batch_of("decoder"), batch_of("relay")], ids=str)
def test_heads_and_query_lengths_have_defaults(batch):
    call = batch.call()
    short = {name: x for name, x in call.items() if name not in ("head_size", "kv_head", "q_seq_len")}
    assert_identical(attnkit.unpad_flash_attention(**short), check_unpad(call))


def test_the_layer_is_read_at_each_call():
    call = batch_of("decoder", storage="layers").call()
    expected, layer = check_unpad(call), torch.ones(1, dtype=torch.int32)
    assert_identical(attnkit.unpad_flash_attention(**call | {"layer_id": layer}), expected)
    assert attnkit.unpad_flash_attention(**call | {"layer_id": layer.zero_()}).isnan().all()


@pytest.mark.parametrize("kind", ["mla", "relay"])
@pytest.mark.parametrize("shape", [(0,), (0, 0)])
def test_a_tensor_without_elements_counts_as_none(kind, shape):
    call = batch_of(kind, storage="padded" if kind == "mla" else None).call()
    names = "k v layer_id mask alibi_coeff block_table logn qk_descale qk_offset pv_descale pv_offset p_scale"
    names += " batch_run_status kv_share_map kv_share_len"
    empty = dict.fromkeys(names.split(), torch.empty(shape))
    assert_identical(attnkit.unpad_flash_attention(**empty | call), check_unpad(call))


def test_arguments_that_the_options_do_not_use_are_ignored():
    call = batch_of("encoder").call()
    unused = {"layer_id": 7, "logn": torch.ones(1), "p_scale": torch.ones(1), "clamp_min": 5.0, "out_data_type": [0]}
    assert_identical(attnkit.unpad_flash_attention(**call | unused), check_unpad(call))


def test_the_encoder_is_flash_attn_bit_for_bit(backend, many_rows):
    batch = batch_of("encoder", many_rows, dtype=torch.bfloat16)
    call = batch.call()
    lengths = {"cu_seqlens_q": starts(batch.queries), "cu_seqlens_kv": starts(batch.keys)}
    expected = attnkit.flash_attn(call["q"], call["k"], call["v"], layout_q="TND", mask_mode="causal", **lengths)
    assert_identical(attnkit.unpad_flash_attention(**call, mask_type="causal_mask"), expected)
