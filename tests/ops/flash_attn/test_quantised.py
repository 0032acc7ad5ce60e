"""Quantised keys, values and queries."""

import math

import pytest
import torch

from tests.support import formula, quantisation
from tests.support.accuracy import assert_identical, assert_lse_accurate, assert_stays_inside, attend, check_attention
from tests.support.cases import EXTRAS, LAYOUTS, Case
from tests.support.memory import STRIDES, map_tensors
from tests.support.process import threads
from tests.support.quantisation import SCHEMES, Scheme

pytestmark = pytest.mark.usefixtures("backend")

PAGED_HALVES = {"dtype": torch.float16, "layout_kv": "PA_BBND"}  # every scheme is defined for these
BOTH_KERNELS = Case(q_lengths=(1, 19, 0, 2, 1), kv_lengths=(150, 133, 5, 21, 0), spare=1, value_size=64)


def check_closely(call):
    """Products are float32, so `out` is off by little more than its own rounding, and `lse` by far less.

    The error rule alone would let bfloat16 hide a scale that is wrong by a percent.
    """
    (out, lse), (exact_out, exact_lse) = attend(call), formula.flash_attn(**call)
    assert out.dtype == formula.result_dtype(**call)
    torch.testing.assert_close(out.double(), exact_out, rtol=torch.finfo(out.dtype).eps / 2, atol=1e-4)
    assert_lse_accurate(lse, exact_lse, call)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_scheme_in_every_layout(scheme):
    for seed, (layout_q, layout_kv) in enumerate(LAYOUTS):
        if scheme.allows(layout_q, layout_kv):
            dtype = (torch.float16, torch.bfloat16)[seed % 3 % 2]
            check_closely(
                BOTH_KERNELS.call(scheme=scheme, layout_q=layout_q, layout_kv=layout_kv, dtype=dtype, seed=seed)
            )


@pytest.mark.parametrize("layout_q", ["BSND", "BNSD"])
def test_each_block_of_queries_and_of_keys_has_its_scale(layout_q):
    case = Case((257, 1, 129), (513, 700, 256), scheme=Scheme("fp8", 7, 7, q_mode=7), dtype=torch.float16)
    check_closely(case.call(layout_q=layout_q) | {"mask_mode": "band", "win_left": 300})


@pytest.mark.each_value
def test_masks_and_score_options_apply_to_the_dequantised_scores(case, scheme):
    options = {"mask_mode": "band", "win_left": 90, "win_right": 1, "softcap": 2.0, "softmax_scale": -0.3}
    check_closely(case.call(scheme=scheme, extras=EXTRAS, options=options, **PAGED_HALVES))


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_threads_may_share_the_keys(long_case, scheme, batch_invariant):
    call = long_case.call(scheme=scheme, extras=("sinks",), **PAGED_HALVES)
    with threads(3):
        check_closely(call | {"batch_invariant": batch_invariant})


def test_unused_storage_and_scales_never_affect_the_result(case, scheme):
    case = case.but(scheme=scheme, spare=2, rope_size=8, **PAGED_HALVES)
    assert_identical(attend(case.call(padding=math.nan)), check_attention(case.call(padding=0.0)))


@pytest.mark.parametrize("strides", STRIDES)
def test_quantised_values_and_scales_may_have_any_strides(scheme, strides):
    check_closely(map_tensors(STRIDES[strides], BOTH_KERNELS.call(scheme=scheme, **PAGED_HALVES)))


def test_scales_may_be_expanded(scheme):
    call = BOTH_KERNELS.call(scheme=scheme, **PAGED_HALVES)
    for name in {"q_scale", "k_scale", "v_scale", "k_offset", "v_offset"} & call.keys():
        call[name] = call[name].flatten().nan_to_num(1e9).min().expand_as(call[name])
    check_closely(call)


def test_scales_may_change_in_place(scheme):
    call = BOTH_KERNELS.call(scheme=scheme, **PAGED_HALVES)
    attend(call)
    for name in ("k_scale", "v_scale"):
        call[name].copy_(call[name] - 1 if scheme.stored == "fp4" else call[name] / 2)
    check_closely(call)


