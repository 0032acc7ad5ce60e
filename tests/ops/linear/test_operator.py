"""`linear` as a stand-in for `F.linear`: its rarer forms, its errors, autocast, the compiler and export."""

import io

import pytest
import torch
from torch.nn import functional

import attnkit
from tests.support.accuracy import assert_identical
from tests.support.linear_formula import numbers_of

STORED = [None, "int8", "int4"]


def layer(stored, outputs=24, channels=64, dtype=torch.float32):
    weight, bias = torch.randn(outputs, channels).to(dtype), torch.randn(outputs).to(dtype)
    weight, scale = attnkit.quantise_weight(weight, stored) if stored else (weight, None)
    return {"weight": weight, "bias": bias, "weight_scale": scale}


def with_gradients(function, *tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = function(*leaves)
    return out, *torch.autograd.grad(out.sin().sum(), leaves)


SHAPES = {
    "x of one axis": [(8,), (5, 8), (5,)],
    "x of five axes": [(2, 1, 3, 2, 8), (5, 8), (5,)],
    "weight of one axis": [(2, 3, 8), (8,)],
    "both of one axis": [(8,), (8,)],
    "weight of one axis, and a bias": [(2, 3, 8), (8,), ()],
    "one bias for all": [(3, 8), (5, 8), ()],
    "bias of (1,)": [(3, 8), (5, 8), (1,)],
    "bias for each row": [(3, 8), (5, 8), (3, 1)],
    "bias for each result": [(2, 3, 8), (5, 8), (3, 5)],
    "no rows": [(0, 8), (5, 8), (5,)],
    "no rows in the middle": [(2, 0, 8), (5, 8), (5,)],
    "no outputs": [(3, 8), (0, 8), (0,)],
    "no channels": [(3, 0), (5, 0), (5,)],
    "no channels and no bias": [(3, 0), (5, 0)],
    "no channels in one axis": [(0,), (0,)],
}


@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
def test_shapes_mean_what_they_do_to_pytorch(backend, shapes):
    def formula(x, weight, bias=0):
        return functional.linear(x, weight) + bias

    tensors = [torch.randn(shape) for shape in shapes]
    expected = with_gradients(formula, *tensors)
    torch.testing.assert_close(with_gradients(attnkit.linear, *tensors), expected)
    torch.testing.assert_close(attnkit.linear(*tensors), expected[0])


@pytest.mark.parametrize(("rows", "outputs", "channels"), [(0, 5, 32), (3, 0, 32), (3, 5, 0)])
@pytest.mark.parametrize("stored", ["int8", "int4"])
def test_empty_sizes_beside_a_quantised_weight(stored, rows, outputs, channels):
    weight = torch.ones(outputs, channels // 8).int() if stored == "int4" else torch.ones(outputs, channels).char()
    scale = torch.ones(outputs, channels // 32) if stored == "int4" else torch.ones(outputs)
    x, bias = torch.randn(rows, channels), torch.randn(outputs)
    out, dx, dscale = with_gradients(lambda x, scale: attnkit.linear(x, weight, bias, weight_scale=scale), x, scale)
    assert_identical((out, dx, dscale), (bias.expand(rows, -1), torch.zeros_like(x), torch.zeros_like(scale)))


def freed(x):
    x.untyped_storage().resize_(0)
    return x


ones = torch.ones
ERRORS = [
    (None, {"x": None}, "x is of type NoneType, but must be a tensor"),
    (None, {"weight": None}, "weight is of type NoneType, but must be a tensor"),
    (None, {"bias": 1.0}, "bias is of type float"),
    (None, {"x": ones(3, 64).double()}, "x has dtype float64, but must be float16, bfloat16 or float32"),
    (None, {"x": ones(())}, r"x has shape \(\)"),
    (None, {"x": ones(3, 64).to_sparse()}, "x is a torch.sparse_coo tensor"),
    (None, {"x": freed(ones(3, 64))}, "x needs 768 bytes, but its storage holds 0"),
    (None, {"x": ones(3, 63)}, r"weight has shape \(24, 64\), but must be \(outputs, 63\)"),
    (None, {"weight": ones(24, 64).half()}, "weight has dtype float16, but must be float32, int8 or int32"),
    (None, {"weight": ones(24, 64, 1)}, r"weight has shape \(24, 64, 1\)"),
    (None, {"weight": ones(63), "bias": None}, r"weight has shape \(63,\)"),
    (None, {"weight": ones(24, 64, device="meta")}, "weight is on meta, but x is on cpu"),
    (None, {"bias": ones(24).half()}, "bias has dtype float16, but must be float32"),
    (None, {"bias": ones(1).half()}, "bias has dtype float16, but must be float32"),
    (None, {"bias": ones(23)}, r"bias has shape \(23,\), but must be one that broadcasts to .*\(3, 24\)"),
    (None, {"bias": ones(2, 3, 24)}, r"bias has shape \(2, 3, 24\)"),
    (None, {"bias": ones(1, device="meta")}, "bias is on meta, but x is on cpu"),
    (None, {"bias": freed(ones(1))}, "bias needs 4 bytes"),
    (None, {"x": ones(0, 64), "bias": freed(ones(24))}, "bias needs 96 bytes"),
    (None, {"weight_scale": ones(24)}, "weight_scale is a tensor .* must be None when weight is float32"),
    ("int8", {"weight_scale": None}, "weight_scale is None, but is required when weight is int8"),
    ("int8", {"weight_scale": [1.0]}, "weight_scale is of type list"),
    ("int8", {"weight_scale": ones(24).int()}, "weight_scale has dtype int32"),
    ("int8", {"weight_scale": ones(24, 2)}, r"weight_scale has shape \(24, 2\), but must be \(24,\) or \(24, 1\)"),
    ("int4", {"x": ones(3, 8)}, r"weight has shape \(24, 8\), but must be \(outputs, 8 / 8\)"),
    ("int4", {"weight_scale": ones(24)}, r"weight_scale has shape \(24,\), but must be \(24, 64 / group size\)"),
    *(("int4", {"weight_scale": ones(24, groups)}, "a power of two from 16") for groups in (0, 3, 8, 128)),
]


@pytest.mark.parametrize(("stored", "changes", "message"), ERRORS, ids=[message for *_, message in ERRORS])
def test_errors(stored, changes, message):
    call = {"x": ones(3, 64), **layer(stored)}
    attnkit.linear(**call)
    with pytest.raises(ValueError, match=message):
        attnkit.linear(**call | changes)


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_narrows_as_it_does_for_pytorch(narrow):
    x, (weight, bias, _) = torch.randn(3, 64).half(), layer(None).values()
    with torch.autocast("cpu", narrow):
        ours, theirs = (with_gradients(function, x, weight, bias) for function in (attnkit.linear, functional.linear))
    assert [x.dtype for x in ours] == [x.dtype for x in theirs]
    assert_identical(ours, with_gradients(lambda *xs: attnkit.linear(*(x.to(narrow) for x in xs)), x, weight, bias))


@pytest.mark.parametrize("stored", STORED[1:])
def test_autocast_leaves_a_quantised_weight_and_its_scale(stored):
    x, call = torch.randn(3, 64), layer(stored)
    with torch.autocast("cpu"):
        out = attnkit.linear(x, **call)
    assert_identical(out, attnkit.linear(x.bfloat16(), **call | {"bias": call["bias"].bfloat16()}))


@pytest.mark.parametrize("stored", STORED)
def test_one_compiled_graph_serves_every_size_and_its_gradients(stored, compile_only_once):
    def run(function, x, weight, bias, weight_scale):
        if stored:
            return with_gradients(lambda x, b, s: function(x, weight, b, weight_scale=s), x, bias, weight_scale)
        return with_gradients(function, x, weight, bias)

    compiled = torch.compile(attnkit.linear, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, outputs, channels in [((2, 5), 24, 96), ((3, 17), 40, 128)]:
        call = {"x": torch.randn(*rows, channels), **layer(stored, outputs, channels)}
        torch.testing.assert_close(run(compiled, **call), run(attnkit.linear, **call))


@pytest.mark.parametrize("stored", STORED)
def test_the_registered_operator(stored):
    call = [torch.randn(2, 3, 64), *layer(stored).values()]
    call = [x if x is None else x.requires_grad_(x.is_floating_point()) for x in call]
    torch.library.opcheck(torch.ops.attnkit.linear.default, call)


class Quantised(torch.nn.Module):
    def __init__(self, stored):
        super().__init__()
        for name, tensor in layer(stored).items():
            self.register_buffer(name, tensor)

    def forward(self, x):
        return attnkit.linear(x, self.weight, self.bias, weight_scale=self.weight_scale)


@pytest.mark.parametrize("stored", STORED)
def test_an_exported_program_serves_other_lengths(stored):
    module, file, x = Quantised(stored), io.BytesIO(), torch.randn(2, 50, 64)
    program = torch.export.export(module, (torch.randn(2, 5, 64),), dynamic_shapes=({1: torch.export.Dim("length")},))
    assert "attnkit.linear" in str(program.graph)
    torch.export.save(program, file)
    assert_identical(torch.export.load(io.BytesIO(file.getvalue())).module()(x), module(x))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap():
    x, call = torch.randn(4, 3, 64), layer("int8")
    expected = functional.linear(x, numbers_of(call["weight"], call["weight_scale"]).float(), call["bias"])
    torch.testing.assert_close(torch.vmap(lambda x: attnkit.linear(x, **call))(x), expected)
