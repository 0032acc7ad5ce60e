"""Argument checks that operators share. Each error names the argument, what it held and what would do."""

import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import Any, cast

import numpy as np
import torch

from attnkit.problem.view import Spec, Specs, View
from attnkit.runtime.torch_internals import has_storage

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
INDICES = (torch.int32, torch.int64)
_LEAST_NORMAL, _LARGEST = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


def one_of(choices: Iterable[object]) -> str:
    *most, last = (str(choice).removeprefix("torch.") for choice in choices)
    return f"{', '.join(most)} or {last}" if most else last


def check_choice(name: str, given: Any, choices: Collection[Any]) -> None:
    if isinstance(given, np.ndarray) or given not in tuple(choices):  # an array would compare each of its elements
        raise ValueError(f"{name} is {given!r}, but must be {one_of(map(repr, choices))}")


def required(specs: Specs, name: str, why: str = "") -> Spec:
    if name not in specs:
        raise ValueError(f"{name} is None, but is required{why}")
    return specs[name]


def expect(specs: Specs, name: str, wanted: bool, reason: str) -> None:
    """Require the tensor `name` if it is `wanted`, and refuse it otherwise."""
    if wanted:
        required(specs, name, f" when {reason}")
    elif name in specs:
        raise ValueError(f"{name} is a tensor of shape {tuple(specs[name].shape)}, but must be None when {reason}")


def check_dtype(spec: Spec, allowed: Collection[torch.dtype], why: str = "") -> None:
    if spec.dtype not in allowed:
        raise ValueError(f"{spec.name} has dtype {one_of([spec.dtype])}, but must be {one_of(allowed)}{why}")


def bad_shape(spec: Spec, wanted: str) -> ValueError:
    return ValueError(f"{spec.name} has shape {tuple(spec.shape)}, but must be {wanted}")


def check_shape(spec: Spec, *allowed: tuple[int, ...], why: str = "") -> None:
    if not any(tuple(spec.shape) == shape for shape in allowed):
        raise bad_shape(spec, one_of(allowed) + why)


def check_like(spec: Spec, other: Spec, called: str = "") -> None:
    """Require the dtype and the shape of `other`."""
    why = f", like {called or other.name}"
    check_dtype(spec, [other.dtype], why)
    check_shape(spec, tuple(other.shape), why=why)


def checked_view(
    spec: Spec, axes: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...], why: str = ""
) -> View:
    """View a tensor that must have one of these dtypes and shapes. A shape with fewer axes lacks the first ones."""
    check_dtype(spec, dtypes)
    check_shape(spec, *shapes, why=why)
    return View.of(spec, axes[-len(spec.shape) :])


def check_one_device(specs: Iterable[Spec]) -> None:
    first, *others = specs
    for spec in others:
        if spec.device != first.device:
            raise ValueError(f"{spec.name} is on {spec.device}, but {first.name} is on {first.device}")


def check_stored(name: str, tensor: torch.Tensor) -> None:
    """Refuse a tensor whose memory was freed, as sharded training does. PyTorch's own operators may crash on one."""
    if has_storage(tensor) and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"{name} needs {tensor.nbytes} bytes, but its storage holds 0")


def as_python(name: str, given: Any) -> Any:
    """Return the numbers in a tensor or an array. Anything else stays as it is."""
    if isinstance(given, torch.Tensor):
        if given.is_meta or given.layout is not torch.strided:
            raise ValueError(
                f"{name} is a {given.layout} tensor on {given.device}, but must be dense and hold integers"
            )
        check_stored(name, given)
    return given.tolist() if hasattr(given, "tolist") else given


def _untraced(value: Any) -> Any:
    """Unwrap an option that was worked out from a size: under `torch.jit.trace`, sizes are tensors."""
    return value.item() if isinstance(value, torch.Tensor) and value.dim() == 0 and torch.jit.is_tracing() else value


def is_integer(value: object) -> bool:
    return isinstance(value, (int, Integral, torch.SymInt))


def integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    value = _untraced(value)
    if not is_integer(value) or value < least or (most is not None and value > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} is {value!r}, but must be an integer {bounds}")
    return cast(int, value) if isinstance(value, torch.SymInt) else int(value)  # or a graph would serve only this value


def number_among(value: Any, numbers: Iterable[int]) -> int | None:
    """Return the number that `value` equals, as a constant: Dynamo compares a traced integer with an enum wrongly."""
    for number in numbers if is_integer(value) else ():
        if number == value:
            return number
    return None


def dtype_named(name: str, value: object) -> torch.dtype:
    dtype = getattr(torch, value.removeprefix("torch."), None) if isinstance(value, str) else value
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name} is {value!r}, but must be a dtype or the name of one")
    return dtype


def finite(name: str, value: object, least: float = -math.inf) -> float:
    """Return `value` as a float, if it is a finite number in float32's range."""
    value = _untraced(value)
    number: Any = value if isinstance(value, (int, float, Real)) else math.nan
    if not max(least, -_LARGEST) <= number <= _LARGEST:
        bound = f" of at least {least}" if least > -math.inf else ""
        raise ValueError(f"{name} is {value!r}, but must be a finite number{bound}")
    return float(number)


def probability(name: str, value: object) -> float:
    if (number := finite(name, value, least=0)) > 1:
        raise ValueError(f"{name} is {value!r}, but must be from 0 to 1")
    return number


def checked_epsilon(name: str, value: object) -> float:
    """Return a positive epsilon. A denormal is raised, as kernels may take it for 0 and then divide by it."""
    if (number := finite(name, value)) <= 0:
        raise ValueError(f"{name} is {value!r}, but must be above 0")
    return _LEAST_NORMAL if number < _LEAST_NORMAL else number


def flag(name: str, value: object) -> bool:
    value = _untraced(value)
    if not isinstance(value, (int, Integral, np.bool_)) or value not in (False, True):
        raise ValueError(f"{name} is {value!r}, but must be True or False")
    return bool(value)
