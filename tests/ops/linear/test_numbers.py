"""`linear` and its fused form, against their formulas in float64."""

import pytest
import torch
from torch.nn import functional

import attnkit
from attnkit.ops.linear import fused_linear
from attnkit.ops.linear.lower import Fusion
from attnkit.problem.activation import Activation
from tests.support.accuracy import assert_accurate, assert_identical
from tests.support.linear_formula import numbers_of, product
from tests.support.memory import STRIDES, guarded
from tests.support.process import threads

TOKENS = [1, 5, 14, 53]
"""One for each method: a single token, one micro-tile, several, and packed weights."""


def check_linear(x, weight, bias=None, scale=None):
    out, numbers = attnkit.linear(x, weight, bias, weight_scale=scale), numbers_of(weight, scale)
    assert out.dtype == x.dtype
    with threads(1):
        assert_accurate(out, product(x.double(), numbers, bias), product(x, numbers, bias))
    return out


def drawn(dtype, *shapes):
    return [torch.randn(shape).to(dtype) for shape in shapes]


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("transposed", [False, True], ids=["rows", "transposed"])
def test_round_and_ragged_sizes(backend, tokens, transposed, dtype):
    for outputs, channels in [(192, 128), (131, 75), (64, 1102), (128, 800), (1, 40), (70, 1)]:
        x, weight, bias = drawn(dtype, (tokens, channels), (outputs, channels), (outputs,))
        check_linear(x, weight.T.contiguous().T if transposed else weight, bias)


@pytest.mark.each_value
@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize(("stored", "group"), [("int8", 0), ("int4", 16), ("int4", 32), ("int4", 128)])
def test_quantised_weights(backend, tokens, stored, group, dtype):
    for outputs, channels in [(131, 640), (33, max(group, 64)), (33, 9 * max(group, 64)), (35, 3 * group or 75)]:
        x, weight, bias = drawn(dtype, (tokens, channels), (outputs, channels), (outputs,))
        quantised, scale = attnkit.quantise_weight(weight, stored, group_size=group)
        check_linear(x, quantised, bias, scale)
    check_linear(x, quantised.T.contiguous().T, None, STRIDES["every other element"](scale))


@pytest.mark.parametrize("strides", STRIDES)
@pytest.mark.parametrize("tokens", [2, 24])
def test_any_strides(backend, strides, tokens):
    check_linear(*map(STRIDES[strides], drawn(torch.bfloat16, (2, tokens, 96), (128, 96), (128,))))


@pytest.mark.parametrize("shape", [(2, 70, 1), (14, 40, 75), (53, 128, 64), (1300, 33, 1030)], ids=str)
def test_transposed_activations_are_read_where_they_lie(shape, dtype):
    tokens, outputs, channels = shape
    x, weight = drawn(dtype, (channels, tokens), (outputs, channels))
    expected = check_linear(x.T.contiguous(), weight)
    for side in ("start", "end"):
        assert_identical(attnkit.linear(guarded(x, side).T, weight), expected)


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("tokens", TOKENS)
def test_no_access_outside_the_tensors(backend, tokens, side):
    for channels in (64, 48, 37):
        x, weight, bias = drawn(torch.bfloat16, (tokens, channels), (67, channels), (67,))
        forms = [(weight, None), (weight.T.contiguous().T, None), attnkit.quantise_weight(weight, "int8")]
        forms += [attnkit.quantise_weight(weight, "int4", group_size=16)] if channels % 16 == 0 else []
        for stored, scale in forms:
            fenced = [tensor if tensor is None else guarded(tensor, side) for tensor in (x, stored, bias, scale)]
            expected = attnkit.linear(x, stored, bias, weight_scale=scale)
            assert_identical(attnkit.linear(*fenced[:3], weight_scale=fenced[3]), expected)


