"""Bad calls get a ValueError that names the argument, and nothing is written."""

import math
from contextlib import nullcontext

import pytest
import torch

from tests.support.accuracy import assert_identical
from tests.support.memory import map_tensors
from tests.support.norms import full_call, run

ones = torch.ones
STATIC = {"quant": "static", "quant_scale": ones(1), "out": None}


@pytest.fixture(params=["direct", "registered"])
def refused(request):
    """Any mode sends a call through the registered operator."""

    def check(name, call, message):
        tensors = {key: x for key, x in call.items() if torch.is_tensor(x) and not x.is_meta}
        before = map_tensors(torch.clone, tensors)
        mode = torch.device("cpu") if request.param == "registered" else nullcontext()
        with mode, pytest.raises(ValueError, match=message):
            run(name, call)
        assert_identical(tensors, before)

    return check


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": None}, "x is of type NoneType"),
        ({"x": ones(6, 8).double()}, "x has dtype float64"),
        ({"x": ones(6, 0)}, r"x has shape \(6, 0\)"),
        ({"x": ones(())}, r"x has shape \(\)"),
        ({"weight": [1.0]}, "weight is of type list"),
        ({"weight": ones(7)}, r"weight has shape \(7,\)"),
        ({"weight": ones(6, 1)}, r"weight has shape \(6, 1\)"),
        ({"bias": ones(2, 6, 8)}, r"bias has shape \(2, 6, 8\)"),
        ({"input_bias": ones(8).half()}, "input_bias has dtype float16, but must be float32"),
        ({"residual": ones(8)}, r"residual has shape \(8,\), but must be \(6, 8\)"),
        ({"residual": ones(6, 8).half()}, "residual has dtype float16"),
        ({"bias": ones(8, device="meta")}, "bias is on meta"),
        *[({"eps": eps}, "eps is") for eps in (0, -1e-5, math.nan, math.inf, None, [1e-5])],
        *[({"begin_norm_axis": axis}, "begin_norm_axis is") for axis in (2, -3, 0.5)],
        ({"zoom_scale": math.inf}, "zoom_scale is inf"),
        ({"return_sum": "yes"}, "return_sum is 'yes'"),
        ({"return_normed": True}, "return_normed is True"),
        ({"quant": "dynamic"}, "quant is 'dynamic'"),
        ({"quant_scale": ones(1)}, "quant_scale is given"),
        (STATIC | {"quant": "dynamic_symmetric"}, "quant_scale is given"),
        (STATIC | {"quant_scale": None}, "quant_scale is None"),
        (STATIC | {"quant_scale": ones(8)}, r"quant_scale has shape \(8,\)"),
        (STATIC | {"quant_scale": ones(1).int()}, "quant_scale has dtype int32"),
        (STATIC | {"quant_offset": ones(1)}, "quant_offset has dtype float32"),
        ({"quant": "dynamic_symmetric"}, "out has dtype float32, but must be int8, like the result"),
        ({"out": ones(1, 6, 8)}, r"out has shape \(1, 6, 8\), but must be \(6, 8\), like the result"),
        ({"sum_out": ones(6, 9)}, r"sum_out has shape \(6, 9\), but must be \(6, 8\), like the result"),
        ({"sum_out": ones(6, 8).half()}, "sum_out has dtype float16, but must be float32, like the result"),
        ({"sum_out": ones(6, 8, device="meta")}, "sum_out is on meta, but x is on cpu"),
        ({"sum_out": ones(8).expand(6, 8)}, "sum_out has strides"),
    ],
)
def test_bad_arguments(refused, name, changes, message):
    call = full_call(name, (6, 8))
    refused(name, call | {"out": call["x"], "sum_out": call["residual"]} | changes, message)


def test_overlapping_targets(refused, name):
    call, buffer = full_call(name, (8, 8)), torch.randn(9, 8)
    early, late = buffer[:8], buffer[1:]
    for changes in [
        {"x": early, "out": late},
        {"x": late, "out": early},
        {"x": early, "out": early.T},
        {"residual": early, "out": call["x"], "sum_out": late},
        {"out": early, "sum_out": early},
        {"out": early, "sum_out": late},
        {"weight": early[3], "out": early},
        {"bias": early, "sum_out": early},
        {"x": early, "quant": "dynamic_symmetric", "out": early.view(torch.int8)[:, :8]},
    ]:
        refused(name, call | changes, "out shares memory with")


@pytest.mark.parametrize("scale", [0.0, math.nan, -math.inf])
def test_a_bad_static_scale(backend, refused, name, scale):
    call = full_call(name, (6, 8), quant="static")
    run(name, call)  # a call of this kind is now cached
    call["quant_scale"].fill_(scale)
    refused(name, call | {"sum_out": call["residual"]}, f"quant_scale is {scale}")


@pytest.mark.parametrize("index", [-1, 5, 2**40])
def test_an_index_out_of_range(backend, refused, index):
    call = full_call("gather_pre_rms_norm", (6, 8))
    run("gather_pre_rms_norm", call)
    call["indices"][4] = index
    refused("gather_pre_rms_norm", call, rf"indices\[4\] is {index}, but the residual has 5 rows")


@pytest.mark.parametrize(
    ("name", "argument", "values"),
    [
        ("ada_layer_norm", "x", [ones(6, 8), ones(2, 3, 8).int()]),
        (
            "ada_layer_norm",
            "scale",
            [None, ones(8), ones(3, 8), ones(0, 8), ones(2, 2, 8), ones(2, 7), ones(2, 8).half()],
        ),
        ("ada_layer_norm", "shift", [ones(1, 8), ones(2, 1, 8), ones(2, 8).double()]),
        ("gather_pre_rms_norm", "x", [ones(1, 6, 8)]),
        ("gather_pre_rms_norm", "residual", [ones(5, 7), ones(8), ones(0, 8), ones(5, 8).half()]),
        ("gather_pre_rms_norm", "indices", [None, ones(6), ones(5).int(), ones(6, 1).int()]),
        ("gather_pre_rms_norm", "weight", [None, ones(6, 8), ones(1)]),
        ("rms_norm_backward", "grad_out", [ones(5, 8), ones(6, 8).half()]),
        ("rms_norm_backward", "rstd", [None, ones(5), ones(6).half()]),
        ("rms_norm_backward", "weight", [ones(()), ones(7), ones(1, 6, 8), ones(8).half()]),
    ],
)
def test_bad_arguments_of_the_other_functions(refused, name, argument, values):
    for value in values:
        refused(name, full_call(name, (6, 8)) | {argument: value}, f"{argument} (has|is|needs) ")
