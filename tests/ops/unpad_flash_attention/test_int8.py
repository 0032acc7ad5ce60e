"""The three int8 modes."""

import pytest
import torch

import attnkit
from tests.support import unpad_formula
from tests.support.accuracy import assert_identical
from tests.support.process import THREAD_COUNTS, threads
from tests.support.unpad import Batch, batch_of, check_unpad, razor_call

MODES = ["qkv_offline", "qkv_online"]
KINDS = ["encoder", "decoder", "relay", "mla", "prefix_cache"]


def check_within_rounding(call):
    """The bound is that of independent errors, of a step of 1/127 or `p_scale`, in probabilities whose largest is 1."""
    out = attnkit.unpad_flash_attention(**call)
    exact, rounded = (
        unpad_formula.unpad_flash_attention(block=2**20, **call | changes)
        for changes in ({"quant_type": "qkv_online"}, {"quant_type": "qkv_offline", "p_scale": _steps(call)})
    )
    assert out.dtype == torch.float16
    assert (out - exact).norm() <= 1.25 * (rounded.half() - exact).norm() < 0.05 * exact.norm()
    assert_identical(out[exact == 0], exact[exact == 0].half())


def _steps(call):
    return call.get("p_scale", torch.full_like(call["qk_descale"], 1 / 127))


@pytest.mark.parametrize("offsets", [(), ("qk",), ("pv",), ("qk", "pv")], ids=str)
@pytest.mark.parametrize("kind", ["encoder", "relay", "mla"])
def test_an_int8_cache_under_a_float_q(backend, kind, many_rows, offsets):
    batch = batch_of(kind, many_rows, dtype=torch.bfloat16 if offsets else torch.float32, cache_dtype=torch.int8)
    check_unpad(batch.call() | batch.dequant_fusion(offsets))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", KINDS)
def test_errors_are_those_of_seven_bit_probabilities(backend, kind, many_rows, mode):
    batch = batch_of(kind, many_rows, dtype=torch.int8, keys=(150, 9, 40), size=72, value_size=40)
    check_within_rounding(batch.call() | batch.int8(mode) | batch.mask("norm") | batch.logn())


@pytest.mark.parametrize("mode", MODES)
def test_int8_in_frames(backend, mode):
    call = razor_call(135, (1, 2), (3, 2), (128, 128), dtype=torch.int8)
    check_within_rounding(call | batch_of("encoder").int8(mode))


@pytest.mark.parametrize("p_scale", [0.4, 0.03, 0.002], ids=["coarse, with a tie", "fine", "saturating"])
@pytest.mark.parametrize("kind", ["encoder", "decoder", "mla"])
def test_offline_probabilities_are_rounded_to_their_step(backend, kind, many_rows, p_scale):
    """With at most 32 keys there is one block, whatever its size."""
    batch = batch_of(kind, many_rows, dtype=torch.int8, keys=(32, 9, 21))
    call = batch.call() | batch.int8("qkv_offline", p_scale) | {"mask_type": "causal_mask"}
    exact = unpad_formula.unpad_flash_attention(torch.float32, **call)
    torch.testing.assert_close(attnkit.unpad_flash_attention(**call), exact.half(), atol=1e-4, rtol=2**-10)


@pytest.mark.parametrize("extreme", [-128, 126])
@pytest.mark.parametrize("size", [1, 17, 1024])
def test_extreme_values_neither_saturate_nor_lose_a_unit(backend, many_rows, size, extreme):
    """Two keys whose products with q differ by 1, beside up to 16 million."""
    rows = 40 if many_rows else 1
    q, k = (torch.full((tokens, 1, size), extreme, dtype=torch.int8) for tokens in (rows, 2))
    q[..., 0], k[1, :, 0] = 1, extreme + 1
    v = torch.tensor([-128, 127], dtype=torch.int8).view(2, 1, 1)
    scales = dict.fromkeys(("qk_descale", "pv_descale"), torch.ones(1)) | {"p_scale": torch.tensor([1 / 127])}
    call = {"q_seq_len": [rows], "kv_seq_len": [2], "tor": 1.0, "quant_type": "qkv_offline", **scales}
    expected = (127 * 127 - 47 * 128) / 127 / (1 + torch.e**-1)
    assert_identical(attnkit.unpad_flash_attention(q, k, v, **call), torch.full((rows, 1, 1), expected).half())


@pytest.mark.parametrize("queries", [1, 40])
def test_offline_results_do_not_depend_on_the_threads(queries):
    batch = Batch("nd", (queries,), (3000,), kv_heads=4, group=1, size=128, value_size=128, dtype=torch.int8)
    call, results = batch.call() | batch.int8("qkv_offline"), []
    for count in THREAD_COUNTS:
        with threads(count):
            results.append(attnkit.unpad_flash_attention(**call))
    assert_identical(results, results[:1] * len(results))


def test_a_huge_finite_mask_is_only_added(backend):
    batch = Batch("encoder", (3,), (20,), dtype=torch.int8)
    call = batch.call() | batch.int8("qkv_offline") | {"mask": torch.full((3, 20), -1e30), "p_scale": torch.ones(4) / 8}
    out = attnkit.unpad_flash_attention(**call | {"v": torch.ones_like(call["v"])})
    torch.testing.assert_close(out, call["pv_descale"][:, None].expand(3, 4, 16).half())


def test_online_probabilities_have_a_step_for_each_block():
    """One key outweighs each of 4000 others 400 times, so a fixed step of 1/127 would drop them all."""
    k = torch.zeros(4001, 1, 1, dtype=torch.int8)
    k[0] = 6
    scales = dict.fromkeys(("qk_descale", "pv_descale"), torch.ones(1))
    q = torch.ones(40, 1, 1, dtype=torch.int8)
    out = attnkit.unpad_flash_attention(
        q, k, torch.ones_like(k), q_seq_len=[40], kv_seq_len=[4001], quant_type="qkv_online", **scales
    )
    assert out.min() > 0.95


@pytest.mark.parametrize("given", [27, "bfloat16", torch.bfloat16, 1, "float16"])
def test_the_result_has_out_data_type(given):
    batch = batch_of("encoder", dtype=torch.int8)
    out = attnkit.unpad_flash_attention(**batch.call(), **batch.int8("qkv_online"), out_data_type=given)
    assert out.dtype == (torch.float16 if given in (1, "float16") else torch.bfloat16)
