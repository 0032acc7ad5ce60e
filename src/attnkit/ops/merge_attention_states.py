"""Attention over all keys, from attention over parts of them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from attnkit.backends import Choice, Run, current_choice
from attnkit.ops.checks import FLOATS, check_dtype, check_one_device, check_shape
from attnkit.ops.dispatch import check_tensors, needs_dispatcher, register, signature, specs_of
from attnkit.ops.layouts import UNPAGED, check_head_size, layout_name, view_in
from attnkit.ops.overlap import check_disjoint, check_no_self_overlap
from attnkit.ops.targets import fill_targets
from attnkit.problem.merge import MergeProblem, State
from attnkit.problem.view import Spec, View


def merge_attention_states(
    outs: Sequence[Tensor], lses: Sequence[Tensor], *, layout: str | None = None, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Join results of `flash_attn` for the same queries and separate keys, weighting each by exp(lse).

    Args:
        outs: One or more results of one shape and dtype: float16, bfloat16 or float32, with any strides.
        lses: The float32 `lse` of each: (B, N, S), or (N, T) for TND. Where it is +inf or -inf, the part is ignored.
        layout: That of `outs`: "BSND" (the default for four axes), "BNSD" or "TND" (the default for three).
        out: A tensor to fill and return.

    Returns:
        `(out, lse)`. A row that is empty in every part is 0, with an `lse` of +inf.

    Example:
        parts = [attnkit.flash_attn(q, k, v, return_softmax_lse=True) for k, v in (shared_prefix, own)]
        out, lse = attnkit.merge_attention_states(*zip(*parts))
    """
    tensors = _named(outs, lses)
    if out is not None:
        tensors["out"] = out
    if layout is not None:
        layout = layout_name("layout", layout, UNPAGED)
    if not needs_dispatcher(tensors):
        return _run_directly(tensors, layout)
    check_tensors(tensors)
    result, lse = _operator(list(outs), list(lses), layout)
    return fill_targets(tensors, {"out": result})["out"], lse


def _named(outs: Any, lses: Any) -> dict[str, Tensor]:
    tensors = {}
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, (list, tuple)):
            raise ValueError(f"{name} is of type {type(parts).__name__}, but must be a list or a tuple of tensors")
        tensors.update({f"{name}[{index}]": part for index, part in enumerate(parts)})
    if len(outs) == 0 or len(lses) != len(outs):
        raise ValueError(f"outs has {len(outs)} tensors and lses {len(lses)}, but they must have as many, at least one")
    return tensors


def _lower(signature: tuple[Any, ...], layout: str | None) -> tuple[MergeProblem, list[Spec]]:
    """The problem, and the results that the call returns."""
    specs = specs_of(signature)
    check_one_device(specs.values())
    first = specs["outs[0]"]
    check_dtype(first, FLOATS)
    layout = layout or ("TND" if len(first.shape) == 3 else "BSND")
    view = view_in(layout, first)
    check_head_size(view)
    batch, heads, tokens, *_ = view.shape
    lse_axes, lse_shape = ("NS", (heads, tokens)) if layout == "TND" else ("BNS", (batch, heads, tokens))

    def state(out: Spec, lse: Spec) -> State:
        check_dtype(out, [first.dtype], f", like {first.name}")
        check_shape(out, tuple(first.shape), why=f", like {first.name}")
        check_dtype(lse, [torch.float32])
        check_shape(lse, lse_shape, why=f" in layout {layout}")
        return State(view_in(layout, out), View.of(lse, lse_axes))

    parts = tuple(state(specs[f"outs[{index}]"], specs[f"lses[{index}]"]) for index in range(len(specs) // 2))
    out = specs.get("out") or Spec.dense("out", first.dtype, tuple(first.shape), first.device)
    lse = Spec.dense("lse", torch.float32, lse_shape, first.device)
    return MergeProblem(parts, state(out, lse)), [out, lse]


@lru_cache(maxsize=256)
def _prepare(signature: tuple[Any, ...], layout: str | None, choice: Choice) -> tuple[Run, list[Spec]]:
    problem, results = _lower(signature, layout)
    check_no_self_overlap(results[0])
    return choice.load(results[0].device).merge(problem), results


def _run_directly(tensors: dict[str, Tensor], layout: str | None) -> tuple[Tensor, Tensor]:
    run, results = _prepare(signature(tensors), layout, current_choice())
    if "out" in tensors:
        check_disjoint("out", tensors)
        torch.autograd.graph.increment_version(tensors["out"])
    for result in results:
        if result.name not in tensors:
            tensors[result.name] = tensors["outs[0]"].new_empty(result.shape, dtype=result.dtype)
    run(tensors)
    return tensors["out"], tensors["lse"]


def _real(outs: list[Tensor], lses: list[Tensor], layout: str | None) -> tuple[Tensor, Tensor]:
    return _run_directly(_named(outs, lses), layout)


def _fake(outs: list[Tensor], lses: list[Tensor], layout: str | None) -> tuple[Tensor, ...]:
    _, results = _lower(signature(_named(outs, lses)), layout)
    return tuple(outs[0].new_empty(spec.shape, dtype=spec.dtype) for spec in results)


_operator = register(
    "merge_attention_states", "(Tensor[] outs, Tensor[] lses, str? layout) -> (Tensor, Tensor)", _real, _fake
)
