"""`lightning_indexer`. Most inputs are small integers, so that every backend must find the very same lists."""

import math
from random import Random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import attnkit
from attnkit.backends.cpu.indexer.launch import IndexerLauncher
from attnkit.backends.reference.indexer import select_keys
from attnkit.ops.dispatch import specs_of
from attnkit.ops.lightning_indexer import _lower
from tests.support import indexer
from tests.support.accuracy import assert_accurate, assert_identical
from tests.support.cases import LAYOUTS, Case, indices
from tests.support.indexer import call_of
from tests.support.memory import STRIDES, guarded, map_tensors
from tests.support.process import THREAD_COUNTS, threads

RAGGED = Case(q_lengths=(3, 0, 9, 2), kv_lengths=(131, 5, 6, 0), kv_heads=1, group=3, spare=2)
NAN, INF = math.nan, math.inf


def select(call, **changes):
    return attnkit.lightning_indexer(**call | changes | {"return_scores": True})


def check(call):
    assert_identical(select(call), indexer.lightning_indexer(call | {"return_scores": True}))


def with_scores(scores, topk):
    """One query whose keys have these scores: one head adds the positive ones, and another the negative."""
    q, weights = torch.tensor([1.0, -1.0]).view(1, 1, 2, 1), torch.tensor([[[1.0, -1.0]]])
    return {"q": q, "k": torch.as_tensor(scores).view(1, -1, 1, 1), "weights": weights, "topk": topk}


def test_the_best_come_first_and_ties_go_by_position(backend):
    found, scores = select(with_scores([2.0, -3.0, 7.0, 2.0, -0.0, 0.0], topk=8))
    assert found.dtype == torch.int32
    assert found.tolist() == [[[[2, 0, 3, 4, 5, 1, -1, -1]]]]
    assert scores.tolist() == [[[[7, 2, 2, 0, 0, -3, -INF, -INF]]]]


def test_nan_ranks_first_and_a_visible_key_is_listed_whatever_its_score(backend):
    call = with_scores([NAN, -INF, 1.0, -NAN, INF, NAN, -INF, NAN], topk=7) | {"key_ranges": indices([[1, 7]])}
    found, scores = select(call)
    assert found.flatten().tolist() == [3, 5, 4, 2, 1, 6, -1]
    assert_identical(scores.flatten(), torch.tensor([NAN, NAN, INF, 1, -INF, -INF, -INF]))


SPREADS = {
    "normal": torch.randn,
    "equal": torch.ones,
    "rising": lambda n: torch.arange(float(n)),
    "mostly zero": lambda n: (torch.randn(n) - 2).relu(),
    "neighbours": lambda n: -1 - torch.randint(40, (n,)) * 2.0**-23,
    "every size": lambda n: torch.randn(n) * 2.0 ** torch.randint(-90, 90, (n,)),
    "half NaN": lambda n: torch.randn(n).sqrt(),
}


@pytest.mark.parametrize("spread", SPREADS)
def test_selection_is_exact(backend, spread):
    for topk in (1, 100, 699):
        check(with_scores(SPREADS[spread](700), topk))


@pytest.mark.parametrize(("layout_q", "layout_kv"), LAYOUTS)
def test_layouts_lengths_and_padding(backend, layout_q, layout_kv):
    check(call_of(RAGGED.but(layout_q=layout_q, layout_kv=layout_kv, page_size=7, options={"mask_mode": 3}), 20))


@pytest.mark.parametrize("options", [{}, {"mask_mode": "causal"}, {"mask_mode": 4, "win_left": 70, "win_right": 2}])
@pytest.mark.parametrize("extras", [(), ("key_ranges",)])
def test_masks(backend, options, extras):
    check(call_of(Case((40, 3), (150, 140), 1, 5, options=options, extras=extras, seed=4), 33))


@pytest.mark.parametrize(("heads", "size"), [(1, 1), (3, 40), (16, 64), (17, 7), (64, 128), (2, 300)])
def test_heads_and_their_sizes(backend, dtype, heads, size):
    check(call_of(Case((7,), (100,), 1, heads, size, dtype=dtype, seed=heads), 12))


@pytest.mark.parametrize("isa", ["amx-twin", "neonbf16-twin"])
def test_matrix_units(isa):
    with attnkit.backend("cpu", isa=isa):
        for heads, size in [(3, 40), (17, 7), (64, 128), (2, 300)]:
            check(call_of(Case((7,), (100,), 1, heads, size, dtype=torch.bfloat16), 12))


@pytest.mark.parametrize(("heads", "size"), [(4, 64), (64, 128)])
def test_scores_meet_the_error_rule_in_float32(backend, dtype, heads, size):
    call = call_of(Case((4,), (200,), 1, heads, size, dtype=dtype), 200, exact=False)
    found, scores = (x[0, :, 0] for x in select(call))
    exact, plain = (next(indexer.all_scores(call, wide))[0] for wide in (torch.float64, torch.float32))
    assert torch.equal(found.sort().values, torch.arange(200, dtype=torch.int32).expand(4, -1))
    assert (scores.diff() <= 0).all()
    assert_accurate(scores, exact.gather(1, found.long()), plain.gather(1, found.long()))


@pytest.mark.parametrize("seed", range(12))
def test_random_calls(seed):
    with threads(3):
        check(indexer.random_call(Random(seed), large=True))


@pytest.mark.parametrize("lengths", [((1,), (70_000,)), ((1, 2, 300), (9000, 17, 700))], ids=["decode", "mixed"])
def test_threads_change_no_bit(lengths):
    case = Case(*lengths, 1, 20, 16, layout_q="TND", layout_kv="PA_BBND", options={"mask_mode": 3})
    rounded, call = (call_of(case, 500, exact) for exact in (True, False))
    with threads(3):
        check(rounded)
    expected = select(call)
    for count in THREAD_COUNTS:
        with threads(count):
            assert_identical(select(call), expected)


