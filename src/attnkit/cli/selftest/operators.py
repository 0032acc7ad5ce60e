"""The self-test of the norms, `linear` and `mla_preprocess`.

Each case compares its results with the reference backend's. Widths are odd, so that every loop has a tail.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attnkit
from attnkit.cli.options import Target, run_on
from attnkit.literals import WeightDtype
from attnkit.samples import MlaSizes, dtype_name

_FLOAT32_ARITHMETIC = 2**-19  # of a result's largest value: what sums in float32 may add to its own rounding
_INT8_OFF_BY_ONE = 0.01  # the share of int8 values that may be so near a tie that they round the other way


@dataclass(frozen=True)
class NormCase:
    """One call of the norm that `function` names."""

    function: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    tensors: tuple[str, ...]
    """The names of the tensor arguments besides x."""
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        dtype, sizes = dtype_name(self.dtype), "x".join(map(str, self.shape))
        features = filter(None, (self.options.get("quant"), "residual" * ("residual" in self.tensors)))
        return f"{dtype:8}  {'norm':12}  {sizes:12}  {', '.join((self.function, *features))}"

    def arguments(self) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(0)
        normal = partial(torch.randn, generator=generator)
        rows, width = self.shape[0], self.shape[-1]
        shapes = dict.fromkeys(("x", "residual", "grad_out"), self.shape)
        shapes |= dict.fromkeys(("weight", "bias"), (width,)) | dict.fromkeys(("scale", "shift"), (rows, width))
        tensors = {name: (2 * normal(shape) + 1).to(self.dtype) for name, shape in shapes.items()}
        tensors["indices"] = torch.randint(rows, (rows,), generator=generator)
        tensors["rstd"] = tensors["x"].float().square().mean(-1).rsqrt()
        tensors["quant_scale"] = torch.tensor(0.05)  # small enough for some int8 values to saturate
        return {name: tensors[name] for name in ("x", *self.tensors)}

    def share_of_allowed_error(self, target: Target) -> float:
        """Return the worst error among the norm's results, as a share of the error allowed."""
        return _worst_share(target, partial(getattr(attnkit, self.function), **self.options), self.arguments())


_STATISTICS = {"return_mean": True, "return_variance": True, "return_rstd": True}
_ADDED = ("weight", "residual")

NORM_CASES = (
    NormCase("rms_norm", torch.bfloat16, (67, 1029), _ADDED, {"return_sum": True, "return_rstd": True}),
    NormCase("rms_norm", torch.bfloat16, (67, 1029), _ADDED, {"quant": "dynamic_symmetric", "return_sum": True}),
    NormCase("rms_norm", torch.float16, (131, 77), ("weight", "quant_scale"), {"quant": "static", "gemma": True}),
    NormCase("layer_norm", torch.float32, (3, 70001), ("weight", "bias"), _STATISTICS),
    NormCase("layer_norm", torch.float16, (67, 333), (*_ADDED, "bias"), {"quant": "dynamic_asymmetric"}),
    NormCase("ada_layer_norm", torch.bfloat16, (3, 11, 333), ("scale", "shift")),
    NormCase("gather_pre_rms_norm", torch.float16, (67, 333), (*_ADDED, "indices")),
    NormCase("rms_norm_backward", torch.bfloat16, (67, 1029), ("weight", "grad_out", "rstd")),
)


def _worst_share(target: Target, function: Callable[..., Any], arguments: dict[str, Tensor]) -> float:
    results = run_on(target, function, arguments)
    with attnkit.backend("reference"):  # it rounds to the inputs' dtype, so they are upcast
        exact = function(**{name: t.float() if t.is_floating_point() else t for name, t in arguments.items()})
    pairs = zip(results, exact, strict=True) if isinstance(exact, tuple) else [(results, exact)]
    return torch.stack([_share(*pair) for pair in pairs]).max().item()


def _share(result: Tensor, expected: Tensor) -> Tensor:
    errors = (result.double() - expected).abs()
    if result.dtype == torch.int8:
        return errors.max() if errors.max() > 1 else errors.mean() / _INT8_OFF_BY_ONE
    return errors.max() / ((torch.finfo(result.dtype).eps + _FLOAT32_ARITHMETIC) * expected.abs().max())


