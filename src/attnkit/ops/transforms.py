"""Gradients under `torch.func`, which cannot use the rules that `torch.library` registers."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from attnkit.runtime.torch_internals import in_func_transform, transforms_take_gradients


def with_transforms(operator: Any, setup_context: Any, backward: Any) -> Callable[..., Any]:
    """The operator, which under `torch.func.grad` and its kin becomes an autograd function with the same rule.

    Such a function sees no tensor inside a list, so there the rule gets the items of lists in their place.
    """

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        setup_context(ctx, inputs, output)
        ctx.set_materialize_grads(True)  # PyTorch 2.6 cannot `vmap` a gradient of None

    def call(*arguments: Any) -> Any:
        if is_dynamo_compiling() or not in_func_transform() or not transforms_take_gradients():
            return operator(*arguments)
        counts = [len(x) if isinstance(x, (list, tuple)) else None for x in arguments]
        leaves = [leaf for x, count in zip(arguments, counts, strict=True) for leaf in ([x] if count is None else x)]
        methods = {
            "forward": staticmethod(lambda *leaves: operator(*_regrouped(iter(leaves), counts))),
            "setup_context": staticmethod(remember),
            "backward": staticmethod(backward),
        }
        function: Any = type("Attnkit", (torch.autograd.Function,), {"generate_vmap_rule": True, **methods})
        return function.apply(*leaves)

    return call


def _regrouped(leaves: Iterator[Any], counts: list[int | None]) -> list[Any]:
    return [next(leaves) if count is None else list(islice(leaves, count)) for count in counts]
