"""Intel's AMX, which multiplies tiles of bfloat16 or int8 in prefill and in the GEMM for many tokens.

All else is `avx512` with VNNI, since these CPUs run `vdpbf16ps` at half the rate of float32.
"""

import ctypes
import os
import sys
from dataclasses import dataclass

from attnkit.backends.cpu.isa.avx512 import Avx512
from attnkit.backends.cpu.isa.avx512bf16 import Avx512Bf16
from attnkit.backends.cpu.isa.micro_gemm import GemmMicrokernels
from attnkit.backends.cpu.isa.micro_int8 import Int8Microkernels
from attnkit.backends.cpu.isa.micro_prefill import PrefillMicrokernels
from attnkit.backends.cpu.isa.micro_tiles import TileBytes, TileGemm, TileInt8, TilePairs, TilePrefill
from attnkit.problem.view import Element

_TILE_FEATURES = ("amx-tile", "amx-bf16", "amx-int8")
_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


@dataclass(frozen=True)
class Amx(Avx512):
    name: str = "amx"
    features: str = ",+".join((Avx512Bf16.features, *_TILE_FEATURES))
    needs: tuple[str, ...] = (*Avx512Bf16.needs, *_TILE_FEATURES)
    vnni: bool = True
    opt_in = True

    def enable(self) -> None:
        """Linux kills a process that uses tiles without asking. Its leave covers every thread, and forked children."""
        if sys.platform == "linux" and (error := _ask_linux()):
            raise ValueError(
                f"the ISA (ATTNKIT_ISA, or isa=) is 'amx', but Linux refuses its use: {os.strerror(error)}"
            )

    def prefill(self, element: Element) -> PrefillMicrokernels:
        dot = {Element.BFLOAT16: TilePairs(), Element.INT8: TileBytes()}.get(element)
        return TilePrefill(dot) if dot else super().prefill(element)

    def int8_prefill(self, stored: bool) -> Int8Microkernels:
        return TileInt8(TileBytes())

    def backward(self, element: Element) -> PrefillMicrokernels:
        return super().prefill(element)

    def tile_gemm(self, activations: Element, weights: Element) -> GemmMicrokernels | None:
        fits = activations is Element.BFLOAT16 and weights in (Element.BFLOAT16, Element.INT8)
        return TileGemm.of_pairs() if fits else None


def _ask_linux() -> int:
    """Return the number of the error, or 0."""
    arguments = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return ctypes.get_errno() if ctypes.CDLL(None, use_errno=True).syscall(*arguments) else 0
