"""`linear`, and the fused form of it that `patch` calls. `quantise.py` makes the quantised weights that both take."""

import math
from typing import Any

import torch
from torch import Tensor

from attnkit.backends import Choice
from attnkit.ops.checks import FLOATS, bad_shape, check_dtype, check_one_device
from attnkit.ops.direct import Direct, Prepared, direct_call, on_copies
from attnkit.ops.dispatch import PLAIN_TYPES, check_tensors, fake_results, present, register, specs_of
from attnkit.ops.linear.lower import Fusion, checked_results, is_readable, lower
from attnkit.ops.linear.quantise import dequantised, in_groups, unpacked
from attnkit.problem.view import Spec, Specs

_TENSORS = ("x", "weight", "bias", "weight_scale")
_PLAIN = Fusion()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, weight_scale: Tensor | None = None) -> Tensor:
    """Compute x @ weight^T + bias, as `torch.nn.functional.linear` does. The weight is read where it lies.

    Args:
        x: (..., K); float16, bfloat16 or float32, with any strides.
        weight: (N, K) in x's dtype, with any strides, or the first result of `quantise_weight`.
        bias: (N,) in x's dtype.
        weight_scale: The second result of `quantise_weight`: (N,) for int8, and (N, K / group size) for int4.

    Returns:
        (..., N) in x's dtype.

    Example:
        ```python
        x, weight = torch.randn(3, 64), torch.randn(128, 64)
        y = attnkit.linear(x, weight)
        quantised, scale = attnkit.quantise_weight(weight, "int8")
        nearly_y = attnkit.linear(x, quantised, weight_scale=scale)
        ```
    """
    tensors = {"x": x, "weight": weight} | present(_TENSORS[2:], (bias, weight_scale))
    are_plain = type(x) in PLAIN_TYPES and type(weight) in PLAIN_TYPES and (bias is None or type(bias) in PLAIN_TYPES)
    if not are_plain or weight.is_nested:
        check_tensors(tensors)
    if weight_scale is None and not (x.is_cpu or x.is_meta) and weight.is_floating_point():
        return torch.nn.functional.linear(x, weight, bias)
    if not x.is_meta and torch.is_autocast_enabled(device := "cpu" if x.is_cpu else x.device.type):
        check_tensors(tensors)
        narrowed = (name for name in tensors if name != "weight_scale" and tensors[name].dtype in FLOATS)
        tensors |= {name: tensors[name].to(torch.get_autocast_dtype(device)) for name in narrowed}
    if weight.ndim == 1 or (bias is not None and bias.shape != weight.shape[:1]):
        return _with_broadcasts(tensors)
    if direct := _prepare.unless_watched(tensors, _PLAIN):
        return direct(tensors)
    check_tensors(tensors)
    return _operator(*[tensors.get(name) for name in _TENSORS])


def fused_linear(tensors: dict[str, Any], fusion: Fusion = _PLAIN) -> Any:
    """Run a `LinearProblem`, whose tensors are named as in `lower.py`, and return its result or a tuple of several.

    It has no gradient, and no tracer can see it: if one is watching, it does nothing and returns None. It ignores
    autocast.
    """
    direct = _prepare.unless_watched(tensors, fusion)
    return direct and direct(tensors)


def _with_broadcasts(tensors: dict[str, Tensor]) -> Tensor:
    """Take PyTorch's rarer forms: a weight of one axis, or a bias that is broadcast in another way."""
    check_tensors(tensors)
    x, weight, bias, scale = tensors["x"], tensors["weight"], tensors.get("bias"), tensors.get("weight_scale")
    specs = specs_of(tensors)
    check_one_device(specs.values())
    if weight.ndim != 1:
        y = linear(x, weight, weight_scale=scale)
    elif weight.shape == x.shape[-1:]:
        y = linear(x, weight[None], weight_scale=scale)[..., 0]
    else:
        raise bad_shape(specs["weight"], f"(outputs, channels) or (channels,), and x has shape {tuple(x.shape)}")
    if bias is None:
        return y
    check_dtype(specs["bias"], [y.dtype], ", like x")
    sizes = zip(bias.shape[::-1], y.shape[::-1], strict=False)
    if bias.ndim > y.ndim or any(size not in (1, full) for size, full in sizes):
        raise bad_shape(specs["bias"], f"one that broadcasts to the result's {tuple(y.shape)}")
    return y + bias


@Prepared
def _prepare(specs: Specs, choice: Choice, *options: Any) -> Direct:
    fusion = Fusion(*options)
    results = checked_results(specs, fusion)
    if any(0 in spec.shape for spec in specs.values()):
        if len(results) > 1 or fusion != _PLAIN or "residual" in specs:
            raise NotImplementedError("a fused linear layer takes no empty tensor")
        return direct_call(_fill_with_bias, specs, results)
    copied = {
        name: Spec.dense(name, x.dtype, tuple(x.shape), x.device) for name, x in specs.items() if not is_readable(x)
    }
    run = choice.load(results[0].device).linear(lower({**specs, **copied}, results, fusion))
    return direct_call(on_copies(run, copied), specs, results)


def _fill_with_bias(operands: Any) -> None:
    check_tensors(operands)
    operands["out"][:] = operands.get("bias", 0)


def _real(*arguments: Any) -> Tensor:
    tensors = present(_TENSORS, arguments)
    return _prepare(tensors, _PLAIN)(tensors)


def _fake(*arguments: Any) -> Tensor:
    return fake_results(arguments[0], checked_results(specs_of(present(_TENSORS, arguments)), _PLAIN))[0]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, scale = inputs
    wants_x, wants_weight, _, wants_scale = (tensor is not None and tensor.requires_grad for tensor in inputs)
    ctx.transposed = weight.stride(0) == 1
    ctx.save_for_backward(x if wants_weight or wants_scale else None, weight if wants_x or wants_scale else None, scale)


def _backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    """Find the gradients by further products, which have gradients in their turn."""
    (x, weight, scale), (wants_x, wants_weight, wants_bias, wants_scale) = ctx.saved_tensors, ctx.needs_input_grad
    dx = dweight = dbias = dscale = None
    rows = dout.reshape(math.prod(dout.shape[:-1]), dout.shape[-1])
    with torch.autocast(dout.device.type, enabled=False):
        if wants_x:
            dx = linear(dout, (weight if scale is None else dequantised(weight, scale).to(dout.dtype)).T)
        if wants_weight or wants_scale:
            columns = x.reshape(rows.shape[0], x.shape[-1]).T
            dweight = linear(columns, rows.T).T if ctx.transposed else linear(rows.T, columns)
        if wants_bias:
            dbias = rows.sum(0)
        if wants_scale:
            assert dweight is not None
            dscale = in_groups(dweight * unpacked(weight).float(), scale).sum(-1).to(scale.dtype)
    return dx, dweight if wants_weight else None, dbias, dscale


_SCHEMA = "(Tensor x, Tensor weight, Tensor? bias, Tensor? weight_scale) -> Tensor"
_operator = register("linear", _SCHEMA, _real, _fake, (_remember, _backward))
