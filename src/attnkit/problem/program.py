"""Programs: FlexAttention's `score_mod` and `mask_mod` as data, and their derivatives.

A program computes one number for each pair of a query and a key. It is a list of nodes, each a primitive operation on
earlier ones. It holds none of the function's tensors and Python numbers: those are operands, which it reads by slot.
So it names compiled code, and stays the same while they change.

Integers behave as int64 and floats as float32. No operation fails: an index is wrapped once if it is negative, and then
clamped, and an integer that is divided by 0 gives 0.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, NamedTuple

from attnkit.problem.view import Spec, View

BOOL, INT, FLOAT = "bif"
"""The kinds of number."""
SMALL = 2**28
"""No position is larger, nor any scalar that is marked small. So most integers are known to fit in 32 bits."""
LARGEST_CAST = 2.0**63 - 2.0**39
"""A float is clamped to this size before it becomes an integer. NaN becomes the lowest."""
MAX_AXES = 8
POSITIONS = ("sequence", "head", "query", "key")
NARROW = {"float16": FLOAT, "bfloat16": FLOAT, "int32": INT, "int16": INT, "int8": INT, "uint8": INT}
"""What "narrow" can round or wrap a number to."""
FUNCTIONS = ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "atan")

_PRIMITIVES = {
    **dict.fromkeys(POSITIONS, ">i"),
    **dict.fromkeys(("score", "dscore"), ">f"),
    "constant": ">b >i >f",
    "scalar": ">i >f",
    "small_scalar": ">i",
    **dict.fromkeys(("add", "sub", "mul", "fmod", "minimum", "maximum"), "ii>i ff>f"),
    **dict.fromkeys(("div", "pow"), "ff>f"),
    **dict.fromkeys(("quotient", "shift_left", "shift_right"), "ii>i"),
    **dict.fromkeys(("lt", "le", "eq"), "ii>b ff>b"),
    **dict.fromkeys(("and", "or", "xor"), "bb>b ii>i"),
    **dict.fromkeys(("neg", "abs", "narrow"), "i>i f>f"),
    **dict.fromkeys((*FUNCTIONS, "sqrt", "floor", "round", "detach", "opaque"), "f>f"),
    "where": "bbb>b bii>i bff>f",
    "cast": "b>i b>f i>f f>i",
}
"""The kinds that each takes and gives. "quotient" and "fmod" round towards 0, and "opaque" is an identity that must not
be differentiated. Two more take an index for each axis of a tensor: "load", and "accumulate", which adds a last
argument to that tensor's gradient."""


class Node(NamedTuple):
    op: str
    kind: str
    args: tuple[int, ...] = ()
    detail: Any = None
    """A constant's value, the slot of a scalar or a tensor, or the name of a narrow dtype."""


@dataclass(frozen=True)
class Program:
    """Its result is the last node. A derivative also has nodes that accumulate."""

    nodes: tuple[Node, ...]

    def reads(self, op: str) -> bool:
        return any(node.op == op for node in self.nodes)

    def inputs(self) -> list[frozenset[str]]:
        """Return for each node the positions that it depends on, and "score" and "dscore" likewise."""
        found: list[frozenset[str]] = []
        for node in self.nodes:
            own = [node.op] if node.op in (*POSITIONS, "score", "dscore") else []
            found.append(frozenset(own).union(*(found[arg] for arg in node.args)))
        return found

    def to_text(self) -> str:
        return json.dumps(self.nodes, separators=(",", ":"))

    @staticmethod
    def from_text(name: str, text: str) -> Program:
        """Parse a program, which may come from a stored graph, and check the kinds of its nodes."""
        try:
            nodes = tuple(Node(op, kind, tuple(args), detail) for op, kind, args, detail in json.loads(text))
            if nodes and all(_is_sound(node, nodes[:index]) for index, node in enumerate(nodes)):
                return Program(nodes)
        except (ValueError, TypeError, LookupError):
            pass
        raise ValueError(f"{name} is {text[:80]!r}, but must be a program that attnkit.flex_attention has traced")


