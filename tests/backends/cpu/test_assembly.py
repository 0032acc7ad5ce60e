"""What each ISA's real instructions look like, whichever CPU this is."""

import re
from functools import cache

import pytest

from attnkit.backends.cpu.attention.backward.worker import run_shares
from attnkit.backends.cpu.attention.decode import decode
from attnkit.backends.cpu.attention.int8_prefill import attend_in_int8, int8_prefill
from attnkit.backends.cpu.attention.prefill import prefill
from attnkit.backends.cpu.attention.quantised_decode import quantised_decode
from attnkit.backends.cpu.attention.worker import run_work_tiles
from attnkit.backends.cpu.gemm import run_nn, run_nt
from attnkit.backends.cpu.isa import ISAS
from attnkit.backends.cpu.isa.generic import ARM_REGISTERS, Isa
from attnkit.backends.cpu.panels import Packing, pack_rows, unpack_rows
from attnkit.problem.view import Element
from attnkit.runtime.compiler import assembly, object_code
from attnkit.runtime.language import Variant

ARM = Isa(triple="aarch64-unknown-linux-gnu", registers=ARM_REGISTERS, exp_unroll=4)
PLAIN_X86 = Isa(triple="x86_64-unknown-linux-gnu", registers=16, exp_unroll=2)
SPILL = r"[xyz]mm\d+, -?\d*\(%r[sb]p\)|st[rp]\tq\d+.*\[sp"


def variant_of(step, isa, element):
    microkernels = {prefill: isa.prefill, run_shares: isa.prefill, decode: isa.decode}.get(step, isa.gemm)
    return Variant(step, isa, (microkernels(element),))


@cache
def inner_loops(variant):
    """The bodies of loops that have no branch inside."""
    blocks = re.split(r"^(\.LBB\w+):\n", assembly(variant), flags=re.MULTILINE)
    ends = (
        re.search(rf"^\t(j\w+|b\.\w+)\t{label}$", body, re.MULTILINE)
        for label, body in zip(blocks[1::2], blocks[2::2], strict=True)
    )
    return [end.string[: end.start()] for end in ends if end]


@pytest.mark.parametrize(
    ("variant", "product", "least"),
    [
        (variant_of(prefill, ISAS["avx512bf16"], Element.BFLOAT16), r"vdpbf16ps\t.*zmm", 32),
        (variant_of(prefill, ISAS["avx512"], Element.FLOAT32), r"vfmadd231ps\t.*zmm", 64),
        (variant_of(prefill, ISAS["avx2"], Element.FLOAT32), r"vfmadd231ps\t.*ymm", 40),
        (variant_of(prefill, ISAS["avx512bf16"], Element.INT8), r"vpdpbusd\t.*zmm", 16),
        (variant_of(prefill, ISAS["avx2"], Element.INT8), r"vpmaddwd\t.*ymm", 20),
        (variant_of(decode, ISAS["avx512bf16"], Element.BFLOAT16), r"vdpbf16ps\t.*zmm", 16),
        (variant_of(decode, ISAS["avx512"], Element.BFLOAT16), r"vfmadd231ps\t.*zmm", 16),
        (variant_of(decode, ISAS["avx2"], Element.BFLOAT16), r"vfmadd231ps\t.*ymm", 8),
        (variant_of(run_shares, ISAS["avx512bf16"], Element.BFLOAT16), r"vdpbf16ps\t.*zmm", 32),
        (variant_of(run_shares, ISAS["avx2"], Element.FLOAT32), r"vfmadd231ps\t.*ymm", 40),
    ],
    ids=[
        "prefill-avx512bf16",
        "prefill-avx512",
        "prefill-avx2",
        "int8-vnni",
        "int8-avx2",
        "decode-avx512bf16",
        "decode-avx512",
        "decode-avx2",
        "backward-avx512bf16",
        "backward-avx2",
    ],
)
def test_microkernels_use_full_vectors_and_spill_none(variant, product, least):
    loops = [loop for loop in inner_loops(variant) if len(re.findall(product, loop)) >= least and "max" not in loop]
    assert len(loops) >= 2, "one for the scores and one for the values"
    for loop in loops:
        assert not re.findall(SPILL, loop)


@pytest.mark.parametrize("step", [int8_prefill, attend_in_int8], ids=["scores", "values"])
@pytest.mark.parametrize(
    ("name", "product"),
    [("avx512bf16", r"vpdpbusd\t.*zmm"), pytest.param("avx2", r"vpmaddubsw\t.*ymm", marks=pytest.mark.large)],
)
def test_int8_prefill_multiplies_bytes_and_spills_none(step, name, product):
    variant = Variant(step, ISAS[name], (ISAS[name].int8_prefill(stored=False),))
    loops = [loop for loop in inner_loops(variant) if len(re.findall(product, loop)) >= 10]
    assert loops
    assert not re.findall(SPILL, "".join(loops))


