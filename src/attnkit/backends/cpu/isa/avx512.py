"""AVX-512, with or without VNNI. Its exponential uses `vreduceps` and `vscalefps`."""

from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir

from attnkit.backends.cpu.isa.avx2 import Avx2
from attnkit.backends.cpu.isa.dot import in_register
from attnkit.backends.cpu.isa.micro_quantised import QuantisedMicrokernels, TransposingMicrokernels
from attnkit.backends.cpu.simd.exp import EXPONENT_BIAS, LOG2_E, polynomial
from attnkit.backends.cpu.simd.vector import Vector, filled, isa, joined, maximum, select
from attnkit.problem.view import Element
from attnkit.runtime.values import F32, I16, I32, call

# Minimax fits of (2**f - 1) / f on [0, 1], lowest power first. They give 2**f within 1e-7, and within 9e-5.
_FINE = (0.693151312, 0.240164449, 0.0557999155, 0.00901702695, 0.00186713166)
_ROUGH = (0.695116689, 0.227645426, 0.0770666438)
_DOWNWARDS_QUIETLY, _EVERY_LANE, _USUAL_ROUNDING = I32(0b1001), I16(-1), I32(4)


@dataclass(frozen=True)
class Avx512(Avx2):
    name: str = "avx512"
    cpu: str = "x86-64-v4"
    features: str = "-prefer-256-bit"
    needs: tuple[str, ...] = (*Avx2.needs, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
    register_lanes: int = 16
    registers: int = 32
    masks_loads: bool = True
    splits_bfloat16: bool = False
    prefill_rows: int = 64
    decode_rows: int = 16  # one vector of rows leaves the prefill kernel too little work for each key that it packs
    exp_unroll: int = 4
    vnni_feature = "avx512vnni"

    def quantised_decode(self, element: Element, short_q: bool) -> QuantisedMicrokernels:
        usual = super().quantised_decode(element, short_q)
        return TransposingMicrokernels(element, usual.words, True) if usual.integer_qk else usual

    def softmax_exp(self, rough: bool) -> Callable[[Vector], Vector]:
        """Take e**x as 2**floor(y) * 2**(y - floor(y)) for y = x * log2(e), with every constant in a register."""
        numbers = (LOG2_E, 1.0, *(_ROUGH if rough else _FINE))
        log2_e, *coefficients = (in_register(filled(number)) for number in numbers)

        def exponential(x: Vector) -> Vector:
            y = x * log2_e
            return _times_power(polynomial(_above_floor(y), coefficients), y)

        return exponential


def _above_floor(x: Vector) -> Vector:
    """Return x - floor(x), and 0 for -inf."""
    if isa().emulated:
        return select(x.equals(float("-inf")), 0.0, x - _floor(x))
    return joined([_masked("reduce", part, _DOWNWARDS_QUIETLY) for part in x.registers()])


def _times_power(value: Vector, exponent: Vector) -> Vector:
    """Return value * 2**floor(exponent), for an exponent up to 0."""
    if isa().emulated:
        biased = _floor(maximum(exponent, exponent.like(-EXPONENT_BIAS))) + EXPONENT_BIAS
        return value * (biased.converted("fptosi", I32) << 23).bits_as(F32)
    parts = zip(value.registers(), exponent.registers(), strict=True)
    return joined([_masked("scalef", part, power.ir) for part, power in parts])


def _floor(x: Vector) -> Vector:
    return Vector(call(f"llvm.floor.v{x.lanes}f32", x.ir.type, x.ir))


def _masked(name: str, x: Vector, other: ir.Value) -> Vector:
    intrinsic = f"llvm.x86.avx512.mask.{name}.ps.512"
    return Vector(call(intrinsic, x.ir.type, x.ir, other, x.ir, _EVERY_LANE, _USUAL_ROUNDING))
