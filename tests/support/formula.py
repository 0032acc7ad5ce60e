"""`flash_attn` as its manual states it. It shares nothing with the package, whose backends all share one lowering.

In float64 it gives the right answer. In the result's dtype it is the "plain PyTorch" of the error rule.
"""

import math
from types import SimpleNamespace

import torch

from tests.support import philox, quantisation


def flash_attn(q, k, v, *, precision=torch.float64, **arguments):
    """`out` and `lse`, both in `precision`. The operator's option of that name allows rounding, and asks for none."""
    precision = precision if isinstance(precision, torch.dtype) else torch.float64
    given = arguments.get
    queries, keys = sides(given)
    layout_q, layout_kv = queries.layout, keys.layout
    q, k, v = (x if x.itemsize > 1 and x.is_floating_point() else quantisation.values(x) for x in (q, k, v))
    value_size = v.shape[-1] * (v.shape[2] if layout_kv == "PA_NZ" else 1)
    out = torch.zeros(*q.shape[:-1], value_size, dtype=precision)
    lse = torch.full((*q.shape[:-1], 1), math.inf, dtype=precision)
    for b in range(len(queries.starts) - 1 if layout_q == "TND" else len(q)):
        tensors = ("q", q, queries), ("k", k, keys), ("v", v, keys)
        q_b, k_b, v_b = (_real(*tensor, b, given).to(precision) for tensor in tensors)
        if q_b.numel() and k_b.numel():
            _tokens(out, queries, b)[:], _tokens(lse, queries, b)[:] = _sequence(q_b, k_b, v_b, queries, b, given)
    if layout_q == "BNSD":
        return out.transpose(1, 2) if given("layout_out") == "BSND" else out, lse[..., 0]
    return out, lse[..., 0].mT


def sides(given):
    """Where the queries and the keys are, by a call's `get`."""
    layout_q, table = given("layout_q", "BSND"), given("block_table")
    layout_kv = given("layout_kv") or (layout_q if table is None else "PA_BBND")
    queries = SimpleNamespace(layout=layout_q, starts=given("cu_seqlens_q"), used=given("seqused_q"), table=None)
    keys = SimpleNamespace(layout=layout_kv, starts=given("cu_seqlens_kv"), used=given("seqused_kv"), table=table)
    return queries, keys


def _tokens(x, side, b):
    """The (heads, tokens, channels) of sequence b that are in use; a view, unless they are paged."""
    length = None if side.used is None else int(side.used[b])
    if side.table is not None:
        order = {"PA_BBND": (0, 1, 2, 3), "PA_BNBD": (0, 2, 1, 3), "PA_NZ": (0, 3, 1, 2, 4)}[side.layout]
        pages = x.permute(order)
        x = pages[side.table[b, : math.ceil(length / pages.shape[1])].long()].flatten(3).flatten(0, 1)
    elif side.layout == "TND":
        x = x[side.starts[b] : side.starts[b + 1]]
    else:
        x = x[b] if side.layout == "BSND" else x[b].transpose(0, 1)
    return x[:length].transpose(0, 1)


def _real(name, x, side, b, given):
    """The tokens of sequence b, dequantised and followed by any rotary part."""
    tokens = _tokens(x, side, b)
    if (scale := given(f"{name}_scale")) is not None:
        mode, offset = given(f"{name}_quant_mode", 0), given(f"{name}_offset")
        offset = 0 if offset is None else _elements_used(offset, name, mode, side, b, tokens.shape)
        tokens = (tokens.double() + offset) * _elements_used(scale, name, mode, side, b, tokens.shape)
    if (rope := given(f"{name}_rope")) is not None:
        tokens = torch.cat([tokens.double(), _tokens(rope, side, b).double()], -1)
    return tokens


