"""What a caller's type checker makes of the public functions."""

import inspect
import re
import subprocess
import sys
from typing import get_args, get_type_hints

import pytest

import attnkit
from attnkit import literals
from attnkit.ops.flash_attn import _Keywords
from attnkit.ops.lightning_indexer import _Keywords as _IndexerKeywords
from attnkit.ops.mla_preprocess import _MlaKeywords
from attnkit.ops.norm import _LayerNormKeywords, _RmsNormKeywords
from attnkit.ops.unpad_flash_attention.options import number_of
from tests.support.process import ROOT

CALLER = """
from enum import IntEnum

import torch
from torch import Tensor
from typing_extensions import assert_type

import attnkit
from attnkit.compat import cann
from attnkit.distributed import Sharding, decode_attention, head_parallel_attention, ring_attention
from attnkit.literals import MaskMode, NormQuant

Pair = tuple[Tensor, Tensor]
Several = tuple[Tensor, ...]


class Mode(IntEnum):
    THREE = 3


def good(x: Tensor, flag: bool, number: int, mode: MaskMode, quant: NormQuant | None, maybe: Tensor | None) -> None:
    assert_type(attnkit.flash_attn(x, x, x, mask_mode="causal", layout_q="BNSD", out_dtype=torch.float16), Tensor)
    assert_type(attnkit.flash_attn(x, x, x, mask_mode=Mode.THREE, k_quant_mode=Mode.THREE, v_quant_mode=3), Tensor)
    assert_type(attnkit.flash_attn(x, x, x, mask_mode=number, return_softmax_lse=True), Pair)
    assert_type(attnkit.flash_attn(x, x, x, mask_mode=mode, return_softmax_lse=flag), Tensor | Pair)
    assert_type(cann.flash_attn(x, x, x, mask_mode=3, layout_kv="PA_NZ", block_table=x), Pair)
    assert_type(attnkit.scaled_dot_product_attention(x, x, x, is_causal=True), Tensor)
    assert_type(attnkit.unpad_flash_attention(x, x, x, type=12, mask_type="MASK_TYPE_NORM"), Tensor)
    assert_type(attnkit.lightning_indexer(x, x, x, topk=number, mask_mode=mode, key_ranges=maybe), Tensor)
    assert_type(attnkit.lightning_indexer(x, x, x, topk=8, return_scores=True), Pair)
    assert_type(attnkit.flex_attention(x, x, x, lambda score, b, h, i, j: score + x[h]), Tensor)
    assert_type(attnkit.flex_attention(x, x, x, return_lse=True), Pair)
    assert_type(attnkit.merge_attention_states([x], [x], layout="TND"), Pair)
    assert_type(attnkit.plan(1, [5], num_heads=2, sparse_mode=3, kv_dtype="int4"), attnkit.Plan)

    assert_type(attnkit.rms_norm(x, x, residual=x, gemma=flag, quant="static"), Tensor)
    assert_type(attnkit.rms_norm(x, x, residual=x, return_sum=True), Pair)
    assert_type(attnkit.rms_norm(x, x, residual=x, sum_out=x), Pair)
    assert_type(attnkit.layer_norm(x, return_rstd=True), Pair)
    assert_type(attnkit.layer_norm(x, return_mean=True, return_rstd=True), Several)
    assert_type(attnkit.rms_norm(x, quant="dynamic_symmetric", return_sum=flag), Several)
    assert_type(attnkit.rms_norm(x, return_sum=flag), Tensor | Several)
    assert_type(attnkit.rms_norm(x, quant=quant), Tensor | Several)
    assert_type(attnkit.rms_norm(x, sum_out=maybe), Tensor | Pair)
    assert_type(attnkit.norm([x, x], norm_type="rms_norm", in_gamma=True), Several)

    assert_type(attnkit.rope(x, x, x, x, layout="BNSD", positions=maybe, interleaved=flag), Pair)
    assert_type(attnkit.rope(x, None, x, x, half_tables=True), tuple[Tensor, None])
    assert_type(attnkit.swiglu(x, x, activation="gelu_tanh"), Tensor)

    layer = x, x, x, x, x, x, x, x, x, x
    assert_type(attnkit.mla_preprocess(*layer, x, quant_mode="per_token_symm"), Pair)
    assert_type(attnkit.mla_preprocess(*layer, cache_mode="combined"), Tensor)
    assert_type(attnkit.mla_preprocess(*layer, x, return_q_latent=True), Several)
    assert_type(attnkit.mla_preprocess(*layer, x, cache_mode=number), Tensor | Several)

    assert_type(attnkit.linear(x, x, maybe, weight_scale=maybe), Tensor)
    assert_type(attnkit.quantise_weight(x, "int4", group_size=number), Pair)

    assert_type(attnkit.nn.RMSNorm(8)(x), Tensor)
    assert_type(attnkit.nn.LayerNorm(8)(x, x), Pair)
    q_nope, q_rope = attnkit.nn.MLAPreprocess(w_uk=x, cache_mode="nz")(x, x, x, x, x, x)
    assert_type(ring_attention(x, x, x, Sharding(8), mask_mode="causal"), Tensor)
    assert_type(head_parallel_attention(x, x, x, Sharding(8), attn_bias=x, return_softmax_lse=True), Pair)
    assert_type(decode_attention(x, x, x, x, seqused_kv=x, block_table=x, return_softmax_lse=flag), Tensor | Pair)
    assert_type(attnkit.compat.install("flash_attn", version="2.6.3"), bool)


def bad(x: Tensor) -> None:
    attnkit.flash_attn(x, x, x, mask_mode="casual")  # refused
    attnkit.flash_attn(x, x, x, mask_mod="causal")  # refused
    attnkit.flash_attn(x, x, x, layout_q="PA_NZ")  # refused
    attnkit.flash_attn(x, x, x, k_quant_mode=8)  # refused
    attnkit.flash_attn(x, x, x, return_softmax_lse=True).sum()  # refused
    cann.flash_attn(x, x, x, mask_mode="casual")  # refused
    cann.flash_attn(x, x, x, win_lft=3)  # refused
    attnkit.flash_attn_metadata(2, 2, 8, mask_mode="casual")  # refused
    attnkit.unpad_flash_attention(x, x, x, type="encode")  # refused
    attnkit.lightning_indexer(x, x, x)  # refused
    attnkit.merge_attention_states([x], [x], layout="BHSD")  # refused
    attnkit.write_kv_cache(x, x, x, x, x, layout_kv="BSND")  # refused
    attnkit.plan(1, 1, num_heads=1, q_dtype="float61")  # refused
    attnkit.rms_norm(x, quant="dynamic")  # refused
    attnkit.layer_norm(x, gemma=True)  # refused
    attnkit.norm([x], norm_type="rmsnorm")  # refused
    attnkit.mla_preprocess(x, x, x, x, x, x, x, x, x, x, cache_mode="joined")  # refused
    attnkit.rope(x, x, x, x, layout="PA_NZ")  # refused
    attnkit.swiglu(x, x, activation="relu")  # refused
    attnkit.backend("cuda")  # refused
    attnkit.nn.MLAPreprocess(cache_mode="joined")  # refused
    attnkit.quantise_weight(x, "int3")  # refused
    attnkit.linear(x, x, x, x)  # refused
    ring_attention(x, x, x, Sharding(8), mask_mode="casual")  # refused
    ring_attention(x, x, x, Sharding(8), attn_bias=x)  # refused
    attnkit.compat.install("flash-attn")  # refused
"""


