"""Quantised values are the nearest, computed scales the tightest, and `flash_attn` reads both back."""

import math

import pytest
import torch

import attnkit
from attnkit import write_kv_cache
from tests.support.accuracy import assert_identical
from tests.support.cache_writes import (
    FP4,
    FP4_VALUES,
    FP8,
    INT4,
    INT8,
    PAGE_SIZE,
    assert_same_bits,
    by_slot,
    codes_of,
    copied,
    make_call,
    scale_of_token,
)

_FP8_VALUES = torch.arange(127, dtype=torch.uint8).view(FP8).double()
GRIDS = {
    INT8: torch.arange(-128, 128).double(),
    INT4: torch.arange(-8, 8).double(),
    FP8: torch.cat([-_FP8_VALUES, _FP8_VALUES]).unique(),
    FP4: torch.cat([-FP4_VALUES, FP4_VALUES]).unique(),
}
RECIPES = [
    *((stored, mode, False) for stored in (INT8, INT4, FP8) for mode in range(6)),
    *((stored, mode, True) for stored in (INT8, INT4) for mode in range(6)),
    *((FP4, 6, False), (FP8, 7, False)),
]
COMPUTED = [recipe for recipe in RECIPES if recipe[1] not in (0, 2, 7)]
EPSILON = torch.finfo(torch.float32).eps


def scale_and_offset(call, side, token):
    scale = scale_of_token(call, f"{side}_scale", token)
    if scale.dtype == torch.uint8:
        return torch.exp2(scale.double() - 127).repeat_interleave(32, -1), 0
    return scale.double(), scale_of_token(call, f"{side}_offset", token).double() if f"{side}_offset" in call else 0


def read_back(call, side, token):
    scale, offset = scale_and_offset(call, side, token)
    return (codes_of(by_slot(call[f"{side}_cache"], call["layout_kv"])[call["slots"][token]]) + offset) * scale


@pytest.mark.parametrize(("stored", "mode", "offsets"), RECIPES, ids=str)
@pytest.mark.each_value
def test_quantised_values_are_the_nearest(backend, stored, mode, offsets):
    layout = "PA_NZ" if stored == FP8 else ("PA_BBND", "PA_BNBD")[mode % 2]
    call = make_call(stored, mode, layout=layout, offsets=offsets, size={INT8: 45, INT4: 40}.get(stored, 64))
    write_kv_cache(**call)
    for side in "kv":
        for token in (0, 2, 3):
            scale, offset = scale_and_offset(call, side, token)
            ratio = call[side][token].double() / scale
            error = (codes_of(by_slot(call[f"{side}_cache"], layout)[call["slots"][token]]) - (ratio - offset)).abs()
            least = ((ratio - offset)[..., None] - GRIDS[stored]).abs().amin(-1)
            assert (error <= least + 2 * EPSILON * (ratio.abs() + abs(offset))).all()  # two roundings in float32


@pytest.mark.parametrize(("stored", "mode", "offsets"), COMPUTED, ids=str)
def test_computed_scales_span_their_numbers(backend, stored, mode, offsets):
    call = make_call(stored, mode, offsets=offsets, heads=17, size=64 if stored == FP4 else 40)
    call["k"][0], call["v"][0] = call["k"][0].abs(), -call["v"][0].abs()
    expected, grid = copied(call), GRIDS[stored]
    write_kv_cache(**call)
    for side in "kv":
        for token in (0, 2, 3):
            scale = scale_of_token(expected, f"{side}_scale", token)
            shared = call[side][token].double().view(*scale.shape, -1)
            low, high = shared.amin(-1).clamp(max=0), shared.amax(-1).clamp(min=0)
            size = (high - low) / (grid[-1] - grid[0]) if offsets else shared.abs().amax(-1) / grid[-1]
            scale.copy_(size.log2().ceil() + 127 if mode == 6 else size)
            if offsets:
                scale_of_token(expected, f"{side}_offset", token).copy_(low / size - grid[0])
        torch.testing.assert_close(call[f"{side}_scale"], expected[f"{side}_scale"], rtol=2 * EPSILON, atol=0)
        if offsets:  # a difference of numbers as large as the count of quantised values
            torch.testing.assert_close(
                call[f"{side}_offset"], expected[f"{side}_offset"], rtol=0, atol=2 * EPSILON * len(grid)
            )


