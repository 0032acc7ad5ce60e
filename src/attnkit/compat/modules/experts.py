"""A mixture's experts, as transformers keeps them: each projection is one parameter, with an axis for the experts."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter, functional

from attnkit.compat.modules import speed
from attnkit.compat.modules.calls import Call, is_intercepted
from attnkit.compat.modules.linear import REFUSALS, product
from attnkit.nn import QuantisedWeight
from attnkit.runtime.torch_internals import has_backward_hooks, is_watched

_INTERFACE = "transformers.integrations.moe"
_DESCRIPTION = frozenset(["config", "has_gate", "has_bias", "has_post_expert_norm", "is_transposed"])
_IMPLEMENTATIONS = (None, "eager", "auto", "grouped_mm", "batched_mm")
_LLAMA4 = "transformers.models.llama4.modeling_llama4"


def is_experts(module: Module) -> bool:
    return _is_described(module) or _is_llama4(module)


def _is_llama4(module: Module) -> bool:
    kind = type(module)
    return kind.__name__ == "Llama4TextExperts" and getattr(kind.forward, "__globals__", {}).get("__name__") == _LLAMA4


def _is_described(module: Module) -> bool:
    """Whether the module has described itself to transformers, so that any implementation of experts may run it."""
    if not vars(module).keys() >= _DESCRIPTION:
        return False
    return getattr(type(module).forward, "__globals__", {}).get("__name__") == _INTERFACE


def projections_of(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def is_transposed(module: Any) -> bool:
    return getattr(module, "is_transposed", True)


class ExpertsCall(Call):
    """Sorts the tokens by expert, and multiplies each expert's where its weights lie."""

    def serve(self, module: Any, args: tuple[Any, ...]) -> Tensor | None:
        if is_watched() or not _is_plain(module):
            return None
        if len(args) == 1 and _is_llama4(module):
            return _serve_llama4(module, *args)
        if len(args) != 3 or not _can_serve(module, *args):
            return None
        x, choices, routing_weights = args
        expert_of_row, order = choices.flatten().sort(stable=True)
        experts, counts = (part.tolist() for part in expert_of_row.unique_consecutive(return_counts=True))
        up, down = projections_of(module)
        if experts[0] < 0 or experts[-1] >= module.num_experts or not _is_faster(module, x, len(order) // len(experts)):
            return None
        try:
            rows = _project(module, up, x[order // choices.shape[1]], experts, counts)
            rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
            rows = _project(module, down, rows, experts, counts)
        except REFUSALS:
            return None
        if module.has_post_expert_norm:
            rows = module._apply_post_expert_norm(rows, expert_of_row)
        by_token = rows[order.argsort()].unflatten(0, choices.shape)
        return (by_token * routing_weights[..., None]).sum(1).to(x.dtype)


def _serve_llama4(module: Any, x: Tensor) -> Tensor | None:
    """Llama 4 gives every expert every token, as zeros if it was not chosen. Those give zeros, and are skipped."""
    if type(x) is not Tensor or x.ndim != 2 or len(x) % len(module.down_proj):
        return None
    chosen = x.any(1).nonzero()[:, 0]
    expert_of_row = chosen // max(len(x) // len(module.down_proj), 1)
    experts, counts = (part.tolist() for part in expert_of_row.unique_consecutive(return_counts=True))
    if not experts or not _is_faster(module, x, len(chosen) // len(experts)):
        return None
    try:
        gate, up = _project(module, "gate_up_proj", x[chosen], experts, counts).chunk(2, dim=-1)
        rows = _project(module, "down_proj", up * module.act_fn(gate), experts, counts)
    except REFUSALS:
        return None
    return torch.zeros_like(x).index_copy(0, chosen, rows.to(x.dtype))


def _is_plain(module: Any) -> bool:
    state = vars(module)
    if is_intercepted(state) or has_backward_hooks(state) or state.get("_is_expert_parallel"):
        return False
    return {type(state["_parameters"].get(name)) for name in projections_of(module)} <= {Parameter, QuantisedWeight}


def _can_serve(module: Any, x: Tensor, choices: Any, routing_weights: Any) -> bool:
    if not _is_described(module) or module.config._experts_implementation not in _IMPLEMENTATIONS:
        return False
    if not (type(x) is type(choices) is type(routing_weights) is Tensor and x.ndim == choices.ndim == 2):
        return False
    return choices.numel() > 0 and choices.shape == routing_weights.shape


def _is_faster(module: Any, x: Tensor, rows: int) -> bool:
    weight, is_recorded = module.down_proj, torch.is_grad_enabled()
    if is_recorded and any(getattr(module, name).requires_grad for name in projections_of(module)):
        return False  # each expert's gradient would be as large as all the experts
    if type(weight) is QuantisedWeight:
        return True
    if torch.is_autocast_enabled("cpu") or x.dtype != weight.dtype:
        return False
    rule = speed.is_faster_in_training if is_recorded and x.requires_grad else speed.is_faster
    return rule(rows, weight.shape[1], weight.shape[2], x.dtype)


def _project(module: Any, name: str, rows: Tensor, experts: list[int], counts: list[int]) -> Tensor:
    weights, biases = getattr(module, name), getattr(module, f"{name}_bias") if vars(module).get("has_bias") else None
    if type(weights) is QuantisedWeight:
        rows, scales, weights = rows.to(weights.held_dtype), weights.scale, weights.quantised
    else:
        weights, scales = weights.mT if is_transposed(module) else weights, None
    results = []
    for expert, x in zip(experts, rows.split(counts), strict=True):
        weight, bias = weights[expert], None if biases is None else biases[expert]
        y = product(x, weight, bias, None if scales is None else scales[expert])
        results.append(functional.linear(x, weight, bias) if y is None else y)
    return torch.cat(results)
