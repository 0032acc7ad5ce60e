"""The ring and the all-to-all against the formula over whole sequences, forwards and backwards."""

import pytest
import torch
import torch.distributed as dist

from attnkit.distributed import Sharding, head_parallel_attention, ring_attention
from tests.support.accuracy import assert_identical, attend
from tests.support.cases import Case
from tests.support.gradients import check_gradients, gradients
from tests.support.sharded import check_results

SHARDED = ("q", "k", "v", "q_rope", "k_rope")
FUNCTIONS = pytest.mark.parametrize("function", [ring_attention, head_parallel_attention], ids=["ring", "heads"])
LENGTHS = (61, 0, 1, 23, 5)
CAUSAL = {"mask_mode": "causal"}
OPTIONS = {
    "plain": {},
    "causal": {"options": CAUSAL},
    "window": {"options": {"mask_mode": "band", "win_left": 6, "win_right": 0}, "extras": ("sinks",)},
    "band": {"options": {"mask_mode": "band", "win_left": 3, "win_right": 17, "softcap": 1.5, "softmax_scale": 0.4}},
    "ranges": {"extras": ("key_ranges", "sinks"), "rope_size": 8, "value_size": 24},
}


def whole_batch(layout, lengths=LENGTHS, keys=None, heads=(3, 2), **fields):
    """Queries and keys are the same tokens, of which `keys` are in use. `heads` are KV heads and their group."""
    call = Case(lengths, lengths, *heads, layout_q=layout, **fields).call()
    return call if keys is None else call | {"seqused_kv": torch.tensor(keys)}


def on_shards(function, balanced=True, group=None, **call):
    """Shards a call of `flash_attn`, and gathers its results."""
    layout, starts = call.get("layout_q", "BSND"), call.pop("cu_seqlens_q", None)
    call.pop("cu_seqlens_kv", None)
    axis, axis_out = (name.replace("T", "S").index("S") for name in (layout, call.get("layout_out") or layout))
    length = call["q"].shape[axis] if starts is None else None
    sharding = Sharding(length, cu_seqlens=starts, balanced=balanced, group=group)
    shards = {name: sharding.shard(call[name], axis) for name in SHARDED if name in call}
    out, lse = function(**call | shards, sharding=sharding, return_softmax_lse=True)
    return sharding.gather(out, axis_out), sharding.gather(lse, -1)


def check(world, function, call, **how):
    attend(call)  # compiles the kernels once, and not on every rank
    check_results(world.run(on_shards, function, **call, **how), call)


def gradients_of_rank(function, call):
    """Only the last rank's copy of the results counts, so the gradients of all ranks add up to the whole."""

    def results(**call):
        counts = dist.get_rank() == dist.get_world_size() - 1
        return [x.where(torch.tensor(counts), x.detach()) for x in on_shards(function, **call)]

    return gradients(results, call)


def check_backward(world, function, call):
    found = world.run(gradients_of_rank, function, call)
    check_gradients(call, found={name: sum(of_rank[name] for of_rank in found) for name in found[0]})


@FUNCTIONS
@pytest.mark.parametrize("layout", ["BSND", "TND"])
@pytest.mark.parametrize("option", OPTIONS)
def test_results_and_gradients_are_those_of_one_process(world, function, layout, option):
    call = whole_batch(layout, **OPTIONS[option])
    check(world, function, call)
    check(world, function, call, balanced=False)
    check_backward(world, function, call)


@FUNCTIONS
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_inputs(world, function, dtype):
    call = whole_batch("BNSD", (301, 77), dtype=dtype, options=CAUSAL, extras=("sinks",))
    check(world, function, call | {"layout_out": "BSND"})
    check_backward(world, function, call)


def test_a_ring_rounds_its_running_result_only_at_the_end(worlds):
    """Partial results are exact in bfloat16, with a mean of 1 + 5/4 ulp. Early rounding gives 1 + 2 ulp on rank 3."""
    ulp = torch.finfo(torch.bfloat16).eps
    v = (1 + ulp * torch.tensor([0, 2, 2, 1])).bfloat16().view(1, 4, 1, 1)
    for out, _ in worlds[4].run(on_shards, ring_attention, balanced=False, q=v * 0, k=v, v=v):
        assert_identical(out, torch.full_like(v, 1 + ulp))


@FUNCTIONS
@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_fewer_keys_than_queries_and_padding_that_holds_nan(world, function, layout):
    call = whole_batch(layout, (40, 9, 17), keys=(33, 0, 2), spare=3, options=CAUSAL, extras=("sinks",))
    assert call["v"].isnan().any()
    check(world, function, call)
    check_backward(world, function, call)


@FUNCTIONS
@pytest.mark.parametrize("lengths", [(0,), (1,), (3,)], ids=str)
def test_ranks_without_tokens(worlds, function, lengths):
    call = whole_batch("TND", lengths, options=CAUSAL, extras=("sinks",))
    check(worlds[4], function, call)
    if sum(lengths):
        check_backward(worlds[4], function, call)


@pytest.mark.parametrize("heads", [(1, 4), (3, 3), (5, 1), (7, 2)], ids=str)
def test_heads_that_do_not_divide_and_options_for_each_head(world, heads):
    call = whole_batch("TND", (19, 6), heads=heads, extras=("sinks", "alibi_slopes", "attn_bias", "attn_mask"))
    check(world, head_parallel_attention, call)
    check_backward(world, head_parallel_attention, call)


def test_batch_invariant_heads_have_the_bits_of_one_process(world):
    call = whole_batch("BSND", heads=(12, 1), options=CAUSAL | {"batch_invariant": True})
    assert_identical(world.run(on_shards, head_parallel_attention, **call)[0], attend(call))


def in_two_groups(function, calls):
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    return on_shards(function, group=group, **calls[dist.get_rank() % 2])


@FUNCTIONS
def test_groups_work_apart(worlds, function):
    calls = [whole_batch("BSND", (length,), options=CAUSAL) for length in (21, 34)]
    results = worlds[4].run(in_two_groups, function, calls)
    for index, call in enumerate(calls):
        check_results(results[index::2], call)
