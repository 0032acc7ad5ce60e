"""`flash_attn` follows a plan that was made for it, and refuses any other."""

import pytest
import torch

import attnkit
from attnkit.problem.recipe import HEADER, Sizes, Tuning
from tests.support.accuracy import assert_identical, attend, check_attention
from tests.support.cases import EXTRAS, FEW_ROWS, FEW_ROWS_SPLIT, MANY_ROWS, MANY_ROWS_SPLIT, Case
from tests.support.process import threads

MIXED = Case((1, 150, 0, 3, 1, 40), (2500, 400, 9, 900, 0, 20), options={"mask_mode": 3})
CASES = {
    "few rows": FEW_ROWS_SPLIT,
    "many rows": MANY_ROWS_SPLIT.but(extras=("sinks",)),
    "mixed": MIXED.but(layout_q="TND", layout_kv="PA_BBND", spare=1, dtype=torch.bfloat16),
    "band": MANY_ROWS.but(layout_q="BNSD", extras=EXTRAS, options={"mask_mode": 4, "win_left": 70, "win_right": 3}),
}


def by_plan(case, workers=3, **changes):
    options = case.options
    request = {
        **{"q_lens": case.q_lengths, "kv_lens": case.kv_lengths, "layout_q": case.layout_q},
        **{"num_heads": case.kv_heads * case.group, "num_kv_heads": case.kv_heads, "head_dim": case.head_size},
        "sparse_mode": options.get("mask_mode"),
        **{"pre_tokens": options.get("win_left"), "next_tokens": options.get("win_right")},
    }
    return attnkit.plan(**request | changes, workers=workers)


def by_metadata(case, workers):
    lengths = {name: x for name, x in case.call().items() if name.startswith(("cu_", "seqused_", "layout_"))}
    longest = {"max_seqlen_q": max(case.q_lengths), "max_seqlen_kv": max(case.kv_lengths)}
    sizes = case.kv_heads * case.group, case.kv_heads, case.head_size
    with threads(workers):
        return attnkit.flash_attn_metadata(*sizes, batch_size=len(case.q_lengths), **lengths, **longest, **case.options)


@pytest.mark.parametrize("workers", [1, 3, 132])
@pytest.mark.parametrize("name", CASES)
def test_a_plan_gives_the_right_result_on_any_threads(backend, name, workers):
    call = CASES[name].call()
    with threads(2):
        results = check_attention(call, metadata=by_plan(CASES[name], workers))
    for count in (1, 5) if backend != "reference" else (1,):
        with threads(count):
            again = attend(call, metadata=by_metadata(CASES[name], workers))
        torch.testing.assert_close(again, results, **{} if backend == "reference" else {"rtol": 0, "atol": 0})


def test_the_plan_given_is_the_plan_run():
    call = FEW_ROWS_SPLIT.call()
    with threads(3):
        unplanned = attend(call)
    with threads(1):
        assert_identical(attend(call, metadata=by_plan(FEW_ROWS_SPLIT, 3)), unplanned)
        assert not torch.equal(attend(call)[0], unplanned[0])


def test_a_plan_may_fold_rows_the_other_way(backend):
    check_attention(MIXED.call(), metadata=by_plan(MIXED, layout_q="BNSD"))


def test_the_two_causal_masks_are_one_where_the_lengths_are_equal():
    case = Case((40, 9), (40, 9), options={"mask_mode": 3})
    check_attention(case.call(), metadata=by_plan(case, sparse_mode=2))


def check_refused(complaint, metadata, **changes):
    call = FEW_ROWS.call(options={"mask_mode": 3})
    out = torch.full_like(call["q"], 7)
    with pytest.raises(ValueError, match=complaint):
        attnkit.flash_attn(**call | changes, metadata=metadata, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"kv_lens": (131, 19, 71, 64)}, "for 3 queries and 71 keys in sequence 2, but the call has 3 and 70"),
        ({"q_lens": (2, 1, 3, 1)}, "for 1 queries and 64 keys in sequence 3"),
        ({"q_lens": (2, 1), "kv_lens": (131, 19)}, "for 2 sequences, but the call has 4"),
        ({"num_heads": 3}, "its num_heads is 3, but the call's is 6"),
        ({"num_kv_heads": 1}, "its num_kv_heads is 1"),
        ({"head_dim": 64}, "its head_dim is 64"),
        ({"head_dim_v": 16}, "its head_dim_v is 16"),
        ({"sparse_mode": None}, "another mask: no mask, but the call's is causal from the bottom right"),
        ({"sparse_mode": 2}, "another mask: causal from the top left"),
        ({"sparse_mode": 4, "pre_tokens": 5, "next_tokens": 0}, "another mask: a band of 5 keys before and 0 after"),
    ],
)
def test_a_plan_for_another_call_is_refused(backend, changes, complaint):
    check_refused(f"metadata was planned .*{complaint}", by_plan(FEW_ROWS, **{"sparse_mode": 3} | changes))


def test_a_plan_is_refused_once_the_lengths_change_in_place(backend):
    plan, call = by_plan(FEW_ROWS, sparse_mode=3), FEW_ROWS.call()
    attend(call, mask_mode=3, metadata=plan)
    call["seqused_kv"][1] -= 1
    check_refused("19 keys in sequence 1", plan, **call)


def test_other_metadata_is_refused(backend):
    plan = by_plan(FEW_ROWS, sparse_mode=3)
    check_refused("must be None when batch_invariant is True", plan, batch_invariant=True)
    check_refused("metadata is of type Tensor, but must be an attnkit.Plan", plan._recipe)


def with_word(index, value):
    return lambda recipe: recipe.index_fill(0, torch.tensor(index), value)


FORGERIES = {
    **{
        f"{field} {value}": with_word(index, value)
        for index, field in enumerate([*Sizes._fields, *Tuning._fields, "q_len", "kv_len"])
        for value in (-1, 2**62)
    },
    "no workers": with_word(len(Sizes._fields), 0),
    "zeros": torch.zeros_like,
    "int32": lambda recipe: recipe.int(),
    "short": lambda recipe: recipe[: HEADER - 2],
    "odd": lambda recipe: torch.cat([recipe, recipe[:1]]),
    "strided": lambda recipe: recipe.repeat_interleave(2)[::2],
    "matrix": lambda recipe: recipe[None],
}


@pytest.mark.parametrize("mode", [torch.no_grad, lambda: torch.device("cpu")], ids=["direct", "registered"])
def test_a_forged_tensor_is_refused(backend, mode):
    recipe = by_plan(FEW_ROWS, sparse_mode=3)._recipe
    for forge in FORGERIES.values():
        with mode():  # any function mode sends the call through `torch.ops.attnkit`
            check_refused("^metadata ", attnkit.Plan(forge(recipe)))
