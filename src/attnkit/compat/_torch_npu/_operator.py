"""The `@operator` decorator of torch_npu's adapters, and the kinds of argument that many of them take.

An adapter's annotations are also its schema in `torch.ops`, where `Written` marks a tensor that it changes.
"""

import inspect
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, wraps
from operator import index
from typing import Annotated, Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from attnkit.compat._shared import refuse, renamed, unimplemented
from attnkit.ops import checks
from attnkit.ops.dispatch import check_tensors
from attnkit.problem.view import Spec

MAX = 2147483647

Written = Annotated[Tensor, "changed in place"]
Lengths = Sequence[int] | Tensor | None
Dtype = torch.dtype | int | None
"""A `torch.dtype`, PyTorch's number for one, or `torch_npu.<name>`."""
Adapter = TypeVar("Adapter", bound=Callable[..., Any])

TENSOR_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Written: "Tensor!",
    Written | None: "Tensor!?",
}

NPU_DTYPES = {"float32": 256, "float16": 257, "int8": 258, "int32": 259, "uint8": 260, "int16": 262, "int64": 265}
NPU_DTYPES |= {"float64": 267, "bool": 268, "bfloat16": 283, "int4": 285, "hifloat8": 290, "float8_e5m2": 291}
NPU_DTYPES |= {"float8_e4m3fn": 292, "float8_e8m0fnu": 293, "float4_e2m1fn_x2": 296}
_TORCH_DTYPES = {"uint8": 0, "int8": 1, "int16": 2, "int32": 3, "int64": 4, "float16": 5, "float32": 6, "float64": 7}
_TORCH_DTYPES |= {"bool": 11, "qint8": 12, "quint8": 13, "qint32": 14, "bfloat16": 15, "quint4x2": 16}
_TORCH_DTYPES |= {"float8_e5m2": 23, "float8_e4m3fn": 24}
_DTYPES = {number: vars(torch).get(name) for ids in (_TORCH_DTYPES, NPU_DTYPES) for name, number in ids.items()}
_DTYPES[NPU_DTYPES["int4"]] = torch.quint4x2

OPERATORS: dict[tuple[str, str], Callable[..., Any]] = {}
"""The adapters, by namespace and name. They are defined in `torch.ops` only when the drop-in is installed."""


def operator(
    namespace: str, names: Mapping[str, str] | None = None, lacks: Iterable[str] = ()
) -> Callable[[Adapter], Adapter]:
    """Register an adapter in `OPERATORS`, and make its errors use torch_npu's names.

    Keywords of type `Dtype` reach the adapter as a `torch.dtype` or None. A positional one needs `as_dtype`.

    Args:
        namespace: Its namespace in `torch.ops`.
        names: The adapter's name for each argument of the attnkit operators that it calls.
        lacks: The keyword-only arguments that are not implemented. Looking for them among the few that a call gives
            is quicker than having the adapter test each one.
    """
    lacking = frozenset(lacks)

    def decorate(function: Adapter) -> Adapter:
        signature = inspect.signature(function)
        dtypes = {name for name, parameter in signature.parameters.items() if parameter.annotation == Dtype}
        special, positional = lacking | dtypes, list(signature.parameters)

        @wraps(function)
        def adapter(*arguments: Any, **keywords: Any) -> Any:
            if not special.isdisjoint(keywords):
                keywords = {name: as_dtype(name, x) if name in dtypes else x for name, x in keywords.items()}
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


def as_dtype(name: str, given: Any) -> torch.dtype | None:
    if given is None or isinstance(given, torch.dtype):
        return given
    if type(given) is not int or given not in _DTYPES:
        raise ValueError(f"{name} is {given!r}, but must be a torch.dtype, or its number in PyTorch or in torch_npu")
    if _DTYPES[given] is None:
        raise unimplemented(name, given)
    return _DTYPES[given]


def _restates(name: str, given: dict[str, Any]) -> bool:
    """Tell whether `name` is an `x_dtype` that names the dtype which x has, and so asks for no reinterpretation."""
    tensor = given.get(name[: -len("_dtype")]) if name.endswith("_dtype") else None
    return isinstance(tensor, Tensor) and tensor.dtype == given[name]


def _check_tensors(call: inspect.BoundArguments) -> None:
    for name, given in call.arguments.items():
        kind = TENSOR_TYPES.get(call.signature.parameters[name].annotation)
        if kind and not (given is None and kind.endswith("?")):
            check_tensors({name: given})


def as_tuple(name: str, lengths: Lengths) -> tuple[int, ...]:
    values: Any = lengths.tolist() if type(lengths) is Tensor else lengths
    try:
        return tuple(values if is_compiling() else map(index, values))
    except TypeError:
        raise ValueError(f"{name} is {values!r}, but must be a list, a tuple or a vector of integers") from None


def as_tensor(values: tuple[int, ...], like: Tensor) -> Tensor:
    """Return the integers as a tensor on the device of `like`. It may be shared, so it must not be changed."""
    if is_compiling() or type(like) is not Tensor or not values:
        return torch.tensor(values, dtype=torch.int64, device=like.device)
    return _on_host(values) if like.is_cpu else _on_host(values).to(like.device)


@lru_cache(maxsize=64)  # all layers of a step have the same lengths
@torch.inference_mode(False)  # a later call may save them for its backward pass
def _on_host(values: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(array("q", values), dtype=torch.int64)  # a real tensor, whatever mode is on


def first_rows(table: Tensor, count: int) -> Tensor:
    """Drop the rows after the first `count`, which engines preallocate for larger batches."""
    shape = table.shape
    return table[:count] if shape and shape[0] > count else table


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Keep the inputs' dtype in the products that make up one of torch_npu's operators."""
    is_on = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.autocast(x.device.type, enabled=False) if is_on else nullcontext()


def can_read(x: Tensor) -> bool:
    """Tell whether a tensor's contents can be looked at, without waiting for a device or breaking a trace."""
    return x.is_cpu and type(x) is Tensor and not is_compiling()


def check_float(name: str, x: Tensor) -> None:
    if not x.is_floating_point():
        checks.check_dtype(Spec.of(name, x), checks.FLOATS)


def check_target(name: str, target: Tensor, shape: Sequence[int], like: Tensor) -> None:
    """Check that `target` can hold a result of this shape, with the dtype and the device of `like`."""
    if target.shape != shape or target.dtype != like.dtype or target.device != like.device:  # cheaper than specs
        given, result = Spec.of(name, target), Spec("the result", like.dtype, tuple(shape), (), like.device)
        checks.check_like(given, result)
        checks.check_one_device((result, given))


def fill(**pairs: tuple[Tensor | None, Tensor]) -> tuple[Tensor, ...]:
    """Check all (target, result) pairs, and then copy each result to its target, which may be an input or None."""
    for name, (target, result) in pairs.items():
        if target is not None:
            check_target(name, target, result.shape, result)
    return tuple([result if target is None else target.copy_(result) for target, result in pairs.values()])
