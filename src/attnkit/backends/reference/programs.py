"""Evaluates the programs of `problem.program`. Their inputs are tensors that broadcast to (heads, queries, keys)."""

import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit.problem.program import BOOL, FLOAT, INT, LARGEST_CAST, Mod, Program
from attnkit.problem.view import Operands, Spec

_STEPPED = ("cast", "floor", "round", "fmod", "lt", "le", "eq")


def _quotient(x: Tensor, y: Tensor) -> Tensor:
    """PyTorch raises for a divisor of 0, and the CPU traps where one of -1 overflows."""
    is_unit = (y >= -1) & (y <= 1)
    return (x * y).where(is_unit, x.div(y.masked_fill(is_unit, 1), rounding_mode="trunc"))


_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "quotient": _quotient,
    "fmod": lambda x, y: x.fmod(y) if x.is_floating_point() else x - _quotient(x, y) * y,
    "shift_left": lambda x, y: (x << y.clamp(0, 63)).where((y >= 0) & (y < 64), 0),
    "shift_right": lambda x, y: x >> y.where((y >= 0) & (y < 64), 63),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "opaque": torch.detach,
}
"""The other primitives have PyTorch's names."""


def evaluate(
    program: Program,
    mod: Mod,
    inputs: Mapping[str, Tensor],
    operands: Operands,
    dtype: torch.dtype,
    gradients: Sequence[Spec | None] = (),
) -> Tensor:
    """Run `mod`'s program or its derivative, which adds to the `gradients` that are among the operands."""
    scalars, device = operands[mod.scalars.name].tolist() if mod.scalars else [], inputs["key"].device
    values: list[Tensor] = []
    for node, is_single in zip(program.nodes, _in_float32(program), strict=True):
        floats = torch.float32 if is_single else dtype
        own = {BOOL: torch.bool, INT: torch.int64, FLOAT: floats}[node.kind]
        args = [values[arg] for arg in node.args]
        args = [x.to(floats) if x.is_floating_point() else x for x in args]
        value: Any
        match node.op:
            case "constant":
                value = node.detail
            case "scalar" | "small_scalar":
                bits = scalars[node.detail]
                value = struct.unpack("d", struct.pack("q", bits))[0] if node.kind == FLOAT else bits
            case "load":
                tensor = operands[mod.tensors[node.detail].name]
                value = tensor[_within(tensor, args)]
            case "accumulate":
                spec = gradients[node.detail]
                assert spec is not None
                value = _accumulate(operands[spec.name], args[:-1], args[-1])
            case "cast" if args[0].is_floating_point():
                value = args[0].nan_to_num(-LARGEST_CAST).clamp(-LARGEST_CAST, LARGEST_CAST)
            case "cast":
                value = args[0]
            case "narrow":
                value = args[0].to(getattr(torch, node.detail))
            case op:
                value = inputs[op] if op in inputs else (_FORMULAS.get(op) or getattr(torch, op))(*args)
        values.append(torch.as_tensor(value, dtype=own, device=device))
    return values[-1]


def _in_float32(program: Program) -> list[bool]:
    """Find the step functions of positions, and what leads to them. Float64 would move the edges of T5's buckets."""
    single, inputs = [False] * len(program.nodes), program.inputs()
    for index, node in reversed(list(enumerate(program.nodes))):
        from_floats = any(program.nodes[arg].kind == FLOAT for arg in node.args)
        single[index] |= node.op in _STEPPED and from_floats and not inputs[index] & {"score", "dscore"}
        for arg in node.args:
            single[arg] |= single[index]
    return single


def _within(tensor: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(
        index.where(index >= 0, index + size).clamp(0, size - 1)
        for index, size in zip(indices, tensor.shape, strict=True)
    )


def _accumulate(gradient: Tensor, indices: Sequence[Tensor], terms: Tensor) -> Tensor:
    within = _within(gradient, indices)
    places = sum(
        (index * stride for index, stride in zip(within, gradient.stride(), strict=True)),
        terms.new_zeros((), dtype=torch.int64),
    )
    places, sums, entries = places.flatten(), terms.sum_to_size(places.shape).flatten(), gradient.view(-1)
    if len(entries) < len(places):  # long sums, which keep the terms' dtype
        entries += sums.new_zeros(len(entries)).index_add_(0, places, sums)
    else:
        entries.index_add_(0, places, sums.to(entries.dtype))
    return terms
