"""The interface of an instruction set. As it stands it is the generic one, which runs on any CPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from attnkit.backends.cpu.isa.dot import Dot, IntegerDot
from attnkit.backends.cpu.isa.micro_decode import DecodeMicrokernels
from attnkit.backends.cpu.isa.micro_gemm import GemmMicrokernels
from attnkit.backends.cpu.isa.micro_int4 import Int4Microkernels, OneTokenMicrokernels
from attnkit.backends.cpu.isa.micro_int8 import Int8Microkernels
from attnkit.backends.cpu.isa.micro_prefill import PrefillMicrokernels
from attnkit.backends.cpu.isa.micro_quantised import QuantisedMicrokernels
from attnkit.backends.cpu.simd.exp import quick_exp, rough_exp
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled
from attnkit.problem.view import Element
from attnkit.runtime.language import Target, instruction

X86 = "x86_64-" + Target.triple.partition("-")[2]
ARM_REGISTERS = 28  # of 32: LLVM loads broadcast operands early on Arm, and needs the rest for them


@dataclass(frozen=True)
class Isa(Target):
    """What kernels may ask of an instruction set. A launcher is given it, and compiled code calls `isa()`."""

    name: str = "generic"
    needs: tuple[str, ...] = ()
    """The CPU features that it needs, as LLVM names them."""
    fastest_with: ClassVar[tuple[str, ...]] = ()
    """Further features, which mark the CPUs on which it beats the next instruction set."""
    opt_in: ClassVar[bool] = False
    """Whether it is used only when asked for, because it has not yet run on real hardware."""
    emulated: bool = False
    """Whether this is a twin, which spells out its special instructions."""
    register_lanes: int = 4
    """The float32 in one vector register."""
    registers: int = 16 if Target.triple == X86 else ARM_REGISTERS

    converts_float16: bool = Target.triple.startswith("aarch64")
    """Whether one instruction converts between float16 and float32."""
    masks_loads: bool = False
    """Whether one instruction loads the first few items of a vector, whatever their type."""
    splits_bfloat16: bool = True
    """Whether bfloat16 widens fastest as its even and then its odd channels, by one shift and one mask."""

    prefill_rows: int = LANES
    """The most query rows in a micro-panel of the prefill kernel: 16, 32 or 64."""
    tall_blocks: bool = False
    """Whether L2 has room for tall row blocks, which pack each key half as often."""
    decode_rows: int = 0
    """A KV head with at most this many rows gets the decode kernel, whatever the planner's costs say."""
    most_streams: int = 3
    """The most streams along which the decode kernel prefetches."""
    stream_level: int = 2
    """The level of the cache into which the decode kernels prefetch, and a GEMM that streams its weights."""
    stream_lead: int = 768
    """How many bytes ahead that GEMM prefetches each row."""
    exp_unroll: int = 2 if registers <= 16 else 4
    """How many registers the softmax exponentiates together, to hide their latency: 2 or 4. Set it with `registers`."""

    def extended(self) -> Sequence["Isa"]:
        """Return this instruction set with optional extensions that a CPU may have, the best first."""
        return ()

    def enable(self) -> None:
        """Do what the system wants before the first use, or raise a `ValueError`."""

    def dot(self, element: Element) -> Dot:
        """Return the instruction that multiplies two matrices of this element."""
        return IntegerDot() if element in (Element.INT8, Element.INT16) else Dot()

    def prefill(self, element: Element) -> PrefillMicrokernels:
        """Return the prefill kernel's microkernels for q, k and v of this element."""
        return PrefillMicrokernels(self.dot(element))

    def int8_prefill(self, stored: bool) -> Int8Microkernels:
        """Return the int8 prefill kernel's microkernels. Unless q, k and v are `stored` so, they choose the scales."""
        return Int8Microkernels(self.dot(Element.INT8))

    def backward(self, element: Element) -> PrefillMicrokernels:
        """Return the same for the backward pass, which packs its own operands for `dot`."""
        return self.prefill(element)

    def decode(self, element: Element) -> DecodeMicrokernels:
        """Return the decode kernel's microkernels, which read keys and values of this element."""
        return DecodeMicrokernels(Dot(), element)

    def quantised_decode(self, element: Element, short_q: bool) -> QuantisedMicrokernels | None:
        """Return the microkernels for a quantised cache, or None to leave it to those of `decode`.

        If `short_q`, bfloat16 holds the queries exactly.
        """
        return None

    def gemm(self, weights: Element) -> GemmMicrokernels:
        """Return the GEMM's microkernels, which read weights of this element."""
        return GemmMicrokernels.fitting(self, weights, self.dot(weights))

    def quantised_gemm(
        self, activations: Element, weights: Element, group: int, scales: Element, tokens: int
    ) -> Int4Microkernels | None:
        """Return the microkernels for a few tokens by quantised weights, or None if `gemm` is to widen them."""
        if weights is Element.INT4:
            return Int4Microkernels.of(self, activations, group, scales, tokens)
        return OneTokenMicrokernels.by_int8(self) if tokens == 1 and activations is not Element.FLOAT32 else None

    def multiplies_int8_as(self, activations: Element) -> Element:
        """Return the element to which `gemm` widens int8 weights that it reads in place."""
        return Element.FLOAT32

    def tile_gemm(self, activations: Element, weights: Element) -> GemmMicrokernels | None:
        """Return the microkernels of a matrix unit, if there is one for these, which needs the weights packed."""
        return None

    @instruction
    def held(self, number: float) -> Vector:
        """Return a constant for the loop that follows. LLVM may broadcast a plain one again in every iteration."""
        return filled(number)

    def softmax_exp(self, rough: bool) -> Callable[[Vector], Vector]:
        """Return a function like `quick_exp`. Call this outside the loop, as it may put constants in registers.

        If `rough`, the results will be rounded to bfloat16 or int8, and may be wrong by 1e-4.
        """
        return rough_exp if rough else quick_exp
