"""The backward pass, against autograd through the formula."""

import pytest
import torch

import attnkit
from tests.support import formula
from tests.support.accuracy import assert_identical
from tests.support.cases import EXTRAS, FEW_ROWS, Case
from tests.support.gradients import check_gradients, gradients, ours
from tests.support.memory import STRIDES, map_tensors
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
def test_any_strides_and_another_layout_of_the_result(layout):
    call = RAGGED.call(layout_q="BNSD", extras=EXTRAS, options={"layout_out": "BSND"})
    check_gradients(map_tensors(STRIDES[layout], call))


def test_a_row_whose_bias_is_the_lowest_float_throughout():
    """Its lse has lost the logarithm of the sum, so exp(score - lse) alone would give each key a weight of 1."""
    call = Case((4,), (9,)).call() | {"attn_bias": torch.zeros(1, 1, 4, 9)}
    call["attn_bias"][:, :, 1] = torch.finfo(torch.float32).min
    plain = gradients(lambda **call: formula.flash_attn(**call, precision=torch.float32), call, (0,))
    torch.testing.assert_close(gradients(ours, call, (0,)), plain)


@pytest.mark.parametrize("softcap", [0.0, 2.0])
def test_nan_in_a_hidden_key_reaches_no_gradient(softcap):
    call = Case((4,), (9,)).call() | {"attn_mask": (torch.arange(9) == 5)[None], "softcap": softcap}
    expected = gradients(ours, call)
    call["k"][:, 5] = torch.nan
    assert_identical(gradients(ours, call), expected)
    assert gradients(ours, call | {"attn_mask": None})["q"].isnan().all()


def test_values_inside_the_keys_add_their_gradient_to_them():
    def latent(attend):
        return lambda k, v, **call: attend(k=k, v=k[..., :8], **call)

    call = RAGGED.call()
    torch.testing.assert_close(gradients(latent(ours), call), gradients(latent(formula.flash_attn), call))


def test_memory_is_linear_in_the_length():
    def largest_allocation(length):
        x = torch.randn(1, length, 1, 16, requires_grad=True)
        out = attnkit.flash_attn(x, x, x, mask_mode="causal")
        with torch.profiler.profile(profile_memory=True) as profile:
            out.sum().backward()
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert largest_allocation(4096) <= 2 * largest_allocation(2048) < 4096 * 4096 / 4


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
    with pytest.raises(NotImplementedError, match="no backward pass"):
        torch.func.grad(lambda q: torch.func.grad(loss)(q, sinks).sum())(queries[0].detach())


def test_a_second_derivative_raises():
    x = torch.randn(1, 5, 2, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(attnkit.flash_attn(x, x, x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="has no backward pass"):
        gradient.sum().backward()
