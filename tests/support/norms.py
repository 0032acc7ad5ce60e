"""Calls of the norms, and when their results count as right."""

import math

import torch

import attnkit
from tests.support import norm_formula
from tests.support.accuracy import assert_accurate
from tests.support.memory import STRIDES
from tests.support.process import threads

PLAIN = ("rms_norm", "layer_norm")
QUANTS = ("static", "dynamic_symmetric", "dynamic_asymmetric")
LONG = 16384 + 37
"""The CPU backend reads a row this long again for each pass, in segments."""

SHAPES = {  # (rows, channels)
    "width 1": [((70,), (1,)), ((5, 9), (1, 1))],
    "odd": [((67,), (13,)), ((3, 11), (33,)), ((2, 1, 17), (100,)), ((33,), (2049,))],
    "width 64": [((37,), (64,)), ((70, 9), (64,))],
    "long": [((3,), (LONG,)), ((), (LONG,)), ((2,), (2, LONG)), ((2,), (16384,))],
    "several axes": [((35,), (3, 16)), ((4, 9), (2, 5, 7)), ((33,), (4, 1, 19)), ((), (40, 24))],
}


def run(name, call, **changes):
    """The results, always as a tuple."""
    results = getattr(attnkit, name)(**call | changes)
    return results if isinstance(results, tuple) else (results,)


def check_norm(name, call, **changes):
    """Runs the function of that name, holds every result to the error rule, and returns them by name."""
    call = call | changes
    expected = expectations(name, call)
    return assert_as_expected(run(name, call), *expected, call["x"])


def expectations(name, call):
    formula = getattr(norm_formula, name)
    with threads(1):  # PyTorch's sums, and so the bound, would depend on the thread count
        exact, plain = formula(**call), formula(**call, precision=call["x"].dtype)
    return exact, {result: values.clone() for result, values in plain.items()}


def assert_as_expected(results, exact, plain, x):
    results = dict(zip(exact, results, strict=True))
    for name, result in results.items():
        assert result.dtype == norm_formula.dtype_of(name, x), name
        if name == "quantised":
            _assert_quantised(result, exact[name], plain[name])
        elif name == "offset":
            assert result.shape == exact[name].shape
            assert ((result - exact[name]).abs() <= _slack_in_steps(exact[name], plain[name])).all()
        else:
            assert_accurate(result, exact[name], plain[name], name)
    return results


def _assert_quantised(quantised, exact, plain):
    """Each is the nearest integer to some number that the error rule allows."""
    assert quantised.shape == exact.shape
    assert ((quantised - exact).abs() <= 0.5 + _slack_in_steps(exact, plain)).all()


def _slack_in_steps(exact, plain):
    """The error rule, with its one rounding taken at 128: an offset is the difference of two numbers that large."""
    return 2 * (plain - exact).abs().max() + 128 * torch.finfo(torch.float32).eps if exact.numel() else 0


def full_call(name, shape, dtype=torch.float32, quant=None):
    """A call over the last axis that has every tensor and asks for every result."""

    def normal(*sizes):
        return torch.randn(sizes).to(dtype)

    x, width = normal(*shape), shape[-1]
    if name == "ada_layer_norm":
        return {"x": x.view(2, -1, width), "scale": normal(2, width), "shift": normal(2, width)}
    if name == "gather_pre_rms_norm":
        indices = (torch.arange(len(x)) * 4) % 5
        return {"x": x, "residual": normal(5, width), "indices": indices, "weight": normal(width)}
    if name == "rms_norm_backward":
        rstd = norm_formula.rms_norm(x, return_rstd=True)["rstd"].float()
        return {"grad_out": normal(*shape), "x": x, "rstd": rstd, "weight": normal(width)}
    call = {"x": x, "residual": normal(*shape)} | {key: normal(width) for key in ("weight", "bias", "input_bias")}
    call |= {"zoom_scale": 0.75, "return_sum": True, "return_rstd": True}
    if name == "layer_norm":
        call |= {"return_mean": True, "return_variance": True}
    if quant == "static":
        call |= {"quant_scale": torch.tensor([0.03]), "quant_offset": torch.tensor([-5], dtype=torch.int8)}
    return call | ({"quant": quant, "return_normed": True} if quant else {})


EVERY_KIND = [(name, quant) for name in PLAIN for quant in (None, *QUANTS)]
EVERY_KIND += [(name, None) for name in ("ada_layer_norm", "gather_pre_rms_norm", "rms_norm_backward")]


def random_call(random, name, shapes, dtype, quants=(None, None, *QUANTS)):
    """Of `rms_norm` or `layer_norm`. Every tensor has strides of its own."""
    rows, channels = random.choice(shapes)
    shape, generator = rows + channels, torch.Generator().manual_seed(random.randrange(2**31))

    def normal(sizes, dtype):
        values = (torch.randn(sizes, generator=generator) + 0.25).to(dtype)
        return STRIDES[random.choice(["contiguous"] * 6 + [*STRIDES])](values) if sizes else values

    def parameter():
        axes = random.choice([len(channels), len(channels), random.randint(0, len(shape))])
        sizes = (1,) * random.choice([0, 0, 1, 5]) + shape[len(shape) - axes :]
        return normal(sizes, random.choice([dtype, torch.float32]))

    def maybe(chance=0.5):
        return random.random() < chance

    call = {"x": normal(shape, dtype), "eps": random.choice([1e-5, 1e-6, 0.1])}
    call["begin_norm_axis"] = random.choice([len(rows), -len(channels)])
    call |= {key: parameter() for key, chance in (("weight", 0.8), ("bias", 0.5), ("input_bias", 0.4)) if maybe(chance)}
    if maybe():
        call |= {"residual": normal(shape, dtype), "zoom_scale": random.choice([1.0, 0.5, -2.0])}
    call |= {"return_sum": maybe(), "gemma": maybe(0.3)} if name == "rms_norm" else {"return_sum": maybe()}
    if math.prod(rows) >= 24:  # the error rule compares two maxima, which says little about a handful of numbers
        moments = ("rstd",) if name == "rms_norm" else ("mean", "variance", "rstd")
        call |= {f"return_{moment}": maybe() for moment in moments}
    if quant := random.choice(quants):
        call |= {"quant": quant, "return_normed": maybe()}
    if quant == "static":
        scale_dtype = random.choice([dtype, torch.float32, torch.float64])
        call["quant_scale"] = torch.full(random.choice([(), (1,)]), random.choice([0.02, -0.05]), dtype=scale_dtype)
        call["quant_offset"] = torch.tensor([random.randint(-20, 20)], dtype=torch.int8) if maybe() else None
    return call
