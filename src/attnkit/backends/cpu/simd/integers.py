"""Exact products of int8, several to a lane.

With VNNI a lane holds four bytes, and those of one side are unsigned. Without it a lane holds two int16: AVX2's product
of bytes, `vpmaddubsw`, would saturate.
"""

from llvmlite import ir

from attnkit.backends.cpu.simd.vector import Vector, in_register, isa, joined
from attnkit.runtime.language import instruction
from attnkit.runtime.values import I8, I16, I32, call

_PAIR_SUMS = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}


@instruction
def integers_per_lane() -> int:
    return 4 if isa().multiplies_bytes else 2


@instruction
def unsigned_offset() -> int:
    """Add this to int8 codes to make them the first operand of `dot_integers`, and take its share off the sums."""
    return 128 if isa().multiplies_bytes else 0


def dot_integers(a: Vector, b: Vector, total: Vector) -> Vector:
    """total + a . b in each lane of int32. If they are bytes, those of `a` are unsigned."""
    registers = zip(*(x.bits_as(I32).registers() for x in (a, b, total)), strict=True)
    return joined([_dot_bytes(*parts) if isa().multiplies_bytes else _dot_halves(*parts) for parts in registers])


def _dot_bytes(a: Vector, b: Vector, total: Vector) -> Vector:
    if isa().emulated:
        return total + _spelt_out(a, b, I8, "zext")
    return Vector(call(f"llvm.x86.avx512.vpdpbusd.{32 * a.lanes}", total.ir.type, total.ir, a.ir, b.ir))


def _dot_halves(a: Vector, b: Vector, total: Vector) -> Vector:
    if isa().emulated or a.lanes not in _PAIR_SUMS:
        return total + _spelt_out(a, b, I16, "sext")
    halves = (x.bits_as(I16, 2 * x.lanes).ir for x in (a, b))
    # Regrouped, the sums would hold more products than there are registers.
    return in_register(total + Vector(call(_PAIR_SUMS[a.lanes], total.ir.type, *halves)))


def _spelt_out(a: Vector, b: Vector, item: ir.IntType, widening_of_a: str) -> Vector:
    count = I32.width // item.width
    items = count * a.lanes
    products = a.bits_as(item, items).converted(widening_of_a, I32) * b.bits_as(item, items).converted("sext", I32)
    first, *others = (products.shuffled(range(start, items, count)) for start in range(count))
    return sum(others, first)