class LinearCase(NamedTuple):
    """One call of `linear`."""

    dtype: torch.dtype
    tokens: int
    outputs: int
    channels: int
    quantised: WeightDtype | None = None
    transposed: bool = False

    @property
    def name(self) -> str:
        shape, features = f"{self.tokens}x{self.channels}", (self.quantised, "transposed" * self.transposed)
        return f"{dtype_name(self.dtype):8}  {'linear':12}  {shape:12}  {', '.join(filter(None, ('bias', *features)))}"

    def share_of_allowed_error(self, target: Target) -> float:
        generator = torch.Generator().manual_seed(0)
        shapes = {"x": (self.tokens, self.channels), "weight": (self.outputs, self.channels), "bias": (self.outputs,)}
        call = {name: torch.randn(shape, generator=generator).to(self.dtype) for name, shape in shapes.items()}
        if self.quantised:
            call["weight"], call["weight_scale"] = attnkit.quantise_weight(call["weight"], self.quantised)
        if self.transposed:
            call["weight"] = call["weight"].T.contiguous().T
        return _worst_share(target, attnkit.linear, call)


LINEAR_CASES = (
    LinearCase(torch.bfloat16, 1, 131, 1024),
    LinearCase(torch.bfloat16, 67, 131, 1102),
    LinearCase(torch.float16, 7, 67, 333),
    LinearCase(torch.float32, 3, 256, 334, transposed=True),
    LinearCase(torch.float32, 67, 131, 333, transposed=True),
    LinearCase(torch.bfloat16, 1, 131, 1024, "int8"),
    LinearCase(torch.float16, 67, 131, 333, "int8"),
    LinearCase(torch.bfloat16, 1, 131, 896, "int4"),
    LinearCase(torch.float32, 5, 131, 896, "int4"),
    LinearCase(torch.bfloat16, 67, 131, 352, "int4"),
)

_EVEN, _ODD = MlaSizes(1664, 3, 64, 32, 128, 32), MlaSizes(333, 5, 45, 21, 77, 10)
_ROUNDINGS = 2  # a result and the reference round alike, but for numbers so near a tie that they go either way
_FLIPPED_ACTIVATION = 2**-7  # so may a quantised activation, which then moves a whole row


class MlaCase(NamedTuple):
    """One call of `mla_preprocess`."""

    dtype: torch.dtype
    quant_mode: str
    tokens: int
    sizes: MlaSizes

    @property
    def name(self) -> str:
        shape = f"{self.tokens}x{self.sizes.hidden}"
        return f"{dtype_name(self.dtype):8}  {'MLA':12}  {shape:12}  mla_preprocess, {self.quant_mode}"

    def share_of_allowed_error(self, target: Target) -> float:
        """Return the worst error among the queries and both caches, as a share of the error allowed."""
        arguments = partial(self.sizes.arguments, self.tokens, self.dtype, self.quant_mode)
        results = run_on(target, _queries_and_caches, arguments())
        with attnkit.backend("reference"):
            expected = _queries_and_caches(**arguments())
        arithmetic = _FLOAT32_ARITHMETIC if self.quant_mode == "none" else _FLIPPED_ACTIVATION
        allowed = _ROUNDINGS * torch.finfo(self.dtype).eps + arithmetic
        errors = [
            (x.double() - exact).norm() / exact.double().norm() for x, exact in zip(results, expected, strict=True)
        ]
        return torch.stack(errors).max().item() / allowed


MLA_CASES = (
    MlaCase(torch.bfloat16, "per_token_symm", 23, _EVEN),
    MlaCase(torch.float16, "per_token_asymm", 3, _ODD),
    MlaCase(torch.bfloat16, "none", 1, _EVEN),
    MlaCase(torch.float32, "none", 23, _ODD),
)


def _queries_and_caches(**call: Any) -> list[Tensor]:
    return [x.float() for x in (*attnkit.mla_preprocess(**call), call["kv_cache"], call["rope_cache"])]
