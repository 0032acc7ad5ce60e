"""AMX: when it is chosen, its twin against the manual, a sample of calls on that twin, and its real assembly."""

import errno
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import attnkit
from attnkit.backends.cpu import isa
from attnkit.backends.cpu.attention.int8_prefill import attend_in_int8, int8_prefill
from attnkit.backends.cpu.attention.prefill import prefill
from attnkit.backends.cpu.gemm.packed import drive_packed
from attnkit.backends.cpu.isa import amx, tiles
from attnkit.backends.cpu.isa.micro_prefill import PrefillMicrokernels
from attnkit.backends.cpu.isa.tiles import CONFIGURATION, TILE_BYTES, Product
from attnkit.problem.view import Element
from attnkit.runtime import kernel
from attnkit.runtime.compiler import assembly
from attnkit.runtime.instructions import pointer
from attnkit.runtime.language import Variant, instruction, step
from attnkit.samples import distance
from tests.support import formula
from tests.support.accuracy import assert_accurate, check_attention
from tests.support.linear_formula import numbers_of, product
from tests.support.memory import guarded

AMX = isa.ISAS["amx"]
NAME = "amx" if "amx" in isa.native_names() else "amx-twin"
INTEL = frozenset(AMX.needs)


@pytest.mark.parametrize(
    ("features", "default"),
    [
        (INTEL, "avx512"),
        (INTEL - {"amx-tile", "amx-bf16", "amx-int8"}, "avx512"),
        (frozenset([*isa.ISAS["avx512bf16"].needs, "sse4a"]), "avx512bf16"),
    ],
    ids=["Sapphire Rapids", "Cooper Lake", "Zen 4"],
)
def test_the_default_is_the_vendors_fastest_and_never_amx(monkeypatch, features, default):
    monkeypatch.setattr(isa, "host_features", lambda: features)
    monkeypatch.setattr(amx, "_ask_linux", pytest.fail)
    assert (isa.select(None).name, isa.select(None).vnni) == (default, True)
    assert isa.select("avx512bf16").name == "avx512bf16"
    assert isa.opt_in_names() == ["amx"] * (features == INTEL)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux wants to be asked")
def test_amx_needs_the_leave_of_linux(monkeypatch):
    assert (amx._ask_linux() == 0) == (NAME == "amx")
    monkeypatch.setattr(isa, "host_features", lambda: INTEL)
    monkeypatch.setattr(amx, "_ask_linux", lambda: 0)
    assert isa.select("amx") == AMX
    monkeypatch.setattr(amx, "_ask_linux", lambda: errno.ENOSPC)
    with pytest.raises(ValueError, match=f"Linux refuses its use: {os.strerror(errno.ENOSPC)}"):
        isa.select("amx")


# The instructions


@step
def run(address: int, operation: object) -> None:
    operation.emit(address)


class Multiply(tuple):
    @instruction
    def emit(self, address) -> None:
        unit, memory = tiles.tile_unit(), pointer(address, Element.INT8)
        before = unit.claim()
        for tile in range(3):
            unit.load(tile, memory + tile * TILE_BYTES)
        unit.multiply(self[0], 0, 1, 2)
        unit.store(0, memory)
        unit.restore(before)


@pytest.fixture
def run_on(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNKIT_CACHE_DIR", str(tmp_path))  # the cache does not watch this file

    def run_on(operation, *arrays):
        memory = np.concatenate([array.reshape(-1).view(np.uint8) for array in arrays])
        kernel.load(run, isa.select(NAME), operation).run(memory.ctypes.data)
        return memory[: arrays[0].nbytes].view(arrays[0].dtype).reshape(arrays[0].shape)

    return run_on


def flushed(x):
    return np.where(abs(x) < 2.0**-126, np.copysign(0, x), x).astype(np.float32)


@pytest.mark.parametrize("size", [1, 2.0**-63], ids=["ordinary", "near the denormals"])
def test_pairs_are_rounded_as_the_manual_says(run_on, size):
    c, (a, b) = (torch.randn(16, 16) * size**2).numpy(), (torch.randn(2, 16, 16, 2) * size).bfloat16()
    a[0], b[:, 0] = 2.0**-130, 2.0**40
    left, right, sums = flushed(a.float().numpy()), flushed(b.float().numpy()), np.zeros((16, 16, 2), np.float32)
    for k in range(16):
        sums = flushed(sums + left[:, None, k].astype(np.float64) * right[k])
    expected = flushed(flushed(c) + flushed(sums[..., 0] + sums[..., 1]))
    actual = run_on(Multiply([Product.BFLOAT16]), c, *(x.view(torch.int16).numpy() for x in (a, b)))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("kind", "of_b"), [(Product.SIGNED, np.int8), (Product.BY_UNSIGNED, np.uint8)])
def test_bytes_are_exact_and_wrap_around(run_on, kind, of_b):
    a, b = torch.randint(-128, 128, (2, 16, 16, 4), dtype=torch.int8).numpy()
    c = np.full((16, 16), 2**31 - 1, np.int32)
    expected = c + np.einsum("mki,kni->mn", a.astype(np.int32), b.view(of_b).astype(np.int32))
    np.testing.assert_array_equal(run_on(Multiply([kind]), c, a, b), expected)


class Unconfigured(tuple):
    @instruction
    def emit(self, address) -> None:
        tiles.tile_unit().zero(0)


@pytest.mark.large
def test_tiles_that_were_not_configured_kill_the_process(tmp_path):
    code = "from tests.backends.cpu.test_amx import *; kernel.load(run, isa.select(NAME), Unconfigured()).run(0)"
    child = subprocess.run([sys.executable, "-c", code], env=os.environ | {"ATTNKIT_CACHE_DIR": str(tmp_path)})
    assert -child.returncode in (signal.SIGILL, signal.SIGTRAP)


