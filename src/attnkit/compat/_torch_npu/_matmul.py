"""torch_npu's matrix products, on `linear`. Their weights are (in, out), which it reads as transposed views.

Packed int4 runs along either axis of a weight, and the shape tells which. `linear` takes it along the inputs; any
other is unpacked into a temporary.
"""

from functools import reduce

import torch
from torch import Tensor

from attnkit.compat._shared import have_kernels, refuse, unimplemented, wrong_shape
from attnkit.compat._torch_npu._operator import (
    Dtype,
    Lengths,
    Written,
    as_dtype,
    as_tuple,
    fill,
    operator,
    without_autocast,
)
from attnkit.compat._torch_npu._quantisation import (
    BIT_FIELDS,
    INT4_PER_WORD,
    cut,
    rounded,
    scale_and_offset,
    unpacked_int4,
)
from attnkit.compat.modules.speed import is_faster
from attnkit.ops.checks import FLOATS, check_choice, check_dtype, integer
from attnkit.ops.linear import linear
from attnkit.ops.linear.lower import is_group_size
from attnkit.problem.view import Spec

_QUANTISED = (torch.int8, torch.int32)
_EXACT_DEPTH = 1024  # so many products of int8 add up to at most 2**24, which float32 holds exactly


@operator("npu", lacks=("x1_dtype", "x2_dtype", "pertoken_scale_dtype", "scale_dtype", "group_sizes", "y_scale"))
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: Dtype = None,
    x1_dtype: Dtype = None,
    x2_dtype: Dtype = None,
    pertoken_scale_dtype: Dtype = None,
    scale_dtype: Dtype = None,
    group_sizes: Lengths = None,
    y_scale: Tensor | None = None,
) -> Tensor:
    """Return (x1 @ x2 + int32 bias) * scale * pertoken_scale + float bias + offset, for int8 or packed int4.

    The result is int8 by default. One in int32 is not scaled.
    """
    dtype = output_dtype if isinstance(output_dtype, torch.dtype) else torch.int8
    check_choice("output_dtype", dtype, (*_QUANTISED, *FLOATS))
    check_dtype(Spec.of("x1", x1), _QUANTISED)
    check_dtype(Spec.of("scale", scale), (*FLOATS, *BIT_FIELDS))
    if x1.dim() < 2:
        raise wrong_shape("x1", x1, "(..., m, k)")
    if offset is not None and dtype != torch.int8:
        raise ValueError(f"offset is given, but must be None when output_dtype is {dtype}")
    x1 = unpacked_int4(x1) if x1.dtype == torch.int32 else x1
    y = _integer_product(x1, _int8_weight("x2", x2, x1.shape[-1]))
    *batch, rows, columns = y.shape
    scale = _by_column("scale", scale, columns)
    if pertoken_scale is not None and pertoken_scale.shape != (rows,):
        raise wrong_shape("pertoken_scale", pertoken_scale, (rows,))
    if bias is not None:
        check_dtype(Spec.of("bias", bias), (torch.int32,) if dtype == torch.int32 else (torch.int32, *FLOATS))
        if bias.shape not in ((columns,), (1, columns), (*batch[-1:], 1, columns)):
            raise wrong_shape("bias", bias, f"({columns},) or (batch, 1, {columns})")
        if bias.dtype == torch.int32:
            y, bias = y + bias, None
    if dtype == torch.int32:
        return y

    offset = None if offset is None else _by_column("offset", offset, columns)
    if scale.dtype in BIT_FIELDS:
        scale, packed_offset = scale_and_offset("scale", scale)
        offset = packed_offset if offset is None and dtype == torch.int8 else offset
    elif scale.dtype == torch.float32 and dtype in (torch.int8, torch.float16) and pertoken_scale is None:
        scale = cut(scale)
    y = y.float() * scale
    if pertoken_scale is not None:
        y = y * pertoken_scale[:, None]
    y = reduce(torch.add, [term for term in (bias, offset) if term is not None], y)
    return rounded(y) if dtype == torch.int8 else y.to(dtype)


