"""Routes PyTorch's own `scaled_dot_product_attention` on the CPU to attnkit, by overriding the operators under it.

    the fused kernel, forward and backward     most calls, compiled ones too                     (fused.py)
    the math kernel                            dropout, a mask with a gradient, broadcasting     (unfused.py)
    the fast path of `nn.MultiheadAttention`   which never calls the function                    (multi_head.py)

Each override takes PyTorch's kernel as `stock`, and hands it every call that it would not finish sooner (limits.py).
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from attnkit.compat._shared import warn_once
from attnkit.compat._torch_sdpa import fused, multi_head, unfused
from attnkit.compat.modules.speed import SERVED
from attnkit.runtime.torch_internals import forget_kernels, hide_from_dynamo

_OVERRIDES: tuple[tuple[str, str, Callable[..., Any]], ...] = (
    ("_scaled_dot_product_flash_attention_for_cpu", "CPU", fused.forward),
    ("_scaled_dot_product_flash_attention_for_cpu_backward", "CPU", fused.backward),
    (unfused.OPERATOR, "AutogradCPU", unfused.forward),
    (unfused.OPERATOR, "CPU", unfused.forward),  # for inference mode
    ("_native_multi_head_attention", "CPU", multi_head.forward),
)
_libraries: list[torch.library.Library] = []
"""Holds the overrides, which last as long as their library."""


def install() -> bool:
    if _libraries:
        return True
    if not SERVED:
        warn_once("attnkit leaves PyTorch's attention as it is: on this CPU it may use hardware that attnkit does not")
        return False
    if not hasattr(torch.library, "get_kernel"):
        warn_once("attnkit leaves PyTorch's attention as it is: to take it over, it needs PyTorch 2.9")
        return False
    keyset = torch.DispatchKeySet(torch.DispatchKey.CPU)  # these kernels ignore it, and a call's own takes time to pass
    stocks = [partial(torch.library.get_kernel(f"aten::{name}", key).call_boxed, keyset) for name, key, _ in _OVERRIDES]
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for (name, key, override), stock in zip(_OVERRIDES, stocks, strict=True):
            hide_from_dynamo(override)
            library.impl(name, partial(override, stock), key)
    _libraries.append(library)
    _forget_kernels()
    return True


def uninstall() -> bool:
    was_installed = bool(_libraries)
    _libraries.clear()
    _forget_kernels()
    return was_installed


def _forget_kernels() -> None:
    for name, _, _ in _OVERRIDES:
        forget_kernels(getattr(torch.ops.aten, name).default)
