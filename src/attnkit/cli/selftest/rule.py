"""When an attention kernel is right.

FlashAttention's rule: its largest error against float64 is at most twice that of plain PyTorch in the same dtype,
plus one rounding. The lse is float32 whatever the inputs, so its plain PyTorch is too.
"""

import math
from typing import Any

import torch
from torch import Tensor

import attnkit
from attnkit.cli.selftest.cases import Case
from attnkit.cli.selftest.target import Target, run_on


def share_of_allowed_error(case: Case, target: Target) -> float:
    """At most 1 if both `out` and `lse` are right."""
    (q, k, v), options = case.tokens(), case.options()
    arguments = case.stored(q, k, v) | options
    results = run_on(target, attnkit.flash_attn, arguments | case.quantised() | {"return_softmax_lse": True})
    with attnkit.backend("reference"):  # it rounds to the inputs' dtype, so they are widened, and not quantised
        widened = {name: arguments[name].float() for name in "qkv"}
        exact = attnkit.flash_attn(**arguments | widened, return_softmax_lse=True)

    sequences = zip(q.split(case.queries), k.split(case.keys), v.split(case.keys), strict=True)
    plain_errors = torch.stack([_plain_errors(q, k, v, b, options) for b, (q, k, v) in enumerate(sequences)]).amax(0)
    shares = []
    for result, expected, plain_error in zip(results, exact, plain_errors, strict=True):
        rounding = torch.finfo(result.dtype).eps * expected[expected.isfinite()].abs().max()
        shares.append(_largest_error(result, expected) / (2 * plain_error + rounding))
    return torch.stack(shares).max().item()


def _largest_error(result: Tensor, expected: Tensor) -> Tensor:
    """Equal infinities count as right; a NaN makes it NaN."""
    return (result.double() - expected).abs().where(result != expected, 0).max()


def _plain_errors(q: Tensor, k: Tensor, v: Tensor, index: int, options: dict[str, Any]) -> Tensor:
    dtypes = q.dtype, torch.float32, torch.float64
    (out, _), (_, lse), exact = (_plain(q.to(t), k.to(t), v.to(t), index, options) for t in dtypes)
    return torch.stack([_largest_error(*pair) for pair in zip((out, lse), exact, strict=True)])


def _plain(q: Tensor, k: Tensor, v: Tensor, index: int, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """`out` and `lse` of sequence `index`, with every step in the inputs' dtype."""
    (queries, heads, head_size), keys = q.shape, len(k)
    k, v = (tensor.repeat_interleave(heads // tensor.shape[1], dim=1) for tensor in (k, v))
    key = torch.arange(keys)
    distance = key - torch.arange(keys - queries, keys)[:, None]

    scores = torch.einsum("ihd,jhd->hij", q, k) * head_size**-0.5
    if cap := options.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    if "alibi_slopes" in options:
        scores -= options["alibi_slopes"][:, None, None].to(q.dtype) * distance.abs()
    if "attn_bias" in options:
        scores += options["attn_bias"][index, :, :queries, :keys]

    hidden = distance < -options.get("win_left", keys)
    if "mask_mode" in options:
        hidden |= distance > options.get("win_right", 0)
    if "key_ranges" in options:
        first, end = options["key_ranges"][index, 0]
        hidden |= (key < first) | (key >= end)
    if "attn_mask" in options:
        hidden = hidden | options["attn_mask"][index, :, :queries, :keys]

    sinks = options.get("sinks", torch.full((heads,), -math.inf)).to(q.dtype)
    scores = torch.cat([scores.masked_fill(hidden, -math.inf), sinks[:, None, None].expand(-1, queries, 1)], dim=-1)
    weights = scores.softmax(-1)[..., :keys].nan_to_num()  # a row without keys
    return torch.einsum("hij,jhd->ihd", weights, v), scores.logsumexp(-1)
