"""Strides, the ends of tensors, and `out=`."""

import random

import pytest
import torch

import attnkit
from tests.support.accuracy import assert_identical, assert_stays_inside, attend, check_attention
from tests.support.cases import EXTRAS, Case, indices
from tests.support.memory import STRIDES, map_tensors, spread
from tests.support.process import threads
from tests.support.strategies import SHAPES, random_case

pytestmark = pytest.mark.usefixtures("backend")
sides = pytest.mark.parametrize("side", ["start", "end"])


@pytest.mark.parametrize("strides", STRIDES)
@pytest.mark.each_value
def test_every_tensor_may_have_any_strides(case, dtype, strides):
    call = case.call(dtype=dtype, layout_q="TND", layout_kv="PA_BBND", spare=1, extras=EXTRAS)
    check_attention(map_tensors(STRIDES[strides], call))


def test_q_k_and_v_may_be_split_from_one_projection(group, dtype):
    q, k, v = torch.randn(2, 9, 2 * group + 4, 40, dtype=dtype).split([2 * group, 2, 2], dim=2)
    call = {"q": q, "k": k, "v": v, "mask_mode": "causal"}
    assert_identical(attend(call), attend(map_tensors(torch.Tensor.contiguous, call)))


@pytest.mark.parametrize("axis", range(4))
def test_inputs_may_be_expanded(case, axis):
    call = case.call(padding=1.0)
    for name in "qkv":
        check_attention(call | {name: call[name].narrow(axis, 0, 1).expand_as(call[name])})


@sides
@pytest.mark.parametrize("head_size", [1, 7, 16, 17, 40, 72])
@pytest.mark.parametrize("layout", ["BNSD", "TND"])
def test_no_access_outside_the_tensors_at_odd_sizes(group, dtype, side, head_size, layout):
    case = Case((3, 3), (37, 37), kv_heads=3, group=group, head_size=head_size, layout_q=layout, extras=EXTRAS)
    assert_stays_inside(case.call(dtype=dtype, seed=head_size), side)
    assert_stays_inside(case.call(dtype=dtype, extras=()), side)


@sides
@pytest.mark.parametrize("shape", ["few rows", "many rows"])
def test_no_access_outside_the_tensors_of_random_calls(dtype, side, shape):
    for seed, strides in enumerate(STRIDES.values()):
        case = random_case(random.Random(f"{dtype} {side} {seed}"), SHAPES[shape], dtype).but(spare=0)
        assert_stays_inside(map_tensors(strides, case.call()), side)


@sides
def test_no_access_outside_the_tensors_when_threads_share_the_keys(long_case, side):
    with threads(3):
        assert_stays_inside(long_case.call(layout_kv="PA_BBND", page_size=1), side)


def test_pages_may_lie_past_element_2_to_the_31(group):
    call = Case((3,), (13,), group=group, layout_kv="PA_BBND", dtype=torch.bfloat16).call()
    far = {name: spread(call[name], length=2050, stride=2**20) for name in "kv"}
    for name, cache in far.items():
        cache[2049] = call[name][0]
    assert_identical(attend(call | far, block_table=indices([2049])), attend(call))


@pytest.mark.large
def test_packed_tokens_may_lie_past_element_2_to_the_31(group):
    call = Case((0, 3), (0, 3), group=group, layout_q="TND", dtype=torch.bfloat16).call()
    expected, _ = attend(call)
    far = {name: spread(call[name], length=2052, stride=2**20) for name in "qkv"}
    for name, tokens in far.items():
        tokens[2049:] = call[name]
    for side in ("q", "kv"):
        far |= {f"cu_seqlens_{side}": indices(0, 2049, 2052), f"seqused_{side}": indices(0, 3)}
    out, _ = attend(call | far, out=spread(expected, length=2052, stride=2**20))
    assert_identical(out[2049:], expected)


@pytest.mark.parametrize("part", [(..., slice(1, 41)), (..., slice(1, None, 2))], ids=["run", "every other"])
def test_out_is_wholly_written_and_nothing_else_is(case, dtype, part):
    call = case.call(dtype=dtype, value_size=40, extras=("key_ranges",))
    before, expected = map_tensors(torch.clone, call), attnkit.flash_attn(**call)
    buffer = torch.full((*expected.shape[:-1], 80), 777, dtype=dtype)
    wanted, out = buffer.clone(), buffer[part]
    wanted[part] = expected

    assert attnkit.flash_attn(**call, out=out) is out
    assert_identical(buffer, wanted)
    for name in ("q", "k", "v", "seqused_q", "seqused_kv", "key_ranges"):
        assert_identical(call[name], before[name])


@pytest.mark.parametrize("strides", STRIDES)
def test_out_may_have_any_strides_when_threads_share_the_keys(long_case, strides):
    call = long_case.call()
    with threads(2):
        expected = attend(call)
        assert_identical(attend(call, out=STRIDES[strides](torch.full_like(expected[0], 777))), expected)


def test_out_may_be_interleaved_with_q(case):
    call = case.call()
    q, out = torch.stack([call["q"], call["q"]], dim=-2).unbind(-2)
    assert_identical(attend(call, q=q, out=out), attend(call))


@pytest.mark.parametrize("head_size", [64, 256])
def test_spread_channels_do_not_change_the_blocks_of_a_decode(head_size):
    q = torch.randn(1, 1, 4, head_size)
    k, v = torch.randn(2, 1, 300, 1, 2 * head_size)[..., ::2]
    assert torch.equal(attnkit.flash_attn(q, k, v), attnkit.flash_attn(q, k.contiguous(), v.contiguous()))
