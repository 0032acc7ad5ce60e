"""Telling the device's memory from the host's, so that a move between them copies, as it does on a real device.

Otherwise a test's reference would share its gradient, and every write in place, with the tensor under test. A storage
is marked when it is created on either side or moved there. No operator is watched, so their results have no mark. Those
are never copied: where a real device would have returned the tensor itself, a write to the copy would be lost.
"""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor

from attnkit.runtime.torch_internals import has_storage

Side = Literal["host", "device"]

LIBRARIES = ("torch", "attnkit", "transformers", "accelerate")
"""Packages that move tensors only to be sure of where they are, often at each layer, and so get no copies."""

DEFAULT = SimpleNamespace(is_device=False)

_MARK = "_attnkit_side"


def side_of(x: Any) -> Side | None:
    return getattr(x.untyped_storage(), _MARK, None) if _is_plain(x) else None


def mark(tensors: Iterable[Any], side: Side | None) -> None:
    for x in filter(_is_plain, tensors):
        setattr(x.untyped_storage(), _MARK, side)


def moved(source: object, result: Tensor, side: Side) -> Tensor:
    """Return the result of a move to this side, in memory of its own if its source is known to be on the other."""
    if result is source and side_of(result) not in (side, None):
        result = result.clone()
    if side == "device" or result is not source:  # what is fetched without a copy may yet be the device's
        mark([result], side)
    return result


def _is_plain(x: Any) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided and has_storage(x)
