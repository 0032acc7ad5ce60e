"""`merge_attention_states`: attention over all the keys, from partial results over disjoint sets of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit.backends import Choice
from attnkit.literals import Layout
from attnkit.ops.checks import FLOATS, check_dtype, check_like, check_one_device, checked_view
from attnkit.ops.direct import Direct, Prepared, direct_call
from attnkit.ops.dispatch import check_tensors, fake_results, register, specs_of
from attnkit.ops.layouts import UNPAGED, check_head_size, layout_name, view_in
from attnkit.ops.targets import fill_targets
from attnkit.problem.attention import AttentionState, MergeProblem
from attnkit.problem.view import Spec, Specs


def merge_attention_states(
    outs: Sequence[Tensor], lses: Sequence[Tensor], *, layout: Layout | None = None, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Merge results of `flash_attn` for the same queries and separate keys, weighting each by exp(lse).

    Args:
        outs: One or more results of one shape and dtype: float16, bfloat16 or float32, with any strides.
        lses: The float32 `lse` of each: (B, N, S), or (N, T) for TND. Where it is infinite, that result is ignored.
        layout: That of `outs`: "BSND" (the default for four axes), "BNSD" or "TND" (the default for three).
        out: A tensor to fill and return.

    Returns:
        `(out, lse)`. A row that is empty in every partial result is 0, with an `lse` of +inf.

    Example:
        ```python
        q, shared_prefix, own = torch.randn(1, 1, 4, 64), torch.randn(2, 1, 90, 4, 64), torch.randn(2, 1, 10, 4, 64)
        parts = [attnkit.flash_attn(q, k, v, return_softmax_lse=True) for k, v in (shared_prefix, own)]
        out, lse = attnkit.merge_attention_states(*zip(*parts))
        ```
    """
    tensors = _named(outs, lses)
    if out is not None:
        tensors["out"] = out
    checked = None if layout is None else layout_name("layout", layout, UNPAGED)
    if direct := _prepare.unless_watched(tensors, (checked,)):
        return direct(tensors)
    check_tensors(tensors)
    result, lse = _operator(list(outs), list(lses), checked)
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


def _lower(specs: Specs, layout: str | None) -> tuple[MergeProblem, list[Spec]]:
    """Return the problem, and the results that the call returns."""
    check_one_device(specs.values())
    first = specs["outs[0]"]
    check_dtype(first, FLOATS)
    layout = layout or ("TND" if len(first.shape) == 3 else "BSND")
    view = view_in(layout, first)
    check_head_size(view)
    batch, heads, tokens, *_ = view.shape
    lse_shape = (heads, tokens) if layout == "TND" else (batch, heads, tokens)

    def state(out: Spec, lse: Spec) -> AttentionState:
        check_like(out, first)
        lse_view = checked_view(lse, "BNS", [torch.float32], lse_shape, why=f" in layout {layout}")
        return AttentionState(view_in(layout, out), lse_view)

    partials = tuple(state(specs[f"outs[{index}]"], specs[f"lses[{index}]"]) for index in range(len(specs) // 2))
    out = specs.get("out") or Spec.dense("out", first.dtype, tuple(first.shape), first.device)
    lse = Spec.dense("lse", torch.float32, lse_shape, first.device)
    return MergeProblem(partials, state(out, lse)), [out, lse]


@Prepared
def _prepare(specs: Specs, choice: Choice, layout: str | None) -> Direct:
    problem, results = _lower(specs, layout)
    return direct_call(choice.load(results[0].device).merge(problem), specs, results)


def _real(outs: list[Tensor], lses: list[Tensor], layout: str | None) -> tuple[Tensor, Tensor]:
    tensors = _named(outs, lses)
    return _prepare(tensors, (layout,))(tensors)


def _fake(outs: list[Tensor], lses: list[Tensor], layout: str | None) -> tuple[Tensor, ...]:
    return fake_results(outs[0], _lower(specs_of(_named(outs, lses)), layout)[1])


_operator = register(
    "merge_attention_states", "(Tensor[] outs, Tensor[] lses, str? layout) -> (Tensor, Tensor)", _real, _fake
)
