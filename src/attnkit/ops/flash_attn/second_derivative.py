"""The autograd rule of `_flash_attn_backward`, which gives `flash_attn` its second derivatives.

The work is an operator of its own, as its loops depend on the lengths. Autograd therefore keeps none of its blocks,
unless a third derivative is taken.
"""

from typing import Any

import torch
from torch import Tensor

from attnkit.ops.dispatch import every_result, register
from attnkit.ops.flash_attn.hessian import hessian_product
from attnkit.ops.flash_attn.options import ARGUMENTS, DIFFERENTIABLE, EXTRAS, NAMES, from_arguments, to_arguments

_RESULTS = ("dout", "dlse", *DIFFERENTIABLE)
"""The tensors whose gradients the operator returns. Those not found are empty."""


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.others = [None if isinstance(x, Tensor) else x for x in inputs]
    ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in inputs])


def _inputs(ctx: Any) -> list[Any]:
    return [other if tensor is None else tensor for tensor, other in zip(ctx.saved_tensors, ctx.others, strict=True)]


def _second(ctx: Any, *tangents: Tensor) -> tuple[Tensor | None, ...]:
    dout, dlse, _, *rest = _inputs(ctx)
    extras = 1 if isinstance(rest[0], (list, tuple)) else len(EXTRAS)  # `torch.func` gets a list's items
    names = "dout", "dlse", "lse", *["extras"] * extras, *NAMES
    needed = [name if needs else None for name, needs in zip(names, ctx.needs_input_grad, strict=False)]
    gradients = _operator(dout, dlse, *tangents, "attn_bias" in needed, *to_arguments(*from_arguments(rest[extras:])))
    return tuple(map(dict(zip(_RESULTS, gradients, strict=True)).get, needed))  # type: ignore[arg-type]


RULE = _remember, _second


def _third(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    """Run the operator's body again, with autograd watching."""
    needs, create_graph = ctx.needs_input_grad, torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, because q may be k, or depend on it.
        inputs = [x.view_as(x) if needed else x for x, needed in zip(_inputs(ctx), needs, strict=False)]
        pairs = [pair for pair in zip(_real(*inputs), gradients, strict=True) if pair[0].requires_grad]
    if not pairs:
        return (None,) * len(needs)
    (results, given), leaves = zip(*pairs, strict=True), [x for x, needed in zip(inputs, needs, strict=True) if needed]
    found = iter(torch.autograd.grad(results, leaves, given, create_graph=create_graph, allow_unused=True))
    return tuple(next(found) if needed else None for needed in needs)


def _hessian_arguments(dout: Tensor, dlse: Tensor, *rest: Any) -> tuple[Any, ...]:
    """Turn the operator's arguments into those of `hessian_product`."""
    tangents, (bias_wanted, *arguments) = rest[: len(DIFFERENTIABLE)], rest[len(DIFFERENTIABLE) :]
    tensors, options = from_arguments(arguments)
    tensors |= {"dout": dout, "dlse": dlse}
    wanted = [name for name in _RESULTS if name in tensors and (bias_wanted or name != "attn_bias")]
    return tensors, {name: x for name, x in zip(DIFFERENTIABLE, tangents, strict=True) if x.numel()}, options, wanted


def _real(*arguments: Any) -> tuple[Tensor, ...]:
    found = hessian_product(*_hessian_arguments(*arguments))
    return every_result(_RESULTS, found, found["dlse"])


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, *_, wanted = _hessian_arguments(*arguments)
    found = {name: tensors[name].new_empty(tensors[name].shape) for name in wanted}
    return every_result(_RESULTS, found, found["dlse"])


_TANGENTS = ", ".join(f"Tensor of_d{name}" for name in DIFFERENTIABLE)
_SCHEMA = (
    f"(Tensor of_out, Tensor of_lse, {_TANGENTS}, bool bias_wanted, {ARGUMENTS}) "
    f"-> ({', '.join('Tensor' for _ in _RESULTS)})"
)
_operator = register("_flash_attn_second_backward", _SCHEMA, _real, _fake, (_remember, _third))
