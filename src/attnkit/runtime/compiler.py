"""Compile a step, and all that it calls, to an object file whose only exported symbol is a C function.

Numba is only the front end. Its unoptimised IR is linked and optimised here, so any machine can build for any target.
This file alone uses Numba, and it uses its internals: `numba.cfunc` also compiles for the host, where LLVM aborts the
process on an instruction that the host lacks, and `cache=True` misses changes to callees in other files.
"""

import itertools
import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple, get_type_hints

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import (
    callconv,
    codegen,
    compiler,
    errors,
    funcdesc,
    imputils,
    lowering,
    registry,
    targetconfig,
    typed_passes,
    types,
)
from numba.core import ir as numba_ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.datamodel import models, register_default
from numba.core.typing import signature, templates
from numba.core.typing.typeof import typeof_impl

from attnkit.runtime.instructions import larger, smaller
from attnkit.runtime.language import ENTRY, Instruction, Known, Step, Target, Variant
from attnkit.runtime.linking import allowed_symbols, undefined_symbols
from attnkit.runtime.record import Field, Record, Reference
from attnkit.runtime.values import ADDRESS, F32, I64, Float, Int, Pointer, Value, as_int, current_target, emit, emitting

_OPERATORS = ("add", "sub", "mul", "truediv", "iadd", "imul", "and_", "lt", "le", "gt", "ge", "eq")
"""What steps may apply to vectors and pointers, beside indexing."""


def object_code(variant: Variant) -> bytes:
    """Return the variant's code as an object file."""
    return front_end(variant)()


def front_end(variant: Variant) -> Callable[[], bytes]:
    """Do Numba's half of `object_code`, and return LLVM's, which another thread may run."""
    text = _linked(variant)

    def back_end() -> bytes:
        machine = _machine(variant.target)
        code = machine.emit_object(_optimised(text, machine))
        # An undefined symbol would load without complaint, and crash when it is called.
        if unknown := undefined_symbols(code) - allowed_symbols(variant.target.triple):
            raise RuntimeError(f"{variant.name} needs symbols that kernels may not use: {sorted(unknown)}")
        return code

    return back_end


def assembly(variant: Variant) -> str:
    """Return the variant's code as text, for people and tests to read."""
    machine = _machine(variant.target)
    return machine.emit_assembly(_optimised(_linked(variant), machine))


def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    architecture = llvm.Target.from_triple(target.triple)
    # The loader maps code and constants apart, maybe with gigabytes of tensors between: addresses need all 64 bits.
    return architecture.create_target_machine(target.cpu, target.features, opt=3, reloc="static", codemodel="large")


@global_compiler_lock
def _linked(variant: Variant) -> str:
    """Return the IR of the entry point and of all that it reaches. Joining texts is quicker than LLVM's linker."""
    parts = [_Part.of(_entry(variant))]
    for part in parts:
        parts += [found for name in part.declared if (found := _parts.get(name)) and found not in parts]
    declared = {name: text for part in parts for name, text in part.declared.items() if name not in _parts}
    return "\n".join([*declared.values(), *(part.text for part in parts)])


def _optimised(text: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False  # kernels do their own
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def _entry(variant: Variant) -> ir.Module:
    """Build the C function, which calls the step with its own arguments and then the variant's constants."""
    context, function = _context(), variant.step.function
    hints = [hint for name, hint in get_type_hints(function, include_extras=True).items() if name != "return"]
    given = [_parameter_type(hint) for hint in hints[: len(hints) - len(variant.constants)]]
    module = ir.Module(ENTRY)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), map(context.get_value_type, given)), ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())
    with emitting(builder, variant.target):
        lowered = _lower(function, (*given, *map(_ConstantType, variant.constants)), variant.target)
    _call(lowered, builder, [*entry.args, *(context.get_dummy_value() for _ in variant.constants)])
    builder.ret_void()
    return module


