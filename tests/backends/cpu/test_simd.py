"""Vector conversions and functions, against PyTorch, on every ISA."""

import ctypes
import math

import pytest
import torch

from attnkit.backends.cpu import isa as isas
from attnkit.backends.cpu.simd.exp import exp, soft_cap
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.vector import LANES, isa
from attnkit.problem.view import Element
from attnkit.runtime import kernel
from attnkit.runtime.instructions import flush_denormals, pointer, set_float_mode
from attnkit.runtime.language import instruction, step
from attnkit.runtime.record import Record
from tests.support import quantisation

ROUGH = {"quick_exp": False, "rough_exp": True}


class Arrays(Record):
    source: int
    target: int
    count: int
    per_item: int


@instruction
def apply(name, x):
    if name in ROUGH:
        return isa().softmax_exp(ROUGH[name])(x)
    return {"exp": exp, "tanh": lambda x: soft_cap(x, x.like(1.0)), "copy": lambda x: x}[name](x)


@step
def map_array(arrays: Arrays, function: str, source: Element, target: Element) -> None:
    mode = flush_denormals()  # as every worker does
    for at in range(0, arrays.count, LANES):
        x = load(pointer(arrays.source, source) + at // arrays.per_item)
        store(pointer(arrays.target, target) + at, apply(function, x))
    set_float_mode(mode)


@pytest.fixture(params=isas.native_names() + isas.twin_names())
def mapped(request, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNKIT_CACHE_DIR", str(tmp_path))  # the cache does not watch this file

    def run(function, x, dtype=torch.float32, element=None):
        element = element or Element.of(x.dtype)
        count = len(x) * element.per_item
        source = torch.cat([x, x.new_zeros(LANES)])
        target = torch.empty(count + LANES, dtype=dtype)
        code = kernel.load(map_array, isas.select(request.param), function, element, Element.of(dtype))
        arrays = Arrays(source=source.data_ptr(), target=target.data_ptr(), count=count, per_item=element.per_item)
        code.run(ctypes.addressof(arrays))
        return target[:count]

    return run


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() & ~actual.isnan(), expected.signbit() & ~expected.isnan())


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_every_half_widens_exactly_and_rounds_to_even(mapped, half):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(half)
    assert_same(mapped("copy", every), every.float())
    ties = ((every[:-1].double() + every[1:].double()) / 2).float()
    beside = [ties.nextafter(torch.tensor(direction)) for direction in (-math.inf, math.inf)]
    wide = torch.cat([every.float(), ties, *beside, torch.tensor([65519.9, 65520.0, 3.4e38, 1e-30])])
    assert_same(mapped("copy", wide, half), wide.to(half))


def test_every_float8_and_int8_widens_exactly(mapped):
    for dtype in (torch.float8_e4m3fn, torch.int8):
        every = torch.arange(256).to(torch.uint8).view(dtype)
        assert_same(mapped("copy", every), every.float())


@pytest.mark.parametrize(
    ("element", "values"), [(Element.INT4, quantisation.INT4), (Element.FLOAT4, quantisation.FLOAT4)]
)
def test_every_nibble_widens_exactly_in_every_lane(mapped, element, values):
    nibbles = ((torch.arange(16)[:, None] + torch.arange(LANES)) % 16).flatten()
    assert_same(mapped("copy", quantisation.packed(nibbles, element.dtype), element=element), values[nibbles])


def test_exp_is_accurate(mapped):
    x = -torch.logspace(-8, math.log10(80), 100_000)
    error, quick_error = ((mapped(name, x).double() / x.double().exp() - 1).abs() for name in ("exp", "quick_exp"))
    assert error.max() <= 1.5e-7
    log2_e_error, product_error = 1.4e-8, 2.0**-24  # the second only without a fused multiply-add
    assert (quick_error <= 2.5e-7 + (log2_e_error + product_error) * x.abs()).all()


def test_exp_for_bfloat16_probabilities_is_far_finer_than_they_are(mapped):
    x = -torch.logspace(-8, math.log10(80), 100_000)
    assert (mapped("rough_exp", x).double() / x.double().exp() - 1).abs().max() <= 1e-4


@pytest.mark.parametrize("function", ["exp", *ROUGH])
def test_exp_at_the_edges(mapped, function):
    x = torch.tensor([0.0, -88.0, -1e4, -3.4e38, -math.inf, math.nan])
    assert_same(mapped(function, x), torch.tensor([1.0, 0, 0, 0, 0, math.nan]))


def test_tanh_keeps_its_relative_accuracy_near_zero(mapped):
    x = torch.cat([torch.logspace(-20, 3, 100_000), torch.tensor([0.0, math.inf, math.nan])])
    x = torch.cat([x, -x])
    torch.testing.assert_close(mapped("tanh", x).double(), x.double().tanh(), rtol=1.5e-7, atol=0, equal_nan=True)
