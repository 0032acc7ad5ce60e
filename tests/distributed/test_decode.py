"""Decode over a sharded cache, against the formula over the whole one."""

import pytest
import torch

from attnkit.distributed import decode_attention
from tests.support.accuracy import attend
from tests.support.cases import Case
from tests.support.sharded import check_results, of_this_rank

CASE = Case(q_lengths=(1, 3, 0, 2, 2), kv_lengths=(131, 19, 7, 1, 0), spare=1)
OPTIONS = {
    "plain": {},
    "causal": {"options": {"mask_mode": "causal"}, "dtype": torch.bfloat16},
    "window": {"options": {"mask_mode": "band", "win_left": 4, "win_right": 0}, "extras": ("sinks",)},
    "ranges": {"extras": ("key_ranges", "sinks"), "rope_size": 8, "value_size": 24, "options": {"softcap": 2.0}},
}
OF_KEYS = ("k", "v", "k_rope")


def decode(calls):
    return decode_attention(**of_this_rank(calls), return_softmax_lse=True)


def dealt_at_random(call, ranks, paged):
    """The call of each rank. Every sequence's keys are dealt anew, and the ranks' caches differ in size."""
    batch, capacity = call["k"].shape[:2]
    owners, calls = torch.randint(ranks, (batch, capacity)), []
    for rank in range(ranks):
        slots = -(-int((owners == rank).sum(1).max()) // 4) * 4
        positions = torch.arange(capacity).where(owners == rank, capacity - 1).sort().values[:, :slots]
        own = {name: call[name][torch.arange(batch)[:, None], positions] for name in OF_KEYS if name in call}
        if paged:
            own = {name: x.flatten(0, 1).unflatten(0, (-1, 4)).flip(0) for name, x in own.items()}
            own |= {"block_table": torch.arange(len(own["k"])).flip(0).view(batch, -1), "layout_kv": "PA_BBND"}
        calls.append(call | own | {"key_positions": positions})
    return calls


@pytest.mark.parametrize("paged", [False, True], ids=["padded", "paged"])
@pytest.mark.parametrize("option", OPTIONS)
def test_results_are_those_of_one_process(world, option, paged):
    call = CASE.call(**OPTIONS[option])
    attend(call)
    check_results(world.run(decode, dealt_at_random(call, world.size, paged)), call)


@pytest.mark.parametrize("paged", [False, True], ids=["packed", "paged"])
def test_packed_queries(world, paged):
    padded, packed = (CASE.call(layout_q=layout, **OPTIONS["window"]) for layout in ("BSND", "TND"))
    queries = {name: packed[name] for name in ("q", "layout_q", "cu_seqlens_q")}
    calls = [call | queries for call in dealt_at_random(padded, world.size, paged)]
    for call in [] if paged else calls:
        starts = torch.arange(len(call["k"]) + 1) * call["k"].shape[1]
        call |= {name: call[name].flatten(0, 1) for name in "kv"} | {"layout_kv": "TND", "cu_seqlens_kv": starts}
    check_results(world.run(decode, calls), packed)


def test_a_quantised_cache_dealt_in_turn(world):
    k, v = torch.randint(-128, 128, (2, 2, 2, 50, 32), dtype=torch.int8)
    scales = dict(zip(("k_scale", "v_scale"), torch.rand(2, 2, 2, 50) / 64, strict=True))
    call = {"q": torch.randn(2, 4, 1, 32).bfloat16(), "k": k, "v": v, "seqused_kv": torch.tensor([50, 2]), **scales}
    call |= {"layout_q": "BNSD", "layout_out": "BSND", "k_quant_mode": 3, "v_quant_mode": 3}
    attend(call)
    turns = [torch.arange(rank, 50, world.size) for rank in range(world.size)]
    calls = [
        call | {name: call[name][:, :, own] for name in ("k", "v", *scales)} | {"key_positions": own} for own in turns
    ]
    check_results(world.run(decode, calls), call)


def test_keys_outside_the_window_may_be_gone_and_no_others(world):
    q, (k, v) = torch.randn(1, 1, 2, 32), torch.randn(2, 1, 40, 2, 32)
    call = {"q": q, "k": k, "v": v, "seqused_kv": torch.tensor([40]), "mask_mode": "band", "win_left": 9}
    kept = [*torch.arange(30, 40).tensor_split(world.size - 1), torch.arange(0)]
    calls = [call | {"k": k[:, own], "v": v[:, own], "key_positions": own} for own in kept]
    check_results(world.run(decode, calls), call)

    for error in world.outcomes(decode, [call | {"win_left": 10} for call in calls]):
        assert "key_positions of all ranks have 10 keys from 29 to 39" in str(error)
