"""The instruction sets that kernels are built for, and which of them this CPU runs."""

from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

from attnkit.runtime.language import Target
from attnkit.runtime.process import undisturbed

_X86 = "x86_64-" + Target.triple.partition("-")[2]
ARM_REGISTERS = 28  # of 32: LLVM loads broadcast operands early on Arm, and needs the rest for them
_TWIN = "-twin"


@dataclass(frozen=True)
class Isa(Target):
    name: str = "generic"
    needs: tuple[str, ...] = ()
    """CPU features, as LLVM names them."""
    register_lanes: int = 4
    registers: int = 16 if Target.triple == _X86 else ARM_REGISTERS
    converts_float16: bool = False
    multiplies_pairs: bool = False
    """Whether products of bfloat16 take two steps of their depth in one instruction."""
    multiplies_bytes: bool = False
    """Whether products of int8 take four, with VNNI. Otherwise they are widened to int16, and take two."""
    emulated: bool = False

    def with_vnni(self) -> "Isa":
        feature = "avx512vnni" if self.register_lanes == 16 else "avxvnni"
        features = f"{self.features},+{feature}".lstrip(",")
        return replace(self, features=features, needs=(*self.needs, feature), multiplies_bytes=True)

    def twin_on(self, host: "Isa") -> "Isa":
        """The same packing and tiling, with special instructions spelt out in what the host has."""
        machine = {field: getattr(host, field) for field in ("cpu", "features", "triple", "converts_float16")}
        return replace(self, name=self.name + _TWIN, emulated=True, **machine)


_AVX2 = Isa(
    name="avx2",
    triple=_X86,
    cpu="x86-64-v3",
    needs=("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"),
    register_lanes=8,
    registers=16,
    converts_float16=True,
)
_AVX512 = replace(
    _AVX2,
    name="avx512",
    cpu="x86-64-v4",
    features="-prefer-256-bit",
    needs=(*_AVX2.needs, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
    register_lanes=16,
    registers=32,
)
_AVX512BF16 = replace(
    _AVX512,
    name="avx512bf16",
    features=_AVX512.features + ",+avx512bf16",
    needs=(*_AVX512.needs, "avx512bf16"),
    multiplies_pairs=True,
).with_vnni()
ISAS = {isa.name: isa for isa in (_AVX512BF16, _AVX512, _AVX2, Isa())}
"""The best comes first."""


@cache
def _runs_here(isa: Isa) -> bool:
    features = undisturbed(llvm.get_host_cpu_features)  # it takes llvmlite's lock
    return all(features.get(feature) for feature in isa.needs)


def native_names() -> list[str]:
    return [name for name, isa in ISAS.items() if _runs_here(isa)]


def twin_names() -> list[str]:
    return [name + _TWIN for name in ISAS if name not in native_names()]


def cpu_name() -> str:
    return undisturbed(llvm.get_host_cpu_name)


def select(name: str | None) -> Isa:
    """The ISA of that name, or the best one. Only the best takes VNNI, so that the others can test its absence."""
    native = native_names()
    if name in (None, native[0]):
        best = ISAS[native[0]]
        return best.with_vnni() if not best.multiplies_bytes and _runs_here(best.with_vnni()) else best
    if name in native:
        return ISAS[name]
    if name.endswith(_TWIN) and (real := ISAS.get(name.removesuffix(_TWIN))):
        return real.twin_on(ISAS[native[0]])
    choices = ", ".join(native + twin_names())
    raise ValueError(f"the ISA (ATTNKIT_ISA, or isa=) is {name!r}, but this CPU runs {choices}")