@pytest.mark.parametrize("shape", [(1, 700, 512), (7, 300, 512), (900, 40, 1500), (3, 8320, 400)], ids=str)
@pytest.mark.parametrize("transposed", [False, True], ids=["rows", "transposed"])
def test_the_thread_count_changes_no_bit(shape, transposed):
    tokens, outputs, channels = shape
    x, weight = drawn(torch.float32, (tokens, channels), (outputs, channels))
    weight = weight.T.contiguous().T if transposed else weight
    with threads(1):
        expected = check_linear(x, weight)
    for count in (2, 5, 2):
        with threads(count):
            assert_identical(attnkit.linear(x, weight), expected)


def test_nan_and_infinity_stay_in_their_row_and_column(backend, dtype):
    for tokens in (5, 53):
        x, weight = drawn(dtype, (tokens, 75), (40, 75))
        x[1, 74], weight[7, 74] = torch.nan, torch.inf
        check_linear(x, weight)


@pytest.mark.parametrize("stored", ["int8", "int4"])
def test_the_largest_integers_overflow_no_sum(backend, stored):
    x = torch.full((1, 128), -1.9921875, dtype=torch.bfloat16)
    quantised, scale = attnkit.quantise_weight(drawn(torch.bfloat16, (32, 128))[0], stored)
    for byte in (0x77, 0x7F, 0x80, 0x88):
        quantised.view(torch.uint8).fill_(byte)
        check_linear(x, quantised, None, scale)


FUSIONS = {
    "q, k and v after Llama's norm": (Fusion(eps=1e-5, round_first=True), (96, 35, 35), ("norm_weight",)),
    "SwiGLU after Gemma's norm": (
        Fusion(Activation.SILU, True, 1e-6, weight_plus_one=True),
        (83, 83),
        ("norm_weight",),
    ),
    "GELU after LayerNorm": (Fusion(Activation.GELU, eps=1e-5, centred=True), (83,), ("norm_weight", "norm_bias")),
    "GELU's tanh form": (Fusion(Activation.GELU_TANH), (83,), ()),
    "ReLU and a residual": (Fusion(Activation.RELU), (83,), ("residual",)),
}


def one_by_one(tensors, fusion, dtype):
    given = {name: x.to(dtype) for name, x in tensors.items()}
    x = given["x"]
    if "norm_weight" in given:
        wide = x.to(torch.promote_types(dtype, torch.float32))
        n = (functional.layer_norm if fusion.centred else functional.rms_norm)(wide, x.shape[-1:], eps=fusion.eps)
        factor = given["norm_weight"].to(wide.dtype) + fusion.weight_plus_one
        x = ((n.to(dtype) if fusion.round_first else n) * factor + given.get("norm_bias", 0)).to(dtype)
    ys = [product(x, given[f"weight{i}"], given[f"bias{i}"]) for i in ("", "1", "2") if f"weight{i}" in given]
    if len(ys) == 3:
        return ys
    return [fusion.activation.of(ys[0]) * (ys[1] if fusion.gated else 1) + given.get("residual", 0)]


@pytest.mark.parametrize("tokens", [1, 14, 53])
@pytest.mark.parametrize("name", FUSIONS)
def test_a_fusion_gives_what_its_operators_do_one_by_one(backend, name, tokens, dtype):
    fusion, outputs, extras = FUSIONS[name]
    shapes = {"x": (tokens, 72)} | {extra: (tokens, 83) if extra == "residual" else (72,) for extra in extras}
    for suffix, count in zip(("", "1", "2"), outputs, strict=False):
        shapes |= {f"weight{suffix}": (count, 72), f"bias{suffix}": (count,)}
    tensors = {
        key: (torch.randn(shape) / (4 if key.startswith("weight") else 1)).to(dtype) for key, shape in shapes.items()
    }
    if backend == "triton":
        with pytest.raises(NotImplementedError, match="does not support linear layers fused with"):
            fused_linear(tensors, fusion)
        return
    found = fused_linear(dict(tensors), fusion)
    found = found if isinstance(found, tuple) else [found]
    for out, exact, plain in zip(found, *(one_by_one(tensors, fusion, x) for x in (torch.float64, dtype)), strict=True):
        assert_accurate(out, exact, plain)
        differing = (out != plain)[exact.abs() > 0.01]  # PyTorch's GELU has few right digits in its tail
        assert dtype == torch.float32 or differing.float().mean() < 0.05, "it rounds where they do"
