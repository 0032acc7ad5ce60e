"""Compiles a `score_mod`, a `mask_mod` or a derivative (see `problem.program`) for 16 rows by a run of keys.

    the nodes that depend on neither row nor key
    the nodes that depend on the row alone              with the 16 rows in the lanes
    for each 16 keys:
        the nodes that depend on the key alone          with the keys in the lanes
        for each of those keys:
            the other nodes                             with the rows in the lanes, as S has them

A program that indexes a tensor by row and key at once goes *along the keys* instead: S is transposed, and the last loop
is over the rows. A bias's entries for 16 keys are then one load, where those for 16 rows would be a gather.

The sizes and strides of captured tensors are read at run time. Every index is clamped before it is used, so padded
lanes and hidden pairs stay inside the tensor too.
"""

import ctypes
import math
from dataclasses import dataclass
from enum import IntFlag
from functools import cached_property, reduce
from operator import add
from typing import Annotated, Any

import torch
from torch import Tensor

from attnkit.backends.cpu.attention.rows import MAX_BLOCK_KEYS, RowTable
from attnkit.backends.cpu.attention.softmax import HIDDEN
from attnkit.backends.cpu.panels import SQUARE, transpose_blocks
from attnkit.backends.cpu.planner.blocks import MAX_BLOCK_ROWS
from attnkit.backends.cpu.simd import elementwise, indexed
from attnkit.backends.cpu.simd.elementwise import resized
from attnkit.backends.cpu.simd.memory import clear, keep_lanes, load, load_integers, store
from attnkit.backends.cpu.simd.vector import LANES, Vector, filled, maximum, minimum, select
from attnkit.problem.attention import AttentionGradientProblem
from attnkit.problem.program import BOOL, MAX_AXES, POSITIONS, Mod, Node, Program, derivative
from attnkit.problem.view import Element, Operands, Spec, reach_of
from attnkit.runtime.instructions import ceil_div, pointer, round_up, smaller
from attnkit.runtime.language import instruction, step
from attnkit.runtime.record import Floats, Int32s, Ints, Record, pointer_to
from attnkit.runtime.strided import Bindings, Strided
from attnkit.runtime.values import I32, I64, Pointer, counting

_PLANE = MAX_BLOCK_KEYS * LANES
_SUMS_BYTES = 1 << 30  # fewer threads share a backward pass than would take more for their copies of the gradients


class CapturedRecord(Record):
    """A captured tensor, or its gradient. The strides count elements."""

    address: int
    share_bytes: int
    """How far apart the shares' copies of a gradient are."""
    sizes: Annotated[Ints, MAX_AXES]
    strides: Annotated[Ints, MAX_AXES]


class ModRecord(Record):
    scalars: Strided
    tensors: Pointer[CapturedRecord]
    gradients: Pointer[CapturedRecord]


class Positions(Record):
    """The arguments that a block's rows give a program."""

    head: Annotated[Int32s, MAX_BLOCK_ROWS]
    query: Annotated[Int32s, MAX_BLOCK_ROWS]
    sequence: int
    rows: int
    share: int
    """In a backward pass, the share in hand."""
    spare: Annotated[Ints, 5]


class _Level(IntFlag):
    """What a node depends on."""

    NOTHING, ROW, KEY, PAIR = range(4)


_LEVELS = {"sequence": _Level.NOTHING, "head": _Level.ROW, "query": _Level.ROW, "key": _Level.KEY}


@dataclass(frozen=True)
class Typed:
    """A program with all else that its code depends on. As a constant of its stage, it keys the compile cache."""

    program: Program
    elements: tuple[Element, ...]
    is_vast: bool
    """Whether an offset into a tensor may need more than 32 bits."""
    sums: tuple[Element | None, ...] = ()
    """For a derivative, what each tensor's gradient is summed in."""

    @staticmethod
    def of(mod: Mod, program: Program | None = None, sums: tuple[Element | None, ...] = ()) -> "Typed":
        is_vast = any(max(reach_of(spec.shape, spec.strides), math.prod(spec.shape)) >= 2**30 for spec in mod.tensors)
        return Typed(program or mod.program, tuple(Element.of(spec.dtype) for spec in mod.tensors), is_vast, sums)

    @cached_property
    def levels(self) -> list[_Level]:
        by_node = ([_LEVELS.get(name, _Level.PAIR) for name in names] for names in self.program.inputs())
        return [reduce(_Level.__or__, levels, _Level.NOTHING) for levels in by_node]

    @property
    def along_keys(self) -> int:
        nodes = zip(self.program.nodes, self.levels, strict=True)
        return int(any(node.op in ("load", "accumulate") and level is _Level.PAIR for node, level in nodes))


