"""The backward pass of `flash_attn`: its autograd rules, and its lowering to an `AttentionGradientProblem`.

The forward pass saves only its inputs. In eager mode `DirectAutograd` goes straight to the backend. Under a tracer, or
if the gradients are to be differentiated again, the pass is an operator of its own, `_flash_attn_backward`.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnkit.backends import Choice, Run, chosen, current_choice, gets_torch
from attnkit.ops import layouts
from attnkit.ops.checks import FLOATS, check_like, check_one_device
from attnkit.ops.direct import Prepared
from attnkit.ops.dispatch import every_result, missing_gradient, only_autograd_watches, register, specs_of
from attnkit.ops.flash_attn import second_derivative
from attnkit.ops.flash_attn.compressed_mask import by_contents, may_be_explicit
from attnkit.ops.flash_attn.lower import lower
from attnkit.ops.flash_attn.options import (
    ARGUMENTS,
    DIFFERENTIABLE,
    EXTRAS,
    NAMES,
    TOKENS,
    FlashAttnOptions,
    checked_options,
    from_arguments,
    to_arguments,
)
from attnkit.problem.attention import AttentionGradientProblem
from attnkit.problem.view import Specs, View

_Tensors = dict[str, Tensor]


class DirectAutograd(torch.autograd.Function):
    """`flash_attn` for autograd alone. The dispatcher's way takes as long as a short sequence's kernel."""

    @staticmethod
    def forward(ctx: Any, prepare: Any, names: tuple[str, ...], options: tuple[Any, ...], *inputs: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        ctx.names, ctx.options, ctx.choice = names, options, current_choice()
        tensors = dict(zip(names, inputs, strict=True))
        results = prepare(tensors, options)(tensors)
        if isinstance(results, tuple) and FlashAttnOptions(*options).max_and_sum:
            ctx.mark_non_differentiable(results[1])
        return results

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        tensors = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        wanted = [name for name, needed in zip(ctx.names, ctx.needs_input_grad[3:], strict=True) if needed]
        with chosen(ctx.choice):  # autograd may call from another thread
            found = _differentiate(dout, dlse, tensors, ctx.options, wanted)
        return None, None, None, *(found[name] if name in wanted else None for name in ctx.names)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, ctx.options = from_arguments(inputs)
    ctx.names = tuple(tensors)
    if ctx.options.max_and_sum:
        ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors.values())


def _backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    tensors, needs = dict(zip(ctx.names, ctx.saved_tensors, strict=True)), ctx.needs_input_grad
    wanted = [name for name, needed in zip(NAMES, needs, strict=False) if needed]
    has_lse = ctx.options.return_softmax_lse and not ctx.options.max_and_sum
    found = _differentiate(dout, dlse if has_lse else None, tensors, ctx.options, wanted)
    return tuple(found[name] if name in wanted else None for name in NAMES[: len(needs)])


RULE = _remember, _backward


def _differentiate(
    dout: Tensor | None, dlse: Tensor | None, tensors: _Tensors, options: tuple[Any, ...], wanted: list[str]
) -> _Tensors:
    tensors.pop("metadata", None)
    q = tensors["q"]
    if "block_table" in tensors or tensors["k"].dtype not in FLOATS:
        what, gradient = "flash_attn, with a paged or quantised cache,", dlse if dout is None else dout
        return {name: missing_gradient(gradient, what, tensors[name].shape, tensors[name].dtype) for name in wanted}
    if dout is None:
        dout = q.new_zeros(()).expand(_shape_of_out(tensors, checked_options(options, paged=False)))
    given = {"dout": dout} if dlse is None else {"dout": dout, "dlse": dlse}
    if not torch.is_grad_enabled() and only_autograd_watches(tensors | given):
        return gradients(tensors | given, options, wanted, torch.empty_like)
    absent, extras = q.new_empty(0, dtype=torch.float32), [name in wanted for name in EXTRAS]
    arguments = to_arguments(tensors, checked_options(options, paged=False))
    found = _backward_operator(dout, absent if dlse is None else dlse, absent, extras, *arguments)
    return dict(zip(DIFFERENTIABLE, found, strict=True))


def _shape_of_out(tensors: _Tensors, options: FlashAttnOptions) -> tuple[int, ...]:
    q = tensors["q"] if options.layout_out == options.layout_q else tensors["q"].transpose(1, 2)
    return *q.shape[:-1], tensors["v"].shape[-1]


def gradients(
    tensors: _Tensors, options: tuple[Any, ...], wanted: Collection[str], like: Callable[[Tensor], Tensor]
) -> _Tensors:
    """Run the backend's kernel. The gradient of a tensor is the operand with a "d" before its name."""
    q, found = tensors["q"], {name: like(tensors[name]) for name in TOKENS if name in tensors}
    for name, gradient in found.items():
        if ("seqused_q" if name.startswith("q") else "seqused_kv") in tensors:
            gradient.zero_()  # for the padding
    extras = [name for name in EXTRAS if name in wanted]
    for name in extras:
        heads_first = checked_options(options, paged=False).layout_q == "BNSD"
        by_row = q.shape[:-1] if heads_first else (*q.shape[:-3], *reversed(q.shape[-3:-1]))
        found[name] = q.new_zeros(tensors[name].shape if name == "attn_bias" else by_row, dtype=torch.float32)
    operands = tensors | {f"d{name}": gradient for name, gradient in found.items()}
    _prepare(operands, options)(operands)
    for name in extras:
        found[name] = found[name].to(tensors[name].dtype) if name == "attn_bias" else _sum_rows(name, found, tensors)
    return found


