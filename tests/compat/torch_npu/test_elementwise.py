"""Activations, rotations by position, the scatter and the filter of logits."""

import math

import pytest
import torch
from torch.nn.functional import gelu, silu

from attnkit.compat import _torch_npu as npu
from tests.compat.torch_npu import formulas as f
from tests.support.accuracy import assert_identical


def same_with_gradient(operator, formula, x):
    results = operator(x.requires_grad_()), formula(x.double())
    for pair in zip(*((y, *torch.autograd.grad(y.sum(), x)) for y in results), strict=True):
        f.close(*pair)


@pytest.mark.parametrize("dim", [0, -1])
def test_gated_activations(dim):
    x = torch.randn(4, 3, 10)
    same_with_gradient(lambda x: npu.npu_swiglu(x, dim), lambda x: silu(x.chunk(2, dim)[0]) * x.chunk(2, dim)[1], x)
    a, b = x.double().chunk(2, dim)
    for options, up, g in (
        ({}, a, gelu(b, approximate="tanh")),
        ({"approximate": 0, "activate_left": True}, b, gelu(a)),
    ):
        y, activated = npu.npu_geglu(x, dim, **options)
        f.close(y, up * g)
        f.close(activated, g)
        assert (y.requires_grad, activated.requires_grad) == (True, False)


def test_plain_activations():
    same_with_gradient(npu.npu_fast_gelu, lambda x: x * torch.sigmoid(1.702 * x), torch.randn(50) * 9)
    same_with_gradient(npu.npu_gelu, lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2, torch.randn(50))


TURNS = {
    "half": f.half_turned,
    "interleave": lambda x: f.half_turned(x.unflatten(-1, (-1, 2))).flatten(-2),
    "quarter": lambda x: f.half_turned(x.unflatten(-1, (2, -1))).flatten(-2),
}


@pytest.mark.parametrize("mode", TURNS)
@pytest.mark.parametrize("layout", ["BSND", "SBND", "BNSD", "TND"])
def test_queries_and_keys_are_rotated_in_place(layout, mode):
    shapes = [(5, n, 16) if layout == "TND" else (b, 5, n, 16) for b, n in ((2, 4), (2, 3), (1, 1), (1, 1))]
    q, k, cos, sin = (f.laid_out(torch.randn(shape), layout) for shape in shapes)
    expected = [x.double() * cos + TURNS[mode](x.double()) * sin for x in (q, k)]
    results = npu.npu_apply_rotary_pos_emb(q, k, cos, sin, layout, mode)
    for result, given, wanted in zip(results, (q, k), expected, strict=True):
        assert result is given
        f.close(result, wanted)


def rotated_by_rows(x, rows, interleaved):
    """x is (T, N * 16), and `rows` has each token's cosines and sines."""
    heads, (cos, sin), width = x.double().unflatten(1, (-1, 16)).clone(), rows[:, None].chunk(2, -1), rows.shape[1]
    first, second = (slice(0, width, 2), slice(1, width, 2))
    if not interleaved:
        first, second = slice(0, width // 2), slice(width // 2, width)
    a, b = heads[..., first], heads[..., second]
    heads[..., first], heads[..., second] = a * cos - b * sin, b * cos + a * sin
    return heads.flatten(1)


@pytest.mark.parametrize("neox", [True, False])
def test_rotation_by_a_cache_changes_only_its_parts_of_a_projection(neox):
    qkv, cache, positions = torch.randn(3, 64), torch.randn(9, 16), torch.tensor([8, 0, 3], dtype=torch.int32)
    expected = torch.cat([rotated_by_rows(qkv[:, :48], cache[positions], not neox), qkv[:, 48:]], 1)
    assert npu._npu_rotary_embedding(positions, qkv[:, :32], qkv[:, 32:48], 16, cache, neox) is None
    f.close(qkv, expected)


@pytest.mark.parametrize("mode", ["half", "interleave", "interleaved"])
@pytest.mark.parametrize(
    ("sections", "cache_mode", "rows"),
    [
        ([0, 0, 0], "default", None),
        ([3, 1, 2], "default", [0, 0, 0, 1, 2, 2]),
        ([1, 2, 2, 1], "default", [0, 1, 1, 2, 2, 3]),
        ([4, 1, 1], "interleave", [0, 1, 2, 0, 0, 0]),
    ],
)
def test_mrope(sections, cache_mode, rows, mode):
    q, k, cache, positions = torch.randn(5, 32), torch.randn(5, 16), torch.randn(9, 12), torch.randint(9, (4, 5))
    tables = torch.stack([cache[positions[row], column] for column, row in enumerate(2 * (rows or [0] * 6))], 1)
    given = {"positions": positions[: len(sections)] if rows else positions[0], "query": q, "key": k}
    given |= {"cos_sin_cache": cache, "head_size": 16}
    results = f.both_ways(npu.npu_mrope, given, mrope_section=sections, rotary_mode=mode, cache_mode=cache_mode)
    for result, x in zip(results, (q, k), strict=True):
        f.close(result, rotated_by_rows(x, tables, mode != "half"))


def test_the_scatter_skips_negative_indices():
    x, updates = torch.zeros(3, 4, 2), torch.randn(1, 3, 2)
    expected = x.clone()
    expected[2, 1], expected[0, 3] = updates[0, 0], updates[0, 2]
    assert npu.npu_scatter_nd_update_(x, torch.tensor([[[2, 1], [1, -1], [0, 3]]], dtype=torch.int32), updates) is x
    assert_identical(x, expected)


@pytest.mark.parametrize(
    ("p", "k", "kept"),
    [(None, 2, [1, 3]), (0.75, None, [0, 1, 3]), (0.75, 3, [1, 3]), (0.0, None, [1]), (1.0, 99, [0, 1, 2, 3])],
)
def test_top_k_and_then_top_p(p, k, kept):
    logits = torch.tensor([[0.2, 0.4, 0.1, 0.3]]).log()
    expected = torch.full_like(logits, -math.inf)
    expected[0, kept] = logits[0, kept]
    assert_identical(npu.npu_top_k_top_p(logits, *(x if x is None else torch.tensor([x]) for x in (p, k))), expected)
