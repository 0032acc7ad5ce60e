"""The three ways that tensors move between ranks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from attnkit.distributed._agreement import agree_on_call, backward_of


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
    """Sends the tensors `sent[r]` to rank r, and returns those from each rank r, of `shapes[r]`. Differentiable."""
    sizes = [[math.prod(shape) for shape in of_rank] for of_rank in shapes]
    counts = [sum(tensor.numel() for tensor in tensors) for tensors in sent], [sum(of_rank) for of_rank in sizes]
    received = _AllToAll.apply(torch.cat([x.flatten() for tensors in sent for x in tensors]), *counts, name, group)
    return [
        [flat.view(shape) for flat, shape in zip(message.split(sizes[rank]), shapes[rank], strict=True)]
        for rank, message in enumerate(received.split(counts[1]))
    ]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sent: Tensor, to: list[int], of: list[int], name: str, group: ProcessGroup) -> Tensor:
        ctx.way_back, ctx.name, ctx.group = (of, to), backward_of(name, group), group
        received = sent.new_empty(sum(of))
        dist.all_to_all_single(received, sent.contiguous(), of, to, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        agree_on_call(ctx.name, ctx.group)
        return _AllToAll.apply(gradient, *ctx.way_back, ctx.name, ctx.group), None, None, None, None


def broadcast_all(tensors: Sequence[Tensor], group: ProcessGroup) -> list[list[Tensor]]:
    """Every rank's copy of each tensor. They travel as one message, whatever their dtypes."""
    raw = [tensor.flatten().view(torch.uint8) for tensor in tensors]
    message = torch.cat(raw)
    received = message.new_empty(group.size(), len(message))
    dist.all_gather(list(received), message, group=group)
    stacks = [tensor.new_empty(group.size(), *tensor.shape) for tensor in tensors]
    for stack, columns in zip(stacks, received.split([len(x) for x in raw], dim=1), strict=True):
        stack.flatten().view(torch.uint8).view_as(columns).copy_(columns)
    return [list(stack) for stack in stacks]
