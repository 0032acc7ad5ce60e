"""The backward pass of the backward pass, in PyTorch operators, for a row block at a time.

The Hessian is symmetric. So the gradients that arrive for dq, dk, ... can be read as tangents q', k', ... of the
inputs, and the results are the tangents of the first pass's formulas. Those of dout and dlse are out' and lse'.

    x  = scale * q @ k^T                    x'  = scale * (q' @ k^T + q @ k'^T)
    s  = cap(x) + biases                    s'  = slope * x' + biases'          slope is the softcap's derivative
    p  = softmax(s)                         p'  = p * (s' - lse'),  lse' = sum(p * s')
    dp = m * (dout @ v^T)                   dp' = m * (dout @ v'^T)             m is dropout's mask times its factor
    ds = p * (dp - delta)                   ds' = p' * (dp - delta) + p * (dp' - delta')
    dx = scale * ds * slope                 dx' = scale * (ds' * slope + ds * slope')

    delta = sum(p * dp) - dlse              delta' = sum(p' * dp + p * dp')
    dq'  = dx' @ k + dx @ k'                dk' = dx'^T @ q + dx^T @ q'
    out' = (m * p') @ v + (m * p) @ v'      dv' = (m * p')^T @ dout

A sink is one more key, without a value. All tensors are float32 (sequences, heads, tokens, channels or keys).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, product

import torch
from torch import Tensor

from attnkit.ops.dispatch import specs_of
from attnkit.ops.flash_attn.compressed_mask import is_explicit, may_be_explicit
from attnkit.ops.flash_attn.lower import lower
from attnkit.ops.flash_attn.options import SCORES, TOKENS, FlashAttnOptions
from attnkit.problem.attention import AttentionProblem
from attnkit.problem.dropout import kept
from attnkit.problem.lengths import Span, checked_spans

_BLOCK_SCORES = 1 << 18  # about twenty tensors of this size are alive at once
_LEAST_ROWS = 16
_TOKENS = (*TOKENS, "dout")

_Tensors = dict[str, Tensor]


def hessian_product(tensors: _Tensors, tangents: _Tensors, options: FlashAttnOptions, wanted: list[str]) -> _Tensors:
    """Return the `wanted` gradients of `tensors`, which are a call's with "dout" and any "dlse".

    `tangents` holds the gradients of the first pass's results, by the names of the inputs that they belong to.
    """
    if "key_indices" in tensors:
        raise NotImplementedError("attnkit.flash_attn, with key_indices, has no second derivative")
    problem, _ = lower(specs_of(tensors), options)
    unread = problem.scores.hidden is None and not (
        may_be_explicit(problem, specs_of(tensors)) and is_explicit(problem, tensors)
    )
    used = {name for name, x in tensors.items() if x.numel() and not (name == "attn_mask" and unread)}
    found = {name: tensors[name].new_zeros(tensors[name].shape, dtype=torch.float32) for name in wanted}
    sides = [
        _arranged({name: side[name] for name in used & side.keys()}, options) for side in (tensors, tangents, found)
    ]
    with torch.autocast(tensors["q"].device.type, enabled=False):
        for block in _blocks(problem, checked_spans(problem, tensors)):
            _add_block(problem, block, tensors.get("dropout_seed"), *map(block.of, sides))
    return {name: gradient.to(tensors[name].dtype) for name, gradient in found.items()}


def _arranged(tensors: _Tensors, options: FlashAttnOptions) -> _Tensors:
    """Return views with the four axes. Packed sequences count as one."""

    def arranged(name: str, x: Tensor) -> Tensor:
        if name in _TOKENS and (options.layout_out if name == "dout" else options.layout_q) != "BNSD":
            x = x.transpose(-3, -2)
        elif name in ("sinks", "alibi_slopes", "dlse"):
            x = x[..., None] if name == "dlse" else x[..., None, None]
        elif name in ("attn_mask", "key_ranges") and x.ndim == 3:
            x = x[:, None]
        return x[(None,) * (4 - x.ndim)]

    return {name: arranged(name, x) for name, x in tensors.items() if name in (*_TOKENS, *SCORES, "dlse")}


@dataclass(frozen=True)
class _Block:
    """Some rows of sequences that have the same spans, and the keys that those rows may see."""

    sequences: range
    rows: range
    keys: range
    query_span: Span
    key_span: Span

    def of(self, tensors: _Tensors) -> _Tensors:
        return {name: self._part(name, x) for name, x in tensors.items()}

    def _part(self, name: str, x: Tensor) -> Tensor:
        x = x if len(x) == 1 else x.narrow(0, self.sequences.start, len(self.sequences))
        if name in ("k", "v", "k_rope"):
            return x.narrow(2, self.key_span.start + self.keys.start, len(self.keys))
        if name not in SCORES:
            return x.narrow(2, self.query_span.start + self.rows.start, len(self.rows))
        x = x if x.shape[2] == 1 else x.narrow(2, self.rows.start, len(self.rows))
        return x.narrow(3, self.keys.start, len(self.keys)) if name in ("attn_bias", "attn_mask") else x


def _blocks(problem: AttentionProblem, spans: list[tuple[Span, Span]]) -> Iterator[_Block]:
    stop, visibility = 0, problem.visibility
    for (queries, keys), alike in groupby(spans):
        sequences = range(stop, stop := stop + len(list(alike)))
        if not (queries.length and keys.length):
            continue
        rows_that_fit = max(_BLOCK_SCORES // (problem.storage.q.shape.head * keys.length), _LEAST_ROWS)
        together, diagonal = max(rows_that_fit // queries.length, 1), keys.length - queries.length
        for some, rows in product(_chunks(sequences, together), _chunks(range(queries.length), rows_that_fit)):
            first, end = rows.start + diagonal - visibility.left, rows.stop + diagonal + visibility.right
            # A row that sees no key still has its sink, so one key is always taken.
            first = min(max(first, 0), keys.length - 1)
            yield _Block(some, rows, range(first, min(max(end, first + 1), keys.length)), queries, keys)


def _chunks(whole: range, size: int) -> list[range]:
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def _add_block(
    problem: AttentionProblem, block: _Block, seed: Tensor | None, values: _Tensors, tangents: _Tensors, found: _Tensors
) -> None:
    """Add a block's terms to `found`. A name that ends in `_t` is a tangent."""
    (q, k, v), (q_t, k_t, v_t), dout = _joined(values), _joined(tangents), values["dout"].float()
    scale, cap, device = problem.scores.scale, problem.scores.softcap, q.device
    rows, keys = (torch.arange(span.start, span.stop, device=device) for span in (block.rows, block.keys))
    distance = keys - (rows[:, None] + (block.key_span.length - block.query_span.length))
    hidden = _hidden(problem, values, keys, distance)
    m: Tensor | float = 1.0
    if problem.dropout and seed is not None:
        sequences = torch.arange(block.sequences.start, block.sequences.stop, device=device)
        mask = kept(problem.dropout.probability, seed, sequences, q.shape[1], rows, block.keys.stop)
        m = mask[..., block.keys.start :].float() * problem.dropout.factor

    # A NaN in a hidden key or value must not meet its probability of 0. A visible one's gets into p or dp.
    x, dp = (_gemm(q, k.mT) * scale).masked_fill(hidden, 0), _gemm(dout, v.mT).masked_fill(hidden, 0) * m
    k, v = k.nan_to_num(0, 0, 0), v.nan_to_num(0, 0, 0)
    x_t, dp_t = (_gemm(q_t, k.mT) + _gemm(q, k_t.mT)) * scale, _gemm(dout, v_t.mT) * m
    slope: Tensor | float = 1.0
    if cap:
        capped = torch.tanh(x / cap)
        x, slope = capped * cap, 1 - capped.square()
    s_t = _with_biases(x_t * slope, tangents, distance)
    p, p_sink = _softmax(_with_biases(x, values, distance).masked_fill(hidden, -math.inf), values.get("sinks"))

    sinks_t = tangents.get("sinks", 0)
    lse_t = _sum(p * s_t) + p_sink * sinks_t
    p_t, p_sink_t = p * (s_t - lse_t), p_sink * (sinks_t - lse_t)
    delta, delta_t = _sum(p * dp), _sum(p_t * dp + p * dp_t)
    if "dlse" in values:  # that of a row whose lse is infinite may be anything
        delta = delta - values["dlse"].masked_fill(_sum(p) + p_sink == 0, 0)
    dp = dp - delta
    ds, ds_t = p * dp, p_t * dp + p * (dp_t - delta_t)
    dx, dx_t = (ds * slope, (ds_t - ds * capped * x_t * (2 / cap)) * slope) if cap else (ds, ds_t)

    def add(gradient: Tensor, name: str, rope: str = "") -> None:
        if rope in found:
            gradient, rotary = gradient.tensor_split([values[name].shape[-1]], -1)
            add(rotary, rope)
        if name in found:
            found[name].add_(gradient.sum_to_size(found[name].shape))

    add((_gemm(dx_t, k) + _gemm(dx, k_t)) * scale, "q", "q_rope")
    add((_gemm_to_keys(dx_t, q, k) + _gemm_to_keys(dx, q_t, k)) * scale, "k", "k_rope")
    add(_gemm_to_keys(p_t * m, dout, k), "v")
    add(_gemm(p_t * m, v) + _gemm(p * m, v_t), "dout")
    add(lse_t, "dlse")
    add(-(p_sink_t * delta + p_sink * delta_t), "sinks")
    add(ds_t, "attn_bias")
    if "alibi_slopes" in found:
        add(-ds_t * distance.abs(), "alibi_slopes")