def _is_sound(node: Node, earlier: tuple[Node, ...]) -> bool:
    kinds = "".join(earlier[arg].kind for arg in node.args)
    if node.op in ("load", "scalar", "small_scalar") and not (type(node.detail) is int and node.detail >= 0):
        return False
    if node.op == "constant" and type(node.detail) is not _PYTHON_TYPES[node.kind]:
        return False
    if node.op == "dscore" or (node.op == "narrow" and NARROW[node.detail] != node.kind):
        return False
    signatures = [f"{INT * len(kinds)}>{kind}" for kind in "bif"] if node.op == "load" else _PRIMITIVES[node.op].split()
    return min(node.args, default=0) >= 0 and f"{kinds}>{node.kind}" in signatures


_PYTHON_TYPES: dict[str, type] = {BOOL: bool, INT: int, FLOAT: float}


@dataclass(frozen=True)
class Mod:
    """A program with its operands."""

    program: Program
    tensors: tuple[Spec, ...]
    scalars: View | None
    """An int64 for each slot, which for a float holds the bits of a float64. It stays on the host."""


# Building programs


def _binary(op: str, kind: str | None = None, swapped: bool = False) -> Callable[[Term, Any], Term]:
    def operate(self: Term, other: Any) -> Term:
        first, second = (self.like(other), self) if swapped else (self, self.like(other))
        return self.builder.node(op, kind or self.kind, first, second)

    return operate


@dataclass(frozen=True, eq=False)
class Term:
    """A node of a program that is being built. Operators take a term of the same kind, or a Python number."""

    builder: Builder
    index: int
    kind: str

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_binary(op, swapped=True) for op in ("add", "sub", "mul", "div"))
    __and__, __or__, __xor__ = map(_binary, ("and", "or", "xor"))
    __lt__, __le__, equals = (_binary(op, BOOL) for op in ("lt", "le", "eq"))
    __gt__, __ge__ = (_binary(op, BOOL, swapped=True) for op in ("lt", "le"))

    def __neg__(self) -> Term:
        return self.apply("neg")

    def __invert__(self) -> Term:
        return self ^ -1

    def like(self, other: Any) -> Term:
        return other if isinstance(other, Term) else self.builder.constant(other, self.kind)

    def apply(self, op: str, *others: Any, detail: Any = None) -> Term:
        return self.builder.node(op, self.kind, self, *map(self.like, others), detail=detail)

    def where(self, if_true: Any, if_false: Any) -> Term:
        """Choose by this condition. One of the two must be a term."""
        like = (if_true if isinstance(if_true, Term) else if_false).like
        return self.builder.node("where", like(if_true).kind, self, like(if_true), like(if_false))

    def to(self, kind: str) -> Term:
        if kind == self.kind:
            return self
        return ~self.equals(0) if kind == BOOL else self.builder.node("cast", kind, self)

    def sign(self) -> Term:
        return (self > 0).to(self.kind) - (self < 0).to(self.kind)


