"""Tokens land in their slots, and nothing else changes."""

import pytest
import torch

from attnkit import write_kv_cache
from tests.support.accuracy import assert_identical
from tests.support.cache_writes import FP4, INT4, INT8, PAGE_SIZE, assert_same_bits, by_slot, copied, make_call
from tests.support.memory import STRIDES, guarded, map_tensors, spread
from tests.support.process import THREAD_COUNTS, threads


@pytest.mark.parametrize(("layout", "size"), [("PA_BBND", 41), ("PA_BNBD", 7), ("PA_NZ", 48)])
def test_only_the_slots_change(backend, dtype, layout, size):
    call = make_call(dtype, layout=layout, size=size, slots=[5, -1, 19, 0, 5, -7])
    call["k"], call["v"] = torch.randn(2, 6, 3, size)
    expected = {side: by_slot(call[f"{side}_cache"], layout).clone() for side in "kv"}
    assert write_kv_cache(**call) is None
    for side in "kv":
        expected[side][[19, 0, 5]] = call[side][2:5].to(dtype)
        assert_identical(by_slot(call[f"{side}_cache"], layout), expected[side])


def test_caches_that_are_parts_of_one_tensor(backend):
    k, v, both = torch.randn(2, 3, 24), torch.randn(2, 3, 8), torch.zeros(4, 2, 3, 32)
    write_kv_cache(k, v, both[..., :24], both[..., 24:], torch.tensor([7, 2], dtype=torch.int32))
    expected = torch.zeros(8, 3, 32)
    expected[[7, 2]] = torch.cat([k, v], -1)
    assert_identical(by_slot(both), expected)


def test_keys_alone(backend):
    latent, cache = torch.randn(1, 1, 576).half(), torch.zeros(2, 1, 1, 576).half()
    write_kv_cache(latent, None, cache, None, torch.tensor([1]))
    assert_identical(by_slot(cache), torch.cat([torch.zeros_like(latent), latent]))


@pytest.mark.parametrize(("slots", "pages"), [([], 2), ([-1], 0)])
def test_nothing_to_write(backend, slots, pages):
    call = make_call(INT8, 3, slots=torch.tensor(slots, dtype=torch.int64), pages=pages)
    call["positions"].fill_(-1)
    before = copied(call)
    write_kv_cache(**call)
    assert_same_bits(call, before)


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize(
    ("stored", "mode", "options"),
    [
        (torch.bfloat16, 0, {"size": 13}),
        (INT8, 0, {"layout": "PA_NZ", "offsets": True}),
        (INT8, 3, {"size": 13, "offsets": True}),
        (INT4, 4, {"size": 24}),
        (FP4, 6, {}),
    ],
)
def test_any_strides_beside_guard_pages(backend, side, stored, mode, options):
    before = make_call(stored, mode, **options)
    expected = copied(before)
    write_kv_cache(**expected)
    for place in STRIDES.values():
        call = map_tensors(lambda x, place=place: guarded(place(x), side), before)
        write_kv_cache(**call)
        assert_same_bits(call, expected)


def test_a_page_past_element_two_to_the_31(backend):
    k = torch.randn(1, 2, 16).bfloat16()
    cache = spread(k.new_empty(1, 4, 2, 16), 2050, 2**20)
    write_kv_cache(k, None, cache, None, torch.tensor([2049 * 4 + 3], dtype=torch.int32))
    assert_identical(cache[2049, 3], k[0])


@pytest.mark.parametrize("repeated", [None, "slots", "positions"])
def test_any_thread_count_writes_as_if_in_order(repeated):
    """Neighbouring runs of tokens clash where the later one starts, so a race would let the earlier one win."""
    before = make_call(INT8, 3, heads=8, size=256, slots=torch.randperm(300), pages=300 // PAGE_SIZE)
    if repeated:
        before[repeated][32::32] = before[repeated][31::32]
    expected = copied(before)
    for token in range(300):
        write_kv_cache(**expected | {name: before[name][token, None] for name in ("k", "v", "slots", "positions")})
    for count in THREAD_COUNTS:
        call = copied(before)
        with threads(count):
            write_kv_cache(**call)
        assert_same_bits(call, expected)
