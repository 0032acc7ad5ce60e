"""Running an `AttentionProblem`: the kernel, and a merge if it splits the keys."""

from dataclasses import dataclass
from typing import Any

import torch
from triton import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from attnkit.backends.triton.attention.describe import Placement, Widths, describe
from attnkit.backends.triton.attention.host import HostOperands, all_segments
from attnkit.backends.triton.attention.kernel import attention_kernel
from attnkit.backends.triton.attention.schedule import Cut, cuts
from attnkit.backends.triton.gpu import Gpu
from attnkit.backends.triton.launch import ALIGNMENT, Launch, Operand
from attnkit.backends.triton.limits import lacks
from attnkit.backends.triton.merge import Workspace, merging, stack_of
from attnkit.problem.attention import AttentionProblem, Storage
from attnkit.problem.lengths import check_lengths_in_shapes, checked_spans_by_head
from attnkit.problem.view import Operands, View


class Attention:
    def __init__(self, problem: AttentionProblem, gpu: Gpu) -> None:
        check_lengths_in_shapes(problem)
        self._problem, self._gpu, self._from_host = problem, gpu, HostOperands(problem, gpu)
        segments, widths = all_segments(problem.storage), Widths.of(problem.storage)
        self._names = [(k.name, v.name) for k, v in segments]
        self._v_may_be_in_k = widths.value == widths.lead and all(_may_be_inside(v, k) for k, v in segments)
        self._prepared: dict[Placement, _Prepared] = {}

    def __call__(self, operands: Operands) -> None:
        if self._gpu.is_host:
            checked_spans_by_head(self._problem, operands)
        addresses = [(operands[k].data_ptr(), operands[v].data_ptr()) for k, v in self._names]
        placement = Placement(
            v_in_k=self._v_may_be_in_k and all(k == v for k, v in addresses),
            aligned=all((k | v) % ALIGNMENT == 0 for k, v in addresses),
        )
        operands = {**operands, **self._from_host(operands)}
        prepared = self._prepared.get(placement)
        if prepared is None or not prepared.ran(operands):
            self._prepared[placement] = self._run_largest_that_fits(placement, operands)

    def _run_largest_that_fits(self, placement: Placement, operands: Operands) -> "_Prepared":
        for cut in cuts(self._problem, self._gpu):
            if (prepared := _Prepared(self._problem, cut, placement, self._gpu)).ran(operands):
                return prepared
        raise lacks("shared memory")


class _Prepared:
    def __init__(self, problem: AttentionProblem, cut: Cut, placement: Placement, gpu: Gpu) -> None:
        storage, tiles = problem.storage, cut.tiles
        self._workspace = Workspace("split", storage.out, cut.splits, gpu) if cut.splits > 1 else None
        if self._workspace:
            self._merge = merging([self._workspace.state], cut.splits, storage.out, storage.lse, gpu)
        stack = stack_of(*self._workspace.state) if self._workspace else stack_of(storage.out, storage.lse)
        arguments = describe(problem, cut, placement, stack, gpu), *_descriptors(storage, cut, placement, gpu)
        grid = cut.programs, cut.splits
        stages = 2 * tiles.stages - 1 if storage.block_table else tiles.stages  # Triton spends half on the table
        self._attend = Launch(gpu, attention_kernel, grid, *arguments, warps=tiles.warps, stages=stages, frugal=True)

    def ran(self, operands: Operands) -> bool:
        """It does not if the compiled kernel turns out to need more than the GPU has."""
        if self._workspace:
            operands = {**operands, **self._workspace.allocate()}
        try:
            self._attend(operands)
        except OutOfResources:
            return False
        if self._workspace:
            self._merge(operands)
        return True


def _may_be_inside(v: View, k: View) -> bool:
    return v.element is k.element and v.strides == k.strides and v.channels <= k.channels


@dataclass(frozen=True)
class _Descriptor(Operand):
    shape: list[int]
    strides: list[int]
    tile: list[int]

    def __call__(self, operands: Operands) -> Any:
        if (tensor := operands[self.name]).is_cuda:
            torch.cuda.set_device(tensor.device)  # Triton encodes it before it gives a new thread a context
        return TensorDescriptor(tensor, self.shape, self.strides, self.tile)


def _descriptors(storage: Storage, cut: Cut, placement: Placement, gpu: Gpu) -> tuple[Any, Any]:
    """For the keys and the values, where the tensor memory accelerator can read whole tiles of them."""
    widths, keys = Widths.of(storage), cut.tiles.keys
    consecutive = not storage.segments and (not storage.block_table or storage.k.shape.token % keys == 0)
    if not (cut.tiles.tma and gpu.has_tma and placement.aligned and consecutive):
        return None, None
    v = None if placement.v_in_k else _descriptor(storage.v, keys, widths.value)
    return _descriptor(storage.k, keys, widths.lead), v


def _descriptor(view: View, keys: int, width: int) -> _Descriptor | None:
    shape, step = [*view.shape[:3], view.channels], ALIGNMENT // view.element.size
    strides = [stride if size > 1 else step for size, stride in zip(shape[:3], view.strides, strict=False)]
    plain = view.element.size == 2 and view.shape.group == 1 and view.strides.channel == 1
    if not plain or not all(0 < size < 2**31 for size in shape) or not all(x > 0 and x % step == 0 for x in strides):
        return None
    return _Descriptor(view.name, shape, [*strides, 1], [1, 1, keys, width])
