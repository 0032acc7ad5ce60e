"""Norms, quantisation and rotary embedding."""

import pytest
import torch

from attnkit.compat import _torch_npu as npu
from attnkit.compat._torch_npu._operator import OPERATORS
from tests.compat.torch_npu import formulas as f
from tests.support.accuracy import assert_identical


def small(dtype=torch.float32):
    """x1 and x2, small enough for the default epsilon to matter."""
    return (torch.randn(2, 3, 5, 32) / 500).to(dtype)


@pytest.mark.parametrize("epsilon", [{}, {"epsilon": 1e-4}])
@pytest.mark.parametrize("axes", [1, 2])
def test_norms(axes, epsilon, dtype):
    (x1, x2), (gamma, beta) = small(dtype), torch.randn(2, *(5, 32)[-axes:])
    n, rstd = f.normed(x1, axes, **epsilon)
    for operator, name, weight in (
        (npu.npu_rms_norm, "self", gamma),
        (npu.npu_gemma_rms_norm, "self", 1 + gamma),
        (OPERATORS["_C_ascend", "npu_gemma_rms_norm"], "x", 1 + gamma),
    ):
        results = f.both_ways(operator, {name: x1, "gamma": gamma} | epsilon)
        list(map(f.close, results, (n * weight, rstd), (dtype, torch.float32)))
        assert len(results) == 2
    summed = x1.double() + x2
    n, rstd = f.normed(summed, axes, **epsilon)
    for operator, bias in (
        (npu.npu_add_rms_norm, {}),
        (OPERATORS["_C_ascend", "npu_add_rms_norm_bias"], {"beta": beta}),
    ):
        y, *others = f.both_ways(operator, {"x1": x1, "x2": x2, "gamma": gamma} | bias | epsilon)
        f.close(y, n * gamma + bias.get("beta", 0), dtype)
        f.close(others[0], rstd)
        assert torch.equal(others[1], x1 + x2)


@pytest.mark.parametrize("div_mode", [True, False])
@pytest.mark.parametrize("with_beta", [True, False])
def test_add_rms_norm_quant(with_beta, div_mode):
    (x1, x2), (gamma, beta) = small(torch.bfloat16), torch.randn(2, 32).bfloat16()
    scales = [(torch.rand(size) / 50 + 0.01).pow(1 if div_mode else -1).bfloat16() for size in (32, 1)]
    zero_points = torch.randint(-20, 20, (32,), dtype=torch.int32)
    arguments = {"x1": x1, "x2": x2, "gamma": gamma, "scales1": scales[0], "zero_points1": None}
    arguments |= {"beta": beta if with_beta else None, "scales2": scales[1], "zero_points2": zero_points}
    *quantised, summed = f.both_ways(npu.npu_add_rms_norm_quant, arguments, **{} if div_mode else {"div_mode": False})
    y = f.normed(x1.double() + x2)[0] * gamma + beta * with_beta
    for actual, scale, shift in zip(quantised, scales, (0, zero_points), strict=True):
        f.same_quantised(actual, (y / scale if div_mode else y * scale) + shift)
    assert torch.equal(summed, x1 + x2)
    unscaled = npu.npu_add_rms_norm_quant(x1, x2, 20 * gamma, scales[0], zero_points, div_mode=div_mode)[1]
    f.same_quantised(unscaled, f.normed(x1.double() + x2)[0] * (20 * gamma))


@pytest.mark.parametrize(
    ("smooth", "mask", "wanted"),
    [(0, None, (1, 0)), (1, None, (1, 0)), (2, None, (1, 1)), (2, [False, True], (0, 1)), (0, [False, False], (0, 0))],
)
def test_add_rms_norm_dynamic_quant(smooth, mask, wanted):
    (x1, x2), (gamma, beta, *factors) = small(torch.bfloat16), torch.randn(4, 32).bfloat16()
    keywords = {f"smooth_scale{k + 1}": factors[k] for k in range(smooth)} | {"beta": beta, "output_mask": mask}
    results = f.both_ways(npu.npu_add_rms_norm_dynamic_quant, {"x1": x1, "x2": x2, "gamma": gamma}, **keywords)
    assert torch.equal(results[2], x1 + x2)
    for k, (quantised, scale) in enumerate(zip(results[:2], results[3:], strict=True)):
        z = (f.normed(x1.double() + x2)[0] * gamma + beta) * (factors[k] if k < smooth else 1)
        if wanted[k]:
            f.close(scale, z.abs().amax(-1) / 127)
            f.same_quantised(quantised, z / scale[..., None])
        else:
            assert_identical((quantised, scale), (torch.tensor(0, dtype=torch.int8), torch.tensor(0.0)))


