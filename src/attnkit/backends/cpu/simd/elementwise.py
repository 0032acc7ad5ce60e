"""The primitives of `problem.program`, on vectors. None traps or gives LLVM a poison value, whatever the lanes hold.

An integer gets 32-bit lanes if a bound on its size shows that they give int64's result.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from llvmlite import ir

from attnkit.backends.cpu.simd.functions import FUNCTIONS, negated
from attnkit.backends.cpu.simd.memory import load, rounded_to
from attnkit.backends.cpu.simd.vector import F64, LANES, Vector, filled, maximum, minimum, read, select
from attnkit.problem import program
from attnkit.problem.program import LARGEST_CAST, SMALL, Node, Program
from attnkit.problem.view import Element
from attnkit.runtime.instructions import on_stack
from attnkit.runtime.values import BOOL, F32, I32, I64, Pointer, emit

Lane = Any
"""The type of one lane."""
_ANY_SIZE = 2**63


def lanes_of(code: Program, elements: Sequence[Element]) -> list[Lane]:
    """Choose each node's lanes. `elements` are those of the captured tensors."""
    bounds: list[int] = []
    lanes = []
    for node in code.nodes:
        stored = Element[node.detail.upper()] if node.op == "narrow" else None
        stored = elements[node.detail] if node.op == "load" else stored
        if node.kind == program.INT:
            bound = 2 ** (8 * stored.size) if stored else _bound(node, [bounds[arg] for arg in node.args])
            lanes.append(I32 if bound < 2**31 or stored is Element.INT32 else I64)
        else:
            bound = 1 if node.kind == program.BOOL else _ANY_SIZE
            lanes.append(BOOL if node.kind == program.BOOL else F32)
        bounds.append(min(bound, _ANY_SIZE))
    return lanes


def _bound(node: Node, args: list[int]) -> int:
    match node.op:
        case "constant":
            return abs(node.detail)
        case "add" | "sub":
            return sum(args)
        case "mul":
            return args[0] * args[1]
        case "neg" | "abs" | "cast" | "quotient" | "fmod" | "shift_right":
            return args[0]
        case "minimum" | "maximum" | "where":
            return max(args)
        case "and" | "or" | "xor":
            return 1 << max(args).bit_length()
    return SMALL + LANES if node.op in (*program.POSITIONS, "small_scalar") else _ANY_SIZE


def resized(x: Vector, lane: Lane) -> Vector:
    """Give integers other lanes. Anything else stays as it is."""
    if x.ir.type.element not in (I32, I64) or lane not in (I32, I64):
        return x
    return x.converted("sext" if lane == I64 else "trunc", lane)


def widest(*lanes: Lane) -> Lane:
    return I64 if I64 in lanes else I32


def compute(node: Node, args: Sequence[Vector], lane: Lane) -> Vector:
    """Emit a node that reads nothing from memory."""
    if node.op == "constant":
        return filled(node.detail, lane)
    if node.op == "cast":
        return _cast(args[0], lane)
    if node.op == "narrow":
        return _narrowed(args[0], Element[node.detail.upper()])
    common = widest(lane, *(x.ir.type.element for x in args))
    formula = FUNCTIONS[node.op] if node.kind == program.FLOAT and node.op in FUNCTIONS else _FORMULAS[node.op]
    return resized(formula(*(resized(x, common) for x in args)), lane)


def _cast(x: Vector, lane: Lane) -> Vector:
    if x.is_float:
        return minimum(maximum(x, x.like(-LARGEST_CAST)), x.like(LARGEST_CAST)).converted("fptosi", lane)
    if x.ir.type.element == BOOL:
        return select(x, 1, filled(0, lane))
    return x.converted("sitofp", lane)


def _narrowed(x: Vector, element: Element) -> Vector:
    if x.is_float:
        return select(x.equals(x), rounded_to(x, element), x)
    return _extended(x.converted("trunc", ir.IntType(8 * element.size)), element)


def _extended(x: Vector, element: Element) -> Vector:
    return x if element.size >= 4 else x.converted("zext" if element.dtype is torch.uint8 else "sext", I32)


def _quotient(x: Vector, y: Vector) -> Vector:
    """Divide towards 0. No CPU divides vectors of integers, but float64 is exact for 32 bits."""
    is_unit = (y >= -1) & (y <= 1)  # 0 would trap, and so would -1 where it overflows
    divisor = select(is_unit, 1, y)
    if x.ir.type.element == I32:
        whole = (x.converted("sitofp", F64) / divisor.converted("sitofp", F64)).converted("fptosi", I32)
    else:
        whole = Vector(emit().sdiv(x.ir, divisor.ir))
    return select(is_unit, x * y, whole)


def _shifts_out(x: Vector, count: Vector) -> Vector:
    return (count < 0) | (count >= x.ir.type.element.width)


def _keeping_nan(pick: Callable[[Vector, Vector], Vector]) -> Callable[[Vector, Vector], Vector]:
    return lambda x, y: select(x.equals(x), pick(x, y), x)


_FORMULAS: dict[str, Callable[..., Vector]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "lt", "le", "xor")},
    **{"div": operator.truediv, "and": operator.and_, "or": operator.or_, "eq": lambda x, y: x.equals(y)},
    **{"where": select, "neg": negated, "minimum": _keeping_nan(minimum), "maximum": _keeping_nan(maximum)},
    **dict.fromkeys(("detach", "opaque"), lambda x: x),
    "abs": lambda x: maximum(x, negated(x)),
    "quotient": _quotient,
    "fmod": lambda x, y: x - _quotient(x, y) * y,
    "shift_left": lambda x, y: select(_shifts_out(x, y), 0, x << (y & 63)),
    "shift_right": lambda x, y: Vector(emit().ashr(x.ir, select(_shifts_out(x, y), x.ir.type.element.width - 1, y).ir)),
}


# To and from memory


def _repeated(item: ir.Value) -> Vector:
    return Vector(emit().insert_element(ir.VectorType(item.type, LANES)(None), item, I32(0))).shuffled([0] * LANES)


def scalar_at(place: Pointer[Any], lane: Lane) -> Vector:
    """Return one of a `Mod`'s scalars in every lane."""
    return _repeated(emit().fptrunc(place.read(F64), F32) if lane == F32 else emit().trunc(place.read(I64), lane))


def numbers_at(cell: Pointer[Any], lane: Lane) -> Vector:
    """Load 16 elements of a captured tensor."""
    if lane == F32:
        return load(cell)
    items = read(cell, ir.IntType(8 * cell.item.size))
    return items.equals(0) ^ True if lane == BOOL else _extended(items, cell.item)


def set_aside(x: Vector) -> Callable[[int], Vector]:
    """Put a vector on the stack. Return what then repeats any one of its lanes in all, for the price of a load."""
    is_mask = x.ir.type.element == BOOL
    stored = x.converted("sext", I32) if is_mask else x
    lane = stored.ir.type.element
    cell = on_stack(Element.INT64 if lane == I64 else Element.INT32, LANES)
    cell.write(stored.ir)

    def repeat(index: int) -> Vector:
        repeated = _repeated((cell + index).read(lane))
        return repeated < 0 if is_mask else repeated

    return repeat
