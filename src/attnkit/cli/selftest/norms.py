"""The norm calls of the self-test, and when they are right. Widths are odd, so that every loop has a tail."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

import attnkit
from attnkit.cli.selftest.target import Target, run_on

_FLOAT32_ARITHMETIC = 2**-19  # of a result's largest value: what sums in float32 may add to its own rounding
_CODES_OFF_BY_ONE = 0.01  # the share of them that may be so near a tie that they round the other way


@dataclass(frozen=True)
class NormCase:
    function: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    tensors: tuple[str, ...]
    """The arguments besides x."""
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        dtype, sizes = str(self.dtype).removeprefix("torch."), "x".join(map(str, self.shape))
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
        tensors["quant_scale"] = torch.tensor(0.05)  # small enough for some codes to saturate
        return {name: tensors[name] for name in ("x", *self.tensors)}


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


def share_of_allowed_norm_error(case: NormCase, target: Target) -> float:
    """At most 1 if every result is right."""
    function, arguments = partial(getattr(attnkit, case.function), **case.options), case.arguments()
    results = run_on(target, function, arguments)
    with attnkit.backend("reference"):  # it rounds to the inputs' dtype, so they are widened
        exact = function(**{name: t.float() if t.is_floating_point() else t for name, t in arguments.items()})
    pairs = zip(results, exact, strict=True) if isinstance(exact, tuple) else [(results, exact)]
    return torch.stack([_share(*pair) for pair in pairs]).max().item()


def _share(result: Tensor, expected: Tensor) -> Tensor:
    errors = (result.double() - expected).abs()
    if result.dtype == torch.int8:
        return errors.max() if errors.max() > 1 else errors.mean() / _CODES_OFF_BY_ONE
    return errors.max() / ((torch.finfo(result.dtype).eps + _FLOAT32_ARITHMETIC) * expected.abs().max())