def test_mypy_refuses_the_bad_calls_and_knows_the_results_of_the_good(tmp_path):
    caller = tmp_path / "caller.py"
    caller.write_text(CALLER)
    # From the root, it shares the cache of the project's own mypy: PyTorch's types take a minute to read afresh.
    command = [sys.executable, "-m", "mypy", str(caller)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=ROOT)
    errors = {int(number) for number in re.findall(r"caller\.py:(\d+): error", result.stdout)}
    refused = {number for number, line in enumerate(CALLER.splitlines(), 1) if line.endswith("# refused")}
    assert errors == refused, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("function", "keywords", "spelt_out"),
    [
        (attnkit.flash_attn, _Keywords, {"return_softmax_lse"}),
        (attnkit.lightning_indexer, _IndexerKeywords, {"topk", "return_scores"}),
        (attnkit.mla_preprocess, _MlaKeywords, {"cache_mode", "return_q_latent"}),
        (attnkit.rms_norm, _RmsNormKeywords, {"quant"}),
        (attnkit.layer_norm, _LayerNormKeywords, {"quant"}),
    ],
)
def test_the_overloads_have_the_keywords_of_the_function(function, keywords, spelt_out):
    parameters = inspect.signature(function).parameters.values()
    assert {*get_type_hints(keywords), *spelt_out} == {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}


@pytest.mark.parametrize(
    ("argument", "alias", "members"),
    [
        ("type", literals.UnpadType, 12),
        ("mask_type", literals.UnpadMaskType, 11),
        ("scale_type", literals.UnpadScaleType, 3),
        ("quant_type", literals.UnpadQuantType, 4),
        ("cache_type", literals.UnpadCacheType, 2),
        ("data_shape_type", literals.UnpadShapeType, 2),
    ],
)
def test_the_literal_names_of_an_enum_are_accepted_and_cover_it(argument, alias, members):
    names = [name for literal in get_args(alias) for name in get_args(literal)]
    assert len({number_of(argument, name) for name in names}) == members
