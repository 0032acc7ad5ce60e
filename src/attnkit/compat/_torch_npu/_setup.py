"""Installing the torch_npu drop-in: `torch.npu`, the dtype numbers, and the adapters' entries in `torch.ops`."""

import importlib.util
import inspect
import json
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn, get_args, get_origin

import torch
from torch import Tensor

from attnkit.compat._device import npu_modules
from attnkit.compat._torch_npu import _contrib
from attnkit.compat._torch_npu._cache import Format
from attnkit.compat._torch_npu._operator import NPU_DTYPES, OPERATORS, TENSOR_TYPES, Dtype, Lengths

_TYPES: dict[Any, str] = TENSOR_TYPES | {bool: "bool", int: "int", float: "float", str: "str", None: "()"}
_TYPES.update([(bool | None, "bool?"), (str | None, "str?"), (int | None, "int?"), (Dtype, "int?")])
_TYPES.update([(Lengths, "SymInt[]?"), (Sequence[Tensor], "Tensor[]"), (Sequence[bool] | None, "bool[]?")])


def set_up(modules: dict[str, ModuleType]) -> None:
    _define_operators()
    vars(modules["torch_npu"]).update(NPU_DTYPES, Format=Format, __getattr__=_lacks)
    modules |= npu_modules()
    modules["torch_npu.contrib"] = contrib = importlib.util.module_from_spec(ModuleSpec("torch_npu.contrib", None))
    vars(contrib).update(__path__=_contrib.__path__, __attnkit__=_contrib)
    vars(modules["torch_npu"]).update(
        npu=modules["torch_npu.npu"], contrib=contrib, __version__=torch.__version__.partition("+")[0]
    )


def _lacks(name: str) -> NoReturn:
    raise AttributeError(f"attnkit's drop-in for torch_npu has no attribute {name!r}; docs/ascend.md lists what it has")


@cache
def _define_operators() -> list[torch.library.Library]:
    """Define each adapter as a composition of attnkit's operators, whose tracing and autograd rules it inherits.

    A library's definitions last only as long as the library does, so the cache keeps it.
    """
    libraries = {namespace: torch.library.Library(namespace, "FRAGMENT") for namespace, _ in OPERATORS}
    for (namespace, name), function in OPERATORS.items():
        if hasattr(getattr(torch.ops, namespace), name):  # a project's own extension, or its tests' stand-in
            continue
        libraries[namespace].define(name + _schema(inspect.signature(function)))
        libraries[namespace].impl(name, function, "CompositeImplicitAutograd")
    return list(libraries.values())


def _schema(signature: inspect.Signature) -> str:
    """Return the PyTorch schema that an adapter's annotations and defaults spell."""
    arguments = []
    for index, parameter in enumerate(signature.parameters.values()):
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in arguments:
            arguments.append("*")
        kind = _TYPES[parameter.annotation].replace("!", f"(a{index}!)")
        arguments.append(f"{kind} {parameter.name}{_default(parameter.default)}")
    results = signature.return_annotation
    returns = ", ".join(_TYPES[result] for result in get_args(results)) if get_origin(results) is tuple else None
    return f"({', '.join(arguments)}) -> {f'({returns})' if returns else _TYPES[results]}"


def _default(value: Any) -> str:
    return "" if value is inspect.Parameter.empty else f"={json.dumps(value) if isinstance(value, str) else value}"
