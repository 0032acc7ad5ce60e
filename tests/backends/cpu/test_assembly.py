"""What each ISA's real instructions look like, whichever CPU this is."""

import re
from functools import cache

import pytest

from attnkit.backends.cpu.attention.narrow import attend_narrow
from attnkit.backends.cpu.attention.wide import attend_wide
from attnkit.backends.cpu.attention.worker import run_pieces
from attnkit.backends.cpu.isa import ARM_REGISTERS, ISAS, Isa
from attnkit.backends.cpu.mla_preprocess.products import combine_tile, dot_tile
from attnkit.backends.cpu.panels import pack_rows, unpack_rows
from attnkit.backends.cpu.simd.products import Product
from attnkit.problem.view import Element
from attnkit.runtime.compiler import assembly, object_code
from attnkit.runtime.language import Variant

ARM = Isa(triple="aarch64-unknown-linux-gnu", registers=ARM_REGISTERS)
PLAIN_X86 = Isa(triple="x86_64-unknown-linux-gnu", registers=16)
SPILL = r"[xyz]mm\d+, -?\d*\(%r[sb]p\)|st[rp]\tq\d+.*\[sp"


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
        (Variant(attend_wide, ISAS["avx512bf16"], (Product.BFLOAT16,)), r"vdpbf16ps\t.*zmm", 32),
        (Variant(attend_wide, ISAS["avx512"], (Product.FLOAT32,)), r"vfmadd231ps\t.*zmm", 64),
        (Variant(attend_wide, ISAS["avx2"], (Product.FLOAT32,)), r"vfmadd231ps\t.*ymm", 40),
        (Variant(attend_wide, ARM, (Product.FLOAT32,)), r"fmla\tv\d+\.4s", 64),
        (Variant(attend_wide, ISAS["avx512bf16"], (Product.INT8,)), r"vpdpbusd\t.*zmm", 16),
        (Variant(attend_wide, ISAS["avx2"], (Product.INT8,)), r"vpmaddwd\t.*ymm", 20),
        (Variant(attend_narrow, ISAS["avx512bf16"], (Element.BFLOAT16, Product.BFLOAT16)), r"vdpbf16ps\t.*zmm", 16),
        (Variant(attend_narrow, ISAS["avx512"], (Element.BFLOAT16, Product.FLOAT32)), r"vfmadd231ps\t.*zmm", 16),
        (Variant(attend_narrow, ISAS["avx2"], (Element.BFLOAT16, Product.FLOAT32)), r"vfmadd231ps\t.*ymm", 8),
    ],
    ids=[
        "wide-avx512bf16",
        "wide-avx512",
        "wide-avx2",
        "wide-arm",
        "int8-vnni",
        "int8-avx2",
        "narrow-avx512bf16",
        "narrow-avx512",
        "narrow-avx2",
    ],
)
def test_products_use_full_vectors_and_spill_none(variant, product, least):
    loops = [loop for loop in inner_loops(variant) if len(re.findall(product, loop)) >= least and "max" not in loop]
    assert len(loops) >= 2, "one for the scores and one for the values"
    for loop in loops:
        assert not re.findall(SPILL, loop)


@pytest.mark.parametrize(
    ("variant", "product"),
    [
        (Variant(dot_tile, ISAS["avx512bf16"], (Element.INT8,)), r"vpdpbusd\t.*zmm"),
        (Variant(dot_tile, ISAS["avx512bf16"], (Element.BFLOAT16,)), r"vdpbf16ps\t.*zmm"),
        (Variant(dot_tile, ISAS["avx512"], (Element.INT8,)), r"vpmaddwd\t.*zmm"),
        (Variant(dot_tile, ISAS["avx2"].with_vnni(), (Element.INT8,)), r"vpdpbusd\t.*ymm"),
        (Variant(dot_tile, ISAS["avx2"], (Element.INT8,)), r"vpmaddwd\t.*ymm"),
        (Variant(dot_tile, ISAS["avx2"], (Element.BFLOAT16,)), r"vfmadd231ps\t.*ymm"),
        (Variant(combine_tile, ISAS["avx512"], (Element.BFLOAT16, False)), r"vfmadd231ps\t.*zmm"),
        (Variant(combine_tile, ISAS["avx512bf16"], (Element.BFLOAT16, True)), r"vdpbf16ps\t.*zmm"),
    ],
    ids=lambda value: value if isinstance(value, str) else f"{value.name}-{value.target.name}",
)
def test_weight_tiles_fill_the_registers_and_spill_none(variant, product):
    loop = max(inner_loops(variant), key=lambda loop: len(re.findall(product, loop)))
    assert len(re.findall(product, loop)) >= variant.target.registers * 3 // 4
    assert not re.findall(SPILL, loop)


@pytest.mark.parametrize("isa", [ARM, PLAIN_X86], ids=["arm", "x86"])
def test_generic_code_calls_no_helper_library(isa):
    """Building refuses unknown symbols, such as those for float16 conversions or `fmaf`."""
    for step, constants in ((pack_rows, (Element.FLOAT16,)), (unpack_rows, (Element.FLOAT16,)), (run_pieces, ())):
        assert object_code(Variant(step, isa, constants)).startswith(b"\x7fELF")


def test_constants_are_reached_wherever_the_loader_puts_them():
    """A 32-bit displacement aborts the process when a large tensor lies between the code and its constants."""
    code = assembly(Variant(run_pieces, ISAS["avx2"]))
    assert re.search(r"movabsq\t\$\.LCPI", code)
    assert "(%rip)" not in code
