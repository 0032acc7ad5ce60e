"""Numba turns each step into unoptimised LLVM IR, once for each combination of argument types and target."""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

from llvmlite import ir
from numba.core import codegen, compiler, compiler_machinery, imputils, registry, typed_passes, types, untyped_passes
from numba.core.typing.typeof import typeof_impl

from attnkit.runtime.compiler.bridge import function_type
from attnkit.runtime.instructions import larger, smaller
from attnkit.runtime.language import Step, Target
from attnkit.runtime.values import current_target

definitions: dict[str, str] = {}
"""The IR of every function lowered so far, by symbol. They are linked once, when a kernel is built."""

_BUILTINS = {"min": smaller, "max": larger}
"""Of two integers. Numba's own are compiled for the host, one by one."""


class _Library(codegen.AOTCodeLibrary):
    def add_ir_module(self, module: ir.Module) -> None:
        text = str(module)
        definitions.update({function.name: text for function in module.functions if not function.is_declaration})

    def finalize(self) -> None:
        self._finalized = True


class _Codegen(codegen.AOTCPUCodegen):
    _library_class = _Library


class _Pipeline(compiler.CompilerBase):
    """Only the passes that steps need, which halves the time that Numba takes."""

    def define_pipelines(self) -> list[Any]:
        passes = compiler_machinery.PassManager("attnkit")
        for needed in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            untyped_passes.GenericRewrites,  # for constant indices into tuples
            typed_passes.NopythonTypeInference,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            passes.add_pass(needed)
        passes.finalize()
        return [passes]


class _Typing:
    """Numba's typing context with a memory. It would try dozens of overloads each time that it met an operator."""

    def __init__(self) -> None:
        self._resolved: dict[Any, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(registry.cpu_target.typing_context, name)

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        key = function, tuple(arguments), current_target()
        if keywords or key not in self._resolved:
            self._resolved[key] = registry.cpu_target.typing_context.resolve_function_type(
                function, arguments, keywords
            )
        return self._resolved[key]


@cache
def context() -> Any:
    host = registry.cpu_target.target_context
    host.refresh()
    return host.subtarget(_internal_codegen=_Codegen("attnkit"), typing_context=_Typing())


@cache
def lower(function: Callable[..., Any], arguments: tuple[types.Type, ...], target: Target) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt, flags.error_model = False, "numpy"
    function = FunctionType(function.__code__, function.__globals__ | _BUILTINS)
    typing = context().typing_context
    return compiler.compile_extra(typing, context(), function, arguments, None, flags, {}, pipeline_class=_Pipeline)


def call(lowered: Any, builder: ir.IRBuilder, values: Any) -> ir.Value:
    return context().call_internal_no_propagate(builder, lowered.fndesc, lowered.signature, values)[1]


@typeof_impl.register(Step)
def _type_of_step(step: Step, _: Any) -> types.Function:
    return _step_type(step)


@cache
def _step_type(step: Step) -> types.Function:
    def lowered(arguments: Any) -> Any:
        return lower(step.function, tuple(map(types.unliteral, arguments)), current_target())

    @imputils.lower_builtin(step, types.VarArg(types.Any))
    def emit_call(_: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return call(lowered(signature.args), builder, values)

    return function_type(step, lambda arguments: lowered(arguments).signature)
