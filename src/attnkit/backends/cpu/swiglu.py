"""The kernel of gated activations, and of their gradients:

    out = f(gate) * up              dgate = dout * up * f'(gate)              dup = dout * f(gate)

A task is a stretch of the results, which are contiguous. It is cut into runs along the inputs' last axis.
"""

import ctypes
import math
from typing import Annotated, NamedTuple

from attnkit.backends.cpu.isa import Isa
from attnkit.backends.cpu.norm.rows import MAX_AXES
from attnkit.backends.cpu.simd.activation import activate, value_and_slope
from attnkit.backends.cpu.simd.memory import PIECEMEAL, WHOLE, Stream, get, put
from attnkit.backends.cpu.simd.vector import LANES
from attnkit.problem.swiglu import SwigluProblem
from attnkit.problem.view import Element, Operands, reach_of
from attnkit.runtime import kernel, replay, threads
from attnkit.runtime.instructions import fetch_add, flush_denormals, set_float_mode
from attnkit.runtime.language import step
from attnkit.runtime.record import Counter, Ints, Record
from attnkit.runtime.strided import Bindings
from attnkit.runtime.threads import Buffers

_TASK = 1 << 13
_LEAST_SHARED_NUMBERS = 1 << 15  # waking the team costs more than it saves below this


class _Operand(Record):
    """A `Grid`, with its strides in bytes."""

    address: int
    strides: Annotated[Ints, MAX_AXES]


class SwigluArgs(Record):
    gate: _Operand
    up: _Operand
    dout: _Operand
    out: _Operand
    """The result, or for a gradient dgate."""
    dup: _Operand
    activation: int
    sizes: Annotated[Ints, MAX_AXES]
    last_axis: int
    numbers: int
    contiguous: int
    """Whether all the inputs are contiguous along the last axis."""
    taken: Counter


class SwigluConfig(NamedTuple):
    """What the kernel knows at compile time."""

    element: Element
    gradient: bool


class SwigluLauncher:
    """Runs the calls of one swiglu problem."""

    def __init__(self, problem: SwigluProblem, isa: Isa) -> None:
        self._args, self.bindings = SwigluArgs(), Bindings()
        args, shape, element = self._args, problem.shape, problem.gate.element
        grids = problem.gate, problem.up, problem.dout, *problem.results
        for record, grid in zip((args.gate, args.up, args.dout, args.out, args.dup), grids, strict=False):
            if grid:
                self.bindings.watch(grid.name, record, element.size, reach_of(shape, grid.strides))
                for axis, stride in enumerate(grid.strides):
                    record.strides[axis] = stride * element.size
        for axis, size in enumerate(shape):
            args.sizes[axis] = size
        args.activation, args.last_axis, args.numbers = problem.activation, len(shape) - 1, math.prod(shape)
        args.contiguous = all(grid.strides[-1] == 1 for grid in grids if grid)
        self._shared, self._address = args.numbers >= _LEAST_SHARED_NUMBERS, ctypes.addressof(args)
        self._kernel = kernel.load(run_swiglu, isa, SwigluConfig(element, problem.dout is not None))

    def run(self, operands: Operands, buffers: Buffers) -> None:
        self.bindings.bind(operands)
        self._args.taken[0] = 0
        threads.launch(self._kernel, self._address, threads.available() if self._shared else 1)

    def script(self, team: int) -> list[replay.Action]:
        args = self._args
        return [replay.assign(args, "taken", 0), replay.launch(self._kernel, args, team if self._shared else 1)]


@step
def run_swiglu(args: SwigluArgs, config: SwigluConfig) -> None:
    """Run on each thread, which takes a task at a time."""
    mode, width, first = flush_denormals(), args.sizes[args.last_axis], fetch_add(args.taken, _TASK)
    while first < args.numbers:
        stop = min(first + _TASK, args.numbers)
        while first < stop:
            count = min(width - first % width, stop - first)
            _run(args, first, count, config)
            first += count
        first = fetch_add(args.taken, _TASK)
    set_float_mode(mode)


@step
def _run(args: SwigluArgs, first: int, count: int, config: SwigluConfig) -> None:
    size, activation = config.element.size, args.activation
    gate, up = _stream(args, args.gate, first), _stream(args, args.up, first)
    dout = _stream(args, args.dout, first) if config.gradient else gate
    streams = gate, up, dout, (args.out.address + first * size, size), (args.dup.address + first * size, size)
    whole = count & -LANES if args.contiguous else 0
    for at in range(0, whole, LANES):
        _compute(streams, at, count, activation, config, WHOLE)
    for at in range(whole, count, LANES):
        _compute(streams, at, count, activation, config, PIECEMEAL)


@step
def _stream(args: SwigluArgs, operand: _Operand, index: int) -> Stream:
    """Return the stream that starts at a flat index."""
    address = operand.address
    for axis in range(args.last_axis, 0, -1):
        address, index = address + index % args.sizes[axis] * operand.strides[axis], index // args.sizes[axis]
    return address + index * operand.strides[0], operand.strides[args.last_axis]


@step
def _compute(
    streams: tuple[Stream, ...], at: int, count: int, activation: int, config: SwigluConfig, whole: bool
) -> None:
    element = config.element
    gate, up = get(streams[0], at, count, element, element, whole), get(streams[1], at, count, element, element, whole)
    if config.gradient:
        dout = get(streams[2], at, count, element, element, whole)
        value, slope = value_and_slope(gate, activation)
        put(streams[3], at, count, dout * up * slope, element, element, whole)
        put(streams[4], at, count, dout * value, element, element, whole)
    else:
        put(streams[3], at, count, activate(gate, activation) * up, element, element, whole)
