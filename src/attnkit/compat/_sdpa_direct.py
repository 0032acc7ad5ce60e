"""The usual calls of `scaled_dot_product_attention` on the CPU, translated once for each shape.

Views and checks would take ten times as long as a small call's kernel, so here they are made of `Spec`s.
"""

from typing import Any

import torch

from attnkit.backends import Choice
from attnkit.compat._shared import top_left_band
from attnkit.ops.checks import FLOATS, check_stored
from attnkit.ops.direct import Direct, Prepared, direct_call
from attnkit.ops.dispatch import specs_of
from attnkit.ops.flash_attn.lower import lower
from attnkit.ops.flash_attn.options import FlashAttnOptions, checked_options
from attnkit.problem.view import Spec, Specs

IN_BNSD = FlashAttnOptions(layout_q="BNSD", layout_kv="BNSD", layout_out="BNSD")
_CONSTANT_TYPES = (bool, int, float, type(None))


@Prepared
def prepare(specs: Specs, choice: Choice, *options: Any) -> Direct | None:
    """Return None for a call that is unusual or wrong: `_sdpa` translates those, and words the errors."""
    dropout_p, is_causal, scale, enable_gqa = options
    if any(type(option) not in _CONSTANT_TYPES for option in options) or dropout_p or not _is_usual(specs, enable_gqa):
        return None
    q, k, v = (_with_four_axes(specs[name]) for name in "qkv")
    rank, mask = len(specs["q"].shape), specs.get("attn_mask")
    out = _result(q, v, by_token=rank == 4 and q.strides[2] > q.strides[1] > 0)
    constants = {"key_ranges": top_left_band(q.shape[2], q.device)} if is_causal else {}
    translated = {"q": q, "k": k, "v": v, "out": out, **specs_of(constants), **(_mask(mask, k) if mask else {})}
    try:
        problem, _ = lower(translated, checked_options(IN_BNSD._replace(softmax_scale=scale), paged=False))
    except (ValueError, NotImplementedError):
        return None
    attend = choice.load(q.device).attention(problem)
    visible = (_unexpanded_shape(mask), mask.strides) if mask and mask.dtype == torch.bool else None

    def run(operands: Any) -> None:
        if visible:
            check_stored("attn_mask", operands["attn_mask"])
            operands["attn_mask"] = (~operands["attn_mask"].as_strided(*visible)).contiguous()
        attend(operands | constants)

    result = out._replace(shape=out.shape[-rank:], strides=out.strides[-rank:])
    return direct_call(run if constants or visible else attend, specs, [result])


def _is_usual(specs: Specs, enable_gqa: bool) -> bool:
    """Make the checks in which `flash_attn` is more lenient than PyTorch, and leave out what needs a copy."""
    rank, dtype = len(specs["q"].shape), specs["q"].dtype
    if any(x.device.type != "cpu" or len(x.shape) > min(rank, 4) or 0 in x.shape for x in specs.values()):
        return False
    if dtype not in FLOATS or any(len(specs[name].shape) < 2 or specs[name].dtype != dtype for name in "qkv"):
        return False
    q, k = (_with_four_axes(specs[name]).shape for name in "qk")
    if mask := specs.get("attn_mask"):
        sizes = zip(_with_four_axes(mask).shape, (*q[:3], k[2]), strict=True)
        if mask.dtype not in (dtype, torch.bool, torch.float32) or any(size not in (1, full) for size, full in sizes):
            return False
    return bool(enable_gqa) or k[1] in (1, q[1])


def _with_four_axes(spec: Spec) -> Spec:
    missing = 4 - len(spec.shape)
    return spec._replace(shape=(1,) * missing + tuple(spec.shape), strides=(0,) * missing + spec.strides)


def _result(q: Spec, v: Spec, by_token: bool) -> Spec:
    (batch, heads, tokens, _), channels = q.shape, v.shape[-1]
    inner = (channels, heads * channels) if by_token else (tokens * channels, channels)
    return Spec("out", q.dtype, (batch, heads, tokens, channels), (heads * tokens * channels, *inner, 1), q.device)


def _unexpanded_shape(spec: Spec) -> tuple[int, ...]:
    return tuple(size if stride else 1 for size, stride in zip(spec.shape, spec.strides, strict=True))


def _mask(mask: Spec, k: Spec) -> dict[str, Spec]:
    """Describe a bias, or the negation of a boolean mask, with an entry for each key."""
    if mask.dtype == torch.bool:
        mask = Spec.dense(mask.name, mask.dtype, _unexpanded_shape(mask), mask.device)
    mask = _with_four_axes(mask)
    step = mask.strides[3] if mask.shape[3] > 1 else 0
    mask = mask._replace(shape=(*mask.shape[:3], k.shape[2]), strides=(*mask.strides[:3], step))
    return {"attn_mask" if mask.dtype == torch.bool else "attn_bias": mask}
