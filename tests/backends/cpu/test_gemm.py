"""The GEMM, called as another operator's kernel would call it."""

import ctypes

import pytest
import torch

from attnkit.backends.cpu import isa as isas
from attnkit.backends.cpu.gemm import (
    GemmArgs,
    GemmWorkspace,
    activations_of,
    begin_gemm,
    describe_gemm,
    describe_gemm_nn,
    exact_products,
    gemm,
    gemm_nn,
    pack_activations,
    pack_ones,
    padded_tokens,
    pitch_for,
    workspace_bytes,
)
from attnkit.backends.cpu.simd.memory import load, load_integers, store
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.problem.view import Spec, View
from attnkit.runtime import kernel
from attnkit.runtime.language import step
from attnkit.runtime.record import Floats, Record
from attnkit.runtime.strided import Bindings
from attnkit.runtime.values import Pointer
from tests.support.accuracy import assert_accurate, assert_identical

SHAPES = [(1, 40, 128), (7, 211, 75), (13, 100, 8256)]
"""Tokens, rows of weights and depth: one token, ragged micro-tiles, several blocks, and several segments."""
LAYOUTS = {"in place": lambda w: w, "transposed": lambda w: w.T.contiguous().T}


class LinearArgs(Record):
    gemm: GemmArgs
    work: Pointer[GemmWorkspace]
    x: Floats
    x_pitch: int
    c: Floats
    c_pitch: int
    tokens: int
    is_nn: int


@step
def linear(args: LinearArgs) -> None:
    weights, work, c_pitch = args.gemm, args.work[0], args.c_pitch
    if args.is_nn:
        begin_gemm(weights, work, 0, 0)
        for token in range(0, args.tokens, weights.tile_tokens):
            gemm_nn(weights, work, 0, (args.x, args.x_pitch), token, args.tokens, (args.c + token * c_pitch, c_pitch))
        return
    for token in range(args.tokens):
        for channel in range(0, weights.padded_channels, LANES):
            value = load(args.x + (token * args.x_pitch + channel))
            pack_activations(activations_of(weights, token), channel, value, weights.w.element)
    pack_ones(weights, args.tokens)
    for first in range(0, weights.rows, weights.block_rows):
        stop = min(first + weights.block_rows, weights.rows)
        begin_gemm(weights, work, first, stop)
        gemm(weights, work, 0, args.tokens, first, stop, args.c + first, c_pitch)
    for token in range(args.tokens if weights.sums_weights else 0):
        for row in range(0, weights.rows, LANES):
            at = args.c + (token * c_pitch + row)
            store(at, exact_products(load_integers(at), load_integers(args.c + (args.tokens * c_pitch + row))))


@pytest.fixture(params=isas.native_names() + isas.twin_names())
def multiply(request, tmp_path, monkeypatch):
    isa = isas.select(request.param)
    with monkeypatch.context() as patch:
        patch.setenv("ATTNKIT_CACHE_DIR", str(tmp_path))  # the cache does not watch this file
        code = kernel.load(linear, isa)

    def run(x, w, describe=describe_gemm, **options):
        """Returns all of C that has a meaning: the tokens, and then any sums of the weights."""
        args, bindings, is_nn = LinearArgs(tokens=len(x)), Bindings(), describe is describe_gemm_nn
        describe(args.gemm, View.of(Spec.of("w", w), "SD"), *[len(x)] * (not is_nn), bindings, isa, **options)
        bindings.bind({"w": w})
        room, columns = padded_tokens(args.gemm, len(x)), w.shape[is_nn]
        inputs, c = torch.zeros(room, pitch_for(x.shape[1])), torch.full((room, pitch_for(columns)), torch.nan)
        inputs[: len(x), : x.shape[1]] = x
        a, work = (torch.empty(n, dtype=torch.uint8) for n in (room * args.gemm.a_stride, workspace_bytes(args.gemm)))
        args.gemm.a, args.work, args.is_nn = a.data_ptr(), work.data_ptr(), is_nn
        args.x, args.x_pitch, args.c, args.c_pitch = inputs.data_ptr(), inputs.stride(0), c.data_ptr(), c.stride(0)
        code.run(ctypes.addressof(args))
        return c[: len(x) + args.gemm.sums_weights, :columns]

    return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_floats_are_summed_in_float32(multiply, dtype):
    for tokens, rows, depth in SHAPES:
        x, w = torch.randn(tokens, depth).to(dtype), torch.randn(rows, depth).to(dtype)
        in_place, transposed = (multiply(x, layout(w)) for layout in LAYOUTS.values())
        assert_identical(in_place, transposed)
        assert_accurate(in_place, x.double() @ w.double().T, x.float() @ w.float().T)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_int8_is_exact_and_can_sum_the_weights(multiply, layout):
    for tokens, rows, depth in SHAPES:
        x, w = (torch.randint(-128, 128, (count, depth), dtype=torch.int8) for count in (tokens, rows))
        x[0], w[0] = -128, -128
        expected = torch.cat([x.int() @ w.int().T, w.sum(1, dtype=torch.int32)[None]])
        assert_identical(multiply(x, LAYOUTS[layout](w)).view(torch.int32)[:tokens], expected[:tokens])
        assert_identical(multiply(x, LAYOUTS[layout](w), sums_weights=True).view(torch.int32), expected)


@pytest.mark.parametrize("columns", [128, 75])
def test_weights_may_have_their_depth_in_the_rows(multiply, columns):
    x, w = torch.randn(7, 33), torch.randn(33, columns)
    assert_accurate(multiply(x, w, describe_gemm_nn, tile_tokens=2), x.double() @ w.double(), x @ w)
