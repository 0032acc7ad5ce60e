"""The backward pass, against autograd through the formula."""

from itertools import product

import pytest
import torch

import attnkit
from attnkit.runtime.threads import Scratch
from tests.support import formula
from tests.support.accuracy import assert_identical
from tests.support.cases import EXTRAS, FEW_ROWS, Case
from tests.support.gradients import check_gradients, gradients, ours
from tests.support.memory import STRIDES, guarded, map_tensors
from tests.support.process import threads
from tests.support.tracing import operator_arguments

RAGGED = Case((70, 0, 9, 5), (90, 4, 3, 0), value_size=24, spare=2)
OPTIONS = {
    "plain": {},
    "causal": {"options": {"mask_mode": "causal"}},
    "band": {"options": {"mask_mode": "band", "win_left": 7, "win_right": 2}},
    "softcap": {"options": {"softcap": 1.5, "softmax_scale": 0.4}},
    "rotary": {"rope_size": 8},
    **{name: {"extras": (name,)} for name in EXTRAS},
    "everything": {"extras": EXTRAS, "rope_size": 8, "options": {"softcap": 3.0, "mask_mode": "causal"}},
}


@pytest.mark.parametrize("layout", ["BSND", "BNSD", "TND"])
@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_in_each_layout(backend, option, layout, dtype):
    check_gradients(RAGGED.call(layout_q=layout, dtype=dtype, seed=len(layout + option), **OPTIONS[option]))


@pytest.mark.parametrize("used", [(0,), (1,)], ids=["out", "lse"])
def test_one_result_alone(backend, used):
    check_gradients(RAGGED.call(**OPTIONS["everything"]), used)


@pytest.mark.parametrize("option", ["band", "everything"])
def test_many_blocks_of_rows_and_keys(backend, option):
    check_gradients(Case((150, 40), (290, 77), kv_heads=3, group=3).call(**OPTIONS[option]))


@pytest.mark.parametrize("layout", ["all axes reversed", "every other element"])
def test_any_strides_and_another_layout_of_the_result(backend, layout):
    call = RAGGED.call(layout_q="BNSD", extras=EXTRAS, options={"layout_out": "BSND"})
    check_gradients(map_tensors(STRIDES[layout], call))


def test_a_row_whose_bias_is_the_lowest_float_throughout(backend):
    """Its lse has lost the logarithm of the sum, so exp(score - lse) alone would give each key a weight of 1."""
    call = Case((4,), (9,)).call() | {"attn_bias": torch.zeros(1, 1, 4, 9)}
    call["attn_bias"][:, :, 1] = torch.finfo(torch.float32).min
    plain = gradients(lambda **call: formula.flash_attn(**call, precision=torch.float32), call, (0,))
    torch.testing.assert_close(gradients(ours, call, (0,)), plain)


@pytest.mark.parametrize("softcap", [0.0, 2.0])
def test_nan_in_a_hidden_key_or_value_reaches_no_gradient(backend, softcap):
    call = Case((4,), (9,)).call() | {"attn_mask": (torch.arange(9) == 5)[None], "softcap": softcap}
    expected = gradients(ours, call)
    call["k"][:, 5] = call["v"][:, 5] = torch.nan
    assert_identical(gradients(ours, call), expected)
    assert gradients(ours, call | {"attn_mask": None})["q"].isnan().all()


@pytest.mark.parametrize("queries", [1, 40], ids=["decode", "prefill"])
def test_logits_near_1e9(backend, queries, dtype):
    """The softmax is then one-hot. The forward kernel's scores may differ from the backward's by more than 88."""
    call = Case((queries,), (150,), dtype=dtype).call() | {"softmax_scale": 1e8}
    found, exact = gradients(ours, call, (0,)), gradients(formula.flash_attn, call, (0,))
    assert not found["q"].any()
    assert not found["k"].any()
    torch.testing.assert_close(found["v"], exact["v"])


@pytest.mark.parametrize(
    "sizes",
    [{"head_size": 1}, {"head_size": 72, "rope_size": 5}, {"head_size": 200, "value_size": 136}, {"head_size": 1024}],
    ids=str,
)
def test_head_sizes(backend, sizes, dtype):
    check_gradients(Case((35,), (50,), kv_heads=1, dtype=dtype, **sizes).call())


@pytest.mark.parametrize("side", ["start", "end"])
def test_no_access_outside_the_tensors(backend, side):
    call = RAGGED.call(head_size=21, value_size=9, extras=EXTRAS)
    assert_identical(gradients(ours, map_tensors(lambda x: guarded(x, side), call)), gradients(ours, call))


@pytest.mark.parametrize("count", [2, 7])
@pytest.mark.parametrize(
    "case",
    [
        Case((700,), (700,), kv_heads=1, group=1, options={"mask_mode": "causal"}),
        Case((300, 0, 3, 200), (310, 9, 0, 20), layout_q="TND", extras=("sinks", "alibi_slopes", "key_ranges")),
        Case((8,) * 150, (8,) * 150, layout_q="TND"),
    ],
    ids=["one head", "ragged", "many short"],
)
def test_threads_share_the_rows_and_give_the_same_bits_each_time(case, count):
    call = case.call()
    with threads(count):
        found = gradients(ours, call)
        for _ in range(5):
            assert_identical(gradients(ours, call), found)
    check_gradients(call, found=found)


