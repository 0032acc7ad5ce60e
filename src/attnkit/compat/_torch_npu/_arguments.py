"""The kinds of argument that many of torch_npu's operators take."""

from array import array
from collections.abc import Collection, Sequence
from functools import lru_cache
from operator import index
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from attnkit.ops import checks
from attnkit.problem.view import Spec

MAX = 2147483647

Written = Annotated[Tensor, "changed in place"]
Lengths = Sequence[int] | Tensor | None


def listed(name: str, lengths: Lengths) -> tuple[int, ...]:
    values: Any = lengths.tolist() if type(lengths) is Tensor else lengths
    try:
        return tuple(values if is_compiling() else map(index, values))
    except TypeError:
        raise ValueError(f"{name} is {values!r}, but must be a list, a tuple or a vector of integers") from None


def integers(values: tuple[int, ...], like: Tensor) -> Tensor:
    """On the device of `like`. The result may be shared, so it must not be changed."""
    if is_compiling() or type(like) is not Tensor or not values:
        return torch.tensor(values, dtype=torch.int64, device=like.device)
    return _on_host(values) if like.is_cpu else _on_host(values).to(like.device)


@lru_cache(maxsize=64)  # all layers of a step have the same lengths
@torch.inference_mode(False)  # a later call may save them for its backward pass
def _on_host(values: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(array("q", values), dtype=torch.int64)  # a real tensor, whatever mode is on


def first_rows(table: Tensor, count: int) -> Tensor:
    shape = table.shape
    return table[:count] if shape and shape[0] > count else table


def check_choice(name: str, given: Any, choices: Collection[Any]) -> None:
    if given not in tuple(choices):
        raise ValueError(f"{name} is {given!r}, but must be {checks.one_of(map(repr, choices))}")


def wrong_shape(name: str, tensor: Tensor, wanted: object) -> ValueError:
    return checks.bad_shape(Spec.of(name, tensor), str(wanted))


def check_target(name: str, target: Tensor, shape: Sequence[int], like: Tensor) -> None:
    """For a result of this shape, with the dtype and the device of `like`. A good target is spared the specs."""
    if target.shape != shape or target.dtype != like.dtype or target.device != like.device:
        given, result = Spec.of(name, target), Spec("the result", like.dtype, tuple(shape), (), like.device)
        checks.check_target(given, result)
        checks.check_one_device((result, given))


def fill(**pairs: tuple[Tensor | None, Tensor]) -> tuple[Tensor, ...]:
    """Copies each result to its target, if it has one, after checking all. A target may so be one of the inputs."""
    for name, (target, result) in pairs.items():
        if target is not None:
            check_target(name, target, result.shape, result)
    return tuple([result if target is None else target.copy_(result) for target, result in pairs.values()])
