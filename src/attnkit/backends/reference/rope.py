"""Rotary embedding: out = x * cos + turned(x) * sin, perhaps after an RMSNorm of each head."""

from torch import Tensor

from attnkit.problem.rope import RopeProblem, check_positions
from attnkit.problem.view import Operands, View


def rotate(problem: RopeProblem, operands: Operands) -> None:
    def read(view: View) -> Tensor:
        return view.on(operands).double()

    def normalised(x: Tensor, weight: View) -> Tensor:
        dtype, (eps, plus_one, round_first) = problem.parts[0].x.element.dtype, problem.norm
        x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        return ((x.to(dtype) if round_first else x) * (read(weight) + plus_one)).to(dtype).double()

    check_positions(problem, operands)
    cos, sin = read(problem.cos), read(problem.sin)
    if problem.positions:
        rows = problem.positions.on(operands)[..., 0, 0].long()
        cos, sin = cos[0, 0, rows], sin[0, 0, rows]
    for part in problem.parts:
        x = normalised(read(part.x), part.norm_weight) if part.norm_weight else read(part.x)
        part.out.on(operands).copy_(problem.pairing.rotated(x, cos, sin) if part.rotary else x)
