"""Stand-ins for run-time values. An operation on one emits the LLVM IR that performs it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from llvmlite import ir

from attnkit.problem.view import Element
from attnkit.runtime.language import Target

BOOL, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32 = ir.FloatType()
ADDRESS = I8.as_pointer()

_Item = TypeVar("_Item")
_Value = TypeVar("_Value", bound="Value")
_emitting: ContextVar[tuple[ir.IRBuilder, Target]] = ContextVar("attnkit.emitting")


@contextmanager
def emitting(builder: ir.IRBuilder, target: Target) -> Iterator[None]:
    """Direct the operations of the `with` block to this builder and target."""
    token = _emitting.set((builder, target))
    try:
        yield
    finally:
        _emitting.reset(token)


def emit() -> ir.IRBuilder:
    """Return the builder of the function that is being compiled."""
    return _emitting.get()[0]


def current_target() -> Target:
    return _emitting.get()[1]


@dataclass(frozen=True)
class Value:
    """A run-time value, as an instruction sees it. Fields that subclasses add are known at compile time."""

    ir: Any

    def holding(self: _Value, value: Any) -> _Value:
        """Return a value like this one, with other IR."""
        return replace(self, ir=value)


class Int(Value):
    def __add__(self, other: Any) -> "Int":
        return Int(emit().add(self.ir, as_int(other)))

    def __mul__(self, other: Any) -> "Int":
        return Int(emit().mul(self.ir, as_int(other)))

    def __sub__(self, other: Any) -> "Int":
        return Int(emit().sub(self.ir, as_int(other)))

    def __floordiv__(self, other: Any) -> "Int":
        """Divide a number that is not negative."""
        return Int(emit().udiv(self.ir, as_int(other)))

    __radd__, __rmul__ = __add__, __mul__


class Float(Value):
    pass


def as_int(number: Any) -> ir.Value:
    return number.ir if isinstance(number, Int) else I64(int(number))


def as_float(number: Any) -> ir.Value:
    if isinstance(number, Int):
        return emit().sitofp(number.ir, F32)
    return number.ir if isinstance(number, Float) else F32(float(number))


@dataclass(frozen=True)
class Pointer(Value, Generic[_Item]):
    """A pointer to elements or to records, whose arithmetic counts in them.

    float32 is read as a float. Any other element is read as an integer: other floats show their bits.
    """

    item: Any

    def __add__(self, count: int) -> "Pointer[_Item]":
        return self.plus_bytes(count * self.item.size)

    def plus_bytes(self, offset: int) -> "Pointer[_Item]":
        return self.holding(emit().gep(self.ir, [as_int(offset)]))

    def read(self, ir_type: ir.Type) -> ir.Value:
        return emit().load(emit().bitcast(self.ir, ir_type.as_pointer()), align=1)

    def write(self, value: ir.Value) -> None:
        emit().store(value, emit().bitcast(self.ir, value.type.as_pointer()), align=1)

    def __getitem__(self, index: int) -> _Item:
        at, item = self + index, self.item
        value: Any
        if not isinstance(item, Element):
            value = item.at(at.ir)
        elif item is Element.FLOAT32:
            value = Float(at.read(F32))
        else:
            widen = emit().zext if item.dtype is Element.UINT8.dtype else emit().sext
            value = Int(widen(at.read(ir.IntType(8 * item.size)), I64))
        return value

    def __setitem__(self, index: int, value: _Item) -> None:
        if self.item is Element.FLOAT32:
            (self + index).write(as_float(value))
        else:
            (self + index).write(emit().trunc(as_int(value), ir.IntType(8 * self.item.size)))


def call(name: str, returns: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic, or a function of the C library."""
    module = emit().module
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return emit().call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


def counting(count: int) -> Iterator[int]:
    """Emit the body of a `for` loop once, and run it `count` times, and at least once."""
    builder = emit()
    before, top = builder.block, builder.append_basic_block("loop")
    builder.branch(top)
    builder.position_at_end(top)
    counter: Any = Int(builder.phi(I64))
    yield counter
    following, done = (counter + 1).ir, builder.append_basic_block("done")
    counter.ir.add_incoming(I64(0), before)
    counter.ir.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, as_int(count)), top, done)
    builder.position_at_end(done)


def loop(count: int, carried: Sequence[_Value], body: Callable[[int, list[_Value]], Sequence[_Value]]) -> list[_Value]:
    """Run `carried = body(index, carried)` as `counting` would, with `carried` in registers."""
    before = emit().block
    for index in counting(count):
        phis = [value.holding(emit().phi(value.ir.type)) for value in carried]
        results = list(body(index, list(phis)))
        for phi, start, result in zip(phis, carried, results, strict=True):
            phi.ir.add_incoming(start.ir, before)
            phi.ir.add_incoming(result.ir, emit().block)
    return results


def when(left: int, comparison: str, right: int) -> Any:
    """Return a context whose operations run only if the comparison holds."""
    return emit().if_then(emit().icmp_signed(comparison, as_int(left), as_int(right)))


def each_case(number: int, cases: Sequence[int]) -> Iterator[int]:
    """Specialise the body of a `for` loop: it runs for the one case that `number` equals, known at compile time."""
    for case in cases:
        with when(number, "==", case):
            yield case