def _described(spec: Spec) -> CapturedRecord:
    return CapturedRecord(sizes=tuple(spec.shape), strides=tuple(spec.strides))


def describe_mod(record: ModRecord, mod: Mod, bindings: Bindings) -> None:
    tensors = (CapturedRecord * len(mod.tensors))(*map(_described, mod.tensors))
    for spec, holder in zip(mod.tensors, tensors, strict=True):
        reach = reach_of(spec.shape, spec.strides)
        bindings.watch(spec.name, holder, spec.dtype.itemsize, reach)  # which keeps the array alive
    bindings.describe(record.scalars, mod.scalars)
    record.tensors = pointer_to(ctypes.addressof(tensors))


class CapturedSums:
    """Where the workers add up the gradients of captured tensors.

    If each pair has an entry to itself, they add to the gradient. Otherwise each share has a copy in float64, and the
    copies are added in order, so that timing changes no bit.
    """

    def __init__(self, record: ModRecord, problem: AttentionGradientProblem) -> None:
        self.typed: Typed | None = None
        """The derivative, if there is a `score_mod`."""
        self._wanted: list[tuple[CapturedRecord, Spec]] = []
        if not (mod := problem.forward.scores.score_mod):
            return
        wanted = {slot: spec for slot, spec in enumerate(problem.dcaptured) if spec}
        backward, storage = derivative(mod.program, wanted), problem.forward.storage
        extents = problem.forward.batch, storage.q.shape.head, storage.queries.capacity, storage.keys.capacity
        sums = {slot: _summed_in(backward, slot, spec, extents) for slot, spec in wanted.items()}
        self.typed = Typed.of(mod, backward, tuple(map(sums.get, range(len(mod.tensors)))))
        self._records = (CapturedRecord * len(mod.tensors))()
        for slot, spec in wanted.items():
            self._records[slot] = _described(spec)
            self._records[slot].share_bytes = 8 * math.prod(spec.shape) * (sums[slot] is Element.FLOAT64)
        self._wanted = [(self._records[slot], spec) for slot, spec in wanted.items()]
        record.gradients = pointer_to(ctypes.addressof(self._records))

    def most_shares(self, team: int) -> int | None:
        """Return how many shares may have copies, or None if they need none."""
        each = sum(record.share_bytes for record, _ in self._wanted)
        return min(team, max(_SUMS_BYTES // each, 1)) if each else None

    def begin(self, operands: Operands, shares: int) -> dict[str, Tensor]:
        """Point the kernel at the sums, and return the copies."""
        copies = {}
        for record, spec in self._wanted:
            if record.share_bytes:
                copies[spec.name] = torch.zeros(shares, *spec.shape, dtype=torch.float64, device="cpu")
            record.address = copies.get(spec.name, operands[spec.name]).data_ptr()
        return copies

    def finish(self, operands: Operands, copies: dict[str, Tensor]) -> None:
        for name, sums in copies.items():
            operands[name].copy_(reduce(Tensor.add_, sums))


def _summed_in(backward: Program, slot: int, gradient: Spec, extents: tuple[int, ...]) -> Element:
    nodes = [node for node in backward.nodes if node.op == "accumulate" and node.detail == slot]
    axes = [
        (backward.nodes[arg].op, size) for node in nodes for arg, size in zip(node.args, gradient.shape, strict=False)
    ]
    is_per_pair = len(nodes) == 1 and all(
        extent == 1 or any(op == position and size >= extent for op, size in axes)
        for position, extent in zip(POSITIONS, extents, strict=True)
    )
    return Element.FLOAT32 if is_per_pair else Element.FLOAT64


@step
def look_up_positions(positions: Positions, rows: RowTable, count: int) -> None:
    positions.sequence, positions.rows = rows.sequence[0], count
    for row in range(round_up(count, LANES)):
        positions.head[row], positions.query[row] = rows.head[row], rows.position[row]


@step
def run_program(
    mod: ModRecord,
    positions: Positions,
    row: int,
    s: Floats,
    scores: Floats,
    stride: int,
    start: int,
    count: int,
    spare: Floats,
    typed: Typed,
) -> None:
    """Replace `s` by the program's result. For a derivative, `s` holds dS and `scores` what `score_mod` was given."""
    if not typed.along_keys:
        _emit(mod, positions, row, s, scores, stride, start, count, typed)
        return
    _transpose_into(spare, s, stride, count)
    if _reads_both(typed):
        _transpose_into(spare + _PLANE, scores, stride, count)
    _emit(mod, positions, row, spare, spare + _PLANE, LANES, start, count, typed)
    transpose_blocks(spare, SQUARE, LANES, ceil_div(count, LANES))
    for key in range(count):
        store(s + key * stride, load(spare + key * LANES))


@instruction
def _reads_both(typed: Typed) -> bool:
    return typed.program.reads("score") and typed.program.reads("dscore")


@step
def _transpose_into(squares: Floats, s: Floats, stride: int, count: int) -> None:
    for key in range(count):
        store(squares + key * LANES, load(s + key * stride))
    for key in range(count, round_up(count, LANES)):
        clear(squares + key * LANES)
    transpose_blocks(squares, SQUARE, LANES, ceil_div(count, LANES))


@instruction
def _emit(
    mod: Any, positions: Any, row: int, s: Floats, scores: Floats, stride: int, start: int, count: int, typed: Typed
) -> None:
    """Emit the loops at the top of this file."""
    run = _Emitter(typed, mod, positions.get("share")).run
    fixed = run(_Level.NOTHING, {"sequence": filled(positions.get("sequence"), I32)})
    by_row = run(_Level.ROW, fixed | {name: load_integers(positions.get(name) + row) for name in ("head", "query")})
    for group in counting(ceil_div(count, LANES)):
        first = group * LANES
        by_key = run(_Level.KEY, fixed | {"key": indexed.lane_numbers() + (start + first)})
        across, down = (by_key, by_row) if typed.along_keys else (by_row, by_key)
        aside = {name: elementwise.set_aside(value) for name, value in down.items() if name not in fixed}
        for index in counting(smaller(positions.get("rows") - row if typed.along_keys else count - first, LANES)):
            at = (first + index) * stride
            given = {"dscore": load(s + at), "score": load((scores if _reads_both(typed) else s) + at)}
            values = run(_Level.PAIR, across | {name: repeat(index) for name, repeat in aside.items()} | given)
            result = values[len(typed.program.nodes) - 1]
            if typed.program.nodes[-1].kind == BOOL:
                keep_lanes(s + at, result, HIDDEN)
            else:
                store(s + at, result)


_Values = dict[Any, Vector]
"""By an input's name, by a node's number, or by that number and a level, for the level's part of the node's offset."""


class _Emitter:
    def __init__(self, typed: Typed, mod: Any, share: int) -> None:
        self._typed, self._lanes = typed, elementwise.lanes_of(typed.program, typed.elements)
        self._scalars = pointer(mod.get("scalars").get("address"), Element.INT64)
        self._tensors: dict[int, Pointer[Any]] = {}
        self._axes: dict[int, list[tuple[int, int]]] = {}
        for index, node in enumerate(typed.program.nodes):  # read before the loops, whose stores LLVM would fear
            if node.op in ("load", "accumulate"):
                record = mod.get("tensors" if node.op == "load" else "gradients")[node.detail]
                element: Any = (typed.elements if node.op == "load" else typed.sums)[node.detail]
                self._tensors[index] = pointer(record.get("address") + share * record.get("share_bytes"), element)
                axes = range(len(node.args) - (node.op == "accumulate"))
                self._axes[index] = [(record.get("sizes")[axis], record.get("strides")[axis]) for axis in axes]

    def run(self, level: _Level, known: _Values) -> _Values:
        """Emit the nodes of one level. Return their values, with the `known` ones."""
        values, levels = dict(known), self._typed.levels
        for index, node in enumerate(self._typed.program.nodes):
            for arg, (size, stride) in zip(node.args, self._axes.get(index, ()), strict=False):
                if levels[arg] is level:
                    term = self._within(values[arg], size) * stride
                    values[index, level] = values[index, level] + term if (index, level) in values else term
            if levels[index] is level:
                values[index] = self._node(index, node, values)
        return values

    @property
    def _offset_lane(self) -> elementwise.Lane:
        return I64 if self._typed.is_vast else I32

    def _within(self, index: Vector, size: int) -> Vector:
        index = resized(index, elementwise.widest(index.ir.type.element, self._offset_lane))
        wrapped = select(index < 0, index + size, index)
        return resized(minimum(maximum(wrapped, index.like(0)), index.like(size - 1)), self._offset_lane)

    def _node(self, index: int, node: Node, values: _Values) -> Vector:
        lane = self._lanes[index]
        if node.op in values:
            return values[node.op]
        if node.op in ("scalar", "small_scalar"):
            return elementwise.scalar_at(self._scalars + node.detail, lane)
        if index not in self._tensors:
            return elementwise.compute(node, [values[arg] for arg in node.args], lane)
        parts = (values[index, level] for level in map(_Level, range(4)) if (index, level) in values)
        offsets = reduce(add, parts, filled(0, self._offset_lane))
        if node.op == "load":
            return elementwise.numbers_at(indexed.gather(self._tensors[index], offsets), lane)
        indexed.scatter_add(self._tensors[index], offsets, values[node.args[-1]])
        return values[node.args[-1]]
