"""All that passes between ranks: the agreement on a call, and the three ways that tensors move.

Ranks compare their calls before any data moves, as messages of the wrong size would hang or abort them. Tensors then
go round a ring (`Shift`), from every rank to every other (`exchange`), or whole to all (`all_gather`).
"""

import hashlib
import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

Facts = dict[str, str]
"""Descriptions of the arguments that must be the same on every rank, by name."""

_FAILURE = "failure"
_transfers: WeakKeyDictionary[ProcessGroup, Iterator[int]] = WeakKeyDictionary()


def checked_group(group: ProcessGroup | None) -> ProcessGroup:
    if not dist.is_initialized():
        raise RuntimeError("there is no process group: call torch.distributed.init_process_group first")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, ProcessGroup):
        raise ValueError(f"group is {group!r}, but must be a process group that this rank belongs to")
    return group


def check_sendable(name: str, device: torch.device, group: ProcessGroup) -> None:
    """Check that the group has a backend that can send tensors from this device."""
    backend = _backends(group).get(device.type)
    if backend is None or (backend == "gloo" and device.type != "cpu"):  # whose sends take only host memory
        raise ValueError(f"{name} is on {device}, which the group cannot send: use Gloo for CPUs and NCCL for GPUs")


def control_device(group: ProcessGroup) -> torch.device:
    """Return the device for small messages that the host reads. On the CPU they need not wait for a GPU's queue."""
    backends = _backends(group)
    return torch.device("cpu" if "cpu" in backends else next(iter(backends)))


def _backends(group: ProcessGroup) -> dict[str, str]:
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


@contextmanager
def agreement(call: str, group: ProcessGroup) -> Iterator[Facts]:
    """Let the body check this rank's arguments and note the facts. If it raises or they differ, every rank raises."""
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
    """Name a call's backward pass during its forward pass. A number tells it from others whose messages would fit."""
    return f"the backward pass of {name} (transfer {next(_transfers.setdefault(group, count(1)))} of the group)"


def describe_type(tensor: Tensor, ragged_axis: int | None = None) -> str:
    """Describe a tensor without its values, and without the size on `ragged_axis`, which is each rank's own."""
    sizes = ", ".join("*" if axis == ragged_axis else str(size) for axis, size in enumerate(tensor.shape))
    gradient = " that needs a gradient" if tensor.requires_grad and torch.is_grad_enabled() else ""
    return f"a {tensor.device.type} tensor ({sizes}) of {tensor.dtype}{gradient}"


def describe_value(value: Any) -> str:
    """Describe any value, and a tensor's contents by a checksum."""
    if not isinstance(value, Tensor):
        return repr(value)
    dense = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().flatten())
    return f"{describe_type(value)} with checksum {zlib.crc32(dense.view(torch.uint8).numpy().data):08x}"


def _compare(facts: Facts, group: ProcessGroup) -> list[Any]:
    """Return every rank's facts if they differ, or else an empty list."""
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


class Shift:
    """Every rank sends a tensor `distance` ranks onwards, in the background, and receives one of `shape`."""

    def __init__(self, sent: Tensor, shape: Sequence[int], distance: int, group: ProcessGroup, tag: int = 0) -> None:
        self._sent, self._received = sent.contiguous(), sent.new_empty(shape)
        moves: list[Any] = [(dist.irecv, self._received, -distance), (dist.isend, self._sent, distance)]
        operations = [
            dist.P2POp(move, tensor, dist.get_global_rank(group, (group.rank() + step) % group.size()), group, tag)
            for move, tensor, step in moves
            if tensor.numel()
        ]
        # As one batch, or under NCCL every rank would wait in its receive. NCCL ignores tags, and matches by order.
        self._requests = dist.batch_isend_irecv(operations) if operations else []

    def wait(self) -> Tensor:
        while self._requests:
            self._requests.pop().wait()
        del self._sent
        return self._received


def exchange(
    name: str, sent: Sequence[Sequence[Tensor]], shapes: Sequence[Sequence[Sequence[int]]], group: ProcessGroup
) -> list[list[Tensor]]:
    """Send the tensors `sent[r]` to rank r, and return those of `shapes[r]` from each rank r, differentiably."""
    sizes = [[math.prod(shape) for shape in of_rank] for of_rank in shapes]
    counts = [sum(tensor.numel() for tensor in tensors) for tensors in sent], [sum(of_rank) for of_rank in sizes]
    received = _AllToAll.apply(torch.cat([x.flatten() for tensors in sent for x in tensors]), *counts, name, group)
    return [
        [flat.view(shape) for flat, shape in zip(message.split(sizes[rank]), shapes[rank], strict=True)]
        for rank, message in enumerate(received.split(counts[1]))
    ]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sent: Tensor, sends: list[int], gets: list[int], name: str, group: ProcessGroup) -> Tensor:
        ctx.way_back, ctx.name, ctx.group = (gets, sends), backward_of(name, group), group
        received = sent.new_empty(sum(gets))
        dist.all_to_all_single(received, sent.contiguous(), gets, sends, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        agree_on_call(ctx.name, ctx.group)
        return _AllToAll.apply(gradient, *ctx.way_back, ctx.name, ctx.group), None, None, None, None


def all_gather(tensors: Sequence[Tensor], group: ProcessGroup) -> list[list[Tensor]]:
    """Return every rank's copy of each tensor. They travel as one message, whatever their dtypes."""
    raw = [tensor.flatten().view(torch.uint8) for tensor in tensors]
    message = torch.cat(raw)
    received = message.new_empty(group.size(), len(message))
    dist.all_gather(list(received), message, group=group)
    stacks = [tensor.new_empty(group.size(), *tensor.shape) for tensor in tensors]
    for stack, columns in zip(stacks, received.split([len(x) for x in raw], dim=1), strict=True):
        stack.flatten().view(torch.uint8).view_as(columns).copy_(columns)
    return [list(stack) for stack in stacks]
