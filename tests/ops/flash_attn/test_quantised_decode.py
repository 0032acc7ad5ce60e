"""Decode over quantised caches in bfloat16, where the CPU multiplies q and P as int16."""

import math

import pytest
import torch

import attnkit
from attnkit.backends.cpu import isa
from tests.support import unpad, unpad_formula
from tests.support.accuracy import assert_accurate, assert_identical, assert_stays_inside, attend, check_attention
from tests.support.cases import Case
from tests.support.quantisation import Scheme

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.large]
_INT8 = Scheme("int8", 5, 5)
_SAMPLE = {("int8", "reference"), ("int8", isa.native_names()[0]), ("fp4", isa.native_names()[0])}


@pytest.fixture(params=[_INT8, Scheme("int4", 3, 3, offsets=True), Scheme("fp4", 6, 6)], ids=str)
def case(request, backend):
    if (request.param.stored, backend) not in _SAMPLE and not request.config.getoption("exhaustive"):
        pytest.skip("its kernels take long to compile")
    return Case((1, 1), (200, 77), head_size=64, dtype=torch.bfloat16, layout_kv="PA_BBND", scheme=request.param)


def test_any_rows_and_channels(case):
    step = case.scheme.channel_multiple(case.layout_kv)
    for group, size in enumerate((1024, 33, 96, 72, 256, 160, 128), 1):
        size += -size % step
        call = case.call(group=group, head_size=size, value_size=max(size - 32, 32), page_size=(16, 37, 128)[group % 3])
        check_attention(call)
        assert_stays_inside(call, "end")


def test_rows_may_see_different_keys(case):
    call = case.call(q_lengths=(3, 2), extras=("sinks",)) | {"mask_mode": "band", "win_left": 70, "win_right": 0}
    out, _ = check_attention(call)
    assert_identical(attnkit.flash_attn(**call), out)


def test_small_channels_of_q_count_beside_a_large_one(case):
    """The large one meets only zeros, so the scores come from the low term alone."""
    call = case.call(scheme=case.scheme._replace(offsets=False))
    call["k"][..., 0], call["q"][..., 0] = 0, 2.0**13
    check_attention(call)


def test_many_small_probabilities_count_beside_a_large_one(case):
    call = case.call(kv_lengths=(3000, 64))
    check_attention(call, q=call["q"] * 4)


@pytest.mark.parametrize("step", [2, 50])
def test_values_of_zero_may_have_any_scale(case, step):
    """Many quantisers give them a scale of 1, which may be far above that of their neighbours."""
    scheme = case.scheme if case.scheme.stored == "fp4" else case.scheme._replace(k_mode=3, v_mode=3)
    call = case.call(layout_kv="BSND", scheme=scheme)
    call["v"][:, ::step] = 0
    if scheme.offsets:
        call["v_offset"][..., ::step] = 0
    if scheme.stored == "fp4":
        call["v_scale"][..., ::step, :] = 140
    else:
        call["v_scale"][..., ::step] = 1000
    check_attention(call)


@pytest.mark.parametrize("case", [_INT8], indirect=True, ids=str)
def test_small_probabilities_count_beside_many_sinks(case):
    """Each sink is too light to be kept out of the rounding."""
    call = case.call(layout_kv="BSND", scheme=Scheme("int8", 3, 3))
    call["q"][..., 0], call["k"][..., 0], call["k"][:, :12], call["v"][:, :12] = 8, 0, 0, 0
    call["k"][:, :12, :, 0], call["k_scale"][..., :12] = 100, 0.11
    check_attention(call)


@pytest.mark.usefixtures("case")
@pytest.mark.parametrize("case", [_INT8], indirect=True, ids=str)
def test_a_float32_result_has_no_rounded_probabilities():
    batch = unpad.Batch("encoder", [2], [100], size=32, value_size=32, dtype=torch.float32, cache_dtype=torch.int8)
    call = batch.call() | batch.dequant_fusion()
    exact, plain = (unpad_formula.unpad_flash_attention(**call, precision=x) for x in (torch.float64, torch.float32))
    assert_accurate(attnkit.unpad_flash_attention(**call), exact, plain)


@pytest.mark.parametrize("case", [_INT8], indirect=True, ids=str)
@pytest.mark.parametrize("name", ["q", "v_scale"])
def test_nan_survives_the_integers(case, name):
    call = case.call(layout_kv="BSND", scheme=Scheme("int8", 3, 3))
    expected, _ = attend(call)
    if name == "q":
        call["q"][0, 0, 1, 5] = expected[0, 0, 1] = math.nan
    else:
        call["v_scale"][0, 1, 70] = expected[0, 0, case.group :] = math.nan
    assert_identical(attend(call)[0], expected)


@pytest.mark.usefixtures("case")
@pytest.mark.parametrize("case", [_INT8], indirect=True, ids=str)
def test_every_fp8_key_is_exact():
    """Each sequence has one key, and each head picks one of its channels to be `lse`: an even one, and an odd one."""
    k = torch.arange(256, dtype=torch.uint8).view(256, 1, 1, 1).repeat(1, 1, 1, 32).view(torch.float8_e4m3fn)
    q, one = torch.eye(2, 32, dtype=torch.bfloat16).repeat(256, 1, 1, 1), torch.ones(256, 1, 1)
    call = {"q": q, "k": k, "v": k, "k_scale": one, "v_scale": one, "k_quant_mode": 3, "v_quant_mode": 3}
    _, lse = attend(call, softmax_scale=1.0)
    assert_identical(lse[..., 0], k[:, 0, 0, :2].float())
