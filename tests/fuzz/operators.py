"""What the fuzzer knows of each operator."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import NamedTuple

import torch

import attnkit
from tests.backends.cpu.planner.pairs import check_coverage
from tests.fuzz import backward, calls, elementwise
from tests.support import flex, formula, indexer, linear_formula, norm_formula, unpad_formula

_FLOAT32_SLACK = 2**-19  # what sums in float32 may add to a result's own rounding
_INT8_SLACK = 2**-5
_CANCELLING_SLACK = 1e-4  # where a row may be nearly constant, and nothing tells how nearly
_OFFSET_SLACK = 2 * 128 * 2**-23  # an offset is the difference of two numbers of about 128 steps


def _number(call, *names):
    """The size of the largest of those arguments, or 1."""
    return max([1, *(abs(float(call[name])) for name in names if isinstance(call.get(name), Real))])


def _attention_slack(call):
    """Scores are float32, so their error grows with the scale, and with offsets beyond int8. They may overflow."""
    scale = _number(call, "softmax_scale", "scale", "tor")
    if torch.is_tensor(offsets := call.get("qk_offset")) and offsets.numel() and not offsets.is_meta:
        scale *= max(1, float(offsets.double().abs().max()) / 128)
    if call.get("precision"):  # a score is off by about a hundredth of its spread
        scale *= math.sqrt(call["q"].shape[-1]) if call.get("softmax_scale") is not None else 1
        return math.inf if scale > 1e30 else _INT8_SLACK * scale
    return math.inf if scale > 1e30 else _FLOAT32_SLACK * scale


def _gradient_slack(call):
    """A gradient is a sum of terms that cancel, each of which is a product of several sums."""
    return 2 * _attention_slack(call)


def _norm_slack(call):
    """Squares are float32, and may overflow."""
    return math.inf if _number(call, "zoom_scale", "zoom_scale_value") > 1e16 else _CANCELLING_SLACK


def _plain_norm_slack(name, call):
    """A row's terms are rounded before they cancel, and rstd magnifies that."""
    if call["x"].is_meta or call["x"].numel() == 0 or _norm_slack(call) == math.inf:
        return _norm_slack(call)
    prologue = ("x", "residual", "input_bias", "zoom_scale", "eps", "begin_norm_axis")
    with attnkit.backend("reference"):
        _, rstd = getattr(attnkit, name)(**{key: call[key] for key in prologue if key in call}, return_rstd=True)
    least = _OFFSET_SLACK if call.get("quant") == "dynamic_asymmetric" else _FLOAT32_SLACK
    return min(least * max(1, float(rstd.detach().nan_to_num(0).max())), _CANCELLING_SLACK)


def _cache_write_slack(call):
    return _OFFSET_SLACK if any(call.get(f"{side}_offset") is not None for side in "kv") else _FLOAT32_SLACK


def _mla_slack(call):
    slots = call["slot_mapping"][call["slot_mapping"] >= 0]
    if len(slots.unique()) < len(slots):  # any of the tokens may stay
        return math.inf
    return _FLOAT32_SLACK + (0 if call["w_down"].itemsize == 1 else 2 * torch.finfo(call["x"].dtype).eps)


def _written_by_cache_write(call):
    computed = [side for side in "kv" if call.get(f"{side}_quant_mode", 0) not in (0, 2, 7)]
    return ["k_cache", "v_cache", *(f"{side}_{part}" for side in computed for part in ("scale", "offset"))]


class Operator(NamedTuple):
    make: Callable
    share: int
    """Of the calls."""
    formula: Callable | None = None
    """The results of a valid call, by code that shares nothing with the package."""
    slack: Callable = lambda call: _FLOAT32_SLACK
    targets: Callable = lambda call: ["out", "sum_out", "kv_cache", "rope_cache"]
    check_plan: Callable | None = None
    function: Callable | None = None
    """If it is not a public one."""


def _flash_attn(call):
    return formula.flash_attn(**call)[: 1 + call["return_softmax_lse"]]


