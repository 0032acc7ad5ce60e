"""What the adapters share: errors and warnings in another library's words, masks, and what has kernels."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from attnkit.backends import has_kernels
from attnkit.ops import checks
from attnkit.ops.dispatch import PLAIN_TYPES
from attnkit.problem.attention import MAX_LENGTH
from attnkit.problem.view import Spec
from attnkit.runtime.torch_internals import has_tangent, in_func_transform

WARNED: set[str] = set()


def refuse(**arguments: Any) -> None:
    """Raise if any of these arguments, which attnkit serves only at None, False or 0, holds something else."""
    for name, given in arguments.items():
        if given is not None and (isinstance(given, Tensor) or given):
            raise unimplemented(name, given)


def unimplemented(name: str, given: Any) -> NotImplementedError:
    shown = "a tensor" if isinstance(given, Tensor) else repr(given)
    return NotImplementedError(f"{name} is {shown}, but attnkit does not implement that")


def wrong_shape(name: str, tensor: Tensor, wanted: object) -> ValueError:
    return checks.bad_shape(Spec.of(name, tensor), str(wanted))


def renamed(error: ValueError, names: Mapping[str, str]) -> ValueError:
    """Return an operator's error with each of its arguments called by the adapter's name for it."""
    return ValueError(re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error)))


def warn_once(message: str) -> None:
    """Warn once in a process, and not while compiling. Python's own record is lost whenever the filters change."""
    if not is_compiling() and message not in WARNED:
        WARNED.add(message)
        warnings.warn(message, stacklevel=2)


def top_left_band(queries: int, device: torch.device, before: int = MAX_LENGTH, after: int = 0) -> Tensor:
    """Return the `key_ranges` that let query i see keys i - before to i + after, which by default is causal."""
    first, end = -min(before, MAX_LENGTH), min(after, MAX_LENGTH) + 1
    return torch.stack([torch.arange(edge, edge + queries, device=device) for edge in (first, end)], -1)[None]


def unexpanded(x: Tensor) -> Tensor:
    """Undo `expand`: view each axis whose stride is 0 as one of size 1."""
    return x[tuple(slice(1) if stride == 0 else slice(None) for stride in x.stride())]


def unserved(x: Tensor) -> str | None:
    """Return what it is about this tensor that no kernel takes, or None."""
    if x.dtype is torch.float64:
        return "float64"
    return None if x.is_cpu or x.is_meta or has_kernels(x.device) else f"tensors on {x.device}"


def may_run_on_cpu(module: torch.nn.Module) -> bool:
    """Tell whether any of a module's parameters is on the CPU, or is offloaded or yet to be loaded."""
    return any(parameter.is_cpu or parameter.is_meta for parameter in module.parameters())


def have_kernels(first: Tensor, *others: Tensor) -> bool:
    """Tell whether `rope` and `swiglu` take such tensors. PyTorch's operators, which they stand in for, take more."""
    for x in (first, *others):
        if type(x) not in PLAIN_TYPES or x.is_nested or x.layout is not torch.strided:
            return False
        if x.dtype not in checks.FLOATS or has_tangent(x):
            return False
    return not unserved(first) and (is_dynamo_compiling() or not in_func_transform())