def _sum_rows(name: str, terms: _Tensors, tensors: _Tensors) -> Tensor:
    """Add up the rows' terms of the gradient of the sinks or the slopes."""
    is_portable = gets_torch(terms[name].device)  # mps has no float64 or `segment_reduce`
    rows, shape = terms[name] if is_portable else terms[name].double(), tensors[name].shape
    if 0 in shape:
        return torch.zeros_like(tensors[name])
    if rows.ndim == len(shape) == 2:  # for each of the packed sequences
        starts = tensors["cu_seqlens_q"].long().clamp(0, rows.shape[1])
        if is_portable:
            return torch.stack([sequence.sum(1) for sequence in rows.split(starts.diff().tolist(), 1)])
        return torch.segment_reduce(rows.T.contiguous(), "sum", offsets=starts, unsafe=True).float()
    return rows.sum(-1).sum_to_size(shape).float()


@Prepared
def _prepare(specs: Specs, choice: Choice, *given: Any) -> Run:
    options = checked_options(given, paged=False)
    forward, (out, lse) = lower(specs, options._replace(return_softmax_lse=True, precision=None, max_and_sum=False))
    if forward.storage.block_table or forward.storage.k_scales:
        raise NotImplementedError("attnkit.flash_attn, with a paged or quantised cache, has no backward pass")
    for name, result in (("dout", out), ("dlse", lse)):
        check_like(specs.get(name, result), result)
    packing = forward.storage.q.addressing

    def tokens(name: str, layout: str) -> Any:
        return layouts.view_in(layout, specs[name]) if name in specs else None

    def rows(name: str) -> View | None:
        return View.of(specs[name], "BNS"[-len(specs[name].shape) :], packing) if name in specs else None

    wants_dbias = "dattn_bias" in specs and 0 not in specs["attn_bias"].shape
    problem = AttentionGradientProblem(
        forward,
        tokens("dout", options.layout_out),
        rows("dlse"),
        **{f"d{name}": tokens(f"d{name}", options.layout_q) for name in TOKENS},
        dsinks=rows("dsinks") if forward.scores.sinks else None,
        dslopes=rows("dalibi_slopes"),
        dbias=View.of(specs["dattn_bias"], "BNSD") if wants_dbias else None,
    )
    prepare = choice.load(specs["q"].device).attention_gradient
    if may_be_explicit(forward, specs):
        return by_contents(lambda variant: prepare(replace(problem, forward=variant)), forward, specs["attn_mask"])
    return prepare(problem)


# The registered operator. It takes an empty `of_lse` for none, and does not read `lse`, which stored graphs pass.


def _wanted(tensors: _Tensors, extras: list[bool]) -> list[str]:
    if len(extras) != len(EXTRAS):
        raise ValueError(f"extras has {len(extras)} flags, but must have one for each of {', '.join(EXTRAS)}")
    names = (*TOKENS, *(name for name, wanted in zip(EXTRAS, extras, strict=True) if wanted))
    return [name for name in names if name in tensors]


def _real_backward(dout: Tensor, dlse: Tensor, lse: Tensor, extras: list[bool], *arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = from_arguments(arguments)
    tensors.pop("metadata", None)
    given = {"dout": dout, "dlse": dlse} if dlse.numel() else {"dout": dout}
    dense = partial(torch.empty_like, memory_format=torch.contiguous_format)
    return every_result(DIFFERENTIABLE, gradients(tensors | given, options, _wanted(tensors, extras), dense), lse)


def _fake_backward(dout: Tensor, dlse: Tensor, lse: Tensor, extras: list[bool], *arguments: Any) -> tuple[Tensor, ...]:
    tensors, _ = from_arguments(arguments)
    tensors.pop("metadata", None)
    check_one_device(specs_of(tensors | {"dout": dout, "dlse": dlse}).values())  # one meta tensor leads here
    found = {name: tensors[name].new_empty(tensors[name].shape) for name in _wanted(tensors, extras)}
    return every_result(DIFFERENTIABLE, found, lse)


_RESULTS = ", ".join("Tensor" for _ in DIFFERENTIABLE)
_BACKWARD_SCHEMA = f"(Tensor of_out, Tensor of_lse, Tensor lse, bool[] extras, {ARGUMENTS}) -> ({_RESULTS})"
_backward_operator = register(
    "_flash_attn_backward", _BACKWARD_SCHEMA, _real_backward, _fake_backward, second_derivative.RULE
)
