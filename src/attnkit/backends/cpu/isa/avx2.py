"""AVX2, with or without VNNI, and x86's integer instructions, which AVX-512 shares."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from attnkit.backends.cpu.isa.dot import Dot, IntegerDot, in_register
from attnkit.backends.cpu.isa.generic import X86, Isa
from attnkit.backends.cpu.isa.micro_int8 import Int8Microkernels, ShortSumMicrokernels
from attnkit.backends.cpu.isa.micro_quantised import QuantisedMicrokernels
from attnkit.backends.cpu.simd.vector import Vector, filled, isa
from attnkit.problem.view import Element
from attnkit.runtime.language import instruction
from attnkit.runtime.values import I8, I16, I32, call


@dataclass(frozen=True)
class Avx2(Isa):
    name: str = "avx2"
    triple: str = X86
    cpu: str = "x86-64-v3"
    needs: tuple[str, ...] = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
    register_lanes: int = 8
    registers: int = 16
    converts_float16: bool = True
    exp_unroll: int = 2
    vnni: bool = False
    vnni_feature: ClassVar[str] = "avxvnni"

    def extended(self) -> Sequence[Isa]:
        if self.vnni:
            return ()
        features = f"{self.features},+{self.vnni_feature}".lstrip(",")
        return [replace(self, features=features, needs=(*self.needs, self.vnni_feature), vnni=True)]

    def dot(self, element: Element) -> Dot:
        if element in (Element.INT8, Element.INT16):
            return _VnniDot() if self.vnni and element is Element.INT8 else _WordDot()
        return super().dot(element)

    def int8_prefill(self, stored: bool) -> Int8Microkernels:
        return super().int8_prefill(stored) if stored or self.vnni else ShortSumMicrokernels(_ShortSumDot())

    def quantised_decode(self, element: Element, short_q: bool) -> QuantisedMicrokernels:
        integer_qk = short_q and element is not Element.FLOAT8_E4M3FN
        return QuantisedMicrokernels(element, _VnniWordDot() if self.vnni else _WordDot(), integer_qk)

    @instruction
    def held(self, number: float) -> Vector:
        return filled(0.0).like(in_register(filled(number, lanes=self.register_lanes)))


class _WordDot(IntegerDot):
    """`vpmaddwd` multiplies pairs of int16. The instruction for bytes, `vpmaddubsw`, would saturate."""

    def _add_register(self, a: Vector, b: Vector, acc: Vector) -> Vector:
        if isa().emulated:
            return super()._add_register(a, b, acc)
        name = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}[a.lanes]
        products = Vector(call(name, acc.ir.type, *(x.bits_as(I16, 2 * x.lanes).ir for x in (a, b))))
        return in_register(acc + products)  # regrouped, the sums would hold more products than there are registers


class _VnniWordDot(IntegerDot):
    """`vpdpwssd` is `vpmaddwd` and the addition in one."""

    def _add_register(self, a: Vector, b: Vector, acc: Vector) -> Vector:
        if isa().emulated:
            return super()._add_register(a, b, acc)
        return Vector(call(f"llvm.x86.avx512.vpdpwssd.{32 * a.lanes}", acc.ir.type, acc.ir, a.ir, b.ir))


class _ShortSumDot(IntegerDot):
    """`vpmaddubsw` does twice the work of `vpmaddwd`, but saturates, and leaves two sums of 16 bits in each lane."""

    element = Element.INT8
    unsigned_offset = 128

    def total(self, acc: Vector) -> Vector:
        ones = filled(0x10001, I32)
        return _WordDot().multiply_add(acc, ones, filled(0, I32))

    def _add_register(self, a: Vector, b: Vector, acc: Vector) -> Vector:
        a, b, sums = a.bits_as(I8, 4 * a.lanes), b.bits_as(I8, 4 * b.lanes), acc.bits_as(I16, 2 * acc.lanes)
        if isa().emulated:
            products = a.converted("zext", I16) * b.converted("sext", I16)
            name = f"llvm.sadd.sat.v{sums.lanes}i16"
            a, b = (products.shuffled(range(first, products.lanes, 2)) for first in range(2))
        else:
            name = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}[acc.lanes]
        return in_register((sums + Vector(call(name, sums.ir.type, a.ir, b.ir))).bits_as(I32, acc.lanes))


class _VnniDot(IntegerDot):
    """`vpdpbusd` multiplies four unsigned bytes by four signed ones."""

    element = Element.INT8
    unsigned_offset = 128

    def _add_register(self, a: Vector, b: Vector, acc: Vector) -> Vector:
        if isa().emulated:
            return super()._add_register(a, b, acc)
        return Vector(call(f"llvm.x86.avx512.vpdpbusd.{32 * a.lanes}", acc.ir.type, acc.ir, a.ir, b.ir))
