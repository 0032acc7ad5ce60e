"""Gradients under `torch.func`, which cannot use the rules that `torch.library` registers."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_flatten, tree_unflatten


def with_transforms(operator: Any, setup_context: Any, backward: Any) -> Callable[..., Any]:
    """The operator, which under `torch.func.grad` and its kin becomes an autograd function with the same rule.

    Such a function sees no tensor inside a list, so there the rule gets the items of lists in their place.
    """

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        setup_context(ctx, inputs, output)
        ctx.set_materialize_grads(True)  # PyTorch 2.6 cannot `vmap` a gradient of None

    def call(*arguments: Any) -> Any:
        if is_dynamo_compiling() or not _are_functorch_transforms_active() or not _takes_gradients():
            return operator(*arguments)
        leaves, structure = tree_flatten(arguments)
        methods = {
            "forward": staticmethod(lambda *leaves: operator(*tree_unflatten(leaves, structure))),
            "setup_context": staticmethod(remember),
            "backward": staticmethod(backward),
        }
        function: Any = type("Attnkit", (torch.autograd.Function,), {"generate_vmap_rule": True, **methods})
        return function.apply(*leaves)

    return call


def _takes_gradients() -> bool:
    return any(transform.key() == TransformType.Grad for transform in get_interpreter_stack())