class InMemory(tiles.Tiles):
    """A thread's tile configuration, and then how often one was loaded."""

    def __init__(self, address):
        self.state = pointer(address, Element.INT8)

    def _store_configuration(self, target):
        target.write(self.state.read(tiles._ours().type))

    def _load_configuration(self, source):
        self.state.write(source.read(tiles._ours().type))
        self.state[64] += 1

    def _release(self):
        self.state.write(tiles._ours().type(None))


class TwoStages(tuple):
    @instruction
    def emit(self, address) -> None:
        unit = InMemory(address)
        outer = unit.claim()
        unit.restore(unit.claim())
        unit._store_configuration(unit.state + 65)
        unit.restore(outer)


@pytest.mark.parametrize(
    ("before", "loads"),
    [(bytes(64), 1), (CONFIGURATION[:55] + bytes([7]) + bytes(8), 2), (CONFIGURATION, 0)],
    ids=["none", "another library's", "the same"],
)
def test_a_thread_gets_its_configuration_back(run_on, before, loads):
    state = run_on(TwoStages(), np.frombuffer(before + bytes(65), np.uint8)).tobytes()
    assert (state[:64], state[64], state[65:]) == (before, loads, CONFIGURATION)


def test_the_configuration_is_eight_whole_tiles():
    assert (CONFIGURATION[:16], CONFIGURATION[16:48]) == (b"\1" + bytes(15), b"\x40\0" * 8 + bytes(16))
    assert CONFIGURATION[48:] == b"\x10" * 8 + bytes(8)


# A sample of calls. With `--exhaustive`, the twin takes every shared test.


@pytest.fixture
def on_amx(monkeypatch):
    """On the twin, stages without tiles are those that `avx512` has, and other tests have compiled."""
    plain, load = isa.select(next(n for n in isa.native_names() + isa.twin_names() if "avx512" in n)), kernel._load

    def shared(variant):
        is_plain = variant.target == isa.select(NAME) != AMX and "Tile" not in repr(variant.constants)
        return variant._replace(target=plain) if is_plain else variant

    monkeypatch.setattr(kernel, "_load", lambda *variants: load(*map(shared, variants)))
    with attnkit.backend("cpu", isa=NAME):
        yield


@pytest.mark.parametrize(("size", "value_size"), [(128, 128), (75, 40), (300, 20)])
def test_prefill(on_amx, size, value_size):
    q, k, v = (torch.randn(1, *shape).bfloat16() for shape in [(111, 1, size), (203, 1, size), (203, 1, value_size)])
    check_attention({"q": q, "k": k, "v": v, "mask_mode": "band", "win_left": 50, "win_right": 0})


def test_int8_prefill(on_amx):
    q, k, v = (torch.randn(1, tokens, 1, 75).bfloat16() for tokens in (111, 203, 203))
    call = {"q": q, "k": k, "v": v, "mask_mode": "band", "win_left": 50, "win_right": 0}
    assert 0.005 < distance(attnkit.flash_attn(**call, precision="int8"), formula.flash_attn(**call)[0]) < 0.03


@pytest.mark.parametrize("stored", [None, "int8"])
@pytest.mark.parametrize("transposed", [False, True], ids=["rows", "transposed"])
def test_linear(on_amx, stored, transposed):
    for tokens, outputs, channels in [(16, 64, 64), (67, 131, 1102), (53, 40, 2)]:
        x, weight, scale = torch.randn(tokens, channels).bfloat16(), torch.randn(outputs, channels).bfloat16(), None
        if stored:
            weight, scale = attnkit.quantise_weight(weight, stored)
        numbers, weight = numbers_of(weight, scale), guarded(weight.T.contiguous().T if transposed else weight, "end")
        out = attnkit.linear(guarded(x, "end"), weight, weight_scale=scale)
        assert_accurate(out, product(x.double(), numbers, None), product(x, numbers, None))


# The real instructions

GEMM = AMX.tile_gemm(Element.BFLOAT16, Element.BFLOAT16)


@pytest.mark.parametrize(
    ("stage", "constants", "products", "loads"),
    [
        (prefill, (AMX.prefill(Element.BFLOAT16),), ["tdpbf16ps"] * 2, 5),
        pytest.param(prefill, (AMX.prefill(Element.INT8),), ["tdpbssd", "tdpbsud"], 5, marks=pytest.mark.large),
        pytest.param(int8_prefill, (AMX.int8_prefill(False),), ["tdpbssd"], 5, marks=pytest.mark.large),
        (attend_in_int8, (AMX.int8_prefill(False),), ["tdpbsud"], 5),
        (drive_packed, (GEMM, PrefillMicrokernels(GEMM.dot)), ["tdpbf16ps"], 4),
    ],
    ids=["prefill", "int8", "int8 scores", "int8 values", "gemm"],
)
def test_inner_loops_keep_four_tiles_of_sums_inside_one_configuration(stage, constants, products, loads):
    code = assembly(Variant(stage, AMX, constants))
    loops = [body for _, body in re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+?)\tj\w+\t\1$", code, re.MULTILINE)]
    widest = [loop for loop in loops if loop.count("\ttdp") == 4]
    assert sorted(re.search(r"tdp\w+", loop)[0] for loop in widest) == products
    for loop in widest:
        assert (loop.count("tileloadd"), loop.count("tilestored"), loop.count("zmm")) == (loads, 0, 0)
        assert len(set(re.findall(r"tdp.*(%tmm\d)$", loop, re.MULTILINE))) == 4
    assert [code.count(name) for name in ("sttilecfg", "ldtilecfg", "tilerelease", "vdpbf16ps")] == [1, 2, 1, 0]
