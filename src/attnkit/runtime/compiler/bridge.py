"""Lets Numba carry our `Value`s, and hands every operation on them to the Python code that emits it."""

import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from llvmlite import ir
from numba.core import imputils, types
from numba.core.datamodel import models, register_default
from numba.core.typing import signature, templates
from numba.core.typing.typeof import typeof_impl

from attnkit.runtime.language import Instruction, Known, Target
from attnkit.runtime.record import Record, Reference
from attnkit.runtime.values import F32, I64, Float, Int, Value, as_int, current_target, emit, emitting


class Staged(types.Type):
    """The Numba type of a `Value`. The prototype holds an IR type where a value holds IR."""

    def __init__(self, value: Value) -> None:
        self.prototype = value.holding(value.ir.type)
        super().__init__(repr(value.holding(str(value.ir.type))))


class Constant(types.Dummy):
    """A Python object that is known at compile time, such as an `Element`."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(f"constant {value!r}")


@register_default(Staged)
class _StagedModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Staged) -> None:
        super().__init__(manager, numba_type, numba_type.prototype.ir)


register_default(Constant)(models.OpaqueModel)
imputils.lower_constant(Constant)(lambda context, *_: context.get_dummy_value())
typeof_impl.register(Known)(lambda known, _: Constant(known.value))
typeof_impl.register(type(Record))(lambda value, _: Constant(value))


def type_of(result: Any) -> types.Type:
    if result is None:
        return types.none
    if isinstance(result, Int) or type(result) in (int, bool):
        return types.int64
    if isinstance(result, Value):
        return types.float32 if isinstance(result, Float) else Staged(result)
    return Constant(result)


def _staged(numba_type: types.Type, value: Any) -> Any:
    """`value` is IR of the type that `_widened` gives."""
    if isinstance(numba_type, Constant):
        return numba_type.value
    if isinstance(numba_type, types.BaseTuple):
        return tuple(_staged(item, emit().extract_value(value, index)) for index, item in enumerate(numba_type))
    if isinstance(numba_type, Staged):
        return numba_type.prototype.holding(value)
    return Float(value) if numba_type == types.float32 else Int(value)


def _widened(numba_type: types.Type) -> types.Type:
    """Kernels know one kind of float and one kind of integer."""
    if isinstance(numba_type, Staged | Constant | types.BaseTuple):
        return numba_type
    return types.float32 if isinstance(numba_type, types.Float) else types.int64


def _ir_type(numba_type: types.Type) -> ir.Type:
    if isinstance(numba_type, types.BaseTuple):
        return ir.LiteralStructType(map(_ir_type, numba_type))
    return numba_type.prototype.ir if isinstance(numba_type, Staged) else F32 if numba_type == types.float32 else I64


@cache
def _result_type(function: Callable[..., Any], arguments: tuple[types.Type, ...], target: Target) -> types.Type:
    """Found by a rehearsal, whose IR is thrown away."""
    if getattr(function, "__annotations__", {}).get("return", ...) is None:
        return types.none
    stage = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), map(_ir_type, arguments)), "rehearsal")
    with emitting(ir.IRBuilder(stage.append_basic_block()), target):
        return type_of(function(*map(_staged, arguments, stage.args)))


def _signature(function: Callable[..., Any], arguments: Sequence[types.Type]) -> Any:
    widened = tuple(map(_widened, arguments))
    return signature(_result_type(function, widened, current_target()), *widened)


def _perform(function: Callable[..., Any], context: Any, builder: Any, arguments: Any, values: Any) -> ir.Value:
    with emitting(builder, current_target()):
        result = function(*map(_staged, arguments, values))
    if isinstance(result, Value):
        return result.ir
    return as_int(result) if type(result) in (int, bool) else context.get_dummy_value()


def function_type(key: Any, typer: Callable[[Any], Any]) -> types.Function:
    """The type of a global that kernels call with positional arguments."""
    members = {"key": key, "generic": lambda _, arguments, keywords: None if keywords else typer(arguments)}
    return types.Function(type("Template", (templates.AbstractTemplate,), members))


def _lowering(function: Callable[..., Any]) -> Callable[..., ir.Value]:
    return lambda context, builder, sig, values: _perform(function, context, builder, sig.args, values)


@typeof_impl.register(Instruction)
def _type_of_instruction(instruction: Instruction, _: Any) -> types.Function:
    return _instruction_type(instruction)


@cache
def _instruction_type(instruction: Instruction) -> types.Function:
    imputils.lower_builtin(instruction, types.VarArg(types.Any))(_lowering(instruction.function))
    return function_type(instruction, lambda arguments: _signature(instruction.function, arguments))


def _forward(name: str) -> None:
    """Python's operator of that name, when an operand is staged."""
    function = getattr(operator, name)

    def typer(arguments: Sequence[types.Type]) -> Any:
        return _signature(function, arguments) if any(isinstance(x, Staged) for x in arguments) else None

    templates.infer_global(function, function_type(function, typer))
    for operands in ((Staged, types.VarArg(types.Any)), (types.Number, Staged)):
        imputils.lower_builtin(function, *operands)(_lowering(function))


for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "iadd",
    "imul",
    "and_",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "getitem",
    "setitem",
):
    _forward(_name)


@cache
def _getter(name: str) -> Callable[[Any], Any]:
    return lambda owner: owner.get(name) if isinstance(owner, Reference) else getattr(owner, name)


def _expose_attributes(owner: type[types.Type]) -> None:
    @templates.infer_getattr
    class Attributes(templates.AttributeTemplate):
        key = owner

        def generic_resolve(self, numba_type: types.Type, name: str) -> types.Type:
            return _result_type(_getter(name), (numba_type,), current_target())

    @imputils.lower_getattr_generic(owner)
    def get(context: Any, builder: Any, numba_type: types.Type, value: Any, name: str) -> ir.Value:
        return _perform(_getter(name), context, builder, [numba_type], [value])


_expose_attributes(Staged)
_expose_attributes(Constant)


@imputils.lower_setattr_generic(Staged)
def _set_field(context: Any, builder: Any, sig: Any, values: Any, name: str) -> ir.Value:
    return _perform(lambda owner, value: owner.set(name, value), context, builder, sig.args, values)
