"""Sizes at the edges of tiles, and at the limits."""

import math

import pytest
import torch

from tests.support.accuracy import attend, check_attention
from tests.support.cases import Case, indices
from tests.support.process import threads

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("sequences", [5, 4])
@pytest.mark.each_value
def test_a_packed_batch_may_hold_empty_sequences(group, sequences):
    call = Case((0, 1, 0, 1, 2)[:sequences], (0, 3, 4, 5, 0)[:sequences], group=group, layout_q="TND").call()
    out, lse = check_attention(call)
    assert len(out) == {5: 4, 4: 2}[sequences]
    assert (out[2:] == 0).all()
    assert (lse[:, 2:] == math.inf).all()


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 5), (2, 0, 5), (2, 3, 0), (2, 40, 0), (0, 0, 0)])
@pytest.mark.each_value
def test_there_may_be_no_sequences_queries_or_keys(batch, queries, keys):
    q, k, v = torch.randn(batch, queries, 4, 16), torch.randn(batch, keys, 2, 16), torch.randn(batch, keys, 2, 8)
    padded = {"q": q, "k": k, "v": v, "sinks": torch.zeros(4)}
    check_attention(padded, attn_mask=torch.zeros(queries, keys, dtype=torch.bool))
    starts = {"cu_seqlens_q": torch.arange(batch + 1) * queries, "cu_seqlens_kv": torch.arange(batch + 1) * keys}
    check_attention(padded | starts, q=q.flatten(0, 1), k=k.flatten(0, 1), v=v.flatten(0, 1), layout_q="TND")


def test_a_cache_may_have_no_pages():
    check_attention(Case((1, 20), (0, 0), layout_kv="PA_BBND").call())


@pytest.mark.parametrize("group", [1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 16, 17, 71])
@pytest.mark.each_value
def test_any_group_size(dtype, group):
    check_attention(Case((1, 1, 1, 1), (70, 33, 5, 16), kv_heads=3, group=group, dtype=dtype).call())
    check_attention(Case((19,), (40,), group=group, dtype=dtype).call(), mask_mode="causal")


@pytest.mark.parametrize(
    ("head_size", "value_size"),
    [*((size, size) for size in (1, 3, 8, 40, 72, 80, 96, 256, 1023, 1024)), (192, 128), (1, 1024), (1024, 1)],
)
@pytest.mark.each_value
def test_any_head_size(group, dtype, head_size, value_size):
    case = Case((2, 1, 3), (70, 33, 5), kv_heads=3, group=group, head_size=head_size, value_size=value_size)
    check_attention(case.call(dtype=dtype))


@pytest.mark.parametrize("heads", [8, 128])
def test_latent_attention_with_v_inside_k(dtype, heads):
    case = Case((1, 1, 1), (150, 17, 64), kv_heads=1, group=heads, head_size=576, layout_kv="PA_BBND", dtype=dtype)
    call = case.call()
    check_attention(call, v=call["k"][..., :512])


@pytest.mark.parametrize(("kv_heads", "group", "head_size"), [(12, 1, 112), (5, 5, 80), (64, 1, 256)])
def test_a_decode_of_many_heads_over_several_key_blocks(kv_heads, group, head_size):
    """The last has more cache lines in a key block than the CPU's list of prefetches holds."""
    call = Case((1,), (150,), kv_heads=kv_heads, group=group, head_size=head_size).call()
    check_attention(call)
    check_attention(call, **{name: call[name].transpose(1, 2).contiguous().transpose(1, 2) for name in "kv"})


EDGES = (1, *(tile + step for tile in (16, 32, 64, 128, 256) for step in (-1, 0, 1)))


@pytest.mark.parametrize("mask_mode", ["none", "causal"])
def test_query_lengths_around_every_tile_size(dtype, mask_mode):
    case = Case(EDGES, EDGES, kv_heads=1, group=1, layout_q="TND", dtype=dtype)
    check_attention(case.call(), mask_mode=mask_mode)


def test_no_key_past_the_length_is_counted(group, dtype):
    """With q = 0 the sum is the number of keys. A key of zeros too many would hardly change the result itself."""
    call = Case((1,) * len(EDGES), EDGES, group=group, dtype=dtype, padding=0.0).call()
    _, lse = attend(call, q=torch.zeros_like(call["q"]))
    assert (lse.exp().round() == torch.tensor(EDGES)[:, None, None]).all()


@pytest.mark.large
def test_many_sequences_and_many_heads():
    check_attention(Case((1, 2) * 150, (3, 17) * 150, kv_heads=1, layout_q="TND").call())
    check_attention(Case((1,), (20,), kv_heads=300, group=1).call())


def test_fewer_keys_than_threads(group):
    with threads(8):
        check_attention(Case((4,), (3,), group=group).call())


@pytest.mark.parametrize("visible", [[], [0, 1, 2], [-1], [5, 2500, -7]], ids=str)
def test_a_thread_may_see_none_of_its_share_of_the_keys(long_case, visible):
    hidden = torch.ones(1, long_case.kv_lengths[0], dtype=torch.bool)
    hidden[0, indices(*visible)] = False
    with threads(8):
        check_attention(long_case.call(), attn_mask=hidden)
        check_attention(long_case.call(extras=("sinks",)), attn_mask=hidden)