def _joined(side: _Tensors) -> list[Tensor]:
    """Return q, k and v, each followed by any rotary part."""
    return [torch.cat([side[part] for part in (name, f"{name}_rope") if part in side], -1).float() for name in "qkv"]


def _hidden(problem: AttentionProblem, values: _Tensors, keys: Tensor, distance: Tensor) -> Tensor:
    hidden = (distance < -problem.visibility.left) | (distance > problem.visibility.right)
    if "key_ranges" in values:
        first, end = values["key_ranges"].split(1, -1)
        hidden = hidden | (keys < first) | (keys >= end)
    if "attn_mask" in values:
        hidden = hidden | values["attn_mask"].bool()
    return hidden | values["attn_bias"].isneginf() if "attn_bias" in values else hidden


def _with_biases(scores: Tensor, side: _Tensors, distance: Tensor) -> Tensor:
    if "alibi_slopes" in side:
        scores = scores - side["alibi_slopes"] * distance.abs()
    return scores + side["attn_bias"].float() if "attn_bias" in side else scores


def _softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the probabilities of the keys and of the sink. They are 0 in a row that has neither."""
    sinks = scores.new_full((), -math.inf) if sinks is None else sinks
    scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1)
    empty = scores.amax(-1, keepdim=True).isneginf()
    p = scores.masked_fill(empty, 0).softmax(-1) * ~empty
    return p[..., :-1], p[..., -1:]


def _sum(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


def _grouped(per_query_head: Tensor, per_kv_head: Tensor) -> Tensor:
    """Pack the rows of the query heads that share a KV head."""
    return per_query_head.reshape(*per_kv_head.shape[:2], -1, per_query_head.shape[-1])


def _gemm(per_query_head: Tensor, per_kv_head: Tensor) -> Tensor:
    return (_grouped(per_query_head, per_kv_head) @ per_kv_head).view(*per_query_head.shape[:-1], -1)


def _gemm_to_keys(scores: Tensor, rows: Tensor, k: Tensor) -> Tensor:
    return _grouped(scores, k).mT @ _grouped(rows, k)
