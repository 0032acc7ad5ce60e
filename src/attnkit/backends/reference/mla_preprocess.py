"""MLA preprocessing, with the roundings that its formulas name and no others."""

import torch
from torch import Tensor

from attnkit.backends.reference.cache_write import scatter
from attnkit.backends.reference.elements import to_element
from attnkit.backends.reference.norm import spanning_scale
from attnkit.problem.mla_preprocess import Activations, MlaPreprocessProblem, NormWeights, Projection, check_contents
from attnkit.problem.view import Element, Operands, View

_EXACT_DEPTH = 1024  # float32 holds the sum of so many products of int8
_LEAST = -127.5  # with an offset, a token's least number is this tie, which floats would miss on either side


def preprocess(problem: MlaPreprocessProblem, operands: Operands, dtype: torch.dtype) -> None:
    check_contents(problem, operands)
    steps, (_, heads, nope, _, _) = _MlaSteps(problem, operands, dtype), problem.absorbed.shape
    h = steps.read(problem.x)
    if problem.input_norm:
        h = steps.norm(h, problem.input_norm)
    latent_end = problem.latent_cache.channels
    latent, k_rope, a = steps.linear(h, problem.down).tensor_split(
        [latent_end, latent_end + problem.q_rope.channels], -1
    )
    q_latent = steps.norm(a, problem.q_norm) if problem.q_norm else h
    u = steps.linear(q_latent, problem.up)[0].unflatten(-1, (heads, -1)).transpose(0, 1)
    q_nope = steps.rounded(u[..., :nope] @ steps.read(problem.absorbed))
    latent = steps.norm(latent, problem.kv_norm)

    steps.write(problem.q_nope, q_nope * steps.read(problem.q_nope_scale) if problem.q_nope_scale else q_nope)
    steps.write(problem.q_rope, steps.rotated(u[..., nope:]))
    if problem.q_latent:
        steps.write(problem.q_latent, q_latent)
    steps.cache(problem.latent_cache, latent / steps.read(problem.latent_scale) if problem.latent_scale else latent)
    steps.cache(problem.rope_cache, steps.rotated(k_rope))


class _MlaSteps:
    """The steps that `preprocess` is written in. Tensors are (heads or 1, tokens or rows or 1, channels)."""

    def __init__(self, problem: MlaPreprocessProblem, operands: Operands, dtype: torch.dtype) -> None:
        self.problem, self.operands, self.dtype = problem, operands, dtype

    def read(self, view: View) -> Tensor:
        stored = view.on(self.operands)[0].flatten(-2)
        numbers = stored.int().view(torch.float32) if view.element is Element.INT64 else stored
        return numbers.to(self.dtype).contiguous()  # or strides would change a GEMM's last bits

    def read_or_zero(self, view: View | None) -> Tensor | float:
        return self.read(view) if view else 0.0

    def write(self, view: View, values: Tensor) -> None:
        view.on(self.operands)[0, :, :, 0] = to_element(values, view.element)

    def cache(self, view: View, values: Tensor) -> None:
        slots = self.operands[self.problem.slots.name].tolist()
        used = [token for token, slot in enumerate(slots) if slot >= 0]
        entries = [divmod(slots[token], view.shape.token) for token in used]
        scatter(view.on(self.operands), entries, to_element(values.transpose(0, 1)[used], view.element))

    def rounded(self, values: Tensor) -> Tensor:
        return values.to(self.problem.x.element.dtype).to(self.dtype)

    def norm(self, v: Tensor, norm: NormWeights) -> Tensor:
        rstd = torch.rsqrt(v.square().mean(-1, keepdim=True) + self.problem.eps)
        return v * rstd * self.read(norm.weight) + self.read_or_zero(norm.bias)

    def linear(self, v: Tensor, linear: Projection) -> Tensor:
        weight = self.read(linear.weight).mT
        if not linear.descale:
            return self.rounded(self.rounded(v) @ weight)
        if linear.scale:
            quantised = to_element(v / self.read(linear.scale) + self.read_or_zero(linear.offset), Element.INT8)
            parts = zip(quantised.to(self.dtype).split(_EXACT_DEPTH, -1), weight.split(_EXACT_DEPTH, -2), strict=True)
            bias = linear.bias.on(self.operands).flatten().long() if linear.bias else 0
            acc = torch.stack([(a @ b).long() for a, b in parts]).sum(0).add(bias).to(self.dtype)
        else:
            symmetric = self.problem.activations is Activations.PER_TOKEN_SYMM
            scale, offset = spanning_scale(v, (-1,), symmetric)
            steps = v / scale + offset
            if not symmetric:
                steps = steps.masked_fill((v == v.amin(-1, keepdim=True)) & (steps < 0), _LEAST)
            quantised = to_element(steps, Element.INT8)
            acc = (quantised.to(self.dtype) - offset) @ weight * scale
        return self.rounded(acc * self.read(linear.descale))

    def rotated(self, v: Tensor) -> Tensor:
        if not (rotation := self.problem.rotation):
            return v
        low, high = v.chunk(2, -1)
        return v * self.read(rotation.cos) + torch.cat([-high, low], -1) * self.read(rotation.sin)
