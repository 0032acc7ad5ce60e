"""The backward passes of `flash_attn` and `flex_attention`, as functions that take the keywords of the forward pass."""

import inspect
from operator import getitem

import torch

import attnkit
from attnkit.ops.dispatch import check_tensors
from attnkit.ops.flash_attn.options import DIFFERENTIABLE, TENSORS, FlashAttnOptions, checked_options, to_arguments
from tests.support import flex, formula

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


def flex_call(random, large):
    """The learned table is an argument, so that it lies between guard pages. It may be too small for its indices."""
    call = flex.random_call(random, large)
    pairs = *call["query"].shape[:3], call["key"].shape[2]
    table = torch.randn(random.choice([pairs, (1, *pairs[1:]), (pairs[1], random.choice([1, 9, 800]))]))
    return {name: call.get(name) for name in ("query", "key", "value", "block_mask", "scale")} | {"table": table}


def flex_attention_backward(query, key, value, table, block_mask=None, scale=None):
    check_tensors({"table": table})
    return _flex_gradients(attnkit.flex_attention, getitem, query, key, value, table, block_mask, scale)


def gradients_of_the_flex_formula(call):
    def clamped(table, picks):
        return table[tuple(pick.clamp(-size, size - 1) for pick, size in zip(picks, table.shape, strict=True))]

    wide = {name: x.double() if torch.is_tensor(x) else x for name, x in call.items()}
    return _flex_gradients(flex.formula, clamped, **wide)


def _flex_gradients(attend, look_up, query, key, value, table, block_mask, scale):
    def score_mod(score, b, h, i, j):
        picks = (h, i - j) if table.ndim == 2 else (b, h, i, j, b)[: table.ndim]
        return score + look_up(table, picks)

    given = query, key, value, table
    *tokens, table = leaves = [x.detach().requires_grad_() if _is_float(x) else x for x in given]
    out, lse = attend(*tokens, score_mod, block_mask, scale, enable_gqa=True, return_lse=True)
    seeds = [(torch.arange(x.numel(), device=x.device) % 5 / 2 - 1).view(x.shape).to(x.dtype) for x in (out, lse)]
    return torch.autograd.grad((out, lse), [*filter(_is_float, leaves)], seeds, materialize_grads=True)


def _is_float(x):
    return torch.is_tensor(x) and x.is_floating_point()
