"""Handing a call of attention that attnkit cannot serve to the code that it replaced, and saying so once."""

import inspect
import sys
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from attnkit.backends import has_kernels
from attnkit.compat.modules.linear import REFUSALS as REFUSALS
from attnkit.compat.transformers.families import NAME, default_implementation
from attnkit.ops.checks import FLOATS, one_of

REPLACED = "_replaced_by_attnkit"
"""The attribute in which `patch` leaves a module the name of the implementation that it had."""

_EAGER = "eager_attention_forward"
_warned: WeakValueDictionary[tuple[int, str], Any] = WeakValueDictionary()


def why_not_for(x: Tensor) -> str | None:
    """Say why no kernel takes this tensor. The operators would raise, but `torch.compile` cannot catch that."""
    if x.dtype not in FLOATS:
        return f"it has no kernels for {one_of([x.dtype])}"
    if not (x.is_cpu or x.is_meta or has_kernels(x.device)):
        return f"it has no kernels for tensors on {x.device}"
    if (torch.compiler.is_compiling() or torch.jit.is_tracing()) and _exports_onnx():
        return "ONNX does not have its operators"
    return None


@torch.compiler.assume_constant_result
def _exports_onnx() -> bool:
    return torch.onnx.is_in_onnx_export()


def replaced_implementation(module: Any) -> str:
    replaced = getattr(module, REPLACED, None)
    if replaced is None or replaced == NAME:
        return default_implementation(type(getattr(module, "config", None)))
    return replaced


def warn(module: Any, reason: str) -> None:
    """Warn once for each model and reason. The layers of a model share its configuration."""
    message = f"attnkit leaves this attention to transformers: {reason}"
    if torch.compiler.is_dynamo_compiling():
        _warn_while_tracing(message)
    elif (id(owner := getattr(module, "config", module)), reason) not in _warned:
        _warned[id(owner), reason] = owner
        warnings.warn(message, stacklevel=1)


@torch.compiler.assume_constant_result
def _warn_while_tracing(message: str) -> bool:
    warnings.warn(message, stacklevel=1)
    return True


def stock_attention(module: Any, needs_eager: bool) -> tuple[Callable[..., Any], bool]:
    """The function that serves the module without attnkit, and whether it is `eager`, whose masks are added.

    `sdpa` stands in for FlashAttention and FlexAttention, whose masks cannot be made from ours.
    """
    replaced = replaced_implementation(module)
    if (needs_eager or replaced == "eager") and (found := _traceable_eager(type(module))):
        file, name = found
        return getattr(sys.modules[file], name), True
    takes_booleans = ALL_MASK_ATTENTION_FUNCTIONS.get(replaced) is sdpa_mask
    return ALL_ATTENTION_FUNCTIONS[replaced if takes_booleans else "sdpa"], False


def eager_parameters(layer: type) -> frozenset[str]:
    """The keywords that the layer's `eager` function reads by name. A program may replace that function at any time."""
    found = _find_eager(layer)
    return _words_in(getattr(sys.modules[found[0]], found[1])) if found else frozenset()


@cache
def _words_in(function: Callable[..., Any]) -> frozenset[str]:
    code = inspect.unwrap(function).__code__
    named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return frozenset(word for word in (*named, *code.co_consts) if isinstance(word, str))


@torch.compiler.assume_constant_result
def _traceable_eager(layer: type) -> tuple[str, ...]:
    return _find_eager(layer)


@cache
def _find_eager(layer: type) -> tuple[str, ...]:
    """The file and the name of the layer's `eager` function. Each model has its own, and no registry holds them."""
    for base in layer.__mro__:
        if inspect.isfunction(forward := vars(base).get("forward")):
            for name in (*inspect.unwrap(forward).__code__.co_names, _EAGER):
                if name.endswith(_EAGER) and hasattr(sys.modules.get(base.__module__), name):
                    return base.__module__, name
    return ()
