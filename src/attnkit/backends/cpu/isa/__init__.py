"""The instruction sets that kernels are built for, and which of them this CPU runs.

All that an instruction set owns lies behind `generic.Isa`, and no code outside this package asks which one it has. To
add one, write a file with a subclass of `Isa`, and list it in `ISAS`. The subclass changes only what differs:

    to change                                     override
    features, registers, tuning constants         the fields of `Isa`
    a multiply instruction, and its packing       `Isa.dot`, to return a subclass of `Dot`
    the structure of a microkernel                the method of `Isa` that is named after its kernel, such as `prefill`
    the softmax's exponential                     `Isa.softmax_exp`
    when it is the default                        `Isa.fastest_with` and `Isa.opt_in`

Every instruction set has a twin, with the same packing and tiling, which any CPU can run and so test. For that, a
special instruction is also spelt out in portable operations, which it uses if `Isa.emulated` is set.
"""

from dataclasses import replace

import llvmlite.binding as llvm

from attnkit.backends.cpu.isa.amx import Amx
from attnkit.backends.cpu.isa.avx2 import Avx2
from attnkit.backends.cpu.isa.avx512 import Avx512
from attnkit.backends.cpu.isa.avx512bf16 import Avx512Bf16
from attnkit.backends.cpu.isa.features import host_features
from attnkit.backends.cpu.isa.generic import Isa
from attnkit.backends.cpu.isa.neonbf16 import NeonBf16
from attnkit.backends.cpu.isa.neondot import NeonDot
from attnkit.runtime.process import undisturbed

ISAS = {isa.name: isa for isa in (Amx(), Avx512Bf16(), Avx512(), Avx2(), NeonBf16(), NeonDot(), Isa())}
"""The best comes first."""
_TWIN = "-twin"


def select(name: str | None) -> Isa:
    """Return the instruction set of that name, or the best one that this CPU runs.

    Only the best takes its optional extensions, so that the others can test their absence.
    """
    native = native_names()
    best = ISAS[native[0]]
    if name in (None, best.name):
        return next(filter(_runs_here, best.extended()), best)
    if name in native:
        ISAS[name].enable()
        return ISAS[name]
    if name.endswith(_TWIN) and (real := ISAS.get(name.removesuffix(_TWIN))):
        machine = {field: getattr(best, field) for field in ("cpu", "features", "triple", "converts_float16")}
        return replace(real, name=name, emulated=True, **machine)
    choices = ", ".join(native + twin_names())
    raise ValueError(f"the ISA (ATTNKIT_ISA, or isa=) is {name!r}, but this CPU runs {choices}")


def native_names() -> list[str]:
    """Return those that this CPU runs. The first is the default: the fastest here, of those that are not opt-in."""
    native = [isa for isa in ISAS.values() if _runs_here(isa)]
    best = next(isa for isa in native if not isa.opt_in and host_features().issuperset(isa.fastest_with))
    return [best.name, *(isa.name for isa in native if isa is not best)]


def opt_in_names() -> list[str]:
    """Return those that this CPU runs only when asked to."""
    return [name for name in native_names() if ISAS[name].opt_in]


def twin_names() -> list[str]:
    return [name + _TWIN for name in ISAS if name not in native_names()]


def cpu_name() -> str:
    return undisturbed(llvm.get_host_cpu_name)


def _runs_here(isa: Isa) -> bool:
    return host_features().issuperset(isa.needs)
