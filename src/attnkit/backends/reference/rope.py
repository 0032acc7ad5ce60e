"""Rotary embedding: out = x * cos + turned(x) * sin, perhaps after an RMSNorm of each head."""

import torch
from torch import Tensor

from attnkit.problem.rope import RopeProblem, check_positions
from attnkit.problem.view import Operands, View


def rotate(problem: RopeProblem, operands: Operands, dtype: torch.dtype) -> None:
    def read(view: View) -> Tensor:
        return view.on(operands).to(dtype)

    def normalised(x: Tensor, weight: View) -> Tensor:
        stored, (eps, plus_one, round_first) = problem.parts[0].x.element.dtype, problem.norm
        x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        return ((x.to(stored) if round_first else x) * (read(weight) + plus_one)).to(stored).to(dtype)

    check_positions(problem, operands)
    cos, sin = problem.cos.on(operands), problem.sin.on(operands)
    if problem.positions:
        rows = problem.positions.on(operands)[..., 0, 0].long()
        cos, sin = cos[0, 0, rows], sin[0, 0, rows]
    cos, sin = cos.to(dtype), sin.to(dtype)
    for part in problem.parts:
        x = normalised(read(part.x), part.norm_weight) if part.norm_weight else read(part.x)
        part.out.on(operands).copy_(problem.pairing.rotated(x, cos, sin) if part.rotary else x)
