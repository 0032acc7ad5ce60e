"""The floating-point mode that workers run in: denormals, which are many times slower, count as zero."""

from typing import Any

from llvmlite import ir

from attnkit.problem.element import Element
from attnkit.runtime.instructions import on_stack
from attnkit.runtime.language import instruction
from attnkit.runtime.values import I64, Int, as_int, call, current_target

# Each also rounds to nearest and masks every trap.
_X86_FLUSH_TO_ZERO = 0x9FC0
_ARM_FLUSH_TO_ZERO = 1 << 24


def _is_x86() -> bool:
    return current_target().triple.startswith("x86_64")


@instruction
def flush_denormals() -> Any:
    """Returns the mode to restore."""
    if _is_x86():
        register = on_stack(Element.INT32, 1)
        call("llvm.x86.sse.stmxcsr", ir.VoidType(), register.ir)
        before = register[0]
    else:
        before = Int(call("llvm.aarch64.get.fpcr", I64))
    set_float_mode(_X86_FLUSH_TO_ZERO if _is_x86() else _ARM_FLUSH_TO_ZERO)
    return before


@instruction
def set_float_mode(mode: int) -> None:
    if _is_x86():
        register = on_stack(Element.INT32, 1)
        register[0] = mode
        call("llvm.x86.sse.ldmxcsr", ir.VoidType(), register.ir)
    else:
        call("llvm.aarch64.set.fpcr", ir.VoidType(), as_int(mode))
