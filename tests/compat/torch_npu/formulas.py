"""torch_npu's semantics in plain float64, and a way to call an operator in both of its manners."""

import copy
import math
from itertools import accumulate

import torch

from tests.support.accuracy import assert_identical

TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def both_ways(operator, positional, **keywords):
    """Calls with `positional`, which is in torch_npu's order, by position and by keyword. They must agree."""
    twins, twin_keywords = copy.deepcopy((positional, keywords))
    result = operator(**positional, **keywords)
    assert_identical(operator(*twins.values(), **twin_keywords), result)
    assert_identical(*([x for x in given.values() if torch.is_tensor(x)] for given in (twins, positional)))
    return result


def close(actual, expected, dtype=torch.float32):
    assert actual.dtype == dtype
    tolerance = 2e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    torch.testing.assert_close(actual.double(), expected.double(), atol=tolerance, rtol=tolerance)


def same_quantised(actual, unrounded, largest=127):
    """Each is the nearest code, unless float32 cannot tell which that is."""
    assert actual.dtype == torch.int8
    assert actual.shape == unrounded.shape
    assert ((actual - unrounded.clamp(-largest - 1, largest)).abs() <= 0.5 + 1e-4).all()


def scores(q, k, scale=1.0, hidden=None, bias=None):
    """Of one sequence, (N, Lq, Lk), from tensors of (tokens, heads, channels)."""
    s = scale * torch.einsum("ind,jnd->nij", q.double(), k.double().repeat_interleave(q.shape[1] // k.shape[1], 1))
    s = s if bias is None else s + bias[..., : len(q), : len(k)]
    return s if hidden is None else s.masked_fill(hidden[..., : len(q), : len(k)] != 0, -math.inf)


def attention(q, k, v, scale=1.0, hidden=None, bias=None, sink=None):
    """out, (Lq, N, Dv), and lse, (Lq, N), which is +inf for a row without keys."""
    s = scores(q, k, scale, hidden, bias)
    lse = s.logsumexp(-1) if sink is None else s.logsumexp(-1).logaddexp(sink.double()[:, None])
    lse = lse.masked_fill(lse == -math.inf, math.inf)
    values = v.double().repeat_interleave(q.shape[1] // v.shape[1], 1)
    return torch.einsum("nij,jnd->ind", (s - lse[..., None]).exp(), values), lse.T


def outside(queries, keys, before, after, bottom_right=False):
    distance = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries) * bottom_right
    return (distance < -before) | (distance > after)


def sequences(lengths, heads, channels, dtype=torch.float32):
    return [torch.randn(length, heads, channels).to(dtype) for length in lengths]


def totals(batch):
    return list(accumulate(map(len, batch)))


def lengths_of(batch):
    return torch.tensor([len(sequence) for sequence in batch], dtype=torch.int32)


def joined(results):
    return tuple(map(torch.cat, zip(*results, strict=True)))


def laid_out(x, layout):
    """From (B, S, N, D), or from (T, N, D)."""
    x = torch.einsum(f"{'TND' if 'T' in layout else 'BSND'}->{layout.replace('H', 'ND')}", x).contiguous()
    return x.flatten(-2) if "H" in layout else x


def paged(batch, page_size=4):
    """A cache of (pages, page size, N, D) whose pages are in reverse order, and its table, with a spare row."""
    width = -(-max(map(len, batch)) // page_size)
    rows = [
        torch.cat([sequence, sequence.new_ones(width * page_size - len(sequence), *sequence.shape[1:])])
        for sequence in batch
    ]
    cache = torch.cat(rows).unflatten(0, (-1, page_size)).flip(0)
    table = torch.arange(len(cache), dtype=torch.int32).flip(0).view(-1, width)
    return cache, torch.cat([table, -table[:1]])


def nz(cache):
    """(pages, rows, N, D) as (pages, N * D / w, rows, w)."""
    return cache.flatten(2).unflatten(2, (-1, 32 if cache.dtype == torch.int8 else 16)).transpose(1, 2).contiguous()


def normed(x, axes=1, epsilon=1e-6):
    rstd = (x.double().square().mean(tuple(range(-axes, 0)), keepdim=True) + epsilon).rsqrt()
    return x * rstd, rstd


def half_turned(x):
    a, b = x.chunk(2, -1)
    return torch.cat([-b, a], -1)


def interleave_rope(x, cos, sin):
    u = torch.cat([x[..., 0::2], x[..., 1::2]], -1).double()
    return u * cos + half_turned(u) * sin
