"""Links a step and all that it calls into one optimised module, whose only exported symbol is a C function."""

import struct
from typing import Any, get_type_hints

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import types
from numba.core.compiler_lock import global_compiler_lock

from attnkit.runtime.compiler import frontend
from attnkit.runtime.compiler.bridge import Constant, Staged
from attnkit.runtime.language import ENTRY, Target, Variant
from attnkit.runtime.record import Field
from attnkit.runtime.values import ADDRESS, Pointer, emitting

_C_LIBRARY = {"logf", "sqrt", "memcpy", "memmove", "memset"}
_ELF_SYMBOL = struct.Struct("<IBBHQQ")


def object_code(variant: Variant) -> bytes:
    machine = _machine(variant.target)
    code = machine.emit_object(_optimised(variant, machine))
    # An undefined symbol would load without complaint, and crash when it is called.
    if unknown := _undefined_symbols(code) - _C_LIBRARY:
        raise RuntimeError(f"{variant.name} needs symbols that kernels may not use: {sorted(unknown)}")
    return code


def assembly(variant: Variant) -> str:
    machine = _machine(variant.target)
    return machine.emit_assembly(_optimised(variant, machine))


def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    architecture = llvm.Target.from_triple(target.triple)
    # The loader maps code and constants apart, maybe with gigabytes of tensors between: addresses need all 64 bits.
    return architecture.create_target_machine(target.cpu, target.features, opt=3, reloc="static", codemodel="large")


@global_compiler_lock
def _optimised(variant: Variant, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(str(_entry(variant)))
    while missing := [f.name for f in module.functions if f.is_declaration and f.name in frontend.definitions]:
        module.link_in(llvm.parse_assembly(frontend.definitions[missing[0]]))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != ENTRY:
            value.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False  # kernels do their own
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def _entry(variant: Variant) -> ir.Module:
    context, function = frontend.context(), variant.step.function
    hints = [hint for name, hint in get_type_hints(function, include_extras=True).items() if name != "return"]
    given = [_parameter_type(hint) for hint in hints[: len(hints) - len(variant.constants)]]
    module = context.create_module(ENTRY)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), map(context.get_value_type, given)), ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())
    with emitting(builder, variant.target):
        lowered = frontend.lower(function, (*given, *map(Constant, variant.constants)), variant.target)
    frontend.call(lowered, builder, [*entry.args, *(context.get_dummy_value() for _ in variant.constants)])
    builder.ret_void()
    return module


def _parameter_type(hint: Any) -> types.Type:
    if hint is int:
        return types.int64
    field = Field.of(hint)
    return Staged(Pointer(ADDRESS(None), field.item) if field.pointer else field.item.at(ADDRESS(None)))


def _undefined_symbols(code: bytes) -> set[str]:
    sections = llvm.ObjectFileRef.from_data(code).sections()
    tables = {name: section.data() for section in sections if (name := section.name()) in (b".symtab", b".strtab")}
    symbols = _ELF_SYMBOL.iter_unpack(tables.get(b".symtab", b""))
    starts = [name for name, _, _, section, _, _ in symbols if name and section == 0]
    return {tables[b".strtab"][start:].partition(b"\0")[0].decode() for start in starts}
