"""Autograd for `flash_attn`. The backward pass is an operator of its own, as its loops depend on the lengths."""

from typing import Any

import torch
from torch import Tensor

from attnkit.ops.checks import FLOATS
from attnkit.ops.dispatch import GradientRule, missing_gradient, present, register, signature, specs_of
from attnkit.ops.flash_attn.backward import Side, accumulate_gradients
from attnkit.ops.flash_attn.compressed_mask import is_explicit, may_be_explicit
from attnkit.ops.flash_attn.lower import lower
from attnkit.ops.flash_attn.options import Options, with_lse
from attnkit.ops.flash_attn.schema import ARGUMENTS, TENSORS, split

_ALWAYS_FOUND = ("q", "k", "v", "q_rope", "k_rope")
_FOUND_IF_WANTED = ("sinks", "alibi_slopes", "attn_bias")
_GRADIENTS = (*_ALWAYS_FOUND, *_FOUND_IF_WANTED)
"""The results of the backward operator. Those not found are empty, as `vmap` cannot take a list."""


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.options, ctx.out_shape = Options(*inputs[len(TENSORS) :]), output[0].shape
    ctx.save_for_backward(*inputs[: len(TENSORS)], output[1])


def _backward(ctx: Any, of_out: Tensor | None, of_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    *inputs, lse = ctx.saved_tensors
    tensors, options = present(TENSORS, inputs), ctx.options
    wanted = [name for name, needed in zip(TENSORS, ctx.needs_input_grad, strict=False) if needed]
    if "block_table" in tensors or tensors["k"].dtype not in FLOATS:
        what, given = "flash_attn, with a paged or quantised cache,", of_lse if of_out is None else of_out
        found = {name: missing_gradient(given, what, tensors[name].shape, tensors[name].dtype) for name in wanted}
    else:
        if not options.return_softmax_lse:  # as in a graph that was traced without gradients
            options, of_lse = with_lse(options), None
            with torch.no_grad():
                _, lse = torch.ops.attnkit.flash_attn(*inputs, *options)
        of_out = tensors["q"].new_zeros(()).expand(ctx.out_shape) if of_out is None else of_out
        of_lse = lse.new_zeros(()).expand_as(lse) if of_lse is None else of_lse
        extras = [name in wanted for name in _FOUND_IF_WANTED]
        found = dict(zip(_GRADIENTS, _operator(of_out, of_lse, lse, extras, *inputs, *options), strict=True))
    return (*(found[name] if name in wanted else None for name in TENSORS), *(None for _ in options))


def _found(tensors: dict[str, Tensor], extras: list[bool]) -> list[str]:
    names = (*_ALWAYS_FOUND, *(name for name, wanted in zip(_FOUND_IF_WANTED, extras, strict=True) if wanted))
    return [name for name in names if name in tensors]


def _real(of_out: Tensor, of_lse: Tensor, lse: Tensor, extras: list[bool], *arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = split(arguments)
    tensors.pop("metadata", None)
    problem = _side(tensors, lse, options).problem
    if may_be_explicit(problem, specs_of(signature(tensors))) and is_explicit(problem, tensors):
        tensors["attn_mask"] = tensors["attn_mask"][None]
    found = {
        name: lse.new_zeros(tensors[name].shape, dtype=None if name in _FOUND_IF_WANTED else tensors[name].dtype)
        for name in _found(tensors, extras)
    }
    gradients = {name: x for name, x in tensors.items() if name not in _FOUND_IF_WANTED} | found | {"out": of_out}
    with torch.autocast(lse.device.type, enabled=False):
        accumulate_gradients(_side(tensors, lse, options), _side(gradients, of_lse, options))
    return _padded({name: gradient.to(tensors[name].dtype) for name, gradient in found.items()}, lse)


def _side(tensors: dict[str, Tensor], lse: Tensor, options: tuple[Any, ...]) -> Side:
    problem, _ = lower(signature(tensors), Options(*options))
    return Side(problem, tensors | {"lse": lse.contiguous()})


def _fake(of_out: Tensor, of_lse: Tensor, lse: Tensor, extras: list[bool], *arguments: Any) -> tuple[Tensor, ...]:
    tensors, _ = split(arguments)
    return _padded({name: tensors[name].new_empty(tensors[name].shape) for name in _found(tensors, extras)}, lse)


def _padded(found: dict[str, Tensor], lse: Tensor) -> tuple[Tensor, ...]:
    return tuple(found[name] if name in found else lse.new_empty(0) for name in _GRADIENTS)


_RESULTS = ", ".join("Tensor" for _ in _GRADIENTS)
_SCHEMA = f"(Tensor of_out, Tensor of_lse, Tensor lse, bool[] extras, {ARGUMENTS}) -> ({_RESULTS})"
_operator = register("_flash_attn_backward", _SCHEMA, _real, _fake)
RULE = GradientRule(_remember, _backward)