@pytest.mark.parametrize("side", ["start", "end"])
def test_no_access_outside_the_tensors_at_odd_sizes(scheme, group, side):
    layout_kv = "BNSD" if scheme.allows("BNSD", "BNSD") else "PA_BNBD"
    case = Case((3, 3), (37, 37), 3, group, dtype=torch.float16, layout_q="BNSD", layout_kv=layout_kv, page_size=37)
    step = scheme.channel_multiple(layout_kv)
    for size in sorted({size + -size % step for size in (1, 7, 17, 40, 72)}):
        call = case.call(scheme=scheme, head_size=size, rope_size=size % 13)
        check_closely(call)
        assert_stays_inside(call, side)


@pytest.mark.parametrize("heads", [4, 32])
def test_v_may_be_a_view_of_a_quantised_k(scheme, heads):
    """With scales of its own, although the quantised values are read once."""
    latent = 128 if scheme.q_mode == 7 else 512
    case = Case((1, 2), (300, 45), 1, heads, value_size=latent, scheme=scheme, **PAGED_HALVES)
    joined = case.call(head_size=latent + 64) if latent == 512 else case.call(head_size=latent)
    for call in (joined, case.call(head_size=latent, rope_size=64)):
        check_closely(call | {"v": call["k"][..., : call["v"].shape[-1]]})


def test_nan_in_a_scale_of_k_reaches_only_the_rows_that_see_its_key(group):
    call = Case((3,), (40,), group=group, dtype=torch.float16, scheme=Scheme("int8", 3, 3)).call() | {"mask_mode": 3}
    expected, _ = attend(call)
    call["k_scale"][0, 1, 39] = expected[0, 2, group:] = math.nan
    assert_identical(attend(call)[0], expected)


def test_the_result_of_quantised_queries_is_bfloat16_by_default():
    call = BOTH_KERNELS.call(scheme=Scheme("int8", 0, 0, per_tensor=True, q_mode=0), dtype=torch.bfloat16)
    assert_identical(attend(call, out_dtype=None), attend(call))
    check_closely(call | {name: call[name].float() for name in ("k_scale", "v_scale")} | {"out_dtype": "float16"})


def test_there_may_be_no_keys_or_no_queries(scheme):
    for q_lengths, kv_lengths in [((2, 1), (0, 0)), ((0, 0), (5, 3))]:
        check_closely(Case(q_lengths, kv_lengths, scheme=scheme, **PAGED_HALVES).call())


@pytest.mark.parametrize("stored", quantisation.DTYPES)
@pytest.mark.large
def test_every_value_is_dequantised_exactly(stored, group):
    """Each sequence has one key. Its value is the result, and q picks one of its channels to be `lse`."""
    count = 16 if stored in ("int4", "fp4") else 256
    every = (torch.arange(count)[:, None] + torch.arange(32)) % count  # each value in each lane
    dtype = quantisation.DTYPES[stored]
    v = (quantisation.packed(every, dtype) if count == 16 else every.to(torch.uint8).view(dtype))[:, None, None]
    expected = (
        {"int4": quantisation.INT4, "fp4": quantisation.FLOAT4}[stored][every] if count == 16 else v[:, 0, 0].float()
    )
    k = v if count == 16 else every[:, :1].repeat(1, 32).to(torch.uint8).view(dtype)[:, None, None]
    q = torch.zeros(count, 1, group, 32, dtype=torch.float16).index_fill(3, torch.tensor(0), 1)
    one, mode = (torch.full((1, count, 1, 1, 1), 127, dtype=torch.uint8), 6) if stored == "fp4" else (torch.ones(1), 0)
    call = {"q": q, "k": k, "v": v, "k_scale": one, "v_scale": one, "k_quant_mode": mode, "v_quant_mode": mode}

    out, _ = attend(call, k=torch.zeros_like(k))
    assert_identical(out[:, 0, -1].float(), expected)
    _, lse = attend(call, softmax_scale=1.0)
    assert_identical(lse[:, -1, 0], expected[:, 0])


@pytest.mark.large
def test_every_normal_exponent_of_a_group_is_exact(group):
    exponents = torch.arange(1, 255, dtype=torch.uint8).view(1, -1, 1, 1, 1)
    ones = quantisation.packed(torch.full((254, 1, 1, 32), 2), torch.uint8)
    call = {"q": torch.zeros(254, 1, group, 32, dtype=torch.bfloat16), "k": ones, "v": ones}
    out, _ = attend(call, k_scale=torch.full_like(exponents, 127), v_scale=exponents, k_quant_mode=6, v_quant_mode=6)
    assert_identical(out[:, 0, -1, -1].double(), 2 ** torch.arange(-126, 128).double())