@pytest.mark.parametrize("shape", list(product((1, 5), (1, 6), (1, 90))), ids=str)
def test_threads_sum_the_gradient_of_a_bias_along_any_axis(shape):
    call = Case((90,) * 5, (70,) * 5, kv_heads=3).call() | {"attn_bias": torch.randn(*shape, 75)}
    with threads(4):
        found = gradients(ours, call)
        assert_identical(gradients(ours, call), found)
    check_gradients(call, found=found)


def test_batch_invariant_gradients_depend_on_neither_the_batch_nor_the_threads():
    call = Case((300, 300), (300, 300), kv_heads=1).call() | {"batch_invariant": True}

    def dk(count, sequences):
        q, k, v = (call[name][:sequences].clone().requires_grad_() for name in "qkv")
        with threads(count):
            return torch.autograd.grad(attnkit.flash_attn(**call | {"q": q, "k": k, "v": v}).sum(), k)[0][0]

    assert_identical(dk(1, 1), dk(5, 2))


def test_the_result_may_be_changed_in_place():
    call = RAGGED.call()
    doubled = gradients(lambda **call: [x.mul_(2) for x in ours(**call)], call, (0,))
    assert_identical(doubled, {name: 2 * x for name, x in gradients(ours, call, (0,)).items()})


def test_values_inside_the_keys_add_their_gradient_to_them():
    def latent(attend):
        return lambda k, v, **call: attend(k=k, v=k[..., :8], **call)

    call = RAGGED.call()
    torch.testing.assert_close(gradients(latent(ours), call), gradients(latent(formula.flash_attn), call))


def test_memory_is_linear_in_the_length(monkeypatch):
    """The kernel's scratch memory is not PyTorch's, so it is counted where it is reserved."""
    reserve = Scratch.reserve

    def scratch_bytes(length):
        sizes, x = [], torch.randn(1, length, 1, 16, requires_grad=True)
        monkeypatch.setattr(Scratch, "reserve", lambda self, size: sizes.append(size) or reserve(self, size))
        attnkit.flash_attn(x, x, x, mask_mode="band", win_left=64, win_right=0).sum().backward()
        return sum(sizes)

    short, middle, long = map(scratch_bytes, (4096, 8192, 12288))
    assert 0 < long - middle == pytest.approx(middle - short, rel=0.01)
    assert middle - short < 4096 * 4096 * torch.get_num_threads()


@pytest.mark.usefixtures("compile_only_once")
def test_one_compiled_graph_trains_at_every_length():
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in [(50, 9, 7), (21, 33, 5, 2, 12)]:
        call = Case(lengths, lengths, kv_heads=3, layout_q="TND", extras=("sinks",)).call()
        assert_identical(gradients(compiled, call), gradients(ours, call))


def test_the_registered_operator_differentiates_without_a_saved_lse():
    call, operator = FEW_ROWS.call(padding=0.0, extras=EXTRAS), torch.ops.attnkit.flash_attn.default
    arguments = operator_arguments(operator, lambda: attnkit.flash_attn(**call))
    q = call["q"].requires_grad_()
    (direct,), (expected,) = (torch.autograd.grad(x.sum(), q) for x in (operator(*arguments)[0], ours(**call)[0]))
    assert_identical(direct, expected)
    torch.library.opcheck(operator, arguments)


def test_autocast_a_plan_and_out_change_no_gradient():
    call = Case((9, 9), (20, 20)).call()
    expected, plan = (
        gradients(ours, call),
        attnkit.flash_attn_metadata(4, 2, 32, batch_size=2, max_seqlen_q=9, max_seqlen_kv=20),
    )
    with torch.autocast("cpu"):
        found = gradients(lambda **call: ours(**call, metadata=plan, out=torch.empty(2, 9, 4, 32)), call)
    assert_identical(found, expected)


def test_lengths_that_changed_since_the_forward_pass_are_noticed():
    call = RAGGED.call()
    out = attnkit.flash_attn(**call | {"q": call["q"].requires_grad_()})
    call["seqused_kv"][0] -= 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func_differentiates_inside_and_outside_vmap():
    def loss(q, sinks):
        return attnkit.flash_attn(q, k, k, sinks=sinks, mask_mode="causal").square().sum()

    queries, k, sinks = torch.randn(3, 1, 5, 2, 8, requires_grad=True), torch.randn(1, 7, 2, 8), torch.randn(2)
    (expected,) = torch.autograd.grad(sum(loss(q, sinks) for q in queries), queries)
    assert_identical(torch.vmap(torch.func.grad(loss), (0, None))(queries.detach(), sinks), expected)
    assert_identical(torch.func.grad(lambda q: torch.vmap(loss, (0, None))(q, sinks).sum())(queries.detach()), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_distant_keys_do_not_magnify_rounding_in_the_slopes_gradient(dtype):
    """A row's dS adds up to 0, so its distances could as well be counted from the nearest key."""
    q, k, v, dout = (torch.randn(1, tokens, 4, 64).to(dtype) for tokens in (1, 20_000, 20_000, 1))
    call = {"key_ranges": torch.tensor([[[0, 50]]]), "alibi_slopes": torch.zeros(4, requires_grad=True)}
    (found,) = torch.autograd.grad(attnkit.flash_attn(q, k, v, **call), call["alibi_slopes"], dout)
    near = formula.flash_attn(q=q, k=k[:, :50], v=v[:, :50], alibi_slopes=call["alibi_slopes"])[0]
    (exact,) = torch.autograd.grad(near, call["alibi_slopes"], dout.double())
    torch.testing.assert_close(found, exact, rtol=0, atol=1e-4)
