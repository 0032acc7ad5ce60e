"""A `BlockMap` on a problem means the same as the dense mask that it stands for."""

from dataclasses import replace

import pytest
import torch

import attnkit
from attnkit.backends import current_choice
from attnkit.ops.dispatch import specs_of
from attnkit.ops.flash_attn.lower import lower
from attnkit.ops.flash_attn.options import FlashAttnOptions
from attnkit.problem.attention import AttentionGradientProblem, BlockMap, Tile
from attnkit.problem.view import View
from tests.support import formula
from tests.support.accuracy import assert_accurate
from tests.support.process import threads


def run_with_map(call, tiles, size, dout):
    """Return out, dq, dk and dv."""
    tensors = {name: x for name, x in call.items() if isinstance(x, torch.Tensor)}
    layout = call["layout_q"]
    options = FlashAttnOptions(call["mask_mode"], -1, -1, *[layout] * 3, None, 0.0, False, False, 0, 0, 0, None)
    problem, _ = lower(specs_of(tensors), options)
    results = {"out": torch.empty_like(dout)} | {f"d{name}": torch.empty_like(call[name]) for name in "qkv"}
    operands = tensors | results | {"tiles": tiles, "dout": dout}
    specs = specs_of(operands)
    block_map = BlockMap(View.of(specs["tiles"], "BNSD"), *size)
    problem = replace(problem, visibility=replace(problem.visibility, block_map=block_map))
    dout, dq, dk, dv = (View.of(specs[name], layout) for name in ("dout", "dq", "dk", "dv"))
    backend = current_choice().load(tiles.device)
    backend.attention(problem)(operands)
    backend.attention_gradient(AttentionGradientProblem(problem, dout, None, dq, dk, dv, *[None] * 5))(operands)
    return results.values()


def by_formula(call, dout, precision):
    q, k, v = (call[name].to(precision).requires_grad_() for name in "qkv")
    out = formula.flash_attn(**call | {"q": q, "k": k, "v": v}, precision=precision)[0]
    return out.detach(), *torch.autograd.grad(out, (q, k, v), dout.to(precision))


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("queries", "keys", "size", "shape", "layout", "mask_mode"),
    [
        (300, 700, (128, 128), (1, 1), "BNSD", 0),
        (150, 400, (7, 5), (2, 4), "BSND", 3),
        (70, 900, (48, 200), (2, 1), "BNSD", 0),
        (100, 300, (1, 1), (1, 4), "BNSD", 3),
        (1, 2000, (128, 128), (2, 4), "BSND", 0),
        (3, 1500, (2, 100), (1, 1), "BNSD", 3),
    ],
)
def test_hidden_tiles_are_hidden_and_only_edges_are_masked(name, queries, keys, size, shape, layout, mask_mode):
    def tokens(heads, length):
        return torch.randn(2, heads, length, 32) if layout == "BNSD" else torch.randn(2, length, heads, 32)

    tiles = torch.randint(3, (*shape, -(-queries // size[0]), -(-keys // size[1])), dtype=torch.uint8)
    tiles[..., 130 // size[1] + 1 : 400 // size[1]] = Tile.HIDDEN
    tiles[..., 0] = Tile.WHOLE
    pairs = tiles.repeat_interleave(size[0], 2).repeat_interleave(size[1], 3)[..., :queries, :keys]
    mask, dout = torch.rand(queries, keys) < 0.5, tokens(4, queries)
    call = {"q": tokens(4, queries), "k": tokens(2, keys), "v": tokens(2, keys), "mask_mode": mask_mode}
    call |= {"layout_q": layout, "layout_kv": layout}
    with attnkit.backend(name), threads(2):
        results = run_with_map(call | {"attn_mask": mask}, tiles, size, dout)
    call["attn_mask"] = (pairs == Tile.HIDDEN) | (pairs == Tile.EDGE) & mask
    exact, plain = by_formula(call, dout, torch.float64), by_formula(call, dout, torch.float32)
    for result in zip(results, exact, plain, strict=True):
        assert_accurate(*result)
