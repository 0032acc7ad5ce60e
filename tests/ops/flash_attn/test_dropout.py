"""Dropout: its results against the formula, its mask, and its place among PyTorch's random operators."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnkit
from tests.support import philox
from tests.support.accuracy import assert_accurate, assert_identical, attend, check_attention
from tests.support.cases import EXTRAS, FEW_ROWS, Case
from tests.support.gradients import check_gradients, expected_gradients, gradients, ours
from tests.support.process import threads
from tests.support.quantisation import TYPICAL_SCHEMES

SEED = -0x1234_5678_9ABC_DEF1
DROPOUT = {"dropout_p": 0.3, "dropout_seed": torch.tensor(SEED)}
ODD_WINDOW = {"mask_mode": "band", "win_left": 21, "win_right": 3}
OPTIONS = {
    "plain": {},
    "odd window": {"options": ODD_WINDOW},
    "everything": {"extras": EXTRAS, "rope_size": 8, "layout_q": "TND", "spare": 1, "options": {"softcap": 3.0}},
}


@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [
        ((0,) * 4, (0,) * 2, (0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48)),
        ((2**32 - 1,) * 4, (2**32 - 1,) * 2, (0x5207DDC2, 0x45165E59, 0x4D8EE751, 0x8C52F662)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            (0x4DFCCABA, 0x190A87F0, 0xC47362BA, 0xB6B5242A),
        ),
    ],
)
def test_the_formula_has_the_known_answers_of_random123(counter, key, words):
    assert tuple(int(word[0]) for word in philox.philox([[word] for word in counter], key)) == words


@pytest.mark.parametrize("option", OPTIONS)
def test_results_and_gradients(backend, case, option, dtype):
    """In float32 both sides are off by a few roundings, and now and then PyTorch is by chance twice as close.

    So the error rule takes the gradients of several draws together, as it would those of a larger batch.
    """
    draws = []
    for seed in range(4 if dtype == torch.float32 else 1):
        call = case.call(dtype=dtype, seed=seed, **OPTIONS[option]) | DROPOUT
        if "attn_bias" in call:  # the seed picks its dtype, and the rule needs one for all draws
            call["attn_bias"] = call["attn_bias"].to(dtype)
        check_attention(call)
        draws.append((gradients(ours, call), *expected_gradients(call)))
    sides = list(zip(*draws, strict=True))
    for name in sides[0][0]:
        assert_accurate(*(torch.cat([x[name].flatten() for x in side]) for side in sides), f"the gradient of {name}")


def test_threads_that_share_the_keys(backend, long_case):
    with threads(3):
        check_attention(long_case.call() | DROPOUT)
        check_gradients(long_case.call() | DROPOUT)


@pytest.mark.parametrize(("layout", "page_size"), [("PA_BBND", 7), ("PA_BNBD", 20), ("PA_NZ", 16)])
def test_a_paged_cache(backend, case, layout, page_size):
    check_attention(case.call(layout_kv=layout, page_size=page_size, options=ODD_WINDOW) | DROPOUT)


def test_the_lse_ignores_it(case):
    torch.testing.assert_close(attend(case.call() | DROPOUT)[1], attend(case.call())[1])


def mask_of(batch, heads, queries, keys, dtype=torch.float32, packed=False, **options):
    """All scores are equal and v is the identity, so a result is 0 exactly where its key was dropped."""
    q, k = torch.zeros(batch, queries, heads, 16, dtype=dtype), torch.zeros(batch, keys, 1, 16, dtype=dtype)
    v = torch.eye(keys, dtype=dtype)[:, None].repeat(batch, 1, 1, 1)
    if packed:
        q, k, v, sequences = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), torch.arange(batch + 1)
        options |= {"layout_q": "TND", "cu_seqlens_q": sequences * queries, "cu_seqlens_kv": sequences * keys}
    return attnkit.flash_attn(q, k, v, **options).view(batch, queries, heads, keys).transpose(1, 2) != 0


@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("queries", [1, 70])
def test_one_seed_gives_one_mask_everywhere(backend, queries, packed, dtype):
    expected = torch.stack([philox.kept(0.3, SEED, sequence, (3, queries, 150)) for sequence in range(2)])
    for count in (1,) if backend == "triton" else (1, 3):
        with threads(count):
            assert torch.equal(mask_of(2, 3, queries, 150, dtype, packed, **DROPOUT), expected)


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9])
def test_it_is_fair(rate):
    """Each statistic is held to 5 standard deviations. With 8 bits for a draw, the rate would be off by 9 or more."""
    seeds = torch.tensor([0, 1, 2, 3, 2**32, 2**32 + 1, 2**33, 2**33 + 1])
    dropped = ~torch.stack([mask_of(8, 8, 64, 128, dropout_p=rate, dropout_seed=seed) for seed in seeds])
    z = (dropped.float() - rate) / math.sqrt(rate * (1 - rate))

    def assert_centred(terms, axes=None):
        sums = terms.sum(axes)
        assert sums.abs().max() < 5 * math.sqrt(terms.numel() / sums.numel())

    assert_centred(z)
    for axis, size in enumerate(z.shape):  # seeds, sequences, heads, queries and keys
        assert_centred(z, [other for other in range(z.ndim) if other != axis])
        for lag in (lag for lag in (1, 2, 4, 8, 16, 32) if lag < size and rate > 0.01):  # or pairs are too rare
            assert_centred(z.narrow(axis, 0, size - lag) * z.narrow(axis, lag, size - lag))


def dropped(x, **options):
    return attnkit.flash_attn(x, x, x, dropout_p=0.5, **options)


@pytest.fixture
def x():
    return torch.randn(2, 9, 2, 16, requires_grad=True)


def seeded(run):
    torch.manual_seed(5)
    return run()


def test_manual_seed_fixes_the_mask_and_each_call_draws_another(x):
    first, second = seeded(lambda: (dropped(x), dropped(x)))
    assert not torch.equal(first, second)
    with torch.no_grad():
        assert_identical(seeded(lambda: (dropped(x), dropped(x))), (first, second))


@pytest.mark.parametrize("options", [{"dropout_p": 0.0}, {"dropout_p": 0}, DROPOUT, DROPOUT | {"dropout_p": 0.0}])
def test_nothing_is_drawn_at_a_rate_of_0_or_with_a_seed(options):
    call, state = FEW_ROWS.call(), torch.get_rng_state()
    results = attend(call | options), gradients(ours, call | options)
    assert torch.equal(torch.get_rng_state(), state)
    if not options["dropout_p"]:
        assert_identical(results, (attend(call), gradients(ours, call)))


def test_a_rate_of_1_drops_everything(backend, case):
    call = case.call() | DROPOUT | {"dropout_p": 1}
    assert not check_attention(call)[0].any()
    assert not any(gradient.any() for gradient in gradients(ours, call, used=(0,)).values())


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpointing_replays_the_mask(x, use_reentrant):
    def gradient(run):
        x.grad = None
        seeded(lambda: run(lambda x: dropped(dropped(x)).sin(), x)).sum().backward()
        return x.grad

    expected = gradient(lambda function, x: function(x))
    assert_identical(gradient(lambda *call: checkpoint(*call, use_reentrant=use_reentrant)), expected)


@pytest.mark.usefixtures("compile_only_once")
@pytest.mark.parametrize("compiler", ["aot_eager", "aot_eager_decomp_partition"])
def test_a_compiled_graph_draws_for_each_call_and_its_backward_pass_keeps_the_masks(compiler):
    def twice(v):
        return torch.stack([attnkit.flash_attn(q, q, v, dropout_p=0.5) for _ in range(2)])

    q, v = torch.randn(1, 16, 1, 16), torch.eye(16)[None, :, None].requires_grad_()
    compiled = torch.compile(twice, fullgraph=True, backend=compiler)
    probs, dout = seeded(lambda: compiled(v)), torch.randn(2, 1, 16, 1, 16)
    assert not torch.equal(*probs)
    assert not torch.equal(compiled(v), probs)
    assert_identical(seeded(lambda: compiled(v)), probs)
    torch.testing.assert_close(torch.autograd.grad(probs, v, dout)[0], torch.einsum("cbihj,cbihd->bjhd", probs, dout))


def test_an_exported_program_draws_as_eager_does(x):
    class Dropped(torch.nn.Module):
        def forward(self, x):
            return dropped(x), dropped(x)

    program = torch.export.export(Dropped(), (x,)).module()
    assert_identical(seeded(lambda: [program(x), program(x)]), seeded(lambda: [Dropped()(x), Dropped()(x)]))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_follows_its_randomness_flag(x):
    twice = x.detach().expand(2, *x.shape)
    for function in (dropped, torch.func.grad(lambda x: dropped(x).sum())):
        assert torch.equal(*torch.vmap(function, randomness="same")(twice))
        assert not torch.equal(*torch.vmap(function, randomness="different")(twice))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(dropped)(twice)


@pytest.mark.parametrize("rate", [-0.1, 1.5, math.nan, "0.1", None, [0.1], torch.ones(2)], ids=str)
@pytest.mark.parametrize("seed", [None, torch.tensor(1)], ids=["drawn", "given"])
def test_a_bad_rate_is_refused(rate, seed):
    with pytest.raises(ValueError, match="dropout_p"):
        attend(FEW_ROWS.call(), dropout_p=rate, dropout_seed=seed)


@pytest.mark.parametrize(
    "seed", [7, torch.tensor(7.0), torch.tensor(7).int(), torch.arange(2), torch.arange(0), torch.tensor(7).to("meta")]
)
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(ValueError, match="dropout_seed"):
        attend(FEW_ROWS.call(), dropout_p=0.1, dropout_seed=seed)


def test_a_quantised_cache_is_refused():
    with pytest.raises(NotImplementedError, match="dropout_p"):
        attend(Case((1,), (9,), dtype=torch.bfloat16, scheme=TYPICAL_SCHEMES[0]).call(), dropout_p=0.1)
