"""The registered backward operator of `flash_attn`, as a function that takes the keywords of the forward pass."""

import inspect

import torch

import attnkit
from attnkit.ops.dispatch import check_tensors
from attnkit.ops.flash_attn.options import DIFFERENTIABLE, TENSORS, FlashAttnOptions, checked_options, to_arguments
from tests.support import formula

_DEFAULTS = {name: parameter.default for name, parameter in inspect.signature(attnkit.flash_attn).parameters.items()}
_DEFAULTS["max_and_sum"] = False


def flash_attn_backward(dout, dlse, **call):
    """All the gradients that there are. Only what the schema cannot take is refused before the operator sees it."""
    tensors = {name: call[name] for name in TENSORS if call.get(name) is not None or name in ("q", "k", "v")}
    given = tensors | {"dout": dout, "dlse": dlse}
    check_tensors({name: x for name, x in given.items() if not torch.is_tensor(x) or x.layout is not torch.strided})
    options = checked_options([(_DEFAULTS | call)[name] for name in FlashAttnOptions._fields], paged=False)
    found = torch.ops.attnkit._flash_attn_backward(dout, dlse, dlse, [True] * 3, *to_arguments(tensors, options))
    return tuple(gradient for name, gradient in zip(DIFFERENTIABLE, found, strict=True) if name in tensors)


flash_attn_backward.__signature__ = inspect.signature(attnkit.flash_attn)  # whose parameters the fuzzer mutates


def gradients_of_the_formula(call):
    leaves = {name: call[name].double().requires_grad_() for name in DIFFERENTIABLE if name in call}
    out, lse = formula.flash_attn(**call | leaves)
    loss = (out * call["dout"]).sum() + sum(leaf.flatten()[:0].sum() for leaf in leaves.values())  # even if unused
    if call["dlse"].numel():
        loss = loss + (lse.nan_to_num(0, 0) * call["dlse"]).sum()
    return torch.autograd.grad(loss, leaves.values())
