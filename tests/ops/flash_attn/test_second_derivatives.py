"""The gradients of a gradient penalty, against autograd through the formula."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnkit
from attnkit.ops.flash_attn import hessian
from tests.support import formula
from tests.support.accuracy import assert_identical
from tests.support.cases import EXTRAS, Case
from tests.support.gradients import ours
from tests.support.memory import STRIDES, map_tensors
from tests.support.tracing import operator_arguments

RAGGED = Case((40, 0, 9, 9, 5), (50, 4, 3, 3, 0), head_size=16, value_size=24, spare=2)
DROPOUT = {"dropout_p": 0.3, "dropout_seed": torch.tensor(2**40 + 7)}
BAND = {"mask_mode": "band", "win_left": 7, "win_right": 2}
OPTIONS = {
    "plain": {},
    "causal": {"options": {"mask_mode": "causal"}},
    "band": {"options": BAND},
    "softcap": {"options": {"softcap": 1.5, "softmax_scale": 0.4}},
    "dropout": {"options": DROPOUT},
    "rotary": {"rope_size": 8},
    **{name: {"extras": (name,)} for name in EXTRAS},
    "everything": {"extras": EXTRAS, "rope_size": 8, "options": {"softcap": 3.0, **BAND, **DROPOUT}},
}


def penalty_gradients(function, call, used=(0, 1), order=2):
    """The loss is not linear in the results, so the gradients that enter the backward pass depend on the inputs too."""
    leaves = {
        name: x.detach().requires_grad_() for name, x in call.items() if torch.is_tensor(x) and x.is_floating_point()
    }
    results = function(**call | leaves)
    loss = sum(results[index].double().nan_to_num(torch.nan, 0).sin().sum() for index in used)
    for left in reversed(range(order)):
        found = torch.autograd.grad(loss, leaves.values(), create_graph=left > 0, materialize_grads=True)
        loss = sum(x.double().square().sum() for x in found)
    return dict(zip(leaves, found, strict=True))


def check(call, **how):
    """Each pass rounds to the tensors' dtypes, so the bound is a multiple of the coarsest one's rounding."""
    wide = map_tensors(lambda x: x.double() if x.is_floating_point() else x, call)
    exact, found = penalty_gradients(formula.flash_attn, wide, **how), penalty_gradients(ours, call, **how)
    rounding = max(torch.finfo(call[name].dtype).eps for name in found)
    for name, gradient in found.items():
        assert gradient.dtype == call[name].dtype
        assert (gradient - exact[name]).norm() <= (2 * rounding + 2**-16) * exact[name].norm(), name


def in_float32(call):
    return map_tensors(lambda x: x.float() if x.is_floating_point() else x, call)


@pytest.mark.parametrize("layout", ["BSND", "BNSD", "TND"])
@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_in_each_layout(option, layout):
    check(in_float32(RAGGED.call(layout_q=layout, seed=len(layout + option), **OPTIONS[option])))


def test_each_dtype_and_backend(backend, dtype):
    check(RAGGED.call(dtype=dtype, **OPTIONS["everything"]))


@pytest.mark.parametrize("used", [(0,), (1,)], ids=["out", "lse"])
def test_one_result_alone(used):
    check(in_float32(RAGGED.call(**OPTIONS["everything"])), used=used)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("lengths", [((50, 70), (90, 20)), ((5,) * 9, (6,) * 9)], ids=["long", "many"])
def test_many_blocks(lengths, seed, monkeypatch):
    monkeypatch.setattr(hessian, "_BLOCK_SCORES", 1)
    check(in_float32(Case(*lengths, seed=seed).call(**OPTIONS["everything"])))


def test_any_strides_and_another_layout_of_the_result():
    call = in_float32(RAGGED.call(layout_q="BNSD", extras=EXTRAS, options={"layout_out": "BSND"}))
    check(map_tensors(STRIDES["all axes reversed"], call))


@pytest.mark.parametrize("case", [Case((0,), (4,)), Case((4,), (0,))], ids=["no queries", "no keys"])
def test_nothing_to_attend_to(case):
    found = penalty_gradients(ours, case.call(extras=EXTRAS), order=3)
    assert not any(gradient.any() for gradient in found.values())


def test_the_compressed_mask_is_not_read():
    check(RAGGED.call(options={"mask_mode": "causal", "attn_mask": torch.ones(2048, 2048, dtype=torch.bool)}))


def test_nan_in_a_hidden_key_reaches_no_gradient():
    call = Case((4,), (9,)).call() | {"attn_mask": (torch.arange(9) == 5)[None], "softcap": 2.0}
    expected = penalty_gradients(ours, call)
    call["k"][:, 5] = torch.nan
    assert_identical(penalty_gradients(ours, call), expected)


def test_a_third_derivative():
    check(in_float32(RAGGED.call(**OPTIONS["everything"])), order=3)


def test_autocast_and_checkpointing_change_nothing():
    call = RAGGED.call(**OPTIONS["everything"])
    with torch.autocast("cpu"):
        found = penalty_gradients(lambda **call: checkpoint(ours, **call, use_reentrant=False), call)
    assert_identical(found, penalty_gradients(ours, call))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func_and_hessian_vector_products():
    """q is k and v. Only the outer derivative wants the bias."""

    def derivatives(attend):
        def loss(x, bias):
            options = {"attn_bias": bias, "seqused_kv": torch.tensor([4]), **DROPOUT}
            return attend(q=x, k=x, v=x, **options)[0].sin().sum()

        grad = torch.func.grad
        return (
            grad(lambda x, bias: grad(loss)(x, bias).square().sum(), (0, 1))(x, bias),
            torch.func.jacrev(grad(loss))(x, bias),
            torch.autograd.functional.hvp(loss, (x, bias), (x.cos(), bias.cos()))[1],
        )

    x, bias = torch.randn(1, 5, 2, 4), torch.randn(1, 1, 5, 5)
    torch.testing.assert_close(derivatives(ours), derivatives(formula.flash_attn), rtol=1e-5, atol=1e-5)


def test_the_backward_operator_can_be_traced_with_its_rule():
    operator, call = torch.ops.attnkit._flash_attn_backward.default, Case((3,), (5,), extras=EXTRAS).call()
    arguments = operator_arguments(operator, lambda: penalty_gradients(ours, call, order=1))
    torch.library.opcheck(operator, arguments)


def test_memory_is_linear_in_the_length():
    """Even if the graph is kept, as `torch.func.grad` does."""

    def most_bytes(length):
        x = torch.randn(1, length, 1, 4, requires_grad=True)
        out = attnkit.flash_attn(x, x, x, mask_mode="causal")
        (first,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        with torch.profiler.profile(profile_memory=True) as profile:
            _kept = torch.autograd.grad(first.square().sum(), x, create_graph=True)
        changes = [event.self_cpu_memory_usage for event in profile.events()]
        return max(*changes, sum(changes))

    assert most_bytes(1024) <= 2 * most_bytes(512)