@pytest.mark.parametrize(("dst_type", "largest"), [(None, 127), (torch.quint4x2, 7)])
@pytest.mark.parametrize("groups", [None, 0, 3])
def test_dynamic_quant(groups, dst_type, largest):
    x, smooth = torch.randn(2, 3, 16).half(), torch.randn(3, 16).half()
    x[0, 1] = 0
    keywords, factors = {
        None: ({}, 1),
        0: ({"smooth_scales": smooth[0]}, smooth[0]),
        3: (
            {"smooth_scales": smooth, "group_index": torch.tensor([2, 2, 6])},
            smooth[[0, 0, 2, 2, 2, 2]].view(x.shape),
        ),
    }[groups]
    quantised, scale = f.both_ways(npu.npu_dynamic_quant, {"input": x}, dst_type=dst_type, **keywords)
    z = x.double() * factors
    expected = z.abs().amax(-1) / largest
    expected[0, 1] = 1
    f.close(scale, expected)
    if dst_type:
        assert quantised.dtype == torch.int32
        quantised = (
            (quantised[..., None] << torch.arange(28, -1, -4, dtype=torch.int32) >> 28).flatten(-2).to(torch.int8)
        )
    f.same_quantised(quantised, z / expected[..., None], largest)


def test_add_rms_norm_dynamic_quant_to_int4():
    (x1, x2), gamma = small(), torch.randn(32)
    quantised, _, summed, scale, _ = npu.npu_add_rms_norm_dynamic_quant(x1, x2, gamma, y_dtype=torch.quint4x2)
    wanted = npu.npu_dynamic_quant(npu.npu_add_rms_norm(x1, x2, gamma)[0], dst_type=torch.quint4x2)
    assert_identical((quantised, scale, summed), (*wanted, x1 + x2))


@pytest.mark.parametrize(("dtype", "numbers"), [(torch.int8, (1, 258)), (torch.quint4x2, (16, 285))])
def test_a_dtype_may_be_given_by_number(dtype, numbers):
    x, one = torch.randn(3, 16), torch.ones(16)
    calls = [
        lambda given: npu.npu_dynamic_quant(x, dst_type=given),
        lambda given: npu.npu_add_rms_norm_dynamic_quant(x, x, one, y_dtype=given),
        lambda given: npu.npu_add_rms_norm_quant(x, x, one, one, None, dst_type=given),
    ]
    for call in calls if dtype == torch.int8 else calls[:2]:
        for number in numbers:
            assert_identical(call(number), call(dtype))
        for number, error in ((0, NotImplementedError), (290, NotImplementedError), (99, ValueError)):
            with pytest.raises(error, match="type is"):
                call(number)


def test_dynamic_quant_rounds_ties_to_even():
    assert npu.npu_dynamic_quant(torch.tensor([[127, 0.5, 1.5, -2.5]]))[0].tolist() == [[127, 0, 2, -2]]


def test_rotary(dtype):
    x, (cos, sin), matrix = torch.randn(2, 3, 5, 8).to(dtype), torch.randn(2, 2, 1, 5, 8).to(dtype), torch.randn(8, 8)
    exact, pairs = x.double(), f.half_turned(x.unflatten(-1, (4, 2))).flatten(-2)
    for rest, turned in (
        ({}, f.half_turned(x)),
        ({"rotary_mode": "interleave"}, pairs),
        ({"rotary_mode": "half", "rotate": matrix}, exact @ matrix.double()),
    ):
        actual = f.both_ways(npu.npu_rotary_mul, {"self": x, "r1": cos, "r2": sin} | rest)
        f.close(actual, exact * cos + turned.double() * sin, dtype)
    f.close(
        f.both_ways(npu.npu_interleave_rope, {"x": x, "cos": cos, "sin": sin}), f.interleave_rope(x, cos, sin), dtype
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "shapes",
    [
        [(8,), (8,), (8,)],
        [(3, 8), (8,), (3, 8)],
        [(5, 3, 8), (1, 3, 8), (1, 3, 8)],
        [(2, 3, 5, 8), (3, 1, 8), (3, 1, 8)],
        [(2, 3, 5, 8), (1, 3, 1, 8), (1, 3, 1, 8)],
        [(2, 3, 5, 8), (5, 8), (2, 1, 1, 8)],
        [(2, 2, 3, 5, 8), (2, 1, 3, 1, 8), (8,)],
        [(2, 0, 5, 8), (5, 8), (5, 8)],
    ],
)
def test_rotary_of_any_rank_has_gradients_to_its_tables(shapes, dtype):
    x, cos, sin = leaves = [torch.randn(*shape, 3, dtype=dtype)[..., 0].requires_grad_() for shape in shapes]
    dout = torch.randn_like(x)
    for actual, wanted in (
        (npu.npu_rotary_mul(*leaves), x * cos + f.half_turned(x) * sin),
        (npu.npu_interleave_rope(*leaves), f.interleave_rope(*leaves).to(dtype)),
    ):
        torch.testing.assert_close(*[(out, *torch.autograd.grad(out, leaves, dout)) for out in (actual, wanted)])