@pytest.mark.parametrize(
    ("variant", "product"),
    [
        (variant_of(run_nt, ISAS["avx512bf16"], Element.INT8), r"vpdpbusd\t.*zmm"),
        (variant_of(run_nt, ISAS["avx512bf16"], Element.BFLOAT16), r"vdpbf16ps\t.*zmm"),
        (variant_of(run_nt, ISAS["avx512"], Element.INT8), r"vpmaddwd\t.*zmm"),
        (variant_of(run_nt, ISAS["avx2"].extended()[0], Element.INT8), r"vpdpbusd\t.*ymm"),
        (variant_of(run_nt, ISAS["avx2"], Element.INT8), r"vpmaddwd\t.*ymm"),
        (variant_of(run_nt, ISAS["avx2"], Element.BFLOAT16), r"vfmadd231ps\t.*ymm"),
        (variant_of(run_nn, ISAS["avx512"], Element.BFLOAT16), r"vfmadd231ps\t.*zmm"),
        (variant_of(run_nn, ISAS["avx512bf16"], Element.BFLOAT16), r"vdpbf16ps\t.*zmm"),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{value.name}-{value.target.name}",
)
def test_gemm_microkernels_fill_the_registers_and_spill_none(variant, product):
    loop = max(inner_loops(variant), key=lambda loop: len(re.findall(product, loop)))
    assert len(re.findall(product, loop)) >= variant.target.registers * 3 // 4
    assert not re.findall(SPILL, loop)


@pytest.mark.parametrize(
    ("isa", "element", "product"),
    [
        ("avx512bf16", Element.FLOAT4, r"vpdpwssd\t.*zmm"),
        pytest.param("avx2", Element.INT8, r"vpmaddwd\t.*ymm", marks=pytest.mark.large),
    ],
    ids=["fp4-vnni", "int8-avx2"],
)
def test_quantised_decode_multiplies_integers_and_spills_none(isa, element, product):
    variant = Variant(quantised_decode, ISAS[isa], (ISAS[isa].quantised_decode(element, True),))
    loops = [loop for loop in inner_loops(variant) if len(re.findall(product, loop)) >= 8 and "prefetch" in loop]
    assert len(loops) >= 8, "one for the scores and one for the values, for most heights"
    for loop in loops:
        assert not re.findall(SPILL, loop)


@pytest.mark.parametrize("isa", [ARM, PLAIN_X86], ids=["arm", "x86"])
def test_generic_code_calls_no_helper_library(isa):
    """Building refuses unknown symbols, such as those for float16 conversions or `fmaf`."""
    rows = (pack_rows, (Packing(Element.FLOAT16),)), (unpack_rows, (Element.FLOAT16,))
    for step, constants in (*rows, (run_work_tiles, ())):
        assert object_code(Variant(step, isa, constants)).startswith(b"\x7fELF")


def test_constants_are_reached_wherever_the_loader_puts_them():
    """A 32-bit displacement aborts the process when a large tensor lies between the code and its constants."""
    code = assembly(Variant(run_work_tiles, ISAS["avx2"]))
    assert re.search(r"movabsq\t\$\.LCPI", code)
    assert "(%rip)" not in code


def test_one_bfloat16_token_by_int4_weights_looks_them_up_and_multiplies_pairs():
    isa = ISAS["avx512bf16"]
    micro = isa.quantised_gemm(Element.BFLOAT16, Element.INT4, 32, Element.BFLOAT16, 1)
    (loop,) = [loop for loop in inner_loops(Variant(run_nt, isa, (micro,))) if "prefetch" in loop]
    assert len(re.findall("vdpbf16ps.*zmm", loop)) == len(re.findall("vperm", loop)) == 16
    assert not re.findall(SPILL, loop)


@pytest.mark.parametrize(
    ("isa", "weights"), [("avx2", Element.INT8), ("avx2", Element.INT4), ("avx512bf16", Element.INT8)]
)
def test_one_token_by_quantised_weights_multiplies_in_int16_within_lanes(isa, weights):
    micro = ISAS[isa].quantised_gemm(Element.BFLOAT16, weights, 32, Element.BFLOAT16, 1)
    (loop,) = [loop for loop in inner_loops(Variant(run_nt, ISAS[isa], (micro,))) if "prefetch" in loop]
    assert len(re.findall("vpmaddwd|vpdpwssd", loop)) == 16
    assert "vperm" not in loop