class Builder:
    """Collects nodes, and keeps each only once."""

    def __init__(self, nodes: Collection[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._indices = {node: index for index, node in enumerate(nodes)}

    def node(self, op: str, kind: str, *args: Term, detail: Any = None) -> Term:
        node = Node(op, kind, tuple(arg.index for arg in args), detail)
        if self._indices.setdefault(node, len(self.nodes)) == len(self.nodes):
            self.nodes.append(node)
        return Term(self, self._indices[node], kind)

    def constant(self, number: Any, kind: str) -> Term:
        return self.node("constant", kind, detail=_PYTHON_TYPES[kind](number))

    def program(self, *results: Term) -> Program:
        """Return the nodes that these need. The last result must be the latest of them."""
        needed = {result.index for result in results}
        for index in reversed(range(len(self.nodes))):
            needed.update(self.nodes[index].args if index in needed else ())
        places = {index: place for place, index in enumerate(sorted(needed))}
        nodes = (self.nodes[index] for index in places)
        return Program(tuple(node._replace(args=tuple(places[arg] for arg in node.args)) for node in nodes))


# Derivatives


def _share(x: Term, y: Term) -> Term:
    """Return the part of a minimum's gradient that goes to x. Equals split it."""
    return x.equals(y).where(0.5, (x < y).to(FLOAT))


_DERIVATIVES: dict[str, Callable[..., tuple[Term | None, ...]]] = {
    "add": lambda d, out, x, y: (d, d),
    "sub": lambda d, out, x, y: (d, -d),
    "mul": lambda d, out, x, y: (d * y, d * x),
    "div": lambda d, out, x, y: (d / y, -d * (out / y)),
    "fmod": lambda d, out, x, y: (d, d * ((out - x) / y).apply("round")),
    "pow": lambda d, out, x, y: (
        y.equals(0).where(0, d * y * x.apply("pow", y - 1)),
        (x.equals(0) & (y >= 0)).where(0, d * out * x.apply("log")),
    ),
    "minimum": lambda d, out, x, y: (d * _share(x, y), d * _share(y, x)),
    "maximum": lambda d, out, x, y: (d * _share(y, x), d * _share(x, y)),
    "where": lambda d, out, condition, x, y: (None, condition.where(d, 0), condition.where(0, d)),
    "neg": lambda d, out, x: (-d,),
    "abs": lambda d, out, x: (d * x.sign(),),
    "narrow": lambda d, out, x: (d,),
    "exp": lambda d, out, x: (d * out,),
    "exp2": lambda d, out, x: (d * out * math.log(2),),
    "expm1": lambda d, out, x: (d * (out + 1),),
    "log": lambda d, out, x: (d / x,),
    "log2": lambda d, out, x: (d / (x * math.log(2)),),
    "log10": lambda d, out, x: (d / (x * math.log(10)),),
    "log1p": lambda d, out, x: (d / (x + 1),),
    "tanh": lambda d, out, x: (d * (1 - out * out),),
    "sigmoid": lambda d, out, x: (d * out * (1 - out),),
    "erf": lambda d, out, x: (d * (-x * x).apply("exp") * (2 / math.sqrt(math.pi)),),
    "sin": lambda d, out, x: (d * x.apply("cos"),),
    "cos": lambda d, out, x: (-d * x.apply("sin"),),
    "atan": lambda d, out, x: (d / (1 + x * x),),
    "sqrt": lambda d, out, x: (d / (2 * out),),
}
"""The arguments' gradients, from that of the result. The other primitives pass none on."""


def derivative(program: Program, slots: Collection[int]) -> Program:
    """Return the program that takes "dscore" back to the score, and accumulates into the tensors in those slots.

    Where "dscore" is 0, as for a hidden pair, so is every gradient, whatever the function does there.
    """
    builder = Builder(program.nodes)
    seed = builder.node("dscore", FLOAT)
    dscore, accumulating = seed.like(0), []
    for node, gradient in _leaves(builder, program, slots, seed):
        gradient = gradient if gradient is seed else seed.equals(0).where(0, gradient)
        if node.op == "score":
            dscore = gradient
        else:
            indices = (Term(builder, arg, INT) for arg in node.args)
            accumulating.append(builder.node("accumulate", FLOAT, *indices, gradient, detail=node.detail))
    return builder.program(*accumulating, builder.node("detach", FLOAT, dscore, detail="result"))


def changes_dscore(backward: Program) -> bool:
    """Tell whether a derivative's result is other than "dscore" itself, as it is not for a bias."""
    return backward.nodes[backward.nodes[-1].args[0]].op != "dscore"


def _leaves(builder: Builder, program: Program, slots: Collection[int], seed: Term) -> Iterator[tuple[Node, Term]]:
    """Go back through the program, and give the score and each wanted load with its gradient."""
    wanted: list[bool] = []
    for node in program.nodes:
        passes_on = node.op != "detach" and any(wanted[arg] for arg in node.args)
        is_leaf = node.op == "score" or (node.op == "load" and node.detail in slots)
        wanted.append(node.kind == FLOAT and (is_leaf or passes_on))
    terms = [Term(builder, index, node.kind) for index, node in enumerate(program.nodes)]
    parts = {len(terms) - 1: [seed]}
    for index, node in reversed(list(enumerate(program.nodes))):
        if not wanted[index] or index not in parts:
            continue
        gradient = reduce(add, parts[index])
        if node.op == "opaque":
            raise NotImplementedError("score_mod uses an autograd.Function or no_grad, which cannot be differentiated")
        if node.op in ("score", "load"):
            yield node, gradient
        if node.op not in _DERIVATIVES:
            continue
        of_args = _DERIVATIVES[node.op](gradient, terms[index], *(terms[arg] for arg in node.args))
        for arg, part in zip(node.args, of_args, strict=True):
            parts.setdefault(arg, []).extend([part] if part else [])
