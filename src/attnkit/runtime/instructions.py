"""Scalar instructions that Python has no syntax for: pointers, the stack, atomics and the floating-point mode."""

from typing import Any, TypeVar

from llvmlite import ir

from attnkit.problem.view import Element
from attnkit.runtime import values
from attnkit.runtime.language import instruction
from attnkit.runtime.record import Floats, Ints, Record
from attnkit.runtime.values import ADDRESS, F32, I8, I32, I64, Float, Int, Pointer, as_float, as_int, call, emit

_Record = TypeVar("_Record", bound=Record)
_X86_FLUSH_TO_ZERO, _ARM_FLUSH_TO_ZERO = 0x9FC0, 1 << 24  # each also rounds to nearest and masks every trap


@instruction
def pointer(address: int, item: Element) -> Pointer[Any]:
    return Pointer(emit().inttoptr(as_int(address), ADDRESS), item)


@instruction
def floats_at(address: int) -> Floats:
    return pointer(address, Element.FLOAT32)


@instruction
def record_at(address: int, kind: type[_Record]) -> _Record:
    reference: Any = kind.at(emit().inttoptr(as_int(address), ADDRESS))
    return reference


@instruction
def address_of(at: Any) -> Any:
    """Return the address of a pointer or a record."""
    return Int(emit().ptrtoint(at.ir, I64))


def on_stack(item: Element, count: int) -> Pointer[Any]:
    """Return a pointer to `count` uninitialised elements on the stack."""
    at_entry = ir.IRBuilder()
    at_entry.position_at_start(emit().function.entry_basic_block)
    memory = at_entry.alloca(I8, count * item.size)
    emit().position_at_end(emit().block)  # a builder's position is an index, which that may have shifted
    return Pointer(memory, item)


@instruction
def local(kind: type[_Record]) -> _Record:
    """Return an uninitialised record on the stack."""
    reference: Any = kind.at(on_stack(Element.INT8, kind.size).ir)
    return reference


@instruction
def copy_bytes(target: int, source: int, size: int) -> None:
    """Copy `size` bytes: in one move if they are an element or an NZ group, and otherwise with `memcpy`."""
    to, start, left = pointer(target, Element.INT8), pointer(source, Element.INT8), on_stack(Element.INT64, 1)
    left[0] = size
    for known in values.each_case(size, (1, 2, 4, 32)):
        to.write(start.read(ir.VectorType(I8, known)))
        left[0] = 0
    with values.when(left[0], "!=", 0):
        call("memcpy", ADDRESS, to.ir, start.ir, as_int(size))


@instruction
def clear_bytes(target: int, size: int) -> None:
    call("memset", ADDRESS, pointer(target, Element.INT8).ir, I32(0), as_int(size))


@instruction
def fetch_add(counter: Ints, amount: int) -> Any:
    """Add atomically, and return the old count. Threads that count later see what this one wrote before."""
    return Int(emit().atomic_rmw("add", emit().bitcast(counter.ir, I64.as_pointer()), as_int(amount), "acq_rel"))


@instruction
def pause() -> None:
    """Tell the CPU that this thread is waiting in a loop."""
    if _is_x86():
        call("llvm.x86.sse2.pause", ir.VoidType())
    else:
        call("llvm.aarch64.hint", ir.VoidType(), I32(1))


@instruction
def prefetch(address: int, level: int = 2) -> None:
    """Start reading a cache line into L2, or into the cache of another level. No address faults."""
    read, locality, data = I32(0), I32(4 - level), I32(1)
    call("llvm.prefetch.p0", ir.VoidType(), emit().inttoptr(as_int(address), ADDRESS), read, locality, data)


def opaque(number: int) -> Any:
    """Hide where a number came from, so that LLVM neither computes it another way nor reuses what it loaded from it."""
    return Int(emit().asm(ir.FunctionType(I64, [I64]), "", "=r,0", [as_int(number)], side_effect=True))


@instruction
def log(x: float) -> Any:
    return Float(call("logf", F32, as_float(x)))


@instruction
def invoke(kernel: int, *arguments: Any) -> None:
    """Call the kernel at an address. Stages joined this way compile apart, so their variants only add up."""
    _call_at(kernel, ir.VoidType(), arguments)


@instruction
def invoke_for_int32(function: int, *arguments: Any) -> Any:
    return Int(emit().sext(_call_at(function, I32, arguments), I64))


@instruction
def invoke_variadic(function: int, named: tuple[Any, ...], rest: tuple[Any, ...]) -> None:
    """Call a C function that ends in `...`, whose arguments some systems pass differently."""
    _call_at(function, ir.VoidType(), named, rest)


def _call_at(address: int, returns: ir.Type, named: tuple[Any, ...], rest: tuple[Any, ...] = ()) -> ir.Value:
    signature = ir.FunctionType(returns, [argument.ir.type for argument in named], var_arg=bool(rest))
    function = emit().inttoptr(as_int(address), signature.as_pointer())
    return emit().call(function, [argument.ir for argument in (*named, *rest)])


def _pick(comparison: str, a: int, b: int) -> Any:
    return Int(emit().select(emit().icmp_signed(comparison, as_int(a), as_int(b)), as_int(a), as_int(b)))


@instruction
def smaller(a: int, b: int) -> Any:
    return _pick("<", a, b)


@instruction
def larger(a: int, b: int) -> Any:
    return _pick(">", a, b)


@instruction
def floor_div(count: int, unit: int) -> Any:
    """Divide two numbers that are not negative."""
    return Int(emit().udiv(as_int(count), as_int(unit)))


@instruction
def ceil_div(count: int, unit: int) -> Any:
    return floor_div(count + unit - 1, unit)


@instruction
def round_up(count: int, unit: int) -> Any:
    return ceil_div(count, unit) * unit


@instruction
def truth(constant: bool) -> int:
    """Turn a compile-time flag into a number that a step can branch on. LLVM drops the branch that is not taken."""
    return int(constant)


@instruction
def flush_denormals() -> Any:
    """Make this thread treat denormals, which are many times slower, as zero. Return the mode to restore."""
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


def _is_x86() -> bool:
    return values.current_target().triple.startswith("x86_64")
