"""Linear layers: out = activation(norm(x) @ weight^T + bias) + residual."""

import torch
from torch import Tensor

from attnkit.backends.reference.elements import from_element
from attnkit.problem.linear import InputNorm, Layer, LinearProblem
from attnkit.problem.view import Element, Operands, View

_WEIGHTS_AT_ONCE = 1 << 22  # bounds the memory that widened weights take


def project(problem: LinearProblem, operands: Operands, dtype: torch.dtype) -> None:
    def read(view: View, rows: slice = slice(None)) -> Tensor:
        return from_element(view.on(operands)[0, 0, rows, 0], view.element, dtype)

    def rounded(x: Tensor) -> Tensor:
        return x.to(problem.x.element.dtype).to(dtype)

    def normalised(x: Tensor, norm: InputNorm) -> Tensor:
        x = x - x.mean(-1, keepdim=True) if norm.centred else x
        x = x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
        x = (rounded(x) if norm.round_first else x) * (read(norm.weight) + norm.weight_plus_one)
        return rounded(x + read(norm.bias) if norm.bias else x)

    def weights(layer: Layer, rows: slice) -> Tensor:
        weight = read(layer.weight, rows)
        if not layer.scale:
            return weight
        scale = read(layer.scale).T[rows] if layer.weight.element is Element.INT8 else read(layer.scale, rows)
        return weight * scale.repeat_interleave(weight.shape[1] // scale.shape[1], 1)

    def gemm(x: Tensor, layer: Layer) -> Tensor:
        step = max(_WEIGHTS_AT_ONCE // x.shape[1], 1)
        y = torch.cat([x @ weights(layer, slice(row, row + step)).T for row in range(0, layer.outputs, step)], 1)
        return rounded(y + (read(layer.bias) if layer.bias else 0))

    x = normalised(read(problem.x), problem.norm) if problem.norm else read(problem.x)
    results = [gemm(x, layer) for layer in problem.layers]
    for layer, y in zip(problem.layers, results, strict=True):
        if layer.out:
            y = rounded(problem.activation.of(y))
            y = rounded(y * results[1]) if problem.gated else y
            layer.out.on(operands)[0, 0, :, 0] = y + read(problem.residual) if problem.residual else y
