"""Plans under `torch.compile`, and the registered operators."""

import pytest
import torch

import attnkit
from tests.support.accuracy import assert_identical
from tests.support.cases import Case
from tests.support.tracing import Recorder, compiled

pytestmark = pytest.mark.usefixtures("compile_only_once")


def packed(lengths):
    return Case(lengths, lengths, layout_q="TND", layout_kv="PA_BBND", page_size=13, padding=0.0).call()


def plan_packed(call):
    lengths = {name: call[name] for name in ("cu_seqlens_q", "seqused_kv", "layout_q", "layout_kv")}
    return attnkit.flash_attn_metadata(4, 2, 32, **lengths, mask_mode="causal")


def padded(lengths):
    return Case((lengths[0],) * len(lengths), (sum(lengths),) * len(lengths)).call()


def plan_padded(call):
    (batch, queries, heads, size), (_, keys, kv_heads, _) = call["q"].shape, call["k"].shape
    longest = {"max_seqlen_q": queries, "max_seqlen_kv": keys}
    return attnkit.flash_attn_metadata(heads, kv_heads, size, batch_size=batch, **longest, mask_mode="causal")


def attend(call, plan):
    return attnkit.flash_attn(**call, mask_mode="causal", metadata=plan)


BATCHES = [(5, 120, 7, 3, 3, 8, 9), (20, 3, 1), (7, 7, 40, 1, 2, 9, 4, 11)]
WAYS = pytest.mark.parametrize(("make", "plan"), [(packed, plan_packed), (padded, plan_padded)], ids=["TND", "BSND"])


@WAYS
def test_opcheck(make, plan):
    call = make(BATCHES[1])
    with Recorder() as recorder:
        attend(call, plan(call))
    assert len(recorder.calls) == 2
    for operator, arguments in recorder.calls:
        torch.library.opcheck(operator, arguments)


@WAYS
def test_one_graph_plans_and_runs_every_batch(make, plan):
    def step(call):
        made = plan(call)
        return attend(call, made), made

    graph = compiled(step)
    for call in map(make, BATCHES):
        out, made = graph(call)
        assert_identical(out, attend(call, plan(call)))
        assert list(made.pieces()) == list(plan(call).pieces())


def test_one_graph_takes_every_plan_and_still_checks_it():
    graph = compiled(attend)
    for workers, lengths in enumerate(BATCHES, 1):
        sizes = {"num_heads": 4, "num_kv_heads": 2, "head_dim": 32, "sparse_mode": 3, "workers": workers}
        call = packed(lengths)
        for plan in (plan_packed(call), attnkit.plan(lengths, lengths, **sizes)):
            assert_identical(graph(call, plan), attend(call, plan))
    with pytest.raises(ValueError, match="metadata was planned for 11 queries"):
        graph(call, attnkit.plan(lengths[::-1], lengths, **sizes))


def test_a_plan_takes_lengths_that_were_computed_under_torch_func():
    def scaled_by_keys(x):
        return x * attnkit.plan(1, torch.tensor([3, 6]) + 1, num_heads=2, head_dim=16).kv_lens[1]

    assert torch.func.grad(scaled_by_keys)(torch.ones(())) == 7
