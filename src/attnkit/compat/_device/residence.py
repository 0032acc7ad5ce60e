"""Telling the device's memory from the host's, so that a move between them copies, as it does on a real device.

Otherwise a test's reference would share its gradient, and every write in place, with the tensor under test. A storage
is marked when it is created on the device or moved there. No operator is watched, so their results have no mark.
"""

from collections.abc import Iterable
from types import SimpleNamespace

import torch
from torch import Tensor

from attnkit.runtime.torch_internals import has_storage

LIBRARIES = ("torch", "attnkit", "transformers", "accelerate")
"""Packages that move tensors only to be sure of where they are, often at each layer, and so get no copies."""

DEFAULT = SimpleNamespace(is_device=False)
"""While the device is the default one, a tensor without a mark is most likely there already."""

_MARK = "_attnkit_on_device"


def mark(tensors: Iterable[Tensor]) -> None:
    for x in filter(_is_plain, tensors):
        setattr(x.untyped_storage(), _MARK, True)


def on_device(source: object, result: Tensor) -> Tensor:
    """Return the result of a move to the device, in memory of its own unless its source is known to be there."""
    if result is source and _is_plain(result) and not (DEFAULT.is_device or _is_marked(result)):
        result = result.clone()
    mark([result])
    return result


def on_host(result: Tensor) -> Tensor:
    return result.clone() if _is_plain(result) and _is_marked(result) else result


def _is_marked(x: Tensor) -> bool:
    return hasattr(x.untyped_storage(), _MARK)


def _is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided and has_storage(x)
