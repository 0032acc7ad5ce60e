"""Arm's instruction sets: their assembly, and a sample of their results. `--exhaustive` gives the twins every test."""

import ctypes
import re
from fractions import Fraction
from typing import Any

import pytest
import torch

import attnkit
from attnkit.backends.cpu import isa
from attnkit.backends.cpu.gemm import run_nt
from attnkit.backends.cpu.isa import features
from attnkit.backends.cpu.isa.dot import Dot
from attnkit.backends.cpu.panels import Packing, pack_rows, unpack_rows
from attnkit.backends.cpu.simd.memory import load, store
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.cli.selftest.gradients import GRADIENT_CASES
from attnkit.problem.view import Element
from attnkit.runtime import kernel
from attnkit.runtime.compiler import assembly
from attnkit.runtime.instructions import flush_denormals, set_float_mode
from attnkit.runtime.language import Variant, instruction, step
from attnkit.runtime.record import Floats, Ints, Record, pointer_to
from tests.backends.cpu.test_assembly import SPILL, inner_loops
from tests.ops.linear.test_numbers import check_linear
from tests.support.accuracy import assert_identical, attend, check_attention

DOT, BF16 = isa.ISAS["neondot"], isa.ISAS["neonbf16"]
IS_NATIVE = BF16.name in isa.native_names()
RUNNABLE = BF16.name if IS_NATIVE else "neonbf16-twin"


# The microkernels alone compile in a tenth of the time that their kernels take.


@step
def prefill(a: Floats, b: Floats, c: Floats, pitch: int, keys: int, channels: int, micro: Any) -> None:
    micro.qk((a, LANES), 0, (b, pitch), b, (micro.dot.packed(c), pitch), keys, channels, a[0])
    micro.pv(b, c, (a, LANES), c, micro.dot.packed(c), keys, channels)


@step
def backward(a: Floats, b: Floats, c: Floats, pitch: int, keys: int, rows: int, micro: Any) -> None:
    micro.ptx((a, pitch), (micro.dot.packed(b), 256), (micro.dot.packed(c), pitch), keys, rows, LANES)


@step
def decode(a: Floats, b: Floats, tokens: Ints, offsets: Ints, pitch: int, count: int, ahead: int, micro: Any) -> None:
    micro.qk((a, pitch), (b, pitch), 0, micro.tile_rows, (tokens, 0, offsets), count, a[0], (ahead, pitch))
    micro.pv((b, pitch), b, (a, pitch), micro.tile_rows, (tokens, 0, offsets), 1, count, (ahead, pitch))


@step
def packed(panel: Floats, a: int, c: int, pitch: int, tokens: int, steps: int, micro: Any) -> None:
    micro.packed((c, pitch), 0, (a, pitch), tokens, panel, steps)


def one_token_by(weights):
    return DOT.quantised_gemm(Element.FLOAT16, weights, 32, Element.FLOAT16, 1)


LOOPS = {
    "prefill-float32": (Variant(prefill, DOT, (DOT.prefill(Element.FLOAT32),)), r"fmla\t.*\[0\]", 4, 0.7),
    "prefill-sdot": (Variant(prefill, DOT, (DOT.prefill(Element.INT8),)), r"sdot\t.*\[0\]", 4, 0.65),
    "prefill-bfmmla": (Variant(prefill, BF16, (BF16.prefill(Element.BFLOAT16),)), "bfmmla", 2, 0.6),
    "prefill-smmla": (Variant(prefill, BF16, (BF16.prefill(Element.INT8),)), "smmla", 2, 0.6),
    "backward-bfmmla": (Variant(backward, BF16, (BF16.prefill(Element.BFLOAT16),)), "bfmmla", 1, 0.6),
    "decode-float16": (Variant(decode, DOT, (DOT.decode(Element.FLOAT16),)), "fmla", 2, 0.55),
    "decode-bfdot": (Variant(decode, BF16, (BF16.decode(Element.BFLOAT16),)), "bfdot", 2, 0.5),
    "packed-float32": (Variant(packed, DOT, (DOT.gemm(Element.FLOAT32),)), r"fmla\t.*\[0\]", 1, 0.7),
    "packed-bfmmla": (Variant(packed, BF16, (BF16.gemm(Element.BFLOAT16),)), "bfmmla", 1, 0.65),
    "in-place-sdot": (Variant(run_nt, DOT, (DOT.gemm(Element.INT8),)), "sdot", 3, 0.45),
    "in-place-int8": (Variant(run_nt, DOT, (one_token_by(Element.INT8),)), "sdot", 1, 0.3),
    "in-place-int4": (Variant(run_nt, DOT, (one_token_by(Element.INT4),)), "sdot", 1, 0.2),
}
"""A variant, its multiplication, how many of its loops have 16 or more, and their least share of the instructions."""


