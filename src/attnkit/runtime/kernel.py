"""Load a kernel into the process, compiling it first if the cache lacks it."""

import ctypes
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from attnkit.runtime import cache
from attnkit.runtime.language import ENTRY, Target, Variant
from attnkit.runtime.linking import supply_symbols
from attnkit.runtime.process import undisturbed

_ON_RECORD = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_COMPILE = """
import pickle, pkgutil, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from attnkit.runtime.kernel import Variant, _compiled_here
step, rest = pickle.load(sys.stdin.buffer)
with open(sys.argv[1], "wb") as code:
    code.write(_compiled_here(Variant(pkgutil.resolve_name(step), *rest)))
"""


class Kernel:
    """Native code that is mapped into this process."""

    def __init__(self, code: bytes) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        supply_symbols()
        machine = llvm.Target.from_default_triple().create_target_machine()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)  # owns the code's memory
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(ENTRY)
        self.run: Callable[[int], None] = _ON_RECORD(self.address)
        """Call a kernel that takes one record, given its address. The GIL is released meanwhile."""


_loaded: dict[Variant, Kernel] = {}
_compiling: list[Variant] = []


def load(step: Any, target: Target, *constants: Hashable) -> Kernel:
    """Return the kernel for a step, whose last arguments are fixed to `constants`."""
    variant = Variant(step, target, constants)
    return _loaded.get(variant) or undisturbed(_load, variant)


def _load(variant: Variant) -> Kernel:
    """Load a variant, and keep the first that was loaded for ever, because records point into its code."""
    return _loaded.get(variant) or _loaded.setdefault(variant, Kernel(cache.read(variant) or _compile(variant)))


def _compile(variant: Variant) -> bytes:
    code = _compiled_elsewhere(variant) if _compiling else _compiled_here(variant)
    cache.write(variant, code)
    return code


def _compiled_here(variant: Variant) -> bytes:
    _compiling.append(variant)
    try:
        from attnkit.runtime.compiler import object_code  # importing Numba takes longer than loading every kernel

        return object_code(variant)
    finally:
        _compiling.pop()


def _compiled_elsewhere(variant: Variant) -> bytes:
    """Compile in a new process. A finaliser may call attnkit during a compilation, and Numba is not reentrant."""
    request = pickle.dumps(sys.path) + pickle.dumps((f"{variant.step.function.__module__}:{variant.name}", variant[1:]))
    with tempfile.TemporaryDirectory() as folder:
        code = Path(folder, "code")
        subprocess.run([sys.executable, "-c", _COMPILE, code], input=request, check=True)
        return code.read_bytes()
