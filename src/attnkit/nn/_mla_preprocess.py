"""`mla_preprocess` as a module that holds its weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnkit.ops.checks import FLOATS, check_dtype, check_one_device, required
from attnkit.ops.dispatch import check_tensors, present
from attnkit.ops.mla_preprocess.operator import call
from attnkit.ops.mla_preprocess.options import (
    CACHES,
    PER_TOKEN,
    SCALES,
    WEIGHTS,
    Options,
    checked_options,
    used_tensors,
)
from attnkit.ops.mla_preprocess.weights import hidden_size, lower_weights
from attnkit.problem.view import Spec

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class MLAPreprocess(torch.nn.Module):
    """Takes the weights and options of `attnkit.mla_preprocess` by keyword, and is called with its other arguments.

    It checks the weights, and keeps copies in the layout that the kernels read fastest: plain and contiguous. These
    are buffers, under the arguments' names. Casting the module leaves the dtypes of scales as they are.

    Example:
        module = attnkit.nn.MLAPreprocess(w_down=w_down, w_uq=w_uq, kv_norm_weight=weight, w_uk=w_uk)
        q_nope, q_rope = module(x, cos, sin, slot_mapping, kv_cache, rope_cache)
    """

    w_down: Tensor
    w_uq: Tensor
    w_uk: Tensor

    def __init__(
        self,
        *,
        eps: float = 1e-6,
        quant_mode: str | int = "none",
        cache_mode: str | int = "split",
        return_q_latent: bool = False,
        **weights: Tensor | None,
    ) -> None:
        super().__init__()
        if name := next((name for name in weights if name not in WEIGHTS), None):
            raise ValueError(f"{name} is not an argument of MLAPreprocess, whose tensors are {', '.join(WEIGHTS)}")
        self._options = checked_options(eps, quant_mode, cache_mode, return_q_latent)
        tensors = used_tensors(weights, self._options)
        check_tensors(tensors)
        specs = {name: Spec.of(name, tensor) for name, tensor in tensors.items()}
        like_x = required(specs, "kv_norm_weight")
        check_dtype(like_x, FLOATS)
        check_one_device(specs.values())
        lowered = lower_weights(specs, self._options, like_x.dtype, hidden_size(specs))
        for view in (lowered.down.weight, lowered.up.weight, lowered.absorbed):
            plain = view.on(tensors).detach().flatten(-2)[0]
            tensors[view.name] = plain if view is lowered.absorbed else plain[0]
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.detach().clone(memory_format=torch.contiguous_format))
        self._names = tuple(tensors)

    def forward(
        self,
        x: Tensor,
        cos: Tensor | None,
        sin: Tensor | None,
        slot_mapping: Tensor,
        kv_cache: Tensor,
        rope_cache: Tensor | None = None,
    ) -> Any:
        given = present((*PER_TOKEN, *CACHES), (x, cos, sin, slot_mapping, kv_cache, rope_cache))
        return call({**given, **{name: getattr(self, name) for name in self._names}}, self._options)

    def __getstate__(self) -> dict[str, Any]:
        """A saved module names no private class."""
        return super().__getstate__() | {"_options": tuple(self._options)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_options": Options(*state["_options"])})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MLAPreprocess":
        """Casts pass integers by, so scales go as their bits."""
        scales = [getattr(self, name) for name in self._names if name in SCALES]

        def apply(tensor: Tensor) -> Tensor:
            if any(tensor is scale for scale in scales):
                return fn(tensor.view(_INTEGERS[tensor.element_size()])).view(tensor.dtype)
            return fn(tensor)

        return super()._apply(apply, recurse)
