"""Loads native code into the process, compiling it first if the cache lacks it."""

import ctypes
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any

import llvmlite.binding as llvm

from attnkit.runtime import cache
from attnkit.runtime.garbage import paused_collection
from attnkit.runtime.target import Target
from attnkit.runtime.variant import ENTRY, Variant

_ON_RECORD = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Kernel:
    def __init__(self, code: bytes) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)  # owns the code's memory
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(ENTRY)
        self.run: Callable[[int], None] = _ON_RECORD(self.address)
        """Call a kernel that takes one record, given its address. The GIL is released meanwhile."""


_loaded: dict[Variant, Kernel] = {}
_loading = threading.Lock()
# A child must not inherit the lock, or LLVM's own, from the middle of another thread's compilation.
os.register_at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)


def load(step: Any, target: Target, *constants: Hashable) -> Kernel:
    variant = Variant(step, target, constants)
    if variant not in _loaded:
        with _loading:
            if variant not in _loaded:
                _loaded[variant] = Kernel(cache.read(variant) or _compile(variant))
    return _loaded[variant]


def _compile(variant: Variant) -> bytes:
    with paused_collection():
        from attnkit.runtime.compiler import object_code  # importing Numba takes longer than loading every kernel

        code = object_code(variant)
    cache.write(variant, code)
    return code