def _elements_used(scale, name, mode, side, b, shape):
    """Of a scale or an offset, for each head n, token j and channel d."""
    scale = scale.double()
    n, j, d = torch.arange(shape[0])[:, None, None], torch.arange(shape[1])[:, None], torch.arange(shape[2])
    if name == "q" and mode == 3:
        return _tokens(scale[..., None], side, b)
    if mode in (4, 5):
        page, slot = side.table[b, j // scale.shape[-1]].long(), j % scale.shape[-1]
    return {
        0: lambda: scale.flatten()[0 if scale.numel() == 1 else n * shape[2] + d],
        1: lambda: scale.flatten(0, -2)[b, j],
        2: lambda: scale[n],
        3: lambda: scale[b, n, j],
        4: lambda: scale[page, slot],
        5: lambda: scale[page, n, slot],
        6: lambda: 2 ** (scale[0, b, n, j, d // 32] - 127),
        7: lambda: scale[b, n, j // (128 if name == "q" else 256), 0],
    }[mode]()


def result_dtype(q, out_dtype=None, **_):
    asked = getattr(torch, out_dtype) if isinstance(out_dtype, str) else out_dtype
    return q.dtype if q.itemsize > 1 else asked or torch.bfloat16


def _sequence(q, k, v, queries, b, given):
    heads, rows, size = q.shape
    keys = k.shape[1]
    j, diagonal = torch.arange(keys), torch.arange(rows)[:, None] + keys - rows

    def in_sequence(x, columns=keys):
        return x[b if len(x) > 1 else 0][..., :rows, :columns]

    product = _product_in_order if given("in_order") else _product
    s = product(q, k.mT) * (size**-0.5 if given("softmax_scale") is None else given("softmax_scale"))
    hidden = torch.zeros(s.shape, dtype=torch.bool)
    if cap := given("softcap"):
        s = cap * torch.tanh(s / cap)
    if (slopes := given("alibi_slopes")) is not None:
        slopes = slopes[b] if slopes.ndim == 2 else slopes
        s = s - (slopes.double()[:, None, None] * (diagonal - j).abs()).to(s.dtype)
    if (bias := given("attn_bias")) is not None:
        s = s + in_sequence(bias).to(s.dtype)
        hidden |= in_sequence(bias) == -math.inf

    mode, left, right = given("mask_mode", 0), given("win_left", -1), given("win_right", -1)
    if mode in (3, "causal"):
        hidden |= j > diagonal
    if left >= 0:
        hidden |= j < diagonal - left
    if right >= 0:
        hidden |= j > diagonal + right
    if (mask := given("attn_mask")) is not None and (mode in (0, "none") or mask.shape != (2048, 2048)):
        hidden |= in_sequence(mask[None] if mask.ndim == 2 else mask) != 0
    if (ranges := given("key_ranges")) is not None:
        first, end = in_sequence(ranges, 2).split(1, -1)
        hidden |= (j < first) | (j >= end)

    if (lists := given("key_indices")) is not None:  # a key that is listed n times weighs n times as much
        lists = _tokens(lists, queries, b).long()
        listed = (lists == -1).cumsum(-1) == 0
        counts = torch.zeros(len(lists), rows, keys).scatter_add(-1, lists * listed, listed.float())
        counts = counts.repeat_interleave(heads // len(lists), 0)
        s, hidden = s + counts.clamp(min=1).double().log().to(s.dtype), hidden | (counts == 0)

    sinks = given("sinks")
    sinks = torch.full((heads,), -math.inf) if sinks is None or len(sinks) == 0 else sinks
    s = torch.cat([s.masked_fill(hidden, -math.inf), sinks.to(s.dtype)[:, None, None].expand(-1, rows, 1)], -1)
    empty = s.isneginf().all(-1, keepdim=True)
    s = s.masked_fill(empty, 0)  # or the gradients would be NaN
    p, lse = s.softmax(-1)[..., :keys], s.logsumexp(-1, keepdim=True)
    if rate := given("dropout_p"):
        p = p * philox.kept(rate, int(given("dropout_seed")), b, p.shape) * (1 / (1 - rate) if rate < 1 else 0)
    out = _product(p, v)
    return out.masked_fill(hidden.all(-1, keepdim=True), 0), lse.masked_fill(empty, math.inf)


def _product_in_order(a, b):
    """One channel after another, where a BLAS picks its order by the machine."""
    return sum(_product(a[..., d : d + 1], b[:, d : d + 1]) for d in range(a.shape[-1]))


def _product(a, b):
    """Query head h meets KV head h // G. Sums are float32 as in PyTorch's 16-bit products, which are slow on CPUs."""
    wide = torch.promote_types(a.dtype, torch.float32)
    return (a.to(wide).reshape(len(b), -1, a.shape[-1]) @ b.to(wide)).view(*a.shape[:2], -1).to(a.dtype)
