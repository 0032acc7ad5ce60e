"""Running `flash_attn`, directly or as `torch.ops.attnkit.flash_attn`."""

from typing import Any

import torch
from torch import Tensor

from attnkit.backends import Choice
from attnkit.ops.direct import Direct, Prepared, direct_call
from attnkit.ops.dispatch import check_tensors, register, signature, specs_of
from attnkit.ops.flash_attn.compressed_mask import attention_by_contents, may_be_explicit
from attnkit.ops.flash_attn.gradient import RULE
from attnkit.ops.flash_attn.lower import lower
from attnkit.ops.flash_attn.options import checked_options, with_lse
from attnkit.ops.flash_attn.schema import ARGUMENTS, TENSORS, split
from attnkit.ops.targets import fill_targets


def call(tensors: dict[str, Any], options: tuple[Any, ...]) -> Any:
    """`out`, or `(out, lse)` if the options ask for it."""
    direct = _prepare.unless_watched(tensors, options)
    return direct(tensors) if direct else _run_registered(tensors, options)


@Prepared
def _prepare(signature: tuple[Any, ...], choice: Choice, *options: Any) -> Direct:
    specs = specs_of(signature)
    problem, results = lower(signature, checked_options(options, "block_table" in specs))
    backend = choice.load(specs["q"].device)
    if may_be_explicit(problem, specs):
        return direct_call(attention_by_contents(backend, problem, specs["attn_mask"]), specs, results)
    return direct_call(backend.attention(problem), specs, results)


def _run_registered(tensors: dict[str, Tensor], options: tuple[Any, ...]) -> Any:
    """The registered operator changes no argument: `out` is filled by a copy that tracers and autograd can see."""
    check_tensors(tensors)
    checked = checked_options(options, "block_table" in tensors)
    wants_lse = checked.return_softmax_lse
    if torch.jit.is_tracing():  # a trace serves other lengths than a plan, with gradients or without
        tensors.pop("metadata", None)
    elif torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values()):
        checked = with_lse(checked)  # for the backward pass
    result, lse = _operator(*[tensors.get(name) for name in TENSORS], *checked)
    out = fill_targets(tensors, {"out": result})["out"]
    return (out, lse) if wants_lse else out


def _real(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options = split(arguments)
    results = _prepare(tensors, options)(tensors)
    return results if isinstance(results, tuple) else (results, _no_lse(results))


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options = split(arguments)
    _, results = lower(signature(tensors), checked_options(options, "block_table" in tensors))
    out, *lse = (tensors["q"].new_empty(spec.shape, dtype=spec.dtype) for spec in results)
    return out, lse[0] if lse else _no_lse(out)


def _no_lse(out: Tensor) -> Tensor:
    return out.new_empty(0, dtype=torch.float32)


_operator = register("flash_attn", f"({ARGUMENTS}) -> (Tensor, Tensor)", _real, _fake, RULE)