def multiplying_loops(variant, product):
    return [loop for loop in inner_loops(variant) if len(re.findall(product, loop)) >= LANES]


@pytest.mark.parametrize("name", LOOPS)
def test_inner_loops_mostly_multiply_and_spill_nothing(name):
    variant, product, count, share = LOOPS[name]
    loops = multiplying_loops(variant, product)
    assert len(loops) == count
    for loop in loops:
        assert not re.findall(SPILL, loop)
        assert len(re.findall(product, loop)) >= share * len(re.findall(r"^\t\w", loop, re.MULTILINE))


def test_float16_is_converted_by_instructions():
    assert "fcvtl" in assembly(Variant(pack_rows, DOT, (Packing(Element.FLOAT16),)))
    assert "fcvtn" in assembly(Variant(unpack_rows, DOT, (Element.FLOAT16,)))


@pytest.mark.parametrize(
    ("found", "best"),
    [
        ("neon", "generic"),
        ("neon dotprod fast-matrices", "neondot"),
        ("neon dotprod bf16 i8mm fast-matrices", "neonbf16"),
        ("neon dotprod bf16 i8mm", "neondot"),
    ],
    ids=["Cortex-A72", "Neoverse N1", "Neoverse V1", "Apple M2"],
)
def test_the_fastest_is_chosen(monkeypatch, found, best):
    monkeypatch.setattr(isa, "host_features", lambda: frozenset(found.split()))
    assert isa.select(None).name == best