@pytest.mark.parametrize(
    ("heads", "options", "blocks"),
    [(4, {}, 2), (64, {}, 16), (64, {"mask_mode": "band", "win_left": 9, "win_right": 0}, 1)],
)
def test_queries_share_the_packing_of_very_many_keys(heads, options, blocks, monkeypatch):
    """Unless a query has heads enough to repay it alone."""
    counts, run = [], IndexerLauncher.run
    monkeypatch.setattr(
        IndexerLauncher, "run", lambda own, *call: (run(own, *call), counts.append(own._args.block_count))
    )
    q, k = torch.ones(1, 16, heads, 1), torch.arange(600_000.0).view(1, -1, 1, 1)
    found = attnkit.lightning_indexer(q, k / 1024, q[..., 0], topk=2, **options)
    assert found[0, -1, 0].tolist() == [599_999, 599_998]
    assert counts == [blocks]


@pytest.mark.parametrize("placing", [*STRIDES, "start", "end"])
def test_any_strides_and_nothing_read_outside(backend, placing):
    call = call_of(RAGGED.but(head_size=19, extras=("key_ranges",)), 9)
    check(map_tensors(STRIDES.get(placing) or (lambda x: guarded(x, placing)), call))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_calls(backend, batch, queries, keys):
    q, k = torch.ones(batch, queries, 2, 8), torch.ones(batch, keys, 1, 8)
    found = attnkit.lightning_indexer(q, k, q[..., 0], topk=4)
    assert torch.equal(found, torch.full((batch, queries, 1, 4), -1, dtype=torch.int32))


@pytest.mark.parametrize("layout", ["BSND", "BNSD", "TND"])
def test_attention_over_lists_of_all_visible_keys_is_attention(layout):
    case = Case((2, 2), (9, 5), 1, layout_q=layout, options={"mask_mode": 3})
    lists, call = attnkit.lightning_indexer(**call_of(case, 12)), case.call()
    with attnkit.backend("reference"):
        listed = attnkit.flash_attn(**call | {"mask_mode": 0}, key_indices=lists)
        torch.testing.assert_close(listed, attnkit.flash_attn(**call))


def test_the_formula_holds_a_small_part_of_the_scores():
    class Largest(TorchDispatchMode):
        numbers = 0

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            self.numbers = max(self.numbers, result.numel() if torch.is_tensor(result) else 0)
            return result

    tensors = {"q": torch.randn(1, 1024, 8, 2), "k": torch.randn(1, 2048, 1, 2), "weights": torch.randn(1, 1024, 8)}
    problem, _ = _lower(specs_of(tensors), (1, 0, -1, -1, "BSND", None, False))
    with Largest() as largest:
        select_keys(problem, tensors | {"indices": torch.empty(1024, dtype=torch.int32)}, torch.float32)
    assert 0 < largest.numbers <= 1024 * 2048 // 2


def test_inputs_may_require_gradients():
    call = call_of(RAGGED, 5)
    expected = attnkit.lightning_indexer(**call)
    call |= {name: call[name].requires_grad_() for name in ("q", "k", "weights")}
    assert torch.equal(attnkit.lightning_indexer(**call), expected)
    for run in (select, torch.compile(select, fullgraph=True, backend="aot_eager")):
        found, scores = run(call)
        assert torch.equal(found, expected)
        with pytest.raises(NotImplementedError, match="lightning_indexer has no backward pass"):
            scores.sum().backward()


@pytest.mark.parametrize("return_scores", [False, True])
def test_opcheck(return_scores):
    call = call_of(Case((3,), (9,), 1), 4)
    arguments = call["q"], call["k"], call["weights"], *[None] * 6, 4, 3, -1, -1, "BSND", "BSND", return_scores
    torch.library.opcheck(torch.ops.attnkit.lightning_indexer.default, arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"topk": 0}, "topk is 0, but must be an integer from 1"),
        ({"topk": 2.0}, "topk is 2.0"),
        ({"k": torch.ones(1, 9, 2, 32)}, r"k has shape \(1, 9, 2, 32\), but must be a tensor with one head"),
        ({"k": torch.ones(1, 9, 3, 32)}, r"k has shape \(1, 9, 3, 32\), but must be a tensor with one head"),
        ({"k": torch.ones(1, 9, 1, 16)}, "k has head size 16, but q has 32"),
        ({"k": torch.ones(1, 9, 1, 32).half()}, "k has dtype float16, but must be float32, like q"),
        ({"q": torch.ones(1, 3, 2, 32).char()}, "q has dtype int8"),
        ({"weights": torch.ones(1, 3, 2).half()}, "weights has dtype float16, but must be float32"),
        ({"weights": torch.ones(1, 2, 3)}, r"weights has shape \(1, 2, 3\), but must be \(1, 3, 2\)"),
        ({"weights": None}, "weights is of type NoneType"),
        ({"win_left": 3}, "win_left is 3, but must be -1 unless mask_mode is 4"),
        ({"seqused_kv": indices(10)}, r"seqused_kv\[0\] is 10"),
        ({"block_table": indices([1]), "seqused_kv": indices(9)}, r"block_table\[0, 0\] is 1"),
        ({"key_ranges": indices([[0, 1], [0, 1]])}, "key_ranges covers 2 queries, but a sequence has 3"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        select(call_of(Case((3,), (9,), 1), 4), layout_kv=None, **changes)
