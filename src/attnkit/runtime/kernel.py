"""Load a kernel into the process, compiling it first if the cache lacks it."""

import ctypes
import functools
import gc
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from attnkit.runtime import cache
from attnkit.runtime.language import ENTRY, Target, Variant
from attnkit.runtime.linking import supply_symbols
from attnkit.runtime.process import in_background, undisturbed

_ON_RECORD = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_COMPILE = """
import pickle, pkgutil, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from attnkit.runtime.kernel import Variant, _compiled_here
step, rest = pickle.load(sys.stdin.buffer)
with open(sys.argv[1], "wb") as code:
    code.write(_compiled_here(Variant(pkgutil.resolve_name(step), *rest))[0])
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


def load_together(*variants: Variant) -> None:
    """Load variants ahead of their use. If they must be compiled, Numba works on one while LLVM finishes the last."""
    if missing := [variant for variant in variants if variant not in _loaded]:
        undisturbed(_load, *missing)


def _load(*variants: Variant) -> Kernel:
    """Load variants, and return the first. One that is loaded stays for ever, because records point into its code."""
    codes = {variant: cache.read(variant) for variant in variants if variant not in _loaded}
    if missing := [variant for variant, code in codes.items() if code is None]:
        _announce()
        codes.update(
            zip(missing, map(_compiled_elsewhere, missing) if _compiling else _compiled_here(*missing), strict=True)
        )
    for variant, code in codes.items():
        assert code is not None
        if variant in missing:
            cache.write(variant, code)
        _loaded.setdefault(variant, Kernel(code))
    return _loaded[variants[0]]


@functools.cache
def _announce() -> None:
    with suppress(AttributeError, ValueError, OSError):  # the program may have closed or removed the stream
        if sys.stderr.isatty():
            print("attnkit is compiling kernels for this CPU. Later runs will find them cached.", file=sys.stderr)


def _compiled_here(*variants: Variant) -> list[bytes]:
    _compiling.append(variants[0])
    collecting = gc.isenabled()
    gc.disable()  # Numba makes so many objects that collections would take a tenth of the time
    try:
        from attnkit.runtime.compiler import front_end  # importing Numba takes longer than loading every kernel

        with ExitStack() as running:  # after an error too, no thread may be left inside LLVM
            earlier = [running.enter_context(in_background(front_end(variant))) for variant in variants[:-1]]
            last = front_end(variants[-1])()
        return [*(outcome.result() for outcome in earlier), last]
    finally:
        _compiling.pop()
        if collecting:
            gc.enable()


def _compiled_elsewhere(variant: Variant) -> bytes:
    """Compile in a new process. A finaliser may call attnkit during a compilation, and Numba is not reentrant."""
    request = pickle.dumps(sys.path) + pickle.dumps((f"{variant.step.function.__module__}:{variant.name}", variant[1:]))
    with tempfile.TemporaryDirectory() as folder:
        code = Path(folder, "code")
        subprocess.run([sys.executable, "-c", _COMPILE, code], input=request, check=True)
        return code.read_bytes()
