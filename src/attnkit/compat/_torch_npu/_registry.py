"""The adapters as `torch.ops.<namespace>.<name>`. Each function's annotations are its schema."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, wraps
from typing import Any, TypeVar, cast, get_args, get_origin

import torch
from torch import Tensor

from attnkit.compat._errors import refuse, renamed
from attnkit.compat._torch_npu._arguments import Lengths, Written
from attnkit.compat._torch_npu._dtypes import Dtype, decoded
from attnkit.ops.dispatch import check_tensors

Adapter = TypeVar("Adapter", bound=Callable[..., Any])

OPERATORS: dict[tuple[str, str], Callable[..., Any]] = {}
"""By namespace and name. Nothing is defined in PyTorch before `define_operators`."""

_TENSORS: dict[Any, str] = {Tensor: "Tensor", Tensor | None: "Tensor?", Written: "Tensor!", Written | None: "Tensor!?"}
_TYPES: dict[Any, str] = _TENSORS | {bool: "bool", int: "int", float: "float", str: "str", None: "()"}
_TYPES.update([(bool | None, "bool?"), (str | None, "str?"), (int | None, "int?"), (Dtype, "int?")])
_TYPES.update([(Lengths, "SymInt[]?"), (Sequence[Tensor], "Tensor[]"), (Sequence[bool] | None, "bool[]?")])


def operator(
    namespace: str, names: Mapping[str, str] | None = None, lacks: Iterable[str] = ()
) -> Callable[[Adapter], Adapter]:
    """Lists an adapter. Errors from attnkit's operators will call their arguments by these `names`.

    It `lacks` these keyword-only arguments. Looking among the few that a call gives is quicker than looking at each.
    Arguments of type `Dtype`, which are all keyword-only, reach it as a `torch.dtype` or None.
    """
    lacking = frozenset(lacks)

    def decorate(function: Adapter) -> Adapter:
        signature = inspect.signature(function)
        dtypes = {name for name, parameter in signature.parameters.items() if parameter.annotation == Dtype}
        special, positional = lacking | dtypes, list(signature.parameters)

        @wraps(function)
        def adapter(*arguments: Any, **keywords: Any) -> Any:
            if not special.isdisjoint(keywords):
                keywords = {name: decoded(name, x) if name in dtypes else x for name, x in keywords.items()}
                given = dict(zip(positional, arguments, strict=False)) | keywords
                refuse(**{name: x for name, x in keywords.items() if name in lacking and not _restates(name, given)})
            try:
                return function(*arguments, **keywords)
            except ValueError as error:
                raise renamed(error, names or {}).with_traceback(error.__traceback__) from None
            except AttributeError:  # looking for what is no tensor only now costs a good call nothing
                _check_tensors(signature.bind(*arguments, **keywords))
                raise

        OPERATORS[namespace, function.__name__] = adapter
        return cast(Adapter, adapter)

    return decorate


def _restates(name: str, given: dict[str, Any]) -> bool:
    """`x_dtype` asks that the bytes of x be read as another dtype, which is no request if x has that one."""
    tensor = given.get(name[: -len("_dtype")]) if name.endswith("_dtype") else None
    return isinstance(tensor, Tensor) and tensor.dtype == given[name]


def _check_tensors(call: inspect.BoundArguments) -> None:
    for name, given in call.arguments.items():
        kind = _TENSORS.get(call.signature.parameters[name].annotation)
        if kind and not (given is None and kind.endswith("?")):
            check_tensors({name: given})


@cache
def define_operators() -> list[torch.library.Library]:
    """As compositions of attnkit's operators, whose rules for tracing and autograd they thus inherit.

    A library's definitions last as long as it does, which the cache sees to.
    """
    libraries = {namespace: torch.library.Library(namespace, "FRAGMENT") for namespace, _ in OPERATORS}
    for (namespace, name), function in OPERATORS.items():
        if hasattr(getattr(torch.ops, namespace), name):  # a project's own extension, or its tests' stand-in
            continue
        libraries[namespace].define(name + _schema(inspect.signature(function)))
        libraries[namespace].impl(name, function, "CompositeImplicitAutograd")
    return list(libraries.values())


def _schema(signature: inspect.Signature) -> str:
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
