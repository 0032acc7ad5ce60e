"""A parameter that is stored quantised, and that any code may read as if it were not."""

import weakref
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter, functional

from attnkit.backends import has_kernels
from attnkit.literals import WeightDtype
from attnkit.ops.checks import FLOATS
from attnkit.ops.linear import linear
from attnkit.ops.linear.quantise import dequantised, quantise_weight
from attnkit.problem.view import Element
from attnkit.runtime.torch_internals import make_wrapper_subclass, tree_map_only, without_subclass_functions, written_by

_aten = torch.ops.aten
_PER_WORD = Element.INT4.per_item
_READ_ONLY = "this weight is quantised, and cannot be changed in place: call attnkit.unpatch(model) first"


class QuantisedWeight(Tensor):
    """What `patch(model, weights=...)` puts in place of a weight. It has that weight's shape and dtype.

    Linear layers and embeddings read the quantised values. Any other operator gets a dequantised copy. `copy_`
    quantises its source, and other writes raise.

    Attributes:
        quantised: The first result of `quantise_weight`. For a mixture's experts it has a leading axis.
        scale: The second result.
        transposed: Whether the weight is (K, N), as GPT-2's are. The other attributes are as for (N, K) even so.
    """

    quantised: Tensor
    scale: Tensor
    transposed: bool
    held_dtype: torch.dtype
    """The same as `dtype`, which is slow to read from a subclass."""

    def __new__(
        cls,
        quantised: Tensor,
        scale: Tensor | None = None,
        dtype: torch.dtype | None = None,
        transposed: bool = False,
        *,
        requires_grad: bool = False,
    ) -> Any:
        if scale is None or dtype is None:  # accelerate makes a parameter as `type(old)(new, requires_grad=...)`
            return Parameter(quantised, requires_grad)
        *experts, outputs, channels = quantised.shape
        channels *= 1 if quantised.dtype == torch.int8 else _PER_WORD
        shape = (*experts, channels, outputs) if transposed else (*experts, outputs, channels)
        self = make_wrapper_subclass(cls, shape, dtype=dtype, device=quantised.device, requires_grad=requires_grad)
        self.quantised, self.scale, self.held_dtype, self.transposed = quantised, scale, dtype, transposed
        return self

    @classmethod
    def _of(cls, weight: Tensor, stored: WeightDtype, transposed: bool, group_size: int) -> "QuantisedWeight":
        rows = weight.detach().mT if transposed else weight.detach()
        parts = quantise_weight(rows.flatten(0, -2), stored, group_size=group_size)
        quantised, scale = (part.view(*rows.shape[:-1], *part.shape[1:]).detach() for part in parts)
        return cls(quantised, scale, weight.dtype, transposed)

    @property
    def _stored(self) -> WeightDtype:
        return "int8" if self.quantised.dtype == torch.int8 else "int4"

    def dequantize(self) -> Tensor:
        """Return the numbers that this weight stands for, as a plain tensor."""
        rows = dequantised(self.quantised, self.scale).to(self.held_dtype)
        return rows.mT.contiguous() if self.transposed else rows

    def _with(self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> "QuantisedWeight":
        return QuantisedWeight(change(self.quantised), change(self.scale), dtype or self.held_dtype, self.transposed)

    def _load(self, source: Tensor) -> None:
        """Quantise `source` into this weight, unless it holds the weight's own numbers, as its state dict does."""
        source = source.dequantize() if isinstance(source, QuantisedWeight) else source
        source = source.to(self.device, self.held_dtype).expand(self.shape)
        if not torch.equal(source, self.dequantize()):
            source = source if source.dtype in FLOATS else source.float()
            group_size = self.quantised.shape[-1] * _PER_WORD // self.scale.shape[-1]  # which int8 ignores
            loaded = self._of(source, self._stored, self.transposed, group_size)
            self.quantised.copy_(loaded.quantised)
            self.scale.copy_(loaded.scale)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _GEMMS and len(args) > 1 and not kwargs and (y := _gemm(func, *args)) is not None:
            return y
        if func is functional.embedding and (y := _look_up(*args, **kwargs or {})) is not None:
            return y
        if func is Tensor.__setitem__ and isinstance(args[0], cls):
            raise RuntimeError(_READ_ONLY)
        with without_subclass_functions():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, cls) and func is _aten.copy_.default:
            first._load(args[1])
            return first
        if any(isinstance(target, cls) for target in written_by(func, args, kwargs)):
            raise RuntimeError(_READ_ONLY)
        if not (isinstance(first, cls) and func.is_view):
            return _on_any_operator(func, args, kwargs)
        with torch.inference_mode(first.is_inference()):  # a view is of the same kind as its base
            result = func.decompose(*args, **kwargs)  # inference mode leaves `to` and its kin whole
            return _on_any_operator(func, args, kwargs) if result is NotImplemented else result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, QuantisedWeight):
            raise RuntimeError(_READ_ONLY)
        with without_subclass_functions():
            Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.quantised, self.scale, self.held_dtype, self.transposed = value._arguments()

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes of the values and the scales."""
        return self.quantised.nbytes + self.scale.nbytes

    def element_size(self) -> float:  # type: ignore[override]
        """Return the bytes for each number, on average, so that a count of a model's memory comes out right."""
        return self.nbytes / self.numel()

    def share_memory_(self) -> "QuantisedWeight":
        self._with(Tensor.share_memory_)
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantisedWeight({self._stored}, shape={tuple(self.shape)}, dtype={self.held_dtype})"

    def _arguments(self) -> tuple[Tensor, Tensor, torch.dtype, bool]:
        return self.quantised, self.scale, self.held_dtype, self.transposed

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return QuantisedWeight, self._arguments(), {name: vars(self)[name] for name in _MARKS if name in vars(self)}

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantisedWeight":
        copied = QuantisedWeight(*deepcopy(self._arguments(), memo))
        copied.__setstate__(self.__reduce_ex__(None)[2])
        return copied

    def __tensor_flatten__(self) -> tuple[list[str], tuple[torch.dtype, bool]]:
        return ["quantised", "scale"], (self.held_dtype, self.transposed)

    @staticmethod
    def __tensor_unflatten__(parts: Any, options: Any, shape: Any, strides: Any) -> "QuantisedWeight":
        return QuantisedWeight(parts["quantised"], parts["scale"], *options)

    @classmethod
    def _save_floats(cls, module: Module, state: dict[str, Any], prefix: str, metadata: Any, **_: Any) -> None:
        """A hook that leaves a state dict as the stock model would load it, with tied weights still tied."""
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            if isinstance(weight, cls) and isinstance(saved := state.get(prefix + name), cls) and saved is not weight:
                floats = vars(weight).get("_saved", lambda: None)()
                if floats is None or not any(floats is other for other in state.values()):
                    floats = weight.dequantize()
                state[prefix + name], vars(weight)["_saved"] = floats, weakref.ref(floats)


