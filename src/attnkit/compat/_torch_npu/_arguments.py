"""The kinds of argument that many of torch_npu's operators take."""

from collections.abc import Collection, Sequence
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from attnkit.ops.checks import one_of

MAX = 2147483647

Written = Annotated[Tensor, "changed in place"]
Lengths = Sequence[int] | Tensor | None


def listed(name: str, lengths: Lengths) -> list[int]:
    values: Any = lengths.tolist() if isinstance(lengths, (Tensor, np.ndarray)) else lengths
    if not isinstance(values, (list, tuple)) or (values and isinstance(values[0], list)):
        raise ValueError(f"{name} is {values!r}, but must be a list, a tuple or a vector of integers")
    return list(values)


def integers(values: list[int], device: torch.device) -> Tensor:
    if torch.compiler.is_compiling() or not values:
        return torch.tensor(values, dtype=torch.int64, device=device)
    on_host = torch.from_numpy(np.array(values))  # several times as fast as `torch.tensor`
    return on_host if on_host.device == device else on_host.to(device)


def first_rows(table: Tensor, count: int) -> Tensor:
    return table[:count] if table.dim() and table.shape[0] > count else table


def check_choice(name: str, given: Any, choices: Collection[Any]) -> None:
    if given not in tuple(choices):
        raise ValueError(f"{name} is {given!r}, but must be {one_of(map(repr, choices))}")


def wrong_shape(name: str, tensor: Tensor, wanted: object) -> ValueError:
    return ValueError(f"{name} has shape {tuple(tensor.shape)}, but must be {wanted}")


def check_target(name: str, target: Tensor, shape: Sequence[int], like: Tensor) -> None:
    """For a result of this shape, with the dtype and the device of `like`."""
    if target.shape != shape:
        raise wrong_shape(name, target, tuple(shape))
    if target.dtype != like.dtype or target.device != like.device:
        raise ValueError(f"{name} is {target.dtype} on {target.device}, but must be {like.dtype} on {like.device}")


def fill(**pairs: tuple[Tensor | None, Tensor]) -> tuple[Tensor, ...]:
    """Copies each result to its target, if it has one, after checking all. A target may so be one of the inputs."""
    for name, (target, result) in pairs.items():
        if target is not None:
            check_target(name, target, result.shape, result)
    return tuple([result if target is None else target.copy_(result) for target, result in pairs.values()])
