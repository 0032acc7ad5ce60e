"""Fill in the norm kernels' arguments, cut each call into tasks, and launch them."""

import ctypes
import math

from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.norm import rows as layout
from attnkit.backends.cpu.norm.backward import differentiate_rows
from attnkit.backends.cpu.norm.forward import normalise_rows, take_moments
from attnkit.backends.cpu.norm.rows import NormArgs, NormConfig, NormOperand, NormWorkspace, SegmentMoments
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.problem import norm as rules
from attnkit.problem.norm import Grid, NormGradientProblem, NormProblem, Scaling, merge_axes
from attnkit.problem.view import Operands, reach_of
from attnkit.runtime import replay, threads
from attnkit.runtime.kernel import Kernel, load
from attnkit.runtime.record import pointer_to
from attnkit.runtime.strided import Bindings
from attnkit.runtime.threads import Buffers

_LEAST_SHARED_NUMBERS = 1 << 15  # waking the team costs more than it saves below this
_TASK_NUMBERS = 1 << 18
_GROUP_FLOATS = 2048  # a group stays in the L1 cache
_LEAST_ROWS_PER_SUM = 8  # which keeps the tasks' sums of dweight smaller than the input
_LEAST_SLICED_SEGMENT = 256
_LEAST_ROWS_EACH = 4  # with fewer for each thread, long rows are shared in slices
_LONG_ROW_SEGMENT = 4096  # a row that is read again is cut finer, so that its buffers stay close


