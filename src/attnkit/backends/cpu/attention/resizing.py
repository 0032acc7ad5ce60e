"""A launcher for dense attention whose batch, lengths and strides change from call to call.

Lowering a call and describing it to the kernel takes most of a millisecond. Rewriting its sizes takes microseconds.
"""

from typing import Any

from attnkit.backends.cpu.attention.launch import AttentionLauncher
from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.planner import PlanTables
from attnkit.problem.attention import MAX_LENGTH, AttentionProblem
from attnkit.runtime.threads import Buffers


class ResizingLauncher(AttentionLauncher):
    """Keeps a problem's dtypes, heads, head sizes and mask mode, and reads the rest from each call's operands.

    They are q, k, v, out, lse and perhaps a bias, with axes B, N, S and D, and the softmax's "scale". The caller checks
    that their shapes fit each other, and that the channels of q, k, v and out are contiguous. A causal mask
    is aligned to the top left, as in PyTorch.
    """

    def __init__(self, problem: AttentionProblem, isa: Isa) -> None:
        super().__init__(problem, isa)
        self._plan.queries.limit = self._plan.keys.limit = MAX_LENGTH
        self._plan.top_left = True
        self._layouts: list[Any] = [None] * len(self.bindings.bound)

    def run(self, operands: Any, buffers: Buffers) -> None:
        args, plan, bound = self._args, self._plan, self.bindings.bound
        for index, (name, strided, size, _) in enumerate(bound):
            tensor = operands[name]
            if (layout := (tensor.shape, tensor.stride())) != self._layouts[index]:
                bound[index] = name, strided, size, _restride(strided, size, *layout)
                self._layouts[index] = layout
        batch, _, queries, _ = operands["q"].shape
        if batch != plan.batch or queries != plan.queries.capacity:
            plan.batch, plan.queries.capacity = batch, queries
            self._tables = PlanTables(plan, batch * queries)
        k, v = operands["k"], operands["v"]
        plan.keys.capacity, args.scale = k.shape[2], operands["scale"]
        args.values_follow_keys = k.stride() == v.stride()
        if self._summary:
            self._summary.lay_out()
        super().run(operands, buffers)


def _restride(strided: Any, size: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """Set a view's strides, and return the bytes that it reaches. An axis of size 1 broadcasts."""
    outer, heads, tokens = shape[0] - 1, shape[1] - 1, shape[2] - 1
    strided.outer_stride = outer and size * strides[0]
    strided.head_stride = heads and size * strides[1]
    strided.token_stride = tokens and size * strides[2]
    reach = 1 + outer * strides[0] + heads * strides[1] + tokens * strides[2]
    if len(shape) == 4:
        strided.channels, strided.channel_stride = shape[3], (shape[3] - 1) and size * strides[3]
        reach += (shape[3] - 1) * strides[3]
    return size * reach