_MARKS = ("_is_param", "_is_hf_initialized")
_GEMMS = (functional.linear, torch.addmm, torch.mm, torch.matmul, Tensor.matmul, Tensor.__matmul__)


def _is_frozen_matrix(weight: Any, transposed: bool) -> bool:
    if not isinstance(weight, QuantisedWeight) or weight.transposed != transposed or weight.quantised.ndim != 2:
        return False
    return not (torch.is_grad_enabled() and weight.requires_grad)


def _gemm(func: Any, *args: Any) -> Tensor | None:
    operands: Any = (*args[1:], args[0]) if func is torch.addmm else (*args, None)
    x, weight, bias = operands[:3]
    if isinstance(x, QuantisedWeight) or not _is_frozen_matrix(weight, func is not functional.linear):
        return None
    if x.dtype not in FLOATS or x.is_nested or not (x.is_cpu or has_kernels(x.device)):
        return None
    if x.dtype != weight.held_dtype and not torch.is_autocast_enabled(x.device.type):
        return None
    return linear(x, weight.quantised, bias, weight_scale=weight.scale)


def _look_up(ids: Tensor, weight: Any, *, max_norm: float | None = None, **_: Any) -> Tensor | None:
    if max_norm is not None or not _is_frozen_matrix(weight, False) or weight.scale.ndim != 1:
        return None
    values, scales = functional.embedding(ids, weight.quantised), functional.embedding(ids, weight.scale[:, None])
    return (values * scales).to(weight.held_dtype)


def _on_any_operator(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Copies and transposes stay quantised. Other operators run on the dequantised weight."""
    if args and isinstance(weight := args[0], QuantisedWeight):
        if func in (_aten.detach.default, _aten.alias.default):
            return QuantisedWeight(*weight._arguments())
        if func is _aten.clone.default:
            return weight._with(Tensor.clone)
        if func is _aten._to_copy.default and (dtype := kwargs.get("dtype") or weight.dtype).is_floating_point:
            return weight._with(lambda part: part.to(kwargs.get("device") or part.device, copy=True), dtype)
        if weight.ndim == 2 and _transposes(func, *args[1:]):
            return QuantisedWeight(weight.quantised, weight.scale, weight.held_dtype, not weight.transposed)
    args, kwargs = tree_map_only(QuantisedWeight, QuantisedWeight.dequantize, (args, kwargs))
    return func(*args, **kwargs)


def _transposes(func: Any, *axes: Any) -> bool:
    if func is _aten.permute.default:
        return axes[0][0] % 2 == 1
    return func is _aten.t.default or (func is _aten.transpose.int and (axes[0] - axes[1]) % 2 == 1)
