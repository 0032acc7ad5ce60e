"""Running `flash_attn`, directly or as `torch.ops.attnkit.flash_attn`."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from attnkit.backends import Choice, Run, current_choice
from attnkit.ops.dispatch import check_tensors, register, signature, specs_of
from attnkit.ops.flash_attn.gradient import RULE
from attnkit.ops.flash_attn.lower import lower
from attnkit.ops.flash_attn.options import checked_options, with_lse
from attnkit.ops.flash_attn.schema import ARGUMENTS, TENSORS, split
from attnkit.ops.overlap import check_disjoint, check_no_self_overlap
from attnkit.ops.targets import fill_targets
from attnkit.problem.view import Spec


def run_directly(tensors: dict[str, Tensor], options: tuple[Any, ...]) -> tuple[Tensor, Tensor | None]:
    try:
        run, missing = _prepare(signature(tensors), options, current_choice())
    except TypeError:
        checked_options(options, paged=False)  # names the option that could not be hashed
        raise
    if "out" in tensors:
        check_disjoint("out", tensors)
        torch.autograd.graph.increment_version(tensors["out"])
    for result in missing:
        tensors[result.name] = tensors["q"].new_empty(result.shape, dtype=result.dtype)
    run(tensors)
    return tensors["out"], tensors.get("lse")


@lru_cache(maxsize=256)
def _prepare(signature: tuple[Any, ...], options: tuple[Any, ...], choice: Choice) -> tuple[Run, list[Spec]]:
    """The kernel for calls of this kind, and the results to allocate for it."""
    specs = specs_of(signature)
    problem, results = lower(signature, checked_options(options, "block_table" in specs))
    if "out" in specs:
        check_no_self_overlap(specs["out"])
    return choice.load(specs["q"].device).attention(problem), [spec for spec in results if spec.name not in specs]


def run_registered(tensors: dict[str, Tensor], options: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    """The registered operator changes no argument: `out` is filled by a copy that tracers and autograd can see."""
    check_tensors(tensors)
    checked = checked_options(options, "block_table" in tensors)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values()):
        checked = with_lse(checked)  # for the backward pass
    result, lse = _operator(*[tensors.get(name) for name in TENSORS], *checked)
    return fill_targets(tensors, {"out": result})["out"], lse


def _real(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, lse = run_directly(*split(arguments))
    return out, _no_lse(out) if lse is None else lse


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options = split(arguments)
    _, results = lower(signature(tensors), checked_options(options, "block_table" in tensors))
    out, *lse = (tensors["q"].new_empty(spec.shape, dtype=spec.dtype) for spec in results)
    return out, lse[0] if lse else _no_lse(out)


def _no_lse(out: Tensor) -> Tensor:
    return out.new_empty(0, dtype=torch.float32)


_operator = register("flash_attn", f"({ARGUMENTS}) -> (Tensor, Tensor)", _real, _fake, RULE)