def _parameter_type(hint: Any) -> types.Type:
    if hint is int:
        return types.int64
    field = Field.of(hint)
    return _StagedType(Pointer(ADDRESS(None), field.item) if field.pointer else field.item.at(ADDRESS(None)))


# The front end: Numba lowers a step to unoptimised IR, once for each combination of argument types and target


class _Part(NamedTuple):
    """A module's IR, in a form that can be joined to others."""

    text: str
    """What it defines. Its metadata and its globals have names that no other part uses."""
    declared: dict[str, str]
    """What it shares with other parts: their functions, LLVM's, and variables that a kernel has only once."""

    @staticmethod
    def of(module: ir.Module) -> "_Part":
        shared = [x for x in module.global_values if x.linkage == "linkonce_odr" or getattr(x, "is_declaration", False)]
        declared = {value.name: str(value) for value in shared}
        defined, number = [value for value in module.global_values if value.name not in declared], next(_part_numbers)
        for value in defined:
            value.linkage = "" if value.name == ENTRY else "internal"
        text = _METADATA.sub(
            lambda match: f"!{number << 12 | int(match[1])}", "\n".join(map(str, [*defined, *module.metadata]))
        )
        for value in defined:
            if not isinstance(value, ir.Function):
                text = text.replace(value.get_reference(), f'@"{value.name}.{number}"')
        return _Part(text, declared)


_METADATA = re.compile(r"!(\d+)")
_part_numbers = itertools.count(1)
_parts: dict[str, _Part] = {}
"""Every function that was lowered so far, by symbol."""

_BUILTINS = {"min": smaller, "max": larger}
"""Steps get these, which take two integers, because Numba would compile its own for the host, one by one."""


class _Library(codegen.AOTCodeLibrary):
    """A library that keeps its IR in `_parts`. It never calls LLVM, which may be busy with the kernel before."""

    def create_ir_module(self, name: str) -> ir.Module:
        return ir.Module(name)

    def add_ir_module(self, module: ir.Module) -> None:
        whole = _Part.of(module)
        _parts.update({function.name: whole for function in module.functions if not function.is_declaration})

    def finalize(self) -> None:
        self._finalized = True


class _Codegen(codegen.AOTCPUCodegen):
    _library_class = _Library