def _sdpa(call):
    wide = {name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in call.items()}
    return [torch.nn.functional.scaled_dot_product_attention(**wide)]


def _linear(call):
    numbers = linear_formula.numbers_of(call["weight"], call.get("weight_scale"))
    return [call["x"].double() @ numbers.T + call.get("bias", 0)]


def _norm(name, make, share):
    def results(call):
        return list(getattr(norm_formula, name)(**call).values())

    if name in ("rms_norm", "layer_norm"):
        return Operator(make, share, results, partial(_plain_norm_slack, name))
    return Operator(make, share, results, _norm_slack)


def _check_metadata(plan, call):
    def lengths(side):
        if f"seqused_{side}" in call:
            return call[f"seqused_{side}"].tolist()
        starts = call.get(f"cu_seqlens_{side}")
        return [call[f"max_seqlen_{side}"]] * call["batch_size"] if starts is None else starts.diff().tolist()

    before, after = (None if call.get(name, -1) < 0 else call[name] for name in ("win_left", "win_right"))
    request = {"q_lens": lengths("q"), "kv_lens": lengths("kv"), "layout_q": call["layout_q"]}
    request |= {"num_heads": call["num_heads_q"], "num_kv_heads": call["num_heads_kv"]}
    check_coverage(plan, request | {"sparse_mode": call.get("mask_mode"), "pre_tokens": before, "next_tokens": after})


OPERATORS = {
    "flash_attn": Operator(calls.flash_attn, 24, _flash_attn, _attention_slack),
    "flash_attn_backward": Operator(
        calls.flash_attn_backward,
        8,
        backward.gradients_of_the_formula,
        _gradient_slack,
        targets=lambda call: [],
        function=backward.flash_attn_backward,
    ),
    "unpad_flash_attention": Operator(
        calls.unpad_flash_attention, 16, lambda call: [unpad_formula.unpad_flash_attention(**call)], _attention_slack
    ),
    "scaled_dot_product_attention": Operator(calls.scaled_dot_product_attention, 5, _sdpa, _attention_slack),
    "flex_attention": Operator(
        flex.random_call, 5, lambda call: flex.formula(**call)[: 1 + call["return_lse"]], _attention_slack
    ),
    "flex_attention_backward": Operator(
        backward.flex_call,
        3,
        backward.gradients_of_the_flex_formula,
        _gradient_slack,
        function=backward.flex_attention_backward,
    ),
    "flash_attn_metadata": Operator(calls.flash_attn_metadata, 3, check_plan=_check_metadata),
    "plan": Operator(calls.plan, 3, check_plan=check_coverage),
    "lightning_indexer": Operator(indexer.random_call, 5, indexer.lightning_indexer),
    "merge_attention_states": Operator(calls.merge_attention_states, 5),
    "write_kv_cache": Operator(calls.write_kv_cache, 9, slack=_cache_write_slack, targets=_written_by_cache_write),
    "linear": Operator(calls.linear, 10, _linear),
    "quantise_weight": Operator(calls.quantise_weight, 2),
    "rope": Operator(elementwise.rope, 5, elementwise.rotated),
    "swiglu": Operator(elementwise.swiglu, 3, elementwise.gated),
    "mla_preprocess": Operator(calls.mla_preprocess, 8, slack=_mla_slack),
    "rms_norm": _norm("rms_norm", partial(calls.plain_norm, "rms_norm"), 7),
    "layer_norm": _norm("layer_norm", partial(calls.plain_norm, "layer_norm"), 7),
    "ada_layer_norm": _norm("ada_layer_norm", calls.ada_layer_norm, 3),
    "gather_pre_rms_norm": _norm("gather_pre_rms_norm", calls.gather_pre_rms_norm, 3),
    "rms_norm_backward": _norm("rms_norm_backward", calls.rms_norm_backward, 3),
    "norm": Operator(calls.norm, 4, slack=_norm_slack),
}