@pytest.mark.parametrize("stored", GRIDS, ids=str)
def test_ties_go_to_even_and_quantised_values_saturate(backend, stored):
    grid = GRIDS[stored]
    ties = ((grid[1:] + grid[:-1]) / 2).float()
    even = (torch.arange(len(grid)) - (grid < 0).sum()) % 2 == 0
    beyond = [] if stored == FP4 else [-math.inf, -1000.0, 1000.0, math.inf]  # float4's scale is never exceeded
    numbers = torch.cat([ties, ties.nextafter(ties - 1), ties.nextafter(ties + 1), torch.tensor(beyond)])
    ends = grid[[0, 0, -1, -1]][: len(beyond)]
    expected = torch.cat([torch.where(even[1:], grid[1:], grid[:-1]), grid[:-1], grid[1:], ends])
    call = make_call(stored, 6 if stored == FP4 else 2, heads=1, size=32, slots=range(len(numbers)), pages=200)
    call["k"] = call["v"] = torch.stack([numbers, torch.full_like(numbers, 6)], 1).repeat(1, 16)[:, None]
    call["k_scale"].fill_(1)
    write_kv_cache(**call)
    assert_identical(codes_of(by_slot(call["k_cache"]))[: len(numbers), 0, 0], expected)


@pytest.mark.parametrize(
    ("stored", "mode", "offsets"), [(INT8, 5, False), (INT4, 1, True), (FP8, 4, False), (FP4, 6, False)]
)
def test_zero_huge_and_nan_rows(backend, stored, mode, offsets):
    call = make_call(stored, mode, offsets=offsets, slots=[0, 1, 2])
    call["k"][0], call["k"][1, :, ::2], call["k"][1, :, 1::2], call["k"][2, 0, 5] = 0, 2e38, -2e38, math.nan
    write_kv_cache(**call)
    assert_identical(read_back(call, "k", 0), torch.zeros(3, 64).double())
    assert offsets or not codes_of(by_slot(call["k_cache"])[0]).any()
    torch.testing.assert_close(
        read_back(call, "k", 1), call["k"][1].double(), rtol=0.2 if stored == FP4 else 1e-6, atol=0
    )
    scale = scale_of_token(call, "k_scale", 2)[0, 0]
    assert scale == 255 if stored == FP4 else scale.isnan()


def test_given_scales_may_be_16_bit_or_zero_and_are_left_alone(backend):
    call = make_call(FP8, slots=[0])
    call["k_scale"], call["v_scale"] = torch.tensor([0.5]).bfloat16(), torch.zeros(3 * 64)
    call["k"][0, 0, 0], call["v"][0, 0, 0] = math.nan, 0
    scales = copied({name: call[name] for name in ("k_scale", "v_scale")})
    write_kv_cache(**call)
    assert_identical(call["k_cache"][0, 0].float(), (call["k"][0] * 2).to(FP8).float())
    assert not call["v_cache"][0, 0].float().any()
    assert_same_bits(scales, call)


@pytest.mark.parametrize(
    ("stored", "modes", "offsets"),
    [*((stored, (mode, mode), offsets) for stored, mode, offsets in RECIPES if mode != 7), (INT8, (0, 1), True)],
    ids=str,
)
def test_flash_attn_reads_it_back(stored, modes, offsets):
    """With the reference as the reader, so that no attention kernel need be compiled."""
    table, length = torch.tensor([[3, 0], [1, 4]]), 7
    positions = torch.cartesian_prod(torch.arange(2), torch.arange(length))
    slots = table[positions[:, 0], positions[:, 1] // PAGE_SIZE] * PAGE_SIZE + positions[:, 1] % PAGE_SIZE
    keys, values = (make_call(stored, mode, offsets=offsets, slots=slots) for mode in modes)
    call = values | {name: x for name, x in keys.items() if name[0] == "k"}
    if "positions" in call:
        call["positions"] = positions
    write_kv_cache(**call)
    k, v = (torch.stack([read_back(call, side, t) for t in range(len(slots))]).view(2, length, 3, 64) for side in "kv")
    q = torch.randn(2, 1, 3, 64).half() / 4
    expected = torch.einsum("bnqs,bsnd->bqnd", (torch.einsum("bqnd,bsnd->bnqs", q.double(), k) / 8).softmax(-1), v)
    scales = {name: x for name, x in call.items() if name.endswith(("scale", "offset", "mode"))}
    with attnkit.backend("reference"):
        out = attnkit.flash_attn(
            q, call["k_cache"], call["v_cache"], block_table=table, seqused_kv=torch.tensor([length] * 2), **scales
        )
    torch.testing.assert_close(out, expected.half())
