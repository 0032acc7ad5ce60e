"""Linear layers: out = activation(norm(x) @ weight^T + bias) + residual."""

from torch import Tensor

from attnkit.backends.reference.cache_write import to_float64
from attnkit.problem.linear import InputNorm, Layer, LinearProblem
from attnkit.problem.view import Element, Operands, View


def project(problem: LinearProblem, operands: Operands) -> None:
    def read(view: View) -> Tensor:
        return to_float64(view.on(operands)[0, 0, :, 0], view.element)

    def rounded(x: Tensor) -> Tensor:
        return x.to(problem.x.element.dtype).double()

    def normalised(x: Tensor, norm: InputNorm) -> Tensor:
        x = x - x.mean(-1, keepdim=True) if norm.centred else x
        x = x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
        x = (rounded(x) if norm.round_first else x) * (read(norm.weight) + norm.weight_plus_one)
        return rounded(x + read(norm.bias) if norm.bias else x)

    def product(x: Tensor, layer: Layer) -> Tensor:
        weight = read(layer.weight)
        if layer.scale:
            scale = read(layer.scale).T if layer.weight.element is Element.INT8 else read(layer.scale)
            weight = weight * scale.repeat_interleave(weight.shape[1] // scale.shape[1], 1)
        return rounded(x @ weight.T + (read(layer.bias) if layer.bias else 0))

    x = normalised(read(problem.x), problem.norm) if problem.norm else read(problem.x)
    results = [product(x, layer) for layer in problem.layers]
    for layer, y in zip(problem.layers, results, strict=True):
        if layer.out:
            y = rounded(problem.activation.of(y))
            y = rounded(y * results[1]) if problem.gated else y
            layer.out.on(operands)[0, 0, :, 0] = y + read(problem.residual) if problem.residual else y
