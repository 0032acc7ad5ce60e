"""Whatever goes wrong on one rank, every rank gets an error, and none waits for a timeout."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import attnkit
from attnkit.distributed import Sharding, _ring, decode_attention, head_parallel_attention, ring_attention
from attnkit.distributed._arguments import DECODE, HEAD_PARALLEL, RING
from tests.support.sharded import of_this_rank
from tests.support.world import World

X = torch.ones(1, 4, 4, 32)
TAKEN = {ring_attention: RING, head_parallel_attention: HEAD_PARALLEL, decode_attention: DECODE}


def call(function, balanced=True, **changes):
    ranks, tensors = dist.get_world_size(), {"q": X, "k": X, "v": X}
    if function is not decode_attention:
        return function(**tensors | {"sharding": Sharding(4 * ranks, balanced=balanced)} | changes)
    cache = {"key_positions": torch.arange(4) * ranks + dist.get_rank(), "seqused_kv": torch.tensor([4 * ranks])}
    return function(**tensors | cache | changes)


def call_with(function, changes):
    return call(**{"function": function} | of_this_rank(changes))


def changed_on_the_last_rank(world, function, changes):
    return world.outcomes(call_with, function, [{}] * (world.size - 1) + [changes])


def assert_all_raised(outcomes, kind, words):
    for outcome in outcomes:
        assert isinstance(outcome, kind), outcome
        assert words in str(outcome)


@pytest.mark.parametrize("function", TAKEN)
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mask_mode", {"mask_mode": "causal"}),
        ("softmax_scale", {"softmax_scale": 0.5}),
        ("sinks", {"sinks": torch.zeros(4)}),
        ("seqused_kv", {"seqused_kv": torch.tensor([3])}),
        ("q", dict.fromkeys("qkv", X.bfloat16())),
        ("v", {"v": X[..., :16]}),
    ],
)
def test_ranks_that_disagree(world, function, name, changes):
    assert_all_raised(changed_on_the_last_rank(world, function, changes), ValueError, f"the ranks disagree: {name}")
    world.run(call, function)  # the group is still in step


@pytest.mark.parametrize(
    ("function", "changes", "words"),
    [
        (ring_attention, {"function": head_parallel_attention}, "the call is ring_attention on rank 0, but head"),
        (ring_attention, {"balanced": False}, "sharding is balanced, of length 12 on rank 0, but contiguous"),
        (ring_attention, {"k": X.clone().requires_grad_()}, "that needs a gradient on rank 2"),
        (decode_attention, {"q": X * 2}, "the ranks disagree: q"),
        (decode_attention, {"key_positions": torch.tensor([2, 5, 8, 12])}, "have 11 keys from 0 to 11 of sequence 0"),
        (decode_attention, {"key_positions": torch.tensor([2, 5, 7, 11])}, "must have each of those 12 once"),
    ],
)
def test_other_disagreements(worlds, function, changes, words):
    assert_all_raised(changed_on_the_last_rank(worlds[3], function, changes), ValueError, words)


@pytest.mark.parametrize(
    ("function", "changes", "words"),
    [
        (ring_attention, {"k": X[:, :3]}, "k has 3 tokens on axis 1, but the sharding says 4"),
        (ring_attention, {"q": None}, "q is of type NoneType"),
        (ring_attention, {"q": X[0]}, "q has shape (4, 4, 32)"),
        (ring_attention, {"k": X[..., :8]}, "k has head size 8"),
        (ring_attention, {"k": X.to(torch.int8)}, "k has dtype int8"),
        (ring_attention, {"win_left": 3}, "win_left is 3"),
        (ring_attention, {"layout_q": "TND"}, "layout_q is 'TND', but must be BSND or BNSD with this sharding"),
        (ring_attention, {"seqused_q": torch.tensor([13])}, "seqused_q[0] is 13, but must be from 0 to 12"),
        (ring_attention, {"key_ranges": torch.zeros(1, 4, 2).int()}, "key_ranges has shape (1, 4, 2)"),
        (ring_attention, dict.fromkeys("qkv", X.to("meta")), "q is on meta, which the group cannot send"),
        (ring_attention, {"causal": True}, "unexpected keyword argument 'causal'"),
        (head_parallel_attention, {"sinks": torch.zeros(2)}, "sinks has shape (2,)"),
        (decode_attention, {"sinks": torch.zeros(2)}, "sinks has shape (2,)"),
        (decode_attention, {"key_positions": torch.tensor([2, 8, 5, 11])}, "key_positions decreases"),
        (decode_attention, {"key_positions": torch.zeros(2, 4).int()}, "key_positions has shape (2, 4)"),
        (decode_attention, {"q": X.clone().requires_grad_()}, "q requires a gradient"),
    ],
)
def test_bad_input_on_one_rank(worlds, function, changes, words):
    *others, own = changed_on_the_last_rank(worlds[3], function, changes)
    assert_all_raised([own], (ValueError, TypeError, NotImplementedError), words)
    assert_all_raised(others, RuntimeError, f"rank 2 failed with {type(own).__name__}: {own}")


@pytest.mark.parametrize("function", TAKEN)
def test_an_option_that_is_not_taken_names_itself(worlds, function):
    defaults = attnkit.flash_attn.__kwdefaults__
    for name in defaults.keys() - TAKEN[function]:
        assert_all_raised(worlds[2].outcomes(call, function, **{name: X}), NotImplementedError, f"not take {name}")
        worlds[2].run(call, function, **{name: defaults[name]})


@pytest.mark.parametrize("function", TAKEN)
def test_an_empty_batch_is_no_error(worlds, function):
    empty = dict.fromkeys("qkv", X[:0]) | {"seqused_kv": torch.arange(0), "sinks": torch.zeros(0)}
    assert all(out.shape == (0, 4, 4, 32) for out in worlds[2].run(call, function, **empty))


def test_fewer_heads_than_ranks(worlds):
    outcomes = worlds[3].outcomes(call, head_parallel_attention, **dict.fromkeys("qkv", X[:, :, :2]))
    assert_all_raised(outcomes, ValueError, "q has 2 heads, but must have one for each of the 3 ranks")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "exactly one of"),
        ({"length": -1}, "length is -1"),
        ({"cu_seqlens": torch.tensor([0, 5, 3])}, "never decrease"),
        ({"cu_seqlens": [0, 5]}, "cu_seqlens is of type list"),
        ({"length": 4, "group": -100}, "group is -100"),
    ],
)
def test_bad_shardings(worlds, arguments, words):
    assert_all_raised(worlds[2].outcomes(Sharding, **arguments), ValueError, words)


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        Sharding(4)


def skip_the_backward_pass_on_one_rank(function):
    out = call(function, q=X.clone().requires_grad_())
    return out.sum().backward() if dist.get_rank() else call(function)


@pytest.mark.parametrize("function", [ring_attention, head_parallel_attention])
def test_a_rank_that_skips_the_backward_pass(worlds, function):
    outcomes = worlds[3].outcomes(skip_the_backward_pass_on_one_rank, function)
    assert_all_raised(outcomes, ValueError, "but the backward pass of")


def differentiate_in_another_order_on_one_rank(function):
    outs = [call(function, q=X.clone().requires_grad_()) for _ in range(2)]
    outs[dist.get_rank() > 0].sum().backward()


@pytest.mark.parametrize("function", [ring_attention, head_parallel_attention])
def test_backward_passes_in_different_orders(worlds, function):
    outcomes = worlds[3].outcomes(differentiate_in_another_order_on_one_rank, function)
    assert_all_raised(outcomes, ValueError, "the ranks disagree: the call is the backward pass of")


def die_before_the_call(function):
    return os._exit(1) if dist.get_rank() == 1 else call(function)


def die_in_the_ring():
    """The others then leave, as a script does that has raised."""
    if dist.get_rank() == 1:
        mock.patch.object(_ring, "flash_attn", side_effect=lambda *_, **__: os._exit(1)).start()
    try:
        return call(ring_attention)
    except RuntimeError as error:
        message = str(error)
    dist.destroy_process_group()
    return RuntimeError(message)


@pytest.mark.parametrize(
    "death",
    [*((die_before_the_call, function) for function in TAKEN), (die_in_the_ring,)],
    ids=lambda x: x[-1].__name__,
)
def test_a_rank_that_dies(tmp_path, death):
    with World(4, tmp_path) as world:
        world.run(dist.barrier)
        first, dead, *others = world.outcomes(*death)
    assert isinstance(dead, EOFError)
    assert_all_raised([first, *others], RuntimeError, "gloo")
