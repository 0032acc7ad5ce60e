"""Ranks compare their calls before any data moves, as messages of the wrong size would hang or abort them."""

import hashlib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from attnkit.distributed._group import control_device

Facts = dict[str, str]
"""What every rank must say alike, by the name of the argument."""

_FAILURE = "failure"
_transfers: WeakKeyDictionary[ProcessGroup, Iterator[int]] = WeakKeyDictionary()


@contextmanager
def agreement(call: str, group: ProcessGroup) -> Iterator[Facts]:
    """The body checks this rank's arguments and notes the facts. If it raises or they differ, every rank raises."""
    facts = {"the call": call}
    try:
        yield facts
    except Exception as error:
        _compare({_FAILURE: f"{type(error).__name__}: {error}"}, group)
        raise
    if everyone := _compare(facts, group):
        raise _explain(everyone)


def agree_on_call(call: str, group: ProcessGroup) -> None:
    with agreement(call, group):
        pass


def backward_of(name: str, group: ProcessGroup) -> str:
    """To be asked in the forward pass. Its number tells it from calls of the same shape, whose messages would fit."""
    return f"the backward pass of {name} (transfer {next(_transfers.setdefault(group, count(1)))} of the group)"


def form(tensor: Tensor, ragged_axis: int | None = None) -> str:
    """All about a tensor but its values, and the size that is each rank's own."""
    sizes = ", ".join("*" if axis == ragged_axis else str(size) for axis, size in enumerate(tensor.shape))
    gradient = " that needs a gradient" if tensor.requires_grad and torch.is_grad_enabled() else ""
    return f"a {tensor.device.type} tensor ({sizes}) of {tensor.dtype}{gradient}"


def content(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    dense = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().flatten())
    return f"{form(value)} with checksum {zlib.crc32(dense.view(torch.uint8).numpy().data):08x}"


def _compare(facts: Facts, group: ProcessGroup) -> list[Any]:
    """Every rank's facts if they differ, or else nothing."""
    digest = int.from_bytes(hashlib.sha256(repr(sorted(facts.items())).encode()).digest()[:7], "little")
    ours = torch.full((group.size(),), digest, device=control_device(group))
    theirs = torch.empty_like(ours)
    dist.all_to_all_single(theirs, ours, group=group)  # no rank relays, so each one sees a dead peer for itself
    if torch.equal(ours, theirs):
        return []
    everyone = [None] * group.size()
    dist.all_gather_object(everyone, facts, group=group)
    return everyone


def _explain(everyone: list[Facts]) -> Exception:
    for rank, facts in enumerate(everyone):
        if _FAILURE in facts:
            return RuntimeError(f"rank {rank} failed with {facts[_FAILURE]}")
    first = everyone[0]
    rank, other = next((rank, facts) for rank, facts in enumerate(everyone) if facts != first)
    name = next(name for name in first | other if first.get(name) != other.get(name))
    here, there = (facts.get(name, "not given") for facts in (first, other))
    return ValueError(f"the ranks disagree: {name} is {here} on rank 0, but {there} on rank {rank}")
