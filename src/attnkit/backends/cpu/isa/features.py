"""The features of this CPU that the system lets programs use, by LLVM's names.

LLVM finds those of x86 itself. Of Arm's it knows few, or none, so each system is asked in its own way.
"""

import ctypes
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from attnkit.runtime.language import Target
from attnkit.runtime.process import undisturbed

FAST_MATRICES = "fast-matrices"
"""A name of our own, for every Arm core but Apple's, on which BF16 and I8MM gain nothing over float32 and `sdot`."""
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_CPUINFO = Path("/proc/cpuinfo")


class _ArmFeature(NamedTuple):
    linux: tuple[int, int]
    """An entry of the auxiliary vector, and its bit."""
    macos: str
    """A name for `sysctl`, under hw.optional."""
    windows: int
    """An argument for `IsProcessorFeaturePresent`."""


_ARM = {
    "neon": _ArmFeature((_AT_HWCAP, 1), "neon", 29),
    "fullfp16": _ArmFeature((_AT_HWCAP, 10), "arm.FEAT_FP16", 67),
    "dotprod": _ArmFeature((_AT_HWCAP, 20), "arm.FEAT_DotProd", 43),
    "i8mm": _ArmFeature((_AT_HWCAP2, 13), "arm.FEAT_I8MM", 66),
    "bf16": _ArmFeature((_AT_HWCAP2, 14), "arm.FEAT_BF16", 68),
}


@cache
def host_features() -> frozenset[str]:
    if Target.triple.startswith("aarch64"):
        found = frozenset(name for name, feature in _ARM.items() if _is_present(feature))
        return found if _is_apples() else found | {FAST_MATRICES}
    features = undisturbed(llvm.get_host_cpu_features)  # it takes llvmlite's lock
    return frozenset(name for name, present in features.items() if present)


def _is_apples() -> bool:
    """Linux runs on Apple's cores too, in every container on a Mac."""
    return sys.platform == "darwin" or (_CPUINFO.exists() and "CPU implementer\t: 0x61" in _CPUINFO.read_text())


def _is_present(feature: _ArmFeature) -> bool:
    if sys.platform == "win32":
        return bool(ctypes.WinDLL("kernel32").IsProcessorFeaturePresent(feature.windows))
    libc = ctypes.CDLL(None)
    if sys.platform == "darwin":  # a name that this release lacks leaves the answer 0
        name, answer, size = f"hw.optional.{feature.macos}".encode(), ctypes.c_int32(), ctypes.c_size_t(4)
        libc.sysctlbyname(name, ctypes.pointer(answer), ctypes.pointer(size), None, ctypes.c_size_t(0))
        return bool(answer.value)
    entry, bit = feature.linux
    return sys.platform == "linux" and bool(libc.getauxval(ctypes.c_ulong(entry)) >> bit & 1)