class NormLauncher:
    """Runs the calls of one norm problem."""

    def __init__(self, problem: NormProblem, isa: Isa) -> None:
        args, rows = NormArgs(), problem.shape.row_count
        self._problem, self._isa, self._args, self._address = problem, isa, args, ctypes.addressof(args)
        self.bindings = _NormDescriber(args, problem, isa).bindings
        self._kernel, self._reads_contents = load(normalise_rows, isa, _config(problem)), rules.reads_contents(problem)
        self._shared = (rows > 1 or _sliceable(args)) and rows * problem.shape.width >= _LEAST_SHARED_NUMBERS
        args.rows_per_task, args.slices, args.alone = rows or 1, 1, True

    def run(self, operands: Operands, buffers: Buffers) -> None:
        self.bindings.bind(operands)
        if self._reads_contents:
            rules.check_contents(self._problem, operands)
        if self._shared:
            self._run_shared(buffers)
        else:
            self._args.workspaces = buffers.of_workers["norm"].reserve(NormWorkspace.size)
            self._kernel.run(self._address)

    def script(self, team: int) -> list[replay.Action]:
        args = self._args
        if self._reads_contents or args.slices > 1:
            return []
        resets = [replay.assign(args, counter, 0) for counter in ("workers_arrived", "tasks")]
        return [*resets, replay.launch(self._kernel, args, 1 if args.alone else team)]

    def _run_shared(self, buffers: Buffers) -> None:
        """Deal the rows out to the threads or, if they are few and long, slices of each row."""
        args, nest, team = self._args, self._args.nest, threads.available()
        args.rows_per_task, args.slices = max(min(_TASK_NUMBERS // nest.width, nest.rows // (2 * team)), 1), 1
        if team > 1 and _sliceable(args) and nest.rows < _LEAST_ROWS_EACH * team:
            args.rows_per_task, args.slices = 1, team
            size = nest.rows * nest.segments * SegmentMoments.size
            args.moments = pointer_to(buffers.of_call["moments"].reserve(size))
            _launch(load(take_moments, self._isa, _config(self._problem)), args, team, buffers)
        _launch(self._kernel, args, team, buffers)


class NormGradientLauncher:
    """Runs the calls of one problem's backward pass."""

    def __init__(self, problem: NormGradientProblem, isa: Isa) -> None:
        args, element = NormArgs(), problem.prologue.x.element
        describer = _NormDescriber(args, problem, isa)
        describer.streamed_if_contiguous(args.dy, problem.grad_out)
        describer.streamed(args.normed, problem.grad_sum)
        args.sums_dbias = problem.grad_bias is not None
        args.converts_each_row = any(x.convert and x.row_stride for x in (args.weight, args.input_bias, args.dy))
        config = NormConfig(
            element, element, any((problem.prologue.residual, problem.prologue.input_bias, args.dy.convert))
        )
        self._problem, self._args, self.bindings = problem, args, describer.bindings
        self._kernel, self._rows, self._width = load(differentiate_rows, isa, config), args.nest.rows, args.nest.width

    def run(self, operands: Operands, buffers: Buffers) -> None:
        problem, args, rows = self._problem, self._args, self._rows
        self.bindings.bind(operands)
        args.dweight = pointer_to(operands[problem.grad_weight.name].data_ptr())
        if problem.grad_bias:
            args.dbias = pointer_to(operands[problem.grad_bias.name].data_ptr())
        team = threads.available() if rows * self._width >= _LEAST_SHARED_NUMBERS else 1
        tasks = max(min(4 * team, rows // _LEAST_ROWS_PER_SUM), 1)
        floats = (tasks - 1) * (1 + args.sums_dbias) * self._width + LANES  # the last load is a whole vector
        args.partial_sums = pointer_to(buffers.of_call["partial sums"].reserve(4 * floats))
        args.rows_per_task, args.tasks_done[0] = -(-rows // tasks), 0
        _launch(self._kernel, args, team if tasks > 1 else 1, buffers)


def _config(problem: NormProblem) -> NormConfig:
    x, epilogue = problem.prologue.x, problem.epilogue
    extras = problem.prologue.input_bias, problem.statistic.centred, epilogue.bias, epilogue.round_first
    return NormConfig(x.element, (epilogue.normed or x).element, any(extras) or not epilogue.weight)


def _launch(kernel: Kernel, args: NormArgs, team: int, buffers: Buffers) -> None:
    args.workspaces, args.alone = buffers.of_workers["norm"].reserve(team * NormWorkspace.size), team == 1
    if team > 1:
        args.workers_arrived[0] = args.tasks[0] = 0
    threads.launch(kernel, ctypes.addressof(args), team)


def _sliceable(args: NormArgs) -> bool:
    """Tell whether threads may share a row. A dynamic scale would cost a third launch, and tiny segments memory."""
    return args.nest.segments > 1 and args.nest.segment_width >= _LEAST_SLICED_SEGMENT and not args.dynamic


class _NormDescriber:
    """Fills in the arguments that all calls of one problem share."""

    def __init__(self, args: NormArgs, problem: NormProblem | NormGradientProblem, isa: Isa) -> None:
        self.bindings, self._args, self._isa = Bindings(), args, isa
        self._order = problem.prologue.x.element
        shape, nest, grids = problem.shape, args.nest, list(rules.grids_of(problem))
        self._sizes, split = shape.rows + shape.channels, len(shape.rows)
        rows = merge_axes(range(split), self._sizes, grids)
        channels = merge_axes(range(split, len(self._sizes)), self._sizes, grids)
        self._axes = rows + channels
        for index, (size, _) in enumerate(self._axes):
            nest.sizes[index] = size
        nest.row_axes, nest.axes, nest.rows, nest.width = len(rows), len(self._axes), shape.row_count, shape.width
        length = channels[-1][0]
        nest.segment_width = length if length <= layout.MAX_SEGMENT else _LONG_ROW_SEGMENT
        nest.segments = shape.width // length * math.ceil(length / nest.segment_width)
        nest.group = min(max(_GROUP_FLOATS // shape.width, 1), layout.MAX_GROUP) if nest.segments == 1 else 1
        nest.contiguous = True
        self._describe(problem)

    def _describe(self, problem: NormProblem | NormGradientProblem) -> None:
        args, prologue, statistic, epilogue = self._args, problem.prologue, problem.statistic, problem.epilogue
        self.streamed(args.x, prologue.x)
        self.streamed(args.sum, prologue.sum)
        self.streamed(args.normed, epilogue.normed)
        if gather := prologue.gather:
            self._operand(args.indices, gather.indices)
            args.gather_stride = gather.stride * prologue.x.element.size
        self.streamed(args.residual, prologue.residual, (gather.rows - 1) * gather.stride if gather else 0)
        self.parameter(args.input_bias, prologue.input_bias)
        self.parameter(args.weight, epilogue.weight)
        self.parameter(args.bias, epilogue.bias)
        self._operand(args.mean, statistic.mean)
        self._operand(args.variance, statistic.variance)
        self._operand(args.rstd, statistic.rstd)
        if result := epilogue.quantised:
            args.scaling, args.dynamic = result.scaling, result.scaling is not Scaling.STATIC
            self.streamed(args.quantised, result.values)
            for operand, grid in ((args.scale, result.scale), (args.offset, result.offset)):
                (self._operand if args.dynamic else self.parameter)(operand, grid)
        args.zoom, args.eps, args.centred = prologue.zoom, statistic.eps, statistic.centred
        args.round_first, args.weight.plus_one = epilogue.round_first, epilogue.weight_plus_one

    def _operand(self, operand: NormOperand, grid: Grid | None, further: int = 0) -> None:
        if grid is None:
            return
        size, row_axes = grid.element.size, self._args.nest.row_axes
        strides = [0 if axis is None else grid.strides[axis] * size for _, axis in self._axes]
        for index, stride in enumerate(strides):
            operand.strides[index] = stride
        operand.element, operand.row_stride, operand.channel_stride = grid.element, strides[row_axes - 1], strides[-1]
        self.bindings.watch(grid.name, operand, size, further + reach_of(self._sizes, grid.strides))

    def streamed(self, operand: NormOperand, grid: Grid | None, further: int = 0) -> None:
        """Describe an operand that the kernel's loops read or write where it lies."""
        self._operand(operand, grid, further)
        if grid and operand.channel_stride != grid.element.size:
            self._args.nest.contiguous = False

    def streamed_if_contiguous(self, operand: NormOperand, grid: Grid) -> None:
        """Describe an operand as streamed or, if its channels lie apart, as a parameter, which slows no other."""
        axis = self._axes[-1][1]
        (self.streamed if axis is not None and grid.strides[axis] == 1 else self.parameter)(operand, grid)

    def parameter(self, operand: NormOperand, grid: Grid | None) -> None:
        """Describe an operand that is converted to float32 a segment at a time, whatever its dtype and strides."""
        self._operand(operand, grid)
        if grid:
            operand.convert = load(layout.convert_segment, self._isa, grid.element, self._order).address