@pytest.mark.parametrize(("implementer", "is_apples"), [("0x61", True), ("0x41", False)])
def test_apples_cores_are_known_under_linux(monkeypatch, tmp_path, implementer, is_apples):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nCPU implementer\t: {implementer}\nCPU part\t: 0x611\n")
    monkeypatch.setattr(features, "_CPUINFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(features.sys, "platform", "linux")
    assert features._is_apples() == is_apples


class Sums(Record):
    a: Floats
    b: Floats
    acc: Floats
    count: int


@instruction
def multiply_add(dot, a, b, acc):
    return dot.multiply_add(a, b, acc)


@step
def add_products(sums: Sums, dot: Dot) -> None:
    mode = flush_denormals()  # as every worker does
    for at in range(0, sums.count, LANES):
        store(sums.acc + at, multiply_add(dot, load(sums.a + at), load(sums.b + at), load(sums.acc + at)))
    set_float_mode(mode)


def to_odd(exact):
    """Round to float32 as Arm's manual has it for BF16."""
    if abs(exact) < Fraction(2) ** -126:
        return Fraction(0)
    unit = Fraction(2) ** (abs(exact.numerator).bit_length() - exact.denominator.bit_length() - 23)
    whole, rest = divmod(abs(exact), unit)
    return (whole | (rest != 0)) * unit * (1 if exact > 0 else -1)


def test_bfdot_rounds_to_odd_and_flushes(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNKIT_CACHE_DIR", str(tmp_path))  # the cache does not watch this file
    a, b = (torch.randn(2, 256, 2) * 2.0 ** torch.randint(-12, 12, (2, 256, 2))).bfloat16()
    acc = torch.randn(256)
    a[0], b[0], acc[0] = 2.0**-130, 2.0**100, 0  # a denormal operand
    a[1], b[1], acc[1] = 2.0**-64, 2.0**-64, 0  # denormal products
    expected = []
    for left, right, start in zip(a.tolist(), b.tolist(), acc.tolist(), strict=True):
        products = (to_odd(to_odd(Fraction(x)) * Fraction(y)) for x, y in zip(left, right, strict=True))
        expected.append(float(to_odd(Fraction(start) + to_odd(sum(products)))))
    target, sums = isa.select(RUNNABLE), Sums(count=len(acc))
    sums.a, sums.b, sums.acc = (pointer_to(x.data_ptr()) for x in (a, b, acc))
    kernel.load(add_products, target, target.dot(Element.BFLOAT16)).run(ctypes.addressof(sums))
    assert acc.tolist() == expected


def attention_call(queries, size):
    k, v = torch.randn(2, 1, 150, 2, size).bfloat16()
    return {"q": torch.randn(1, queries, 4, size).bfloat16(), "k": k, "v": v, "mask_mode": "causal"}


def test_attention_by_matrices_meets_the_error_rule():
    with attnkit.backend("cpu", isa=RUNNABLE):
        for size in (40, 128, 256):
            check_attention(attention_call(70, size))


@pytest.mark.parametrize(("size", "draws"), [(64, 96), (128, 24)])
def test_sums_that_round_to_odd_keep_the_lse_within_the_error_rule(size, draws):
    """With one sum over the whole head, one of these draws is off by a tenth or a fifth too much."""
    for seed in range(draws):
        torch.manual_seed(seed)
        keys, mean, spread = (1, 3, 20, 90)[seed % 4], (0, 0, 1)[seed % 3], (1, 4)[seed % 2]
        q, k = torch.randn(1, 40, 2, size) * spread + mean, torch.randn(1, keys, 2, size) + mean
        with attnkit.backend("cpu", isa=RUNNABLE):
            check_attention({"q": q.bfloat16(), "k": k.bfloat16(), "v": torch.randn(1, keys, 2, 64).bfloat16()})


def test_linear_by_matrices_meets_the_error_rule():
    with attnkit.backend("cpu", isa=RUNNABLE):
        check_linear(torch.randn(53, 1102).bfloat16(), torch.randn(75, 1102).bfloat16())


@pytest.mark.parametrize(("stored", "group", "channels"), [("int8", 0, 203), ("int4", 16, 192)])
def test_activations_just_below_a_power_of_two_fit_two_bytes(stored, group, channels):
    x = torch.randn(1, channels).bfloat16()
    x[0, ::8], x[0, 3::16] = 8 - 2.0**-5, -8 + 2.0**-5
    weight, scale = attnkit.quantise_weight(torch.randn(35, channels).bfloat16(), stored, group_size=group)
    with attnkit.backend("cpu", isa=RUNNABLE):
        check_linear(x, weight, scale=scale)


@pytest.mark.skipif(not IS_NATIVE, reason="this CPU lacks the instructions")
@pytest.mark.parametrize("queries", [1, 70], ids=["decode", "prefill"])
def test_the_twin_gives_the_same_bits(queries):
    call = attention_call(queries, 72)
    with attnkit.backend("cpu", isa=BF16.name):
        real = attend(call)
    with attnkit.backend("cpu", isa="neonbf16-twin"):
        assert_identical(attend(call), real)


def test_float32_gradients_of_a_row_with_nearly_all_its_weight_on_one_key():
    """dP - delta then cancels, and dq shows every rounding of delta. These tiles' order of sums is the worst for it."""
    (case,) = (case for case in GRADIENT_CASES if case.dtype == torch.float32)
    assert case.share_of_allowed_error(RUNNABLE.replace("neonbf16", "neondot")) <= 1