def _integer_product(x: Tensor, weight: Tensor) -> Tensor:
    """Return x @ weight, exactly, in int32. Batches broadcast."""
    if weight.dim() > 2:
        if any(1 not in pair and pair[0] != pair[1] for pair in zip(x.shape[-3::-1], weight.shape[-3::-1])):  # noqa: B905
            raise wrong_shape("x2", weight, f"one whose batch axes broadcast with those of x1, {tuple(x.shape)}")
        batch = torch.broadcast_shapes(x.shape[:-2], weight.shape[:-2])
        if not batch.numel():
            return x.new_empty(*batch, x.shape[-2], weight.shape[-1], dtype=torch.int32)
        pairs = zip(x.expand(*batch, -1, -1), weight.expand(*batch, -1, -1), strict=True)
        return torch.stack([_integer_product(*pair) for pair in pairs])
    ones = torch.ones(weight.shape[1], dtype=torch.float32, device=x.device)
    runs = zip(x.float().split(_EXACT_DEPTH, -1), weight.T.split(_EXACT_DEPTH, -1), strict=True)
    with without_autocast(x):
        return reduce(torch.add, (linear(*run, weight_scale=ones).int() for run in runs))


@operator("npu")
def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: Dtype = None,
) -> Tensor:
    """Return x @ ((weight + antiquant_offset) * antiquant_scale) + bias, for a weight of int8 or packed int4.

    With `quant_scale`, the result is int8(that * quant_scale + quant_offset).
    """
    own_dtype = torch.quint4x2 if weight.dtype == torch.int32 else weight.dtype
    if (stated := as_dtype("weight_dtype", weight_dtype)) not in (None, weight.dtype, own_dtype):
        raise unimplemented("weight_dtype", stated)
    check_dtype(Spec.of("x", x), FLOATS)
    if x.dim() < 2 or not x.shape[-1]:
        raise wrong_shape("x", x, "(m, k), with k above 0")
    if weight.dim() != 2:
        raise wrong_shape("weight", weight, "a matrix")
    if quant_scale is None and quant_offset is not None:
        raise ValueError("quant_scale is None, but is required with quant_offset")
    depth = x.shape[-1]
    group = integer("antiquant_group_size", antiquant_group_size, 0) or depth
    packed_along_k = weight.dtype == torch.int32 and weight.shape[0] * INT4_PER_WORD == depth
    if not (packed_along_k and depth % group == 0 and is_group_size(group & -group)):
        weight = _int8_weight("weight", weight, depth)
    shape = -(-depth // group), weight.shape[1]
    scale = _by_group("antiquant_scale", antiquant_scale, shape)
    bias = None if bias is None else _by_column("bias", bias, shape[1]).expand(shape[1])

    in_one_launch = antiquant_offset is quant_scale is None and (shape[0] == 1 or weight.dtype == torch.int32)
    with without_autocast(x):
        if in_one_launch and (bias is None or bias.dtype == x.dtype):
            return _scaled_product(x, weight, scale, group, bias)
        wide = x.float()  # so that the result is rounded once
        y = _scaled_product(wide, weight, scale, group, None if bias is None else bias.float())
        if antiquant_offset is not None:  # a group's offset multiplies the sum of its inputs
            sums = torch.nn.functional.pad(wide, (0, -depth % group)).unflatten(-1, (shape[0], group)).sum(-1)
            y = y + sums @ (_by_group("antiquant_offset", antiquant_offset, shape).float() * scale)
    if quant_scale is None:
        return y.to(x.dtype)
    factor, shift = _by_column("quant_scale", quant_scale, shape[1]), y.new_zeros(())
    if factor.dtype in BIT_FIELDS:
        factor, shift = scale_and_offset("quant_scale", factor)
    return rounded(y * factor + (shift if quant_offset is None else _by_column("quant_offset", quant_offset, shape[1])))


def _scaled_product(x: Tensor, weight: Tensor, scale: Tensor, group: int, bias: Tensor | None) -> Tensor:
    """Multiply by a weight of int8, or of int4 packed along k, with a row of `scale` for each group of its rows."""
    if weight.dtype == torch.int32:  # the kernel's groups are a power of two long
        repeats = group // (group & -group)
        return linear(x, weight.T, bias, weight_scale=(scale.repeat_interleave(repeats, 0) if repeats > 1 else scale).T)
    if len(scale) == 1:
        return linear(x, weight.T, bias, weight_scale=scale[0])
    groups = zip(x.split(group, -1), weight.T.split(group, -1), scale, strict=True)
    y = reduce(torch.add, (linear(inputs, part, weight_scale=row) for inputs, part, row in groups))
    return y if bias is None else y + bias


def _int8_weight(name: str, weight: Tensor, depth: int) -> Tensor:
    """Return the values of a quantised weight, (..., k, n)."""
    check_dtype(Spec.of(name, weight), _QUANTISED)
    rows, is_packed = weight.shape[-2] if weight.dim() > 1 else -1, weight.dtype == torch.int32
    if rows == depth:
        return unpacked_int4(weight) if is_packed else weight
    if is_packed and rows * INT4_PER_WORD == depth:
        return unpacked_int4(weight.mT).mT
    raise wrong_shape(name, weight, f"({depth}, n / 8) or ({depth} / 8, n)" if is_packed else f"({depth}, n)")


def _by_column(name: str, values: Tensor, columns: int) -> Tensor:
    if values.shape not in ((columns,), (1,), (1, columns), (1, 1), ()):
        raise wrong_shape(name, values, f"({columns},) or (1,)")
    return values.flatten()


def _by_group(name: str, values: Tensor, shape: tuple[int, int]) -> Tensor:
    check_dtype(Spec.of(name, values), FLOATS if name == "antiquant_scale" else (*FLOATS, *_QUANTISED))
    if shape[0] == 1:
        return _by_column(name, values, shape[1]).expand(shape)
    if values.shape != shape:
        raise wrong_shape(name, values, f"{shape}, with a row for each group of antiquant_group_size inputs")
    return values


@operator("npu", lacks=("bias",))
def npu_transpose_batchmatmul(
    input: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    perm_x1: Lengths = None,
    perm_x2: Lengths = None,
    perm_y: Lengths = None,
    batch_split_factor: int = 1,
) -> Tensor:
    """Multiply permuted batches, by default (B, m, k) @ (B, k, n), and permute the result, by default to (m, B, n).

    A factor f above 1 makes that (f, m, B * n / f). With `scale` it is int8, of (m, 1, B * n).
    """
    x, weight = _permuted("input", input, "perm_x1", perm_x1), _permuted("weight", weight, "perm_x2", perm_x2)
    _check_batches("input", x, "weight", weight)
    y = batched_product(x, weight) if scale is None else batched_product(x.float(), weight.float())
    y = _permuted("the result", y, "perm_y", (1, 0, 2) if perm_y is None else perm_y)
    factor, (rows, batch, columns) = integer("batch_split_factor", batch_split_factor, 1), y.shape
    if batch % factor or (factor > 1 and scale is not None):
        raise ValueError(f"batch_split_factor is {factor}, but must divide the {batch} batches, and be 1 with scale")
    if scale is not None:
        factors, offsets = scale_and_offset("scale", _by_column("scale", scale, batch * columns))
        return rounded(y.reshape(rows, 1, batch * columns) * factors + offsets)
    return (y if factor == 1 else y.reshape(rows, factor, batch * columns // factor).transpose(0, 1)).contiguous()


@operator("_C_ascend")
def batch_matmul_transpose(
    tensor_a: Tensor, tensor_b: Tensor, tensor_c: Written, format_mode: str | None = None, quant_mode: str | None = None
) -> None:
    """Fill (T, N, n) with each head's product of (T, N, k) and (N, k, n)."""
    refuse(format_mode=format_mode != "ND" and format_mode, quant_mode=quant_mode)
    x = _permuted("tensor_a", tensor_a, "its order", (1, 0, 2))
    _check_batches("tensor_a", x, "tensor_b", tensor_b)
    fill(tensor_c=(tensor_c, batched_product(x, tensor_b).transpose(0, 1)))


def batched_product(x: Tensor, weight: Tensor) -> Tensor:
    """Return (B, m, k) @ (B, k, n). `linear` needs a launch for each batch, so small ones are left to PyTorch."""
    batch, rows, depth = x.shape
    with without_autocast(x):
        if batch and x.is_cpu and have_kernels(x, weight) and is_faster(rows, weight.shape[2], depth, x.dtype):
            return torch.stack([linear(inputs, part.T) for inputs, part in zip(x, weight, strict=True)])
        return torch.bmm(x, weight)


def _permuted(name: str, x: Tensor, order_name: str, order: Lengths) -> Tensor:
    if x.dim() != 3:
        raise wrong_shape(name, x, "of rank 3")
    axes = (0, 1, 2) if order is None else as_tuple(order_name, order)
    if sorted(axes) != [0, 1, 2]:
        raise ValueError(f"{order_name} is {list(axes)}, but must be a permutation of [0, 1, 2]")
    return x.permute(axes)


def _check_batches(x_name: str, x: Tensor, name: str, weight: Tensor) -> None:
    check_dtype(Spec.of(x_name, x), FLOATS)
    check_dtype(Spec.of(name, weight), [x.dtype], f", like {x_name}")
    if weight.dim() != 3 or weight.shape[:2] != (x.shape[0], x.shape[2]):
        raise wrong_shape(name, weight, f"({x.shape[0]}, {x.shape[2]}, n), after any permutation")