class _Typing:
    """Numba's typing context, memoised. It would try dozens of overloads each time that it met an operator."""

    def __init__(self) -> None:
        self._resolved: dict[Any, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(registry.cpu_target.typing_context, name)

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        key, context = (function, tuple(arguments), current_target()), registry.cpu_target.typing_context
        if keywords or key not in self._resolved:
            self._resolved[key] = context.resolve_function_type(function, arguments, keywords)
        return self._resolved[key]


@cache
def _context() -> Any:
    host = registry.cpu_target.target_context
    host.refresh()
    changes = {
        "typing_context": _Typing(),
        "enable_nrt": False,
        "error_model": callconv.create_error_model("numpy", host),
    }
    context = host.subtarget(_internal_codegen=_Codegen("attnkit"), **changes)
    context.get_abi_sizeof = lambda _: 0  # only for debug information
    return context


@cache
def _library() -> _Library:
    return _context().codegen().create_library("attnkit")


class _Lowered(NamedTuple):
    fndesc: Any
    signature: Any


@cache
def _lower(function: Callable[..., Any], arguments: tuple[types.Type, ...], target: Target) -> _Lowered:
    """Run only the stages of Numba that steps need."""
    context, flags = _context(), compiler.Flags()
    code = compiler.run_frontend(FunctionType(function.__code__, function.__globals__ | _BUILTINS))
    _index_by_constants(code)
    with targetconfig.ConfigStack().enter(flags), context.push_code_library(_library()):
        names, result, calls, _ = typed_passes.type_inference_stage(
            context.typing_context, context, code, arguments, None
        )
        describe = funcdesc.PythonFunctionDescriptor.from_specialized_function
        fndesc = describe(code, names, result, calls, mangler=context.mangler, inline=False, noalias=False, abi_tags=())
        lowering.Lower(context, _library(), fndesc, code, metadata={}).lower()
    return _Lowered(fndesc, signature(result, *arguments))


def _index_by_constants(code: Any) -> None:
    """Mark the indices that are constants, as the items of a tuple may differ in type."""
    for block in code.blocks.values():
        for assignment in block.find_insts(numba_ir.Assign):
            if isinstance(value := assignment.value, numba_ir.Expr) and value.op == "getitem":
                with suppress(errors.ConstantInferenceError):
                    index = code.infer_constant(value.index)
                    assignment.value = numba_ir.Expr.static_getitem(value.value, index, value.index, value.loc)


def _call(lowered: Any, builder: ir.IRBuilder, values: Any) -> ir.Value:
    return _context().call_internal_no_propagate(builder, lowered.fndesc, lowered.signature, values)[1]


@cache
def _step_type(step: Step) -> types.Function:
    """Return the Numba type by which one step calls another."""

    def lowered(arguments: Any) -> Any:
        return _lower(step.function, tuple(map(types.unliteral, arguments)), current_target())

    @imputils.lower_builtin(step, types.VarArg(types.Any))
    def emit_call(_: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return _call(lowered(signature.args), builder, values)

    return _function_type(step, lambda arguments: lowered(arguments).signature)


# The bridge: Numba carries our `Value`s, and hands each operation on one to the Python code that emits it


class _StagedType(types.Type):
    """The Numba type of a `Value`. The prototype holds an IR type where a value holds IR."""

    def __init__(self, value: Value) -> None:
        self.prototype = value.holding(value.ir.type)
        super().__init__(repr(value.holding(str(value.ir.type))))


class _ConstantType(types.Dummy):
    """A Python object that is known at compile time, such as an `Element`."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(f"constant {value!r}")


@register_default(_StagedType)
class _StagedModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _StagedType) -> None:
        super().__init__(manager, numba_type, numba_type.prototype.ir)


register_default(_ConstantType)(models.OpaqueModel)
imputils.lower_constant(_ConstantType)(lambda context, *_: context.get_dummy_value())
typeof_impl.register(Known)(lambda known, _: _ConstantType(known.value))
typeof_impl.register(type(Record))(lambda value, _: _ConstantType(value))


def _type_of(result: Any) -> types.Type:
    if result is None:
        return types.none
    if isinstance(result, Int) or type(result) in (int, bool):
        return types.int64
    if isinstance(result, Value):
        return types.float32 if isinstance(result, Float) else _StagedType(result)
    return typeof_impl(result, None) if isinstance(result, Step | Instruction) else _ConstantType(result)


def _staged(numba_type: types.Type, value: Any) -> Any:
    """Wrap IR, of the type that `_widened` gives, in the `Value` that an instruction receives."""
    if isinstance(numba_type, _ConstantType):
        return numba_type.value
    if isinstance(numba_type, types.BaseTuple):
        return tuple(_staged(item, emit().extract_value(value, index)) for index, item in enumerate(numba_type))
    if isinstance(numba_type, _StagedType):
        return numba_type.prototype.holding(value)
    return Float(value) if numba_type == types.float32 else Int(value)


def _widened(numba_type: types.Type) -> types.Type:
    """Map every float type to float32 and every integer type to int64, the only scalars that instructions know."""
    if isinstance(numba_type, _StagedType | _ConstantType | types.BaseTuple):
        return numba_type
    return types.float32 if isinstance(numba_type, types.Float) else types.int64


def _ir_type(numba_type: types.Type) -> ir.Type:
    if isinstance(numba_type, types.BaseTuple):
        return ir.LiteralStructType(map(_ir_type, numba_type))
    if isinstance(numba_type, _StagedType):
        return numba_type.prototype.ir
    return F32 if numba_type == types.float32 else I64


@cache
def _result_type(function: Callable[..., Any], arguments: tuple[types.Type, ...], target: Target) -> types.Type:
    """Find what `function` returns by a rehearsal, whose IR is thrown away."""
    if getattr(function, "__annotations__", {}).get("return", ...) is None:
        return types.none
    stage = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), map(_ir_type, arguments)), "rehearsal")
    with emitting(ir.IRBuilder(stage.append_basic_block()), target):
        return _type_of(function(*map(_staged, arguments, stage.args)))


def _signature(function: Callable[..., Any], arguments: Sequence[types.Type]) -> Any:
    widened = tuple(map(_widened, arguments))
    return signature(_result_type(function, widened, current_target()), *widened)


def _perform(function: Callable[..., Any], context: Any, builder: Any, arguments: Any, values: Any) -> ir.Value:
    """Run `function` on staged arguments, so that it emits its IR at the builder's position."""
    with emitting(builder, current_target()):
        result = function(*map(_staged, arguments, values))
    if isinstance(result, Value):
        return result.ir
    return as_int(result) if type(result) in (int, bool) else context.get_dummy_value()


def _function_type(key: Any, typer: Callable[[Any], Any]) -> types.Function:
    """Return the Numba type of a global that steps call with positional arguments."""
    members = {"key": key, "generic": lambda _, arguments, keywords: None if keywords else typer(arguments)}
    return types.Function(type("Template", (templates.AbstractTemplate,), members))


def _lowering(function: Callable[..., Any]) -> Callable[..., ir.Value]:
    return lambda context, builder, sig, values: _perform(function, context, builder, sig.args, values)


@cache
def _instruction_type(instruction: Instruction) -> types.Function:
    """Return the Numba type by which a step calls an instruction."""
    imputils.lower_builtin(instruction, types.VarArg(types.Any))(_lowering(instruction.function))
    return _function_type(instruction, lambda arguments: _signature(instruction.function, arguments))


typeof_impl.register(Step)(lambda step, _: _step_type(step))
typeof_impl.register(Instruction)(lambda instruction, _: _instruction_type(instruction))


def _forward(name: str) -> None:
    """Hand Python's operator of that name to the operands' own methods, when one of them is a `Value`."""
    function = getattr(operator, name)

    def typer(arguments: Sequence[types.Type]) -> Any:
        return _signature(function, arguments) if any(isinstance(x, _StagedType) for x in arguments) else None

    templates.infer_global(function, _function_type(function, typer))
    for operands in ((_StagedType, types.VarArg(types.Any)), (types.Number, _StagedType)):
        imputils.lower_builtin(function, *operands)(_lowering(function))


for _name in (*_OPERATORS, "getitem", "setitem"):
    _forward(_name)


@cache
def _getter(name: str) -> Callable[[Any], Any]:
    return lambda owner: owner.get(name) if isinstance(owner, Reference) else getattr(owner, name)


def _expose_attributes(owner: type[types.Type]) -> None:
    """Let steps read the fields of records, and the attributes of constants."""

    @templates.infer_getattr
    class Attributes(templates.AttributeTemplate):
        key = owner

        def generic_resolve(self, numba_type: types.Type, name: str) -> types.Type:
            return _result_type(_getter(name), (numba_type,), current_target())

    @imputils.lower_getattr_generic(owner)
    def get(context: Any, builder: Any, numba_type: types.Type, value: Any, name: str) -> ir.Value:
        return _perform(_getter(name), context, builder, [numba_type], [value])


_expose_attributes(_StagedType)
_expose_attributes(_ConstantType)


@imputils.lower_setattr_generic(_StagedType)
def _set_field(context: Any, builder: Any, sig: Any, values: Any, name: str) -> ir.Value:
    return _perform(lambda owner, value: owner.set(name, value), context, builder, sig.args, values)
